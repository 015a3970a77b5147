"""Rotary position embeddings, with their scalings. Shapes: B batch, S tokens, D head width."""

import math

import torch
from torch import Tensor, nn

from boostr import ops
from boostr.models.layers.linear import times
from boostr.models.layers.rope_config import RopeConfig
from boostr.models.step import Step


class Rope(nn.Module):
    """Rotates queries and keys by their positions. Angles are computed per pass, with no table."""

    def __init__(self, config: RopeConfig) -> None:
        super().__init__()
        self.config = config
        # These are not buffers, since in 16 bits nearby positions would get the same angle.
        with torch.device("cpu"):
            self._exponents = torch.arange(0, config.head_dim, 2).float() / config.head_dim
            self._frequencies = _frequencies(config, config.rope_theta**self._exponents)

    def extra_repr(self) -> str:
        return f"{self.config.rope_type}, theta={self.config.rope_theta:g}"

    def forward(self, q: Tensor, k: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        """Rotate the first D channels of queries and keys [B, heads, S, D or more]."""
        cos, sin = step.once(self, lambda: self.cos_sin(step.positions, step.extents))
        width = self.config.head_dim

        def rotate(x: Tensor) -> Tensor:
            if x.shape[-1] <= width:
                return ops.apply_rope(x, cos, sin, positions=step.tokens)
            front = ops.apply_rope(x[..., :width], cos, sin, positions=step.tokens)
            return torch.cat([front, x[..., width:]], -1)

        return rotate(q), rotate(k)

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
