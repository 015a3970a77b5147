"""Builds a transformers tokenizer from GGUF metadata: byte-level BPE or SentencePiece BPE."""

import contextlib
import functools
import re
import warnings
from collections.abc import Collection, Iterator
from typing import Any, Literal

from gguf import TokenType
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers
from tokenizers.processors import TemplateProcessing

from boostr.checkpoint.files import MAX_NAME
from boostr.checkpoint.gguf.header import Metadata
from boostr.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS
from boostr.checkpoint.light_tokenizer import LightTokenizer
from boostr.checkpoint.tokenizer import LazyTokenizer, is_failure
from boostr.data.added_tokens import OWN_TOKENS
from boostr.errors import CheckpointError
from boostr.models.reader import Count, Reader

PREFIX, TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"
SPACE = "\u2581"
ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}  # transformers' to GGUF's
_SPECIAL = TokenType.CONTROL, TokenType.UNKNOWN
_ADDED = *_SPECIAL, TokenType.USER_DEFINED
_SENTENCEPIECE_IDS = {"unk": 0, "bos": 1, "eos": 2}
END_ROLES = "eos", "eot", "eom"
NAME, PHI3 = "general.name", "Phi3"
# Many files state only one end token, since llama.cpp also stops at those with these names.
_END_NAMES = frozenset(
    {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>", "<|im_end|>", "<|end|>"}
    | {"</s>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "<\uff5cend\u2581of\u2581sentence\uff5c>"}
    | {"<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<end_of_utterance>"}
    | {"<|return|>", "<|call|>", "<|flush|>", "<|calls|>"}
    | {"<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<reponame>", "<|file_sep|>"}
)
# Some of those end nothing in a vocabulary that has certain others.
_NO_END_BESIDE = (
    ("<|end|>", {"<|return|>", "<|call|>"}),  # in Harmony it ends a message, such as the reasoning
    ("<|end|>", {"<|flush|>", "<|calls|>"}),
    ("</s>", {"<eos>"}),  # in Gemma it is an HTML tag
)
PHI3_UNSTRIPPED = "<unk>", "<s>", "<|endoftext|>"


class Vocabulary:
    """The tokenizer's part of the metadata. A bad key raises CheckpointError."""

    def __init__(self, metadata: Metadata) -> None:
        own = {k.removeprefix(PREFIX): v for k, v in metadata.items() if k.startswith(PREFIX)}
        self.keys = Reader(own, PREFIX)
        self.kind = own.get("model", "none")
        self.tokens: list[str] = self.listed("tokens", str, [])
        self.types: list[int] = self.per_token("token_type", int, TokenType.NORMAL.value)
        # GGUF cannot say that a token strips the spaces after it, so llama.cpp goes by the name.
        is_named = re.search(r"(?i)phi[- ]?3", str(metadata.get(NAME)))
        self._is_phi3 = self.kind == "llama" and bool(is_named)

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
        named = {token: i for i, token in enumerate(self.tokens) if token in _END_NAMES}
        spared = {token for token, others in _NO_END_BESIDE if others <= named.keys()}
        ends = (i for token, i in named.items() if token not in spared)
        return [i for i in ends if self.types[i] != TokenType.NORMAL]

    def added_tokens(self, named: Collection[str] = ()) -> list[Any]:
        """Return the tokens that are found in a text before it is split. `named` are special."""
        special = {*named, *(self.tokens[i] for i in self.named_ends())}
        kinds, rows = {kind.value for kind in _ADDED}, zip(self.tokens, self.types, strict=True)
        return [
            AddedToken(
                token,
                special=kind in _SPECIAL or token in special,
                normalized=False,
                rstrip=self._is_phi3 and token not in PHI3_UNSTRIPPED,
            )
            for token, kind in rows
            if kind in kinds or token in special
        ]

    def config_ids(self) -> dict[str, Any]:
        """Return the special token ids, as the keys of a config.json."""
        stated = [i for role in END_ROLES if (i := self.id_of(role)) is not None]
        ends = list(dict.fromkeys(stated + self.named_ends()))
        eos = ends[0] if len(ends) == 1 else ends or None
        return {f"{r}_token_id": self.id_of(r) for r in ("bos", "pad")} | {"eos_token_id": eos}


def lazy_tokenizer(metadata: Metadata, where: str) -> LazyTokenizer | None:
    if metadata.get(f"{PREFIX}model", "none") in ("none", "no_vocab"):
        return None
    kept = {k: value for k, value in metadata.items() if k.startswith((PREFIX, TEMPLATE, NAME))}
    full, light = (functools.partial(read, kept, where) for read in (read_tokenizer, read_light))
    return LazyTokenizer(full, light=light)


def read_tokenizer(metadata: Metadata, where: str) -> Any:
    from transformers import PreTrainedTokenizerFast

    light = read_light(metadata, where)
    with _blaming(where):
        return PreTrainedTokenizerFast(
            tokenizer_object=light.backend_tokenizer,
            chat_template=light.chat_template,
            clean_up_tokenization_spaces=False,
            **light.special_tokens_map,
            **light.init_kwargs,
        )


def read_light(metadata: Metadata, where: str) -> LightTokenizer:
    with _blaming(where):
        vocabulary = Vocabulary(metadata)
        is_bytes = vocabulary.keys.get("model", Literal["gpt2", "llama", "gemma4"]) == "gpt2"
        core = _byte_level(vocabulary) if is_bytes else _sentencepiece(vocabulary, where)
        named = _named_tokens(vocabulary)
        core.add_tokens(vocabulary.added_tokens(named.values()))
        light = LightTokenizer(core, named, _templates(metadata))
        if own := vocabulary.listed(OWN_TOKENS, str, []):
            light.init_kwargs[OWN_TOKENS] = own
        return light


@contextlib.contextmanager
def _blaming(where: str) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        if not is_failure(error):
            raise
        raise CheckpointError(
            f"cannot load the tokenizer in {where}: {error!s:.500}. Name the original model with "
            "tokenizer= (--tokenizer)"
        ) from error


def _byte_level(vocabulary: Vocabulary) -> Any:
    name = vocabulary.keys.get("pre", str)
    vocabulary.keys.require(name in PRE_TOKENIZERS, "pre", "a pre-tokenizer that boostr knows")
    splitter = PRE_TOKENIZERS[name]
    merges = _listed_merges(vocabulary)
    core = Tokenizer(models.BPE(_ids(vocabulary), merges, ignore_merges=splitter.whole_words))
    if splitter.nfc:
        core.normalizer = normalizers.NFC()
    core.pre_tokenizer = splitter.build()
    core.decoder = decoders.ByteLevel()
    core.post_processor = _post_processor(vocabulary, splitter.adds_bos)
    return core


def _sentencepiece(vocabulary: Vocabulary, where: str) -> Any:
    ids, unknown = _ids(vocabulary), vocabulary.id_of("unk")
    fallback = {} if unknown is None else {"unk_token": vocabulary.tokens[unknown]}
    by_scores = vocabulary.kind == "llama"  # Gemma 4's is the same, except that it lists its merges
    merges = _scored_merges(vocabulary, where) if by_scores else _listed_merges(vocabulary)
    core = Tokenizer(models.BPE(ids, merges, byte_fallback=True, fuse_unk=True, **fallback))
    spaced = int(vocabulary.keys.get("add_space_prefix", bool, by_scores))
    lead, strip = [normalizers.Prepend(SPACE)] * spaced, [decoders.Strip(" ", 1, 0)] * spaced
    core.normalizer = normalizers.Sequence([*lead, normalizers.Replace(" ", SPACE)])
    steps = decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()
    core.decoder = decoders.Sequence([*steps, *strip])
    core.post_processor = _post_processor(vocabulary, adds_bos=True)
    return core


def _listed_merges(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    return [merge.partition(" ")[::2] for merge in vocabulary.listed("merges", str) if merge]


def _scored_merges(vocabulary: Vocabulary, where: str) -> list[tuple[str, str]]:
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
        is_forced = (vocabulary.kind, role) == ("gemma4", "bos")  # its first files wrongly say no
        if vocabulary.keys.get(f"add_{role}_token", bool, default) or is_forced:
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
