"""Rotary position embeddings, with every scaling. B batch, S tokens, D head width."""

import math

import torch
from torch import Tensor, nn

from boostr import ops
from boostr.models.layers.rope_config import RopeConfig
from boostr.models.step import Step


class Rope(nn.Module):
    """Angles are computed for the positions at hand, so there is no table to outgrow."""

    def __init__(self, config: RopeConfig) -> None:
        super().__init__()
        self.config = config
        # Plain attributes: `.to(bfloat16)` would cast a buffer, and merge nearby positions.
        with torch.device("cpu"):
            self._exponents = torch.arange(0, config.head_dim, 2).float() / config.head_dim
            self._frequencies = _frequencies(config, config.rope_theta**self._exponents)

    def extra_repr(self) -> str:
        return f"{self.config.rope_type}, theta={self.config.rope_theta:g}"

    def forward(self, q: Tensor, k: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        """Turn queries and keys [B, heads, S, D or more] in their first D channels."""
        cos, sin = step.once(self, lambda: self.cos_sin(step.positions, step.extents))
        width = self.config.head_dim

        def turned(x: Tensor) -> Tensor:
            if x.shape[-1] <= width:
                return ops.apply_rope(x, cos, sin, positions=step.tokens)
            front = ops.apply_rope(x[..., :width], cos, sin, positions=step.tokens)
            return torch.cat([front, x[..., width:]], -1)

        return turned(q), turned(k)

    def cos_sin(self, positions: Tensor, extents: Tensor) -> tuple[Tensor, Tensor]:
        """Each [B * S, D/2] in fp32, for positions [B, S] in sequences of length `extents`."""
        angles = (positions.float()[..., None] * self._frequencies_at(extents)).flatten(0, 1)
        scale = self.config.attention_factor
        return (
            (angles.cos(), angles.sin())
            if scale == 1
            else (angles.cos() * scale, angles.sin() * scale)
        )

    def regime(self, length: int) -> int:
        """The same for two lengths of sequence only if their tokens turn alike."""
        config = self.config
        if config.rope_type == "longrope":
            return length > config.original_max_position_embeddings
        return max(length, config.max_position_embeddings) if config.rope_type == "dynamic" else 0

    def _frequencies_at(self, extents: Tensor) -> Tensor:
        """Arithmetic rather than branches, so that a replayed step can cross a threshold."""
        config, frequencies = self.config, self._frequencies.to(extents.device)
        if config.rope_type == "longrope":
            long = (extents.float()[..., None] - config.original_max_position_embeddings).clamp(
                0, 1
            )
            return frequencies[0] * (1 - long) + frequencies[1] * long
        if config.rope_type == "dynamic":
            trained, width = config.max_position_embeddings, config.head_dim
            beyond = (extents.float()[..., None] - trained).clamp(min=0)
            theta = config.rope_theta * (config.factor * beyond / trained + 1) ** (
                width / (width - 2)
            )
            return 1 / theta ** self._exponents.to(extents.device)
        return frequencies


def divisors_of(config: RopeConfig) -> Tensor:
    """What scaling divides each frequency by, in a short sequence. [D/2], on the CPU."""
    rope = Rope(config)
    scaled = rope._frequencies.view(-1, len(rope._exponents))[0]
    return (config.rope_theta**rope._exponents).reciprocal() / scaled


def _frequencies(config: RopeConfig, periods: Tensor) -> Tensor:
    """Radians a token [D/2], from tokens a radian. For longrope, short and long [2, D/2]."""
    plain, original = 1 / periods, config.original_max_position_embeddings
    match config.rope_type:
        case "linear":
            return plain / config.factor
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
    """The channels that turn `beta_fast` and `beta_slow` times over the original length."""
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
