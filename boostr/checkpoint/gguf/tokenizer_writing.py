"""Converts a tokenizer to GGUF metadata from which llama.cpp gets the same tokens."""

import json
import re
from typing import Any

from gguf import TokenType
from tokenizers import Tokenizer

from boostr.checkpoint.gguf import tokenizer_reading as reading
from boostr.checkpoint.gguf.header import Metadata
from boostr.checkpoint.gguf.pre_tokenizers import DIGIT, DIGITS, GPT2, PRE_TOKENIZERS
from boostr.checkpoint.gguf.tokenizer_reading import PREFIX, ROLES, SPACE, TEMPLATE
from boostr.data.added_tokens import OWN_TOKENS, own_tokens
from boostr.data.encoding import encode_text
from boostr.data.end_tokens import listed_ends
from boostr.errors import CheckpointError

Part = dict[str, Any]  # an object in a tokenizer.json

_BYTES = frozenset(f"<0x{byte:02X}>" for byte in range(256))
_BLANK = {"String": " "}
_PROBE = "It's 1,024 o'clock:\n\n\tCAF\u00c9  \ufb01ne   e\u0301 \u4e2d\u6587 \U0001f600 "
_PROBE += "WE'LL see camelCase/paths/\n  (x+=1234567)?!\r\n"
# llama.cpp's converter gives these families a pre-tokenizer even if their own has other rules.
_PRE_OF_FAMILY = {"falcon_h1": "falcon-h1"}


