"""A transformers tokenizer from a file's metadata: byte-level BPE, or SentencePiece's BPE."""

import functools
import warnings
from typing import Any

from gguf import TokenType

from boostr.checkpoint.files import MAX_NAME
from boostr.checkpoint.gguf.header import Metadata
from boostr.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS
from boostr.checkpoint.tokenizer import LazyTokenizer, is_failure
from boostr.errors import CheckpointError
from boostr.models.reader import Reader

PREFIX, TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"
SPACE = "\u2581"
ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}  # with GGUF's words
_SPECIAL = TokenType.CONTROL, TokenType.UNKNOWN
_SENTENCEPIECE_IDS = {"unk": 0, "bos": 1, "eos": 2}


class Vocabulary:
    """The tokenizer's keys, checked. Raises CheckpointError."""

    def __init__(self, metadata: Metadata) -> None:
        own = {k.removeprefix(PREFIX): v for k, v in metadata.items() if k.startswith(PREFIX)}
        self.keys = Reader(own, PREFIX)
        self.kind = own.get("model", "none")
        self.tokens: list[str] = self.listed("tokens", str, [])
        self.types: list[int] = self.for_each("token_type", int, TokenType.NORMAL.value)

    def listed(self, key: str, kind: Any, default: list[Any] | None = None) -> list[Any]:
        items = self.keys.values.get(key, default)
        if not isinstance(items, list) or (items and not isinstance(items[0], kind)):
            raise self.keys.refuse(key, "a list of strings" if kind is str else "a list of numbers")
        return items

    def for_each(self, key: str, kind: Any, default: object) -> list[Any]:
        if len(items := self.listed(key, kind, [default] * len(self.tokens))) != len(self.tokens):
            raise self.keys.refuse(
                key, f"a list with an entry for each of {len(self.tokens)} tokens"
            )
        return items

    def id_of(self, role: str) -> int | None:
        key = f"{ROLES.get(role, role)}_token_id"
        default = _SENTENCEPIECE_IDS.get(role) if self.kind == "llama" else None
        if (number := self.keys.values.get(key, default)) is None:
            return None
        number = self.keys.size(key, number, least=0)
        # Converters write -1 or the like for a token that the model lacks.
        return None if self.tokens and number >= len(self.tokens) else number


def deferred_tokenizer(metadata: Metadata, where: str) -> LazyTokenizer | None:
    if metadata.get(f"{PREFIX}model", "none") in ("none", "no_vocab"):
        return None
    kept = {key: value for key, value in metadata.items() if key.startswith((PREFIX, TEMPLATE))}
    return LazyTokenizer(functools.partial(read_tokenizer, kept, where))


def read_tokenizer(metadata: Metadata, where: str) -> Any:
    from transformers import PreTrainedTokenizerFast

    try:
        vocabulary = Vocabulary(metadata)
        is_bytes = vocabulary.keys.choice("model", "", ("gpt2", "llama")) == "gpt2"
        core = _byte_level(vocabulary) if is_bytes else _sentencepiece(vocabulary, where)
        _add_tokens(core, vocabulary)
        return PreTrainedTokenizerFast(
            tokenizer_object=core,
            chat_template=_templates(metadata),
            clean_up_tokenization_spaces=False,
            **_named_tokens(vocabulary),
        )
    except BaseException as error:
        if not is_failure(error):
            raise
        raise CheckpointError(
            f"cannot load the tokenizer in {where}: {error!s:.500}. Name the original model with "
            "tokenizer= (--tokenizer)"
        ) from error


def _byte_level(vocabulary: Vocabulary) -> Any:
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers
    from tokenizers.pre_tokenizers import ByteLevel, Sequence, Split

    way = PRE_TOKENIZERS[vocabulary.keys.choice("pre", "", PRE_TOKENIZERS)]
    pairs = (merge.partition(" ") for merge in vocabulary.listed("merges", str) if merge)
    merges = [(left, right) for left, _, right in pairs]
    core = Tokenizer(models.BPE(_ids(vocabulary), merges, ignore_merges=way.whole_words))
    if way.nfc:
        core.normalizer = normalizers.NFC()
    cuts = [Split(Regex(pattern), "isolated") for pattern in way.patterns]
    core.pre_tokenizer = Sequence([*cuts, ByteLevel(add_prefix_space=False, use_regex=False)])
    core.decoder = decoders.ByteLevel()
    core.post_processor = _affixes(vocabulary, way.adds_bos)
    return core


