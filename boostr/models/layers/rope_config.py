"""The RoPE settings of a config, in the spellings of transformers 4 and 5."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from boostr.models.reader import Reader
from boostr.ops.arguments import check_choice

_TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "longrope")
_TOP_LEVEL = ("rope_theta", "partial_rotary_factor")
_ORIGINAL = "original_max_position_embeddings"


@dataclass(frozen=True, kw_only=True)
class RopeConfig:
    head_dim: int  # the channels of each head that turn
    rope_type: str = "default"
    rope_theta: float = 10000.0
    max_position_embeddings: int = 2048
    original_max_position_embeddings: int = 2048
    factor: float = 1.0
    attention_factor: float = 1.0  # multiplies queries and keys alike
    low_freq_factor: float = 1.0  # llama3
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0  # yarn
    beta_slow: float = 1.0
    truncate: bool = True
    short_factor: tuple[float, ...] = ()  # longrope
    long_factor: tuple[float, ...] = ()
    source: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    def __post_init__(self) -> None:
        check_choice("rope_type", self.rope_type, _TYPES)

    @classmethod
    def read(
        cls,
        config: Reader,
        head_dim: int,
        positions: int,
        *,
        theta: float = 10000.0,
        partial: bool = False,
    ) -> "RopeConfig":
        """From a whole config. `partial` allows a `partial_rotary_factor`."""
        keys = _gathered(config)
        share = keys.number("partial_rotary_factor", 1.0)
        if share != 1 and not partial:
            raise keys.refuse("partial_rotary_factor", "1: this family turns whole heads")
        if share > 1 or not int(head_dim * share):
            raise keys.refuse("partial_rotary_factor", "a share of the head, up to 1")
        if (head_dim := int(head_dim * share)) % 2:
            raise config.refuse("head_dim", f"such that RoPE turns an even number, not {head_dim}")
        kind = keys.choice("rope_type", "default", _TYPES)
        original = keys.size(_ORIGINAL, positions)
        implied = {"default": 1.0, "yarn": positions / original, "longrope": positions / original}
        factor = keys.number("factor", implied.get(kind), positive=True)
        rope = cls(
            head_dim=head_dim,
            rope_type=kind,
            rope_theta=keys.number("rope_theta", theta, positive=True),
            max_position_embeddings=positions,
            original_max_position_embeddings=original,
            factor=1.0 if kind == "default" else factor,
            source=keys.values,
        )
        return dataclasses.replace(rope, **_scaling_fields(keys, rope))

    def written_into(self, config: dict[str, Any]) -> dict[str, Any]:
        """`config` with these settings in both spellings: transformers 4 ignores the new one."""
        values = {**self.source, "rope_type": self.rope_type, "rope_theta": self.rope_theta}
        config = {**config, "rope_parameters": values, "rope_theta": self.rope_theta}
        config.pop("rope_scaling", None)
        return config if self.rope_type == "default" else {**config, "rope_scaling": dict(values)}

    @property
    def context_length(self) -> int:
        """Scaling often reaches beyond a `max_position_embeddings` that was left as it was."""
        stretches = self.rope_type in ("linear", "dynamic", "yarn", "longrope")
        scaled = int(self.original_max_position_embeddings * self.factor) if stretches else 0
        return max(self.max_position_embeddings, scaled)


def _gathered(config: Reader) -> Reader:
    """The settings as one dict, by the precedence that transformers gives their places."""
    place = "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    nested = config.values.get(place) or {}
    if not isinstance(nested, dict) or any(isinstance(value, dict) for value in nested.values()):
        raise config.refuse(place, "one set of RoPE settings")
    values = {key: config.values[key] for key in _TOP_LEVEL if config.has(key)}
    values |= {key: value for key, value in nested.items() if value is not None}
    if "type" in values:
        values.setdefault("rope_type", values.pop("type"))
    if config.has(_ORIGINAL) and values.get("rope_type") in ("llama3", "yarn", "longrope"):
        values[_ORIGINAL] = config.values[_ORIGINAL]
    return Reader(values, f"{place}." if nested else "")


def _scaling_fields(keys: Reader, rope: RopeConfig) -> dict[str, Any]:
    growth = math.log(max(rope.factor, 1.0))
    if rope.rope_type == "dynamic" and rope.head_dim == 2:
        raise keys.refuse("rope_type", "another type when head_dim is 2")
    if rope.rope_type == "llama3":
        low, high = keys.number("low_freq_factor"), keys.number("high_freq_factor")
        if high < low:
            raise keys.refuse("high_freq_factor", "at least low_freq_factor")
        return dict(low_freq_factor=low, high_freq_factor=high)
    if rope.rope_type == "yarn":
        if rope.rope_theta == 1:
            raise keys.refuse("rope_theta", "other than 1 for yarn")
        upper, lower = keys.number("mscale", 0.0), keys.number("mscale_all_dim", 0.0)
        upper, lower = (upper, lower) if upper and lower else (1.0, 0.0)
        implied = (1 + 0.1 * upper * growth) / (1 + 0.1 * lower * growth)
        return dict(
            attention_factor=keys.number("attention_factor", implied),
            beta_fast=keys.number("beta_fast", 0.0) or 32.0,
            beta_slow=keys.number("beta_slow", 0.0) or 1.0,
            truncate=keys.flag("truncate", True),
        )
    if rope.rope_type == "longrope":
        implied = math.sqrt(1 + growth / math.log(max(rope.original_max_position_embeddings, 2)))
        fields: dict[str, Any] = {"attention_factor": keys.number("attention_factor", implied)}
        for key in "short_factor", "long_factor":
            fields[key] = keys.numbers(key, rope.head_dim // 2)
            if 0 in fields[key]:
                raise keys.refuse(key, "a list of numbers above 0")
        return fields
    return {}
