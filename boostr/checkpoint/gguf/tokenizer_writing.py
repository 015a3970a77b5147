"""Converts a tokenizer to GGUF metadata from which llama.cpp gets the same tokens."""

import json
import re
from typing import Any

from gguf import TokenType

from boostr.checkpoint.gguf import tokenizer_reading as reading
from boostr.checkpoint.gguf.header import Metadata
from boostr.checkpoint.gguf.tokenizer_reading import PREFIX, ROLES, SPACE, TEMPLATE
from boostr.data.encoding import encode_text
from boostr.data.end_tokens import listed_ends
from boostr.errors import CheckpointError

Part = dict[str, Any]  # an object in a tokenizer.json

_BYTES = frozenset(f"<0x{byte:02X}>" for byte in range(256))
_PROBE = "It's 1,024 o'clock:\n\n\tCAF\u00c9  \ufb01ne   e\u0301 \u4e2d\u6587 \U0001f600 "


def tokenizer_metadata(tokenizer: Any, size: int, notes: list[str]) -> Metadata:
    """Describe a tokenizer for `size` embeddings. Any loss of fidelity is appended to `notes`."""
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
        reread = reading.read_tokenizer(metadata, "the new file")
        notes += _differences(tokenizer, reread, tokens, types)
    return metadata


def end_token_metadata(generation: dict[str, Any], tokenizer: Metadata) -> Metadata:
    """Give the generation config's end tokens GGUF's three keys. Refuses any that do not fit."""
    ends: list[Any] = [tokenizer.get(f"{PREFIX}eos_token_id"), *listed_ends(generation)]
    first, *others = [end for end in dict.fromkeys(ends) if end is not None and end >= 0] or [None]
    named = reading.Vocabulary(tokenizer).named_ends()
    others.sort(key=named.__contains__)  # llama.cpp stops at those even without a key
    if lost := [end for end in others[2:] if end not in named]:
        raise CheckpointError(
            f"GGUF can store three end tokens, so {lost} would not end an answer; remove those "
            "that are not needed from eos_token_id in the generation config"
        )
    roles = zip(reading.END_ROLES, [first, *others], strict=False)
    return {f"{PREFIX}{role}_token_id": i for role, i in roles if i is not None}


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
    if not model["merges"] and not whole_words:  # each byte is a token, however the text is split
        patterns = (reading.GPT2,)
    known = reading.PRE_TOKENIZERS
    names = [n for n, k in known.items() if (k.patterns, k.whole_words) == (patterns, whole_words)]
    if not names:
        raise CheckpointError(
            f"boostr knows no name in llama.cpp for its pre-tokenizer, {list(patterns)!r:.300} "
            f"with ignore_merges={whole_words}"
        )
    name = min(names, key=lambda name: known[name].nfc != bool(normalizers))
    if normalizers and not known[name].nfc:
        notes.append("GGUF cannot say that this tokenizer first normalises text to NFC")
    merges = [" ".join(pair) for pair in model["merges"]] or [""]  # GGUF has no empty lists
    return {"model": "gpt2", "pre": name, "merges": merges}


def _patterns(step: Part) -> list[str]:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return [reading.GPT2] if step["use_regex"] else []
        case {"type": "Digits", "individual_digits": True}:
            return [reading.DIGIT]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}:
            return [pattern]
        # These patterns leave no text unmatched, so keeping only the matches removes nothing.
        case {"pattern": {"Regex": pattern}, "behavior": "Removed", "invert": True} if (
            pattern.endswith(r"|\s+")
        ):
            return [pattern]
    raise CheckpointError(f"llama.cpp lacks its pre-tokenizer, {json.dumps(step):.300}")


def _sentencepiece(tokenizer: Any, whole: Part, tokens: list[str], types: list[int]) -> Metadata:
    """Return SentencePiece's keys, and mark the byte and unknown tokens in `types`."""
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
            raise CheckpointError("its tokenizer adds several tokens at one end of a text")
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
    """Compare two tokenizers on sample texts, since GGUF's scores cannot express every setting."""
    pieces = [t for t, kind in zip(tokens, types, strict=True) if kind == TokenType.NORMAL]
    words = "".join(pieces[:: len(pieces) // 4096 + 1]).replace(SPACE, " ")
    probes = {
        "some ordinary text": _PROBE + words,
        "text that starts with a space": " a",
        "text after a special token": f"a{ours.eos_token or ''}a",
    }
    differing = [k for k, t in probes.items() if encode_text(ours, t) != encode_text(theirs, t)]
    note = f"the file's SentencePiece tokenizer gives other tokens for {' and '.join(differing)}"
    return [note] if differing else []


def _steps(part: Part | None) -> list[Part]:
    """Flatten a normalizer or a pre-tokenizer into a list of its steps."""
    if part is None or part["type"] != "Sequence":
        return [part] if part else []
    inner = part.get("normalizers") or part.get("pretokenizers") or []
    return [step for each in inner for step in _steps(each)]
