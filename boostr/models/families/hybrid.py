"""The Mamba2 settings that bamba, granitemoehybrid and falcon_h1 share."""

import math
from typing import Any

from boostr.models.families.common import LlamaStyleConfig
from boostr.models.layers import Mamba2Mixer
from boostr.models.reader import Reader


def check_mamba(keys: Reader, key: str, groups: int, heads: int, limit: tuple[float, ...]) -> None:
    """Check the number of groups, which was read from `key`, and the limits on the time step."""
    keys.require(heads % groups == 0, key, f"a divisor of the {heads} heads, which {groups} is not")
    keys.require(limit[0] <= limit[1], "time_step_limit", "[low, high]")


class HybridConfig(LlamaStyleConfig):
    attention_bias: bool = False
    mamba_n_heads: int = 128
    mamba_expand: int = 2
    mamba_n_groups: int = 1
    mamba_d_state: int = 256
    mamba_d_conv: int = 4
    mamba_chunk_size: int = 256
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False
    time_step_limit: tuple[float, float] = (0.0, math.inf)

    @property
    def mamba_width(self) -> int:
        return self.mamba_expand * self.hidden_size

    def _check(self, keys: Reader) -> None:
        super()._check(keys)
        heads, width = self.mamba_n_heads, self.mamba_width
        keys.require(width % heads == 0, "mamba_n_heads", f"a divisor of the {width} channels")
        fits = keys.values.get("mamba_d_head") in (None, "auto", width // heads)
        keys.require(fits, "mamba_d_head", f"the mixer's channels per head, {width // heads}")
        check_mamba(keys, "mamba_n_groups", self.mamba_n_groups, heads, self.time_step_limit)

    def mamba(self, kind: type[Mamba2Mixer] = Mamba2Mixer, **options: Any) -> Mamba2Mixer:
        return kind(
            self.hidden_size,
            self.mamba_n_heads,
            self.mamba_width // self.mamba_n_heads,
            groups=self.mamba_n_groups,
            state_size=self.mamba_d_state,
            taps=self.mamba_d_conv,
            chunk_size=self.mamba_chunk_size,
            bias=self.mamba_proj_bias,
            conv_bias=self.mamba_conv_bias,
            eps=self.rms_norm_eps,
            dt_limit=self.time_step_limit,
            **options,
        )
