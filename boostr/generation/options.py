"""Generation options: the caller's, checked, over the checkpoint's defaults."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from torch import Tensor

from boostr.errors import CheckpointError
from boostr.generation.schema import Schema
from boostr.generation.stopping import EndTokens, spelled_tokens
from boostr.keywords import refuse_unknown
from boostr.models import Cache, Decoder
from boostr.models.decoder import unwrapped
from boostr.models.generation_config import FOLLOWED, UNIMPLEMENTED

LogitsProcessor = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Options:
    max_new_tokens: int = 256
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    stop_tokens: tuple[int, ...] = ()
    ignore_eos: bool = False
    logprobs: bool = False
    logits_processor: tuple[LogitsProcessor, ...] = ()
    json_schema: Schema | None = None
    chat: bool | None = None
    template_args: Mapping[str, Any] = field(default_factory=dict)
    cache: Cache | None = None
    batch_size: int = 8
    keep_going: bool = False
    # `resolve` works these out.
    end_tokens: EndTokens = field(default_factory=EndTokens)  # the caller's and the checkpoint's
    stop_specials: Mapping[int, str] = field(default_factory=dict)  # the tokens that `stop` spells


def resolve(model: Decoder, given: Mapping[str, Any], *, batch: bool = False) -> Options:
    """An option that is None counts as unset."""
    unwrapped(model)  # refuses any other kind of model
    others = ("cache",) if batch else ("batch_size", "keep_going")
    refuse_unknown("generation", given, [name for name in _RULES if name not in others])
    values = {name: checked(name, value) for name, value in given.items() if value is not None}
    if "json_schema" in values and values.setdefault("stop", ()):
        raise ValueError("stop cannot be used with json_schema, whose value it might cut short")

    stored = {key: value for key, value in model.generation_config.items() if value is not None}
    samples = bool(values.keys() & {"temperature", "top_k", "top_p", "min_p"})
    for key, idle in UNIMPLEMENTED.items():
        if stored.get(key, idle) != idle:
            raise CheckpointError(
                f"generation_config.json sets {key} to {stored[key]!r:.100}, which boostr does not "
                "implement; remove the key from that file, or from model.generation_config"
            )
    try:
        samples |= _checked_by(_FLAG, stored.get("do_sample", False), "do_sample")
        for key, name in FOLLOWED.items():
            if key in stored and name not in values:
                values[name] = checked(name, stored[key], key)
            elif key in stored and name == "stop" and values[name]:  # an empty list clears them
                values[name] += checked(name, stored[key], key)
        ends = checked(
            "stop_tokens", stored.get("eos_token_id", model.metadata.config_eos_ids), "eos_token_id"
        )
    except ValueError as error:
        raise CheckpointError(f"generation_config.json: {error}") from None
    asked = values.get("stop_tokens", ())
    if outside := [token for token in asked if token >= model.num_embeddings]:
        raise ValueError(
            f"stop_tokens has {outside[0]}, outside the vocabulary of {model.num_embeddings}"
        )
    values["end_tokens"] = EndTokens(asked)
    if not values.get("ignore_eos"):
        values["end_tokens"] = EndTokens((*asked, *ends), model, values.get("template_args"))
    if values.get("stop"):
        values["stop_specials"] = spelled_tokens(model.tokenizer, values["stop"])
    if "json_schema" in values:
        values["json_schema"] = schema = Schema(
            values["json_schema"], model.tokenizer, model.num_embeddings, values["end_tokens"].all
        )
        if ordinary := set(asked).difference(schema.ends):
            raise ValueError(
                f"with json_schema, stop_tokens must be special tokens; {min(ordinary)} is "
                "ordinary text, which the value may need"
            )
        values["end_tokens"] = EndTokens(schema.ends)
    return Options(**values if samples else values | {"temperature": 0.0})


@dataclass(frozen=True)
class _Rule:
    expected: str
    holds: Callable[[Any], bool]
    convert: Callable[[Any], Any] = lambda value: value
    many: bool = False  # takes one such value, or a list of them


def checked(name: str, value: Any, shown: str | None = None) -> Any:
    return _checked_by(_RULES[name], value, shown or name)


def _checked_by(rule: _Rule, value: Any, name: str) -> Any:
    value = value.tolist() if rule.many and hasattr(value, "tolist") else value
    listed = (
        rule.many and isinstance(value, Sequence | set | frozenset) and not isinstance(value, str)
    )
    items = list(value) if listed else [value]
    if not all(map(rule.holds, items)):
        raise ValueError(f"{name} must be {rule.expected}, not {value!r:.100}")
    return tuple(map(rule.convert, items)) if rule.many else rule.convert(value)


def _integer(expected: str, least: float, many: bool = False) -> _Rule:
    def holds(value: Any) -> bool:
        return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least

    return _Rule(expected, holds, int, many)


def _number(expected: str, within: Callable[[float], bool]) -> _Rule:
    def holds(value: Any) -> bool:
        try:
            return isinstance(value, Real) and not isinstance(value, bool) and within(float(value))
        except OverflowError:  # an integer past any float
            return False

    return _Rule(expected, holds, float)


_FLAG = _Rule("True or False", lambda value: value in (True, False), bool)
_SHARE = _number("a number from 0 to 1", lambda value: 0 <= value <= 1)

_RULES = {
    "max_new_tokens": _integer("an integer, 0 or more", 0),
    "temperature": _number("a finite number, 0 or more", lambda value: 0 <= value < math.inf),
    "top_k": _integer("an integer, 0 (no limit) or more", 0),
    "top_p": _SHARE,
    "min_p": _SHARE,
    "repetition_penalty": _number("a finite number above 0", lambda value: 0 < value < math.inf),
    "seed": _integer("an integer", -math.inf),
    "stop": _Rule(
        "strings, none of them empty", lambda s: isinstance(s, str) and s != "", many=True
    ),
    "stop_tokens": _integer("token ids", 0, many=True),
    "ignore_eos": _FLAG,
    "logprobs": _FLAG,
    "logits_processor": _Rule("functions of (input_ids, scores)", callable, many=True),
    "json_schema": _Rule(
        "a dict, JSON text or a pydantic model",
        lambda value: isinstance(value, dict | str) or hasattr(value, "model_json_schema"),
        lambda value: value if isinstance(value, dict | str) else value.model_json_schema(),
    ),
    "chat": _FLAG,
    "template_args": _Rule("a dict", lambda value: isinstance(value, Mapping), dict),
    "cache": _Rule("a cache from model.new_cache", lambda value: isinstance(value, Cache)),
    "batch_size": _integer("an integer, 1 or more", 1),
    "keep_going": _FLAG,
}
