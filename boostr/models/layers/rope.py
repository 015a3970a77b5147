"""Rotary position embeddings, with their scalings. Shapes: B batch, S tokens, D head width."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self, TypeVar, get_args

import torch
from torch import Tensor, nn

from boostr import ops
from boostr.models.layers.linear import times
from boostr.models.reader import Positive, Reader
from boostr.models.step import Step
from boostr.ops.arguments import check_choice

T = TypeVar("T")
RopeType = Literal["default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional"]
_TOP_LEVEL = ("rope_theta", "partial_rotary_factor")
_ORIGINAL = "original_max_position_embeddings"


@dataclass(frozen=True, kw_only=True)
class RopeConfig:
    """The settings of a `Rope`, under the names in transformers' `rope_parameters`."""

    head_dim: int  # how many channels of each head are rotated
    rope_type: str = "default"
    rope_theta: float = 10000.0
    max_position_embeddings: int = 2048
    original_max_position_embeddings: int = 2048
    factor: float = 1.0
    attention_factor: float = 1.0  # multiplies both queries and keys
    low_freq_factor: float = 1.0  # llama3
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0  # yarn
    beta_slow: float = 1.0
    truncate: bool = True
    partial_rotary_factor: float = 1.0  # proportional: the share of frequencies that are not 0
    short_factor: tuple[float, ...] = ()  # longrope
    long_factor: tuple[float, ...] = ()
    source: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    def __post_init__(self) -> None:
        check_choice("rope_type", self.rope_type, get_args(RopeType))

    @classmethod
    def read(
        cls, config: Reader, sizes: Mapping[str, Any], *, theta: float = 1e4, partial: bool = False
    ) -> Self:
        """Read a whole config, whose `head_dim` and `max_position_embeddings` are in `sizes`.

        `theta` is the family's default, and `partial` allows a `partial_rotary_factor` below 1.
        """
        keys, key = _gather(config), "partial_rotary_factor"
        kind = keys.get("rope_type", RopeType, "default")
        share = 1.0 if kind == "proportional" else keys.get(key, float, 1.0)
        positions = sizes["max_position_embeddings"]
        width = int(sizes["head_dim"] * share)
        keys.require(share == 1 or partial, key, "1, since this family rotates whole heads")
        keys.require(share <= 1 and width, key, "at most 1, and leave some channels to rotate")
        config.require(width % 2 == 0, "head_dim", f"such that RoPE's width is even, not {width}")
        original = keys.get(_ORIGINAL, int, positions)
        implied = dict.fromkeys(("yarn", "longrope"), positions / original)
        implied |= dict.fromkeys(("default", "proportional"), 1.0)
        factor = keys.get("factor", Positive, implied.get(kind))
        rope = cls(
            head_dim=width,
            rope_type=kind,
            rope_theta=keys.get("rope_theta", Positive, theta),
            max_position_embeddings=positions,
            original_max_position_embeddings=original,
            factor=1.0 if kind == "default" else factor,
            source=keys.values,
        )
        return dataclasses.replace(rope, **_read_scaling(keys, rope))

    def to_dict(self) -> dict[str, Any]:
        return {**self.source, "rope_type": self.rope_type, "rope_theta": self.rope_theta}

    def written_into(self, config: dict[str, Any]) -> dict[str, Any]:
        """Add the settings in both spellings: older readers would silently use their defaults."""
        values = self.to_dict()
        config = {**config, "rope_parameters": values, "rope_theta": self.rope_theta}
        config.pop("rope_scaling", None)
        return config if self.rope_type == "default" else {**config, "rope_scaling": dict(values)}

    @property
    def context_length(self) -> int:
        """The scaled length, since configs often leave `max_position_embeddings` unscaled."""
        stretches = self.rope_type in ("linear", "dynamic", "yarn", "longrope")
        scaled = int(self.original_max_position_embeddings * self.factor) if stretches else 0
        return max(self.max_position_embeddings, scaled)


