"""Falcon-H1: Mamba2 and attention side by side in every layer, with many multipliers."""

from typing import Any

import torch
from torch import Tensor

from boostr import ops
from boostr.models.decoder import Decoder
from boostr.models.families.hybrid import HybridConfig
from boostr.models.layers import Attention, Block, Branch, GatedMLP, Linear, Mamba2Mixer, Rope
from boostr.models.layers.linear import times
from boostr.models.layers.norm import Gate, NormThenGate
from boostr.models.reader import Reader
from boostr.models.registry import family
from boostr.models.step import Step

MAX_PROJECTED = 1 << 22  # channels; their multipliers are made even on the meta device


class FalconH1Config(HybridConfig):
    vocab_size: int = 128000
    intermediate_size: int = 14336
    num_key_value_heads: int = 8
    max_position_embeddings: int = 8192
    rms_norm_eps: float = 1e-5
    mlp_bias: bool = False
    projectors_bias: bool = False
    mamba_d_ssm: int | None = 1024
    mamba_rms_norm: bool = False
    mamba_norm_before_gate: bool = True
    embedding_multiplier: float = 1.0
    lm_head_multiplier: float = 1.0
    key_multiplier: float = 1.0
    attention_in_multiplier: float = 1.0
    attention_out_multiplier: float = 1.0
    ssm_in_multiplier: float = 1.0
    ssm_out_multiplier: float = 1.0
    ssm_multipliers: tuple[float, float, float, float, float] = (1.0,) * 5  # z, x, B, C, dt
    mlp_multipliers: tuple[float, float] = (1.0, 1.0)  # the gate, the output
    _default_pad = 0
    peft_refuses = ("out_proj",)

    @property
    def _mamba_width(self) -> int:
        return self.mamba_d_ssm or super()._mamba_width

    @property
    def _widths(self) -> list[int]:
        """Of z, x, B, C and dt."""
        states = self.mamba_n_groups * self.mamba_d_state
        return [self._mamba_width] * 2 + [states] * 2 + [self.mamba_n_heads]

    def _check(self, keys: Reader) -> None:
        super()._check(keys)
        if sum(self._widths) > MAX_PROJECTED:
            key = "mamba_d_ssm" if self._mamba_width == max(self._widths) else "mamba_d_state"
            raise keys.refuse(key, f"such that in_proj has at most {MAX_PROJECTED:,} outputs")


class _Attention(Attention):
    def __init__(self, *args: Any, config: FalconH1Config, **options: Any) -> None:
        scale = config.key_multiplier * config.head_dim**-0.5  # RoPE is linear, so it can wait
        super().__init__(*args, scale=scale, bias=config.attention_bias, **options)
        self.before, self.after = config.attention_in_multiplier, config.attention_out_multiplier

    def forward(self, x: Tensor, step: Step, state: Any) -> Tensor:
        return times(super().forward(times(x, self.before), step, state), self.after)


class _Mamba(Mamba2Mixer):
    def __init__(self, *args: Any, config: FalconH1Config, factors: Tensor, **options: Any) -> None:
        super().__init__(*args, **options)
        if not config.mamba_rms_norm:
            self.norm = Gate()
        elif config.mamba_norm_before_gate:
            self.norm = NormThenGate(self.inner, config.rms_norm_eps, self.groups)
        self.out_proj = Linear(self.inner, config.hidden_size, config.projectors_bias)
        self.before, self.after = config.ssm_in_multiplier, config.ssm_out_multiplier
        self._factors = factors  # a plain attribute, as it is in no checkpoint

    def _projected(self, x: Tensor, step: Step) -> Tensor:
        out = super()._projected(times(x, self.before), step)
        return out * step.once(_Mamba, lambda: self._factors.to(out))

    def forward(self, x: Tensor, step: Step, state: Any) -> Tensor:
        return times(super().forward(x, step, state), self.after)


class _MLP(GatedMLP):
    def __init__(self, config: FalconH1Config) -> None:
        super().__init__(config.hidden_size, config.intermediate_size, bias=config.mlp_bias)
        self.on_gate, self.after = config.mlp_multipliers

    def forward(self, x: Tensor, *chosen: Tensor) -> Tensor:
        gate, up, down = self._projections()
        return times(down(ops.swiglu(times(gate(x), self.on_gate), up(x))), self.after)


@family("falcon_h1", architecture="FalconH1ForCausalLM", names={"norm": "model.final_layernorm"})
def falcon_h1(config: FalconH1Config) -> Decoder:
    rope = Rope(config.rope_parameters)
    with torch.device("cpu"):
        multipliers, widths = torch.tensor(config.ssm_multipliers), torch.tensor(config._widths)
        factors = multipliers.repeat_interleave(widths)

    def block() -> Block:
        mamba = config._mamba(_Mamba, config=config, factors=factors)
        attention = config._attention(rope, kind=_Attention, config=config)
        return Block(
            Branch(input_layernorm=config._norm(), mamba=mamba).beside(self_attn=attention),
            Branch(pre_ff_layernorm=config._norm(), feed_forward=_MLP(config)),
        )

    return config._decoder(
        (block() for _ in range(config.num_hidden_layers)),
        embedding_scale=config.embedding_multiplier,
        logit_scale=config.lm_head_multiplier,
    )
