"""The keys for a Mamba2 mixer that bamba, granitemoehybrid and falcon_h1 share."""

import math
from typing import Any

from boostr.models.families.common import LlamaStyleConfig
from boostr.models.layers import Mamba2Mixer
from boostr.models.reader import Reader


def check_mamba(
    keys: Reader, groups_key: str, heads: int, groups: int, limit: tuple[float, float]
) -> None:
    if heads % groups:
        raise keys.refuse(groups_key, f"a divisor of the {heads} heads, which {groups} is not")
    if limit[0] > limit[1]:
        raise keys.refuse("time_step_limit", "[low, high]")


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
    def _mamba_width(self) -> int:
        return self.mamba_expand * self.hidden_size

    def _check(self, keys: Reader) -> None:
        super()._check(keys)
        heads, width = self.mamba_n_heads, self._mamba_width
        if width % heads:
            raise keys.refuse("mamba_n_heads", f"a divisor of the mixer's {width} channels")
        if keys.values.get("mamba_d_head") not in (None, "auto", width // heads):
            raise keys.refuse(
                "mamba_d_head", f"the mixer's channels over its heads, {width // heads}"
            )
        check_mamba(keys, "mamba_n_groups", heads, self.mamba_n_groups, self.time_step_limit)

    def _mamba(self, kind: type[Mamba2Mixer] = Mamba2Mixer, **options: Any) -> Mamba2Mixer:
        return kind(
            self.hidden_size,
            self.mamba_n_heads,
            self._mamba_width // self.mamba_n_heads,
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
