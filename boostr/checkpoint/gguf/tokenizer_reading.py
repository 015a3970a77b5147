"""Builds a transformers tokenizer from GGUF metadata: byte-level BPE or SentencePiece BPE."""

import functools
import warnings
from dataclasses import dataclass
from typing import Any, Literal

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers
from tokenizers.pre_tokenizers import ByteLevel, Sequence, Split
from tokenizers.processors import TemplateProcessing

from boostr.checkpoint.files import MAX_NAME
from boostr.checkpoint.gguf.header import Metadata
from boostr.checkpoint.tokenizer import LazyTokenizer, is_failure
from boostr.errors import CheckpointError
from boostr.models.reader import Count, Reader

PREFIX, TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"
SPACE = "\u2581"
ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}  # transformers' to GGUF's
_SPECIAL = TokenType.CONTROL, TokenType.UNKNOWN
_ADDED = *_SPECIAL, TokenType.USER_DEFINED
_SENTENCEPIECE_IDS = {"unk": 0, "bos": 1, "eos": 2}
END_ROLES = "eos", "eot", "eom"
# Many files state only one end token, since llama.cpp also stops at those with these names.
_END_NAMES = frozenset(
    {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>", "<|im_end|>", "<|end|>"}
    | {"</s>", "<end_of_turn>", "<EOT>", "<\uff5cend\u2581of\u2581sentence\uff5c>"}
)

# The regexes by which byte-level BPE splits text into words. A GGUF file only gives their name.
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD, _MARKS = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_ENDINGS = "'s|'t|'re|'ve|'m|'ll|'d"

DIGIT = r"\p{N}"
GPT2 = rf"{_ENDINGS}| ?\p{{L}}+| ?\p{{N}}+|{_MARKS}|\s+(?!\S)|\s+"
_QWEN2, _LLAMA3 = (
    rf"(?i:{_ENDINGS})|{_LEAD}\p{{L}}+|{digits}|{_MARKS}[\r\n]*|{_SPACES}"
    for digits in (DIGIT, DIGIT + "{1,3}")
)
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|{DIGIT}|{_MARKS}[\r\n/]*|{_SPACES}"
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # each splits the pieces that the one before has made
    whole_words: bool = False  # a word in the vocabulary is one token, whatever the merges say
    nfc: bool = False  # the original normalises to NFC first, though llama.cpp does not
    adds_bos: bool = False  # the default, where the file does not say


# Where several names mean the same, the first is the one that is written.
PRE_TOKENIZERS = {
    name: splitter
    for names, splitter in {
        "gpt-2 phi-2": PreTokenizer((GPT2,)),
        "olmo mpt": PreTokenizer((GPT2,), nfc=True),
        "smollm starcoder refact": PreTokenizer((DIGIT, GPT2)),
        "command-r": PreTokenizer((DIGIT, GPT2), nfc=True),
        "llama-bpe llama3 llama-v3": PreTokenizer((_LLAMA3,), whole_words=True, adds_bos=True),
        "dbrx smaug-bpe": PreTokenizer((_LLAMA3,)),
        "qwen2 deepseek-r1-qwen": PreTokenizer((_QWEN2,), nfc=True),
        "stablelm2": PreTokenizer((_QWEN2,)),
        "tekken": PreTokenizer((_TEKKEN,), whole_words=True, adds_bos=True),
        "deepseek-coder": PreTokenizer(("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, DIGIT)),
    }.items()
    for name in names.split()
}


class Vocabulary:
    """The tokenizer's part of the metadata. A bad key raises CheckpointError."""

    def __init__(self, metadata: Metadata) -> None:
        own = {k.removeprefix(PREFIX): v for k, v in metadata.items() if k.startswith(PREFIX)}
        self.keys = Reader(own, PREFIX)
        self.kind = own.get("model", "none")
        self.tokens: list[str] = self.listed("tokens", str, [])
        self.types: list[int] = self.per_token("token_type", int, TokenType.NORMAL.value)

    def listed(self, key: str, kind: Any, default: list[Any] | None = None) -> list[Any]:
        items: list[Any] = self.keys.values.get(key, default)
        is_valid = isinstance(items, list) and (not items or isinstance(items[0], kind))
        self.keys.require(is_valid, key, f"a list of {'strings' if kind is str else 'numbers'}")
        return items

    def per_token(self, key: str, kind: Any, default: object) -> list[Any]:
        items = self.listed(key, kind, [default] * (count := len(self.tokens)))
        self.keys.require(len(items) == count, key, f"a list of {count}, one for each token")
        return items

    def id_of(self, role: str) -> int | None:
        key = f"{ROLES.get(role, role)}_token_id"
        default = _SENTENCEPIECE_IDS.get(role) if self.kind == "llama" else None
        number: int | None = self.keys.get(key, Count | None, default)
        # Converters write -1 or the like for a token that the model lacks.
        return None if self.tokens and (number or 0) >= len(self.tokens) else number

    def named_ends(self) -> list[int]:
        """Return the control tokens at which llama.cpp stops because of their text."""
        named = (i for i, token in enumerate(self.tokens) if token in _END_NAMES)
        return [i for i in named if self.types[i] != TokenType.NORMAL]

    def config_ids(self) -> dict[str, Any]:
        """Return the special token ids, as the keys of a config.json."""
        stated = [i for role in END_ROLES if (i := self.id_of(role)) is not None]
        ends = list(dict.fromkeys(stated + self.named_ends()))
        eos = ends[0] if len(ends) == 1 else ends or None
        return {f"{r}_token_id": self.id_of(r) for r in ("bos", "pad")} | {"eos_token_id": eos}


def lazy_tokenizer(metadata: Metadata, where: str) -> LazyTokenizer | None:
    if metadata.get(f"{PREFIX}model", "none") in ("none", "no_vocab"):
        return None
    kept = {key: value for key, value in metadata.items() if key.startswith((PREFIX, TEMPLATE))}
    return LazyTokenizer(functools.partial(read_tokenizer, kept, where))


def read_tokenizer(metadata: Metadata, where: str) -> Any:
    from transformers import PreTrainedTokenizerFast

    try:
        vocabulary = Vocabulary(metadata)
        is_bytes = vocabulary.keys.get("model", Literal["gpt2", "llama"]) == "gpt2"
        core = _byte_level(vocabulary) if is_bytes else _sentencepiece(vocabulary, where)
        rows = zip(vocabulary.tokens, vocabulary.types, strict=True)
        added = [(token, kind in _SPECIAL) for token, kind in rows if kind in _ADDED]
        core.add_tokens([AddedToken(t, special=special, normalized=False) for t, special in added])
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
    splitter = PRE_TOKENIZERS[vocabulary.keys.get("pre", Literal[tuple(PRE_TOKENIZERS)])]
    pairs = (merge.partition(" ") for merge in vocabulary.listed("merges", str) if merge)
    merges = [(left, right) for left, _, right in pairs]
    core = Tokenizer(models.BPE(_ids(vocabulary), merges, ignore_merges=splitter.whole_words))
    if splitter.nfc:
        core.normalizer = normalizers.NFC()
    splits = [Split(Regex(pattern), "isolated") for pattern in splitter.patterns]
    core.pre_tokenizer = Sequence([*splits, ByteLevel(add_prefix_space=False, use_regex=False)])
    core.decoder = decoders.ByteLevel()
    core.post_processor = _post_processor(vocabulary, splitter.adds_bos)
    return core


def _sentencepiece(vocabulary: Vocabulary, where: str) -> Any:
    ids, unknown = _ids(vocabulary), vocabulary.id_of("unk")
    fallback = {} if unknown is None else {"unk_token": vocabulary.tokens[unknown]}
    merges = _merges(vocabulary, where)
    core = Tokenizer(models.BPE(ids, merges, byte_fallback=True, fuse_unk=True, **fallback))
    spaced = int(vocabulary.keys.get("add_space_prefix", bool, True))
    lead, strip = [normalizers.Prepend(SPACE)] * spaced, [decoders.Strip(" ", 1, 0)] * spaced
    core.normalizer = normalizers.Sequence([*lead, normalizers.Replace(" ", SPACE)])
    steps = decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()
    core.decoder = decoders.Sequence([*steps, *strip])
    core.post_processor = _post_processor(vocabulary, adds_bos=True)
    return core


def _merges(vocabulary: Vocabulary, where: str) -> list[tuple[str, str]]:
    """Derive BPE merges. SentencePiece joins the two neighbours whose result scores highest."""
    all_scores = vocabulary.per_token("scores", int | float, 0)
    rows = zip(vocabulary.tokens, vocabulary.types, all_scores, strict=True)
    scores = {piece: score for piece, kind, score in rows if kind == TokenType.NORMAL}
    are_short = max(map(len, scores), default=0) <= MAX_NAME  # every split of a token is tried
    vocabulary.keys.require(are_short, "tokens", f"tokens of up to {MAX_NAME:,} characters")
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
    # Runs of spaces share a score, and on a tie the longer left part merges first.
    return sorted(merges, key=lambda pair: (-scores[pair[0] + pair[1]], -len(pair[0])))


def _ids(vocabulary: Vocabulary) -> dict[str, int]:
    """Map tokens to ids, leaving out the unused ones that pad the end of the embedding."""
    count = len(vocabulary.tokens)
    while count and vocabulary.types[count - 1] == TokenType.UNUSED:
        count -= 1
    ids = {token or f"[EMPTY_{i}]": i for i, token in enumerate(vocabulary.tokens[:count])}
    vocabulary.keys.require(0 < len(ids) == count, "tokens", "a list of tokens that all differ")
    return ids


def _post_processor(vocabulary: Vocabulary, adds_bos: bool) -> Any:
    """Return the post-processor that adds BOS and EOS to a text, as the file asks."""
    around: list[list[str]] = [[], []]
    tokens = []
    for side, role, default in zip(around, ("bos", "eos"), (adds_bos, False), strict=True):
        if vocabulary.keys.get(f"add_{role}_token", bool, default):
            number: Any = vocabulary.id_of(role)
            vocabulary.keys.require(number is not None, f"{role}_token_id", "the id of a token")
            side.append(role)  # a token's own text may not be a valid name
            tokens.append({"id": role, "ids": [number], "tokens": [vocabulary.tokens[number]]})
    first, second = ([*around[0], text, *around[1]] for text in ("$A", "$B"))
    return TemplateProcessing(single=first, pair=first + second, special_tokens=tokens)


def _named_tokens(vocabulary: Vocabulary) -> dict[str, str]:
    """Return `bos_token` and the like, except a placeholder such as a comma: it is not special."""
    named = {}
    for role in ROLES:
        if (number := vocabulary.id_of(role)) is not None:
            token, kind = vocabulary.tokens[number], vocabulary.types[number]
            is_tag = token[:1] + token[-1:] in ("<>", "[]") and kind == TokenType.NORMAL
            if is_tag or kind in _ADDED:
                named[f"{role}_token"] = token
    return named


def _templates(metadata: Metadata) -> str | dict[str, str] | None:
    keys = Reader(metadata)
    found = {
        key[len(TEMPLATE) + 1 :] or "default": keys.get(key, str)
        for key in metadata
        if f"{key}.".startswith(f"{TEMPLATE}.")
    }
    return found if found.keys() - {"default"} else found.get("default")