def tokenizer_metadata(tokenizer: Any, size: int, notes: list[str], family: str = "") -> Metadata:
    """Describe a tokenizer for `size` embeddings. Any loss of fidelity is appended to `notes`."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise CheckpointError(f"its tokenizer, a {type(tokenizer).__name__}, has no tokenizer.json")
    whole = json.loads(tokenizer.backend_tokenizer.to_str())
    model = whole["model"]
    affixed = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    if model["type"] != "BPE" or affixed:
        raise CheckpointError(f"its tokenizer is a kind of {model['type']} that GGUF cannot hold")
    tokens, types = _tokens(whole, size, notes)
    own = {"tokens": tokens, "token_type": types, **_special_ids(tokenizer)}
    if added := own_tokens(tokenizer):
        own[OWN_TOKENS] = added
    if is_bytes := any(step["type"] == "ByteLevel" for step in _steps(whole["pre_tokenizer"])):
        own |= _byte_level(whole, notes, family)
    else:
        own |= _sentencepiece(tokenizer, whole, tokens, types)
        if family.startswith("gemma4") and own["add_bos_token"] and not own["add_space_prefix"]:
            own |= {"model": "gemma4", "pre": "gemma4", "merges": _merges(model)}
    metadata = {PREFIX + key: value for key, value in own.items()} | _templates(tokenizer)
    metadata |= _stripping(whole, metadata, notes)
    if not is_bytes:
        reread = reading.read_light(metadata, "the new file")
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


def _tokens(whole: Part, size: int, notes: list[str]) -> tuple[list[str], list[int]]:
    found = {i: (token, TokenType.NORMAL) for token, i in whole["model"]["vocab"].items()}
    for added in whole["added_tokens"]:
        number, token = added["id"], added["content"]
        if number >= size and added["special"] and number not in found:  # Gemma 3's image token
            notes.append(f"the model has no embedding for {token!r}, so that token is left out")
        elif added["special"]:
            found[number] = token, TokenType.CONTROL
        # Gemma's runs of spaces stay ordinary, or llama.cpp would not print them as spaces.
        elif token.strip(SPACE) or number not in found:
            found[number] = token, TokenType.USER_DEFINED
    if max(found) >= size:
        raise CheckpointError(f"its tokenizer has {max(found) + 1} tokens, and the model {size}")
    rows = [found.get(i) or (f"[PAD{i}]", TokenType.UNUSED) for i in range(size)]
    if len(dict(rows)) < size:
        raise CheckpointError("its tokenizer has a token under two ids, which llama.cpp refuses")
    return [token for token, _ in rows], [kind.value for _, kind in rows]


def _stripping(whole: Part, metadata: Metadata, notes: list[str]) -> Metadata:
    """Name the model Phi3 if its tokens strip spaces as llama.cpp then makes them do."""
    added, named = whole["added_tokens"], {reading.NAME: reading.PHI3}
    stripping = {token["content"] for token in added if token["rstrip"]}
    as_phi3 = reading.Vocabulary(metadata | named).added_tokens()
    # llama.cpp fails on a file of that name that lacks one of Phi-3's tokens.
    is_complete = {"</s>", *reading.PHI3_UNSTRIPPED} <= {token.content for token in as_phi3}
    is_phi3 = is_complete and {t.content for t in as_phi3 if t.rstrip} == stripping != set()
    if any(t["lstrip"] or t["single_word"] or (t["rstrip"] and not is_phi3) for t in added):
        notes.append("GGUF cannot say that an added token strips spaces or stands only as a word")
    return named if is_phi3 else {}


def _merges(model: Part) -> list[str]:
    return [" ".join(pair) for pair in model["merges"]] or [""]  # GGUF has no empty lists


def _byte_level(whole: Part, notes: list[str], family: str) -> Metadata:
    model, normalizers = whole["model"], [step["type"] for step in _steps(whole["normalizer"])]
    if other := set(normalizers) - {"NFC"}:
        raise CheckpointError(f"its tokenizer has the normalizer {other.pop()}; llama.cpp has none")
    patterns, whole_words = _patterns(whole["pre_tokenizer"]), bool(model.get("ignore_merges"))
    if not model["merges"] and not whole_words:  # each byte is a token, however the text is split
        patterns = (GPT2,)
    known = PRE_TOKENIZERS
    names = sorted(known, key=lambda name: known[name].nfc != bool(normalizers))
    names.sort(key=lambda name: known[name].whole_words != whole_words)
    if (name := next((name for name in names if known[name].patterns == patterns), None)) is None:
        name = _stand_in(whole, names, notes, family)
    elif known[name].whole_words != whole_words and (count := _unmerged_words(whole)):
        notes.append(
            f"llama.cpp's {name} lacks this tokenizer's ignore_merges={whole_words}, which changes "
            f"how {count:,} of its tokens are encoded"
        )
    if normalizers and not known[name].nfc:
        notes.append("GGUF cannot say that this tokenizer first normalises text to NFC")
    return {"model": "gpt2", "pre": name, "merges": _merges(model)}


def _patterns(pre_tokenizer: Part) -> tuple[str, ...] | None:
    """Return the regexes that a pre-tokenizer applies in turn, or None if it does anything else."""
    *splits, last = _steps(pre_tokenizer)
    patterns = []
    for step in splits:
        match step:
            case {"type": "Digits"}:
                patterns.append(DIGIT if step["individual_digits"] else DIGITS)
            case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}:
                patterns.append(pattern)
            # These patterns leave no text unmatched, so keeping only the matches removes nothing.
            case {"pattern": {"Regex": pattern}, "behavior": "Removed", "invert": True} if (
                pattern.endswith(r"|\s+")
            ):
                patterns.append(pattern)
            case _:
                return None
    if last["type"] != "ByteLevel" or last["add_prefix_space"]:
        return None
    escaped = (pattern.replace("\r", r"\r").replace("\n", r"\n") for pattern in patterns)
    return *escaped, *[GPT2] * last["use_regex"]


def _unmerged_words(whole: Part) -> int:
    """Count the words in the vocabulary that the merges do not join into one token."""
    core = Tokenizer.from_str(json.dumps(whole))
    core.model.ignore_merges = False
    words = whole["model"]["vocab"].keys() - {token["content"] for token in whole["added_tokens"]}
    texts = (core.decoder.decode([word]) for word in words if len(core.model.tokenize(word)) > 1)
    return sum(len(core.pre_tokenizer.pre_tokenize_str(text)) == 1 for text in texts)


def _stand_in(whole: Part, names: list[str], notes: list[str], family: str) -> str:
    """Find a pre-tokenizer with other rules that gives the same tokens on sample text."""
    core = Tokenizer.from_str(json.dumps(whole))
    # Every token is sampled, since two rules differ only where one of them splits a token.
    ids = sorted(whole["model"]["vocab"].values())
    texts = [_PROBE, *(core.decode(ids[at : at + 256]) for at in range(0, len(ids), 256))]
    wanted = [core.encode(text).ids for text in texts]
    for name in names:
        core.pre_tokenizer = PRE_TOKENIZERS[name].build()
        core.model.ignore_merges = PRE_TOKENIZERS[name].whole_words
        if all(core.encode(text).ids == own for text, own in zip(texts, wanted, strict=True)):
            notes.append(
                f"llama.cpp lacks the tokenizer's own pre-tokenizer, so the file names {name}, "
                "which gave the same tokens on sample text"
            )
            return name
    if family not in _PRE_OF_FAMILY:
        raise CheckpointError(
            "boostr knows no name in llama.cpp for its pre-tokenizer, "
            f"{json.dumps(whole['pre_tokenizer']):.500}"
        )
    notes.append(f"llama.cpp's {_PRE_OF_FAMILY[family]} splits some text unlike this tokenizer")
    return _PRE_OF_FAMILY[family]


def _sentencepiece(tokenizer: Any, whole: Part, tokens: list[str], types: list[int]) -> Metadata:
    """Return SentencePiece's keys, and mark the byte and unknown tokens in `types`."""
    normalizers, splits = _steps(whole["normalizer"]), _steps(whole["pre_tokenizer"])
    if any(step.get("pattern") == _BLANK for step in normalizers):
        # Gemma's splits at spaces, of which its normalizer has left none.
        splits = [step for step in splits if step.get("pattern") != _BLANK]
    for step in *normalizers, *splits:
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