def _sentencepiece(vocabulary: Vocabulary, where: str) -> Any:
    from tokenizers import Tokenizer, decoders, models, normalizers

    ids, unknown = _ids(vocabulary), vocabulary.id_of("unk")
    fallback = {} if unknown is None else {"unk_token": vocabulary.tokens[unknown]}
    merges = _merges(vocabulary, where)
    core = Tokenizer(models.BPE(ids, merges, byte_fallback=True, fuse_unk=True, **fallback))
    spaced = int(vocabulary.keys.flag("add_space_prefix", True))
    lead, strip = [normalizers.Prepend(SPACE)] * spaced, [decoders.Strip(" ", 1, 0)] * spaced
    core.normalizer = normalizers.Sequence([*lead, normalizers.Replace(" ", SPACE)])
    steps = decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()
    core.decoder = decoders.Sequence([*steps, *strip])
    core.post_processor = _affixes(vocabulary, adds_bos=True)
    return core


def _merges(vocabulary: Vocabulary, where: str) -> list[tuple[str, str]]:
    """SentencePiece joins whichever two neighbours make the piece with the best score."""
    rows = zip(
        vocabulary.tokens,
        vocabulary.types,
        vocabulary.for_each("scores", int | float, 0),
        strict=True,
    )
    scores = {piece: score for piece, kind, score in rows if kind == TokenType.NORMAL}
    if max(map(len, scores), default=0) > MAX_NAME:  # each cut of each is tried
        raise vocabulary.keys.refuse("tokens", f"a list of tokens of up to {MAX_NAME:,} characters")
    merges = [
        (piece[:cut], piece[cut:])
        for piece in scores
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
    if len({*scores.values()}) == 1 and merges:
        warnings.warn(
            f"{where} gives all its tokens one score, so they merge in the order of their ids, and "
            "not as in llama.cpp. To be sure, name the original model with tokenizer=",
            stacklevel=2,
        )
        return merges
    # Runs of spaces share a score, and then the leftmost grows first.
    return sorted(merges, key=lambda pair: (-scores[pair[0] + pair[1]], -len(pair[0])))


def _ids(vocabulary: Vocabulary) -> dict[str, int]:
    """Without the fillers for the embedding's spare rows."""
    count = len(vocabulary.tokens)
    while count and vocabulary.types[count - 1] == TokenType.UNUSED:
        count -= 1
    ids = {token or f"[EMPTY_{i}]": i for i, token in enumerate(vocabulary.tokens[:count])}
    if not ids or len(ids) < count:
        raise vocabulary.keys.refuse("tokens", "a list of tokens that all differ")
    return ids


def _add_tokens(core: Any, vocabulary: Vocabulary) -> None:
    from tokenizers import AddedToken

    core.add_tokens(
        [
            AddedToken(token, special=kind in _SPECIAL, normalized=False)
            for token, kind in zip(vocabulary.tokens, vocabulary.types, strict=True)
            if kind in (*_SPECIAL, TokenType.USER_DEFINED)
        ]
    )


def _affixes(vocabulary: Vocabulary, adds_bos: bool) -> Any:
    from tokenizers.processors import TemplateProcessing

    around: list[list[str]] = [[], []]
    tokens = []
    for side, role, default in zip(around, ("bos", "eos"), (adds_bos, False), strict=True):
        if vocabulary.keys.flag(f"add_{role}_token", default):
            if (number := vocabulary.id_of(role)) is None:
                raise vocabulary.keys.refuse(f"{role}_token_id", "the id of the token to add")
            side.append(role)  # a token's own text may not be a valid name
            tokens.append({"id": role, "ids": [number], "tokens": [vocabulary.tokens[number]]})
    first, second = ([*around[0], text, *around[1]] for text in ("$A", "$B"))
    return TemplateProcessing(single=first, pair=first + second, special_tokens=tokens)


def _named_tokens(vocabulary: Vocabulary) -> dict[str, str]:
    """Naming a token makes it special, which a placeholder such as a comma must not become."""
    named = {}
    for role in ROLES:
        if (number := vocabulary.id_of(role)) is not None:
            token, kind = vocabulary.tokens[number], vocabulary.types[number]
            is_tag = token[:1] + token[-1:] in ("<>", "[]") and kind == TokenType.NORMAL
            if is_tag or kind in (*_SPECIAL, TokenType.USER_DEFINED):
                named[f"{role}_token"] = token
    return named


def _templates(metadata: Metadata) -> str | dict[str, str] | None:
    keys = Reader(metadata)
    found = {
        key[len(TEMPLATE) + 1 :] or "default": keys.typed(key, str, None)
        for key in metadata
        if f"{key}.".startswith(f"{TEMPLATE}.")
    }
    return found if found.keys() - {"default"} else found.get("default")
