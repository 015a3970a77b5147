"""A generation config's end tokens and sampling settings, to and from metadata."""

from typing import Any

from gguf import TokenType

from boostr.checkpoint.gguf.header import Metadata
from boostr.checkpoint.gguf.tokenizer_reading import PREFIX, Vocabulary
from boostr.data.end_tokens import listed_ends
from boostr.errors import CheckpointError
from boostr.models.reader import Reader

_END_ROLES = "eos", "eot", "eom"
# Many files state only one end token, since llama.cpp also stops at those with these names.
_END_NAMES = frozenset(
    {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>", "<|im_end|>", "<|end|>"}
    | {"</s>", "<end_of_turn>", "<EOT>", "<\uff5cend\u2581of\u2581sentence\uff5c>"}
)
_PENALTY = "general.sampling.penalty_repeat"
_SAMPLING = {
    "general.sampling.temp": "temperature",
    **{f"general.sampling.{name}": name for name in ("top_k", "top_p", "min_p")},
}


def read_token_ids(vocabulary: Vocabulary) -> dict[str, Any]:
    """The keys that a config.json has too."""
    stated = [number for role in _END_ROLES if (number := vocabulary.id_of(role)) is not None]
    ends = list(dict.fromkeys(stated + _named_ends(vocabulary)))
    return {
        "bos_token_id": vocabulary.id_of("bos"),
        "eos_token_id": ends[0] if len(ends) == 1 else ends or None,
        "pad_token_id": vocabulary.id_of("pad"),
    }


def read_sampling(metadata: Metadata) -> dict[str, Any]:
    keys = Reader(metadata)
    found: dict[str, Any] = {
        name: keys.size(key, least=0) if name == "top_k" else keys.number(key)
        for key, name in _SAMPLING.items()
        if keys.has(key) and not (name == "top_k" and metadata[key] == -1)  # which means all
    }
    found = found | {"do_sample": True} if found and found.get("temperature") != 0 else {}
    return found | ({"repetition_penalty": keys.number(_PENALTY)} if keys.has(_PENALTY) else {})


def written_decoding(generation: dict[str, Any], tokenizer: Metadata) -> Metadata:
    """The keys to add to the tokenizer's. Refuses an end token that has no place."""
    given = {key: value for key, value in generation.items() if value is not None}
    vocabulary = Vocabulary(tokenizer)
    ends: list[Any] = [tokenizer.get(f"{PREFIX}eos_token_id"), *listed_ends(given)]
    first, *others = [end for end in dict.fromkeys(ends) if end is not None and end >= 0] or [None]
    named = _named_ends(vocabulary)
    others.sort(key=named.__contains__)  # those stop llama.cpp without a key
    if lost := [end for end in others[2:] if end not in named]:
        raise CheckpointError(
            f"GGUF has room for three end tokens, so {lost} would not end an answer; remove those "
            "that are not needed from eos_token_id in the generation config"
        )
    roles = zip(_END_ROLES, [first, *others], strict=False)
    metadata: Metadata = {f"{PREFIX}{role}_token_id": i for role, i in roles if i is not None}
    if given.get("do_sample"):
        given.setdefault("temperature", 1.0)
        for key, name in _SAMPLING.items():
            if name in given:
                metadata[key] = max(int(given[name]), 0) if name == "top_k" else float(given[name])
    if "repetition_penalty" in given:
        metadata[_PENALTY] = float(given["repetition_penalty"])
    return metadata


def _named_ends(vocabulary: Vocabulary) -> list[int]:
    return [
        number
        for number, token in enumerate(vocabulary.tokens)
        if token in _END_NAMES and vocabulary.types[number] != TokenType.NORMAL
    ]