def _gather(config: Reader) -> Reader:
    """Merge the top-level and the nested settings, with the same precedence as transformers."""
    place = "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    nested = config.values.get(place) or {}
    is_flat = isinstance(nested, dict) and not any(isinstance(v, dict) for v in nested.values())
    config.require(is_flat, place, "one set of RoPE settings")
    values = {key: config.values[key] for key in _TOP_LEVEL if config.has(key)}
    values |= {key: value for key, value in nested.items() if value is not None}
    if "type" in values:
        values.setdefault("rope_type", values.pop("type"))
    if config.has(_ORIGINAL) and values.get("rope_type") in ("llama3", "yarn", "longrope"):
        values[_ORIGINAL] = config.values[_ORIGINAL]
    return Reader(values, f"{place}." if nested else "")


def _read_scaling(keys: Reader, rope: RopeConfig) -> dict[str, Any]:
    """Read the fields that belong to one `rope_type`."""
    growth, fields = math.log(max(rope.factor, 1.0)), {}
    if rope.rope_type == "dynamic":
        keys.require(rope.head_dim != 2, "rope_type", "another type when head_dim is 2")
    elif rope.rope_type == "proportional":
        key = "partial_rotary_factor"
        fields[key] = keys.get(key, float, 1.0)
        keys.require(fields[key] <= 1, key, "at most 1")
    elif rope.rope_type == "llama3":
        low, high = keys.get("low_freq_factor", float), keys.get("high_freq_factor", float)
        keys.require(high >= low, "high_freq_factor", "at least low_freq_factor")
        fields = {"low_freq_factor": low, "high_freq_factor": high}
    elif rope.rope_type == "yarn":
        keys.require(rope.rope_theta != 1, "rope_theta", "other than 1 for yarn")
        upper, lower = keys.get("mscale", float, 0), keys.get("mscale_all_dim", float, 0)
        upper, lower = (upper, lower) if upper and lower else (1.0, 0.0)
        implied = (1 + 0.1 * upper * growth) / (1 + 0.1 * lower * growth)
        fields["attention_factor"] = keys.get("attention_factor", float, implied)
        fields["beta_fast"] = keys.get("beta_fast", float, 0) or rope.beta_fast
        fields["beta_slow"] = keys.get("beta_slow", float, 0) or rope.beta_slow
        fields["truncate"] = keys.get("truncate", bool, True)
    elif rope.rope_type == "longrope":
        implied = math.sqrt(1 + growth / math.log(max(rope.original_max_position_embeddings, 2)))
        fields["attention_factor"] = keys.get("attention_factor", float, implied)
        for key in "short_factor", "long_factor":
            fields[key] = keys.get(key, tuple[(float,) * (rope.head_dim // 2)])  # type: ignore[misc]
            keys.require(all(fields[key]), key, "a list of numbers above 0")
    return fields


class Rope(nn.Module):
    """Rotates queries and keys by their positions. Angles are computed per pass, with no table.

    Channel j turns together with channel j + D/2 or, if `interleaved`, 2j with 2j + 1.
    """

    def __init__(self, config: RopeConfig, *, interleaved: bool = False) -> None:
        super().__init__()
        self.config, self.interleaved = config, interleaved
        # These are not buffers, since in 16 bits nearby positions would get the same angle.
        with torch.device("cpu"):
            self._exponents = torch.arange(0, config.head_dim, 2).float() / config.head_dim
            self._frequencies = _frequencies(config, config.rope_theta**self._exponents)

    def extra_repr(self) -> str:
        return f"{self.config.rope_type}, theta={self.config.rope_theta:g}"

    def forward(self, q: Tensor, k: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        return self.rotate(q, step), self.rotate(k, step)

    def rotate(self, x: Tensor, step: Step) -> Tensor:
        """Rotate the first D channels of queries or keys [B, heads, S, D or more]."""
        cos, sin = _once(step, self, lambda: self.cos_sin(step.positions, step.extents))
        apply = ops.apply_rope_interleaved if self.interleaved else ops.apply_rope
        if x.shape[-1] <= (width := self.config.head_dim):
            return apply(x, cos, sin, positions=step.tokens)
        front = apply(x[..., :width], cos, sin, positions=step.tokens)
        return torch.cat([front, x[..., width:]], -1)

    def cos_sin(self, positions: Tensor, extents: Tensor) -> tuple[Tensor, Tensor]:
        """Return fp32 cos and sin [B * S, D/2] for positions [B, S] in sequences `extents` long."""
        angles = (positions.float()[..., None] * self._frequencies_at(extents)).flatten(0, 1)
        scale = self.config.attention_factor
        return times(angles.cos(), scale), times(angles.sin(), scale)

    def regime(self, length: int) -> int:
        """Return a value that two sequence lengths share only if they use the same frequencies."""
        config = self.config
        if config.rope_type == "longrope":
            return length > config.original_max_position_embeddings
        return max(length, config.max_position_embeddings) if config.rope_type == "dynamic" else 0

    def _frequencies_at(self, extents: Tensor) -> Tensor:
        """Select by arithmetic, not by branches, so that a recorded step can cross a threshold."""
        config, frequencies = self.config, self._frequencies.to(extents.device)
        if config.rope_type == "longrope":
            beyond = extents.float()[..., None] - config.original_max_position_embeddings
            long = beyond.clamp(0, 1)
            return frequencies[0] * (1 - long) + frequencies[1] * long
        if config.rope_type == "dynamic":
            trained, width = config.max_position_embeddings, config.head_dim
            beyond = (extents.float()[..., None] - trained).clamp(min=0)
            stretch = config.factor * beyond / trained + 1
            theta = config.rope_theta * stretch ** (width / (width - 2))
            return 1 / theta ** self._exponents.to(extents.device)
        return frequencies


class QueryScalingRope(Rope):
    """A `Rope` that also scales up queries, so that attention stays sharp over long contexts.

    The factor is 1 + beta * log(1 + n), where n counts the whole original contexts before a token.
    """

    def __init__(self, config: RopeConfig, beta: float) -> None:
        super().__init__(config)
        self.beta = beta

    def forward(self, q: Tensor, k: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        def factors() -> Tensor:
            contexts = step.positions.float() / self.config.original_max_position_embeddings
            return (1 + self.beta * (1 + contexts.floor()).log())[:, None, :, None]

        q, k = super().forward(q, k, step)
        return q * _once(step, (self, "factors"), factors).to(q.dtype), k


def _once(step: Step, key: object, compute: Callable[[], T]) -> T:
    """Like `step.once`, but a layer that a user's code has given other positions gets its own."""
    positions, value = step.once(key, lambda: (step.positions, compute()))
    return value if positions is step.positions else compute()


def divisors_of(config: RopeConfig) -> Tensor:
    """Return what the scaling divides each frequency by in a short sequence, as [D/2] on CPU."""
    rope = Rope(config)
    scaled = rope._frequencies.view(-1, len(rope._exponents))[0]
    return (config.rope_theta**rope._exponents).reciprocal() / scaled


def _frequencies(config: RopeConfig, periods: Tensor) -> Tensor:
    """Return the scaled frequencies [D/2]. For longrope, the short and the long ones [2, D/2]."""
    plain, original = 1 / periods, config.original_max_position_embeddings
    match config.rope_type:
        case "linear":
            return plain / config.factor
        case "proportional":  # the slower pairs do not turn at all
            turning = int(config.partial_rotary_factor * config.head_dim // 2)
            return plain * (torch.arange(len(plain)) < turning) / config.factor
        case "longrope":
            factors = torch.tensor([config.short_factor, config.long_factor], dtype=torch.float32)
            return 1 / (factors * periods)
        case "llama3":
            low, high = config.low_freq_factor, config.high_freq_factor
            turns = original * plain / (2 * math.pi)
            kept = ((turns - low) / max(high - low, 1e-9)).clamp(0, 1)
        case "yarn":
            first, last = _yarn_ramp(config)
            kept = 1 - ((torch.arange(len(plain)).float() - first) / (last - first)).clamp(0, 1)
        case _:
            return plain
    return kept * plain + (1 - kept) * plain / config.factor


def _yarn_ramp(config: RopeConfig) -> tuple[float, float]:
    """Return the channels that rotate `beta_fast` and `beta_slow` times in the original length."""
    first, last = (
        config.head_dim
        * math.log(config.original_max_position_embeddings / (2 * math.pi * turns))
        / (2 * math.log(config.rope_theta))
        for turns in (config.beta_fast, config.beta_slow)
    )
    if config.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, config.head_dim - 1)
    return first, last + 0.001 if first == last else last
