"""A transformers tokenizer as metadata from which llama.cpp gets the same tokens."""

import json
import re
from typing import Any

from gguf import TokenType

from boostr.checkpoint.gguf.header import Metadata
from boostr.checkpoint.gguf.pre_tokenizers import DIGIT, GPT2, PRE_TOKENIZERS
from boostr.checkpoint.gguf.tokenizer_reading import PREFIX, ROLES, SPACE, TEMPLATE, read_tokenizer
from boostr.data.encoding import encode_text
from boostr.errors import CheckpointError

Part = dict[str, Any]  # of a tokenizer.json

_BYTES = frozenset(f"<0x{byte:02X}>" for byte in range(256))
_PROBE = "It's 1,024 o'clock:\n\n\tCAF\u00c9  \ufb01ne   e\u0301 \u4e2d\u6587 \U0001f600 "


def written_tokenizer(tokenizer: Any, size: int, notes: list[str]) -> Metadata:
    """For an embedding of `size` rows. Adds to `notes` where llama.cpp's tokens will differ."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise CheckpointError(f"its tokenizer, a {type(tokenizer).__name__}, has no tokenizer.json")
    whole = json.loads(tokenizer.backend_tokenizer.to_str())
    model = whole["model"]
    affixed = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    if model["type"] != "BPE" or affixed:
        raise CheckpointError(f"its tokenizer is a kind of {model['type']} that GGUF cannot hold")
    tokens, types = _tokens(whole, size)
    is_bytes = any(step["type"] == "ByteLevel" for step in _steps(whole["pre_tokenizer"]))
    own = _byte_level(whole, notes) if is_bytes else _sentencepiece(tokenizer, whole, tokens, types)
    own |= {"tokens": tokens, "token_type": types, **_special_ids(tokenizer)}
    metadata = {PREFIX + key: value for key, value in own.items()} | _templates(tokenizer)
    if any(t["lstrip"] or t["rstrip"] or t["single_word"] for t in whole["added_tokens"]):
        notes.append("GGUF cannot say that an added token strips spaces or stands only as a word")
    if not is_bytes:
        notes += _differences(tokenizer, read_tokenizer(metadata, "the new file"), tokens, types)
    return metadata


def _tokens(whole: Part, size: int) -> tuple[list[str], list[int]]:
    found = {i: (token, TokenType.NORMAL) for token, i in whole["model"]["vocab"].items()}
    for added in whole["added_tokens"]:
        kind = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
        found[added["id"]] = added["content"], kind
    if max(found) >= size:
        raise CheckpointError(f"its tokenizer has {max(found) + 1} tokens, and the model {size}")
    rows = [found.get(i) or (f"[PAD{i}]", TokenType.UNUSED) for i in range(size)]
    if len(dict(rows)) < size:
        raise CheckpointError("its tokenizer has a token under two ids, which llama.cpp refuses")
    return [token for token, _ in rows], [kind.value for _, kind in rows]


def _byte_level(whole: Part, notes: list[str]) -> Metadata:
    model, normalizers = whole["model"], [step["type"] for step in _steps(whole["normalizer"])]
    if other := set(normalizers) - {"NFC"}:
        raise CheckpointError(f"its tokenizer has the normalizer {other.pop()}; llama.cpp has none")
    steps = _steps(whole["pre_tokenizer"])
    patterns = tuple(pattern for step in steps for pattern in _patterns(step))
    if any(step["type"] == "ByteLevel" for step in steps[:-1]):
        raise CheckpointError("its pre-tokenizer goes on after ByteLevel, and llama.cpp's do not")
    whole_words = bool(model.get("ignore_merges"))
    if not model["merges"] and not whole_words:  # each byte is a token, wherever the cuts are
        patterns = (GPT2,)
    ways = {
        name: way
        for name, way in PRE_TOKENIZERS.items()
        if (way.patterns, way.whole_words) == (patterns, whole_words)
    }
    if not ways:
        raise CheckpointError(
            f"boostr knows no name in llama.cpp for its pre-tokenizer, {list(patterns)!r:.300} "
            f"with ignore_merges={whole_words}"
        )
    name = min(ways, key=lambda name: ways[name].nfc != bool(normalizers))
    if normalizers and not ways[name].nfc:
        notes.append("GGUF cannot say that this tokenizer first normalises text to NFC")
    return {
        "model": "gpt2",
        "pre": name,
        "merges": [" ".join(pair) for pair in model["merges"]] or [""],  # no list may be empty
    }


def _patterns(step: Part) -> list[str]:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return [GPT2] if step["use_regex"] else []
        case {"type": "Digits", "individual_digits": True}:
            return [DIGIT]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}:
            return [pattern]
        # These patterns leave no text unmatched, so keeping only the matches removes nothing.
        case {"pattern": {"Regex": pattern}, "behavior": "Removed", "invert": True} if (
            pattern.endswith(r"|\s+")
        ):
            return [pattern]
    raise CheckpointError(f"llama.cpp lacks its pre-tokenizer, {json.dumps(step):.300}")


def _sentencepiece(tokenizer: Any, whole: Part, tokens: list[str], types: list[int]) -> Metadata:
    """Also marks the bytes and the unknown token among the `types`."""
    for step in *_steps(whole["normalizer"]), *_steps(whole["pre_tokenizer"]):
        if SPACE not in (step.get(key) for key in ("prepend", "content", "replacement")):
            raise CheckpointError(f"llama.cpp lacks its tokenizer's step {json.dumps(step):.300}")
    if not whole["model"].get("byte_fallback") or not _BYTES.issubset(tokens):
        raise CheckpointError("its tokenizer lacks a token for each byte, which llama.cpp needs")
    for number, token in enumerate(tokens):
        if token in _BYTES:
            types[number] = TokenType.BYTE.value
        elif number == tokenizer.unk_token_id and types[number] == TokenType.CONTROL:
            types[number] = TokenType.UNKNOWN.value
    merges = whole["model"]["merges"]
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
    return {
        "model": "llama",
        "pre": "default",
        "scores": [-float(ranks.get(token, len(merges))) for token in tokens],
        "add_space_prefix": tokens[encode_text(tokenizer, "a")[0]].startswith(SPACE),
    }


def _special_ids(tokenizer: Any) -> Metadata:
    ids = {role: getattr(tokenizer, f"{role}_token_id") for role in ROLES}
    text, whole = encode_text(tokenizer, "a"), encode_text(tokenizer, "a", start=True)
    start = whole.index(text[0])
    added = {"bos": whole[:start], "eos": whole[start + len(text) :]}
    for role, around in added.items():
        if len(around) > 1:
            raise CheckpointError("its tokenizer adds several tokens to a text, and llama.cpp one")
        ids[role] = around[0] if around else ids[role]
    named = {f"{ROLES[role]}_token_id": i for role, i in ids.items() if i is not None}
    return named | {f"add_{role}_token": bool(around) for role, around in added.items()}


def _templates(tokenizer: Any) -> Metadata:
    given = tokenizer.chat_template or {}
    named = dict(given) if isinstance(given, dict) else {"default": given}
    default = {TEMPLATE: named.pop("default")} if "default" in named else {}
    others = {f"{TEMPLATE}.{re.sub(r'[^A-Za-z0-9]', '_', n)}": text for n, text in named.items()}
    names = [key.rpartition(".")[2] for key in others]
    return default | others | ({f"{TEMPLATE}s": names} if names else {})


def _differences(ours: Any, theirs: Any, tokens: list[str], types: list[int]) -> list[str]:
    """Merges and spaces have settings that scores cannot express, so try the two on some text."""
    pieces = [t for t, kind in zip(tokens, types, strict=True) if kind == TokenType.NORMAL]
    words = "".join(pieces[:: len(pieces) // 4096 + 1]).replace(SPACE, " ")
    probes = {
        "some ordinary text": _PROBE + words,
        "text that starts with a space": " a",
        "text after a special token": f"a{ours.eos_token or ''}a",
    }
    differing = [
        k for k, text in probes.items() if encode_text(ours, text) != encode_text(theirs, text)
    ]
    if not differing:
        return []
    return [f"the file's SentencePiece tokenizer gives other tokens for {' and '.join(differing)}"]


def _steps(part: Part | None) -> list[Part]:
    """Of a normalizer or a pre-tokenizer."""
    if part is None or part["type"] != "Sequence":
        return [part] if part else []
    inner = part.get("normalizers") or part.get("pretokenizers") or []
    return [step for each in inner for step in _steps(each)]
