"""Falcon-H1: Mamba2 and attention side by side in every layer, with many multipliers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from boostr import ops
from boostr.models.decoder import Decoder
from boostr.models.families.common import GGUF_MAMBA, HybridConfig
from boostr.models.gguf import Architecture, Setting, Stored, ropes, settings, tensors
from boostr.models.layers import Attention, Block, Branch, GatedMLP, Linear, Mamba2Mixer, Rope
from boostr.models.layers.linear import times
from boostr.models.layers.norm import NormThenGate
from boostr.models.parallel import Cut, Plan
from boostr.models.reader import Reader
from boostr.models.registry import family
from boostr.models.step import Step

MAX_PROJECTED = 1 << 22  # outputs of in_proj; their multipliers are allocated before any weights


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
    def mamba_width(self) -> int:
        return self.mamba_d_ssm or super().mamba_width

    @property
    def projected_widths(self) -> list[int]:
        """The widths of z, x, B, C and dt in the output of the mixer's in_proj."""
        states = self.mamba_n_groups * self.mamba_d_state
        return [self.mamba_width] * 2 + [states] * 2 + [self.mamba_n_heads]

    def projected_factors(self) -> Tensor:
        """Return the multiplier of each of those outputs."""
        widths = torch.tensor(self.projected_widths, device="cpu")
        return torch.tensor(self.ssm_multipliers, device="cpu").repeat_interleave(widths)

    def _check(self, keys: Reader) -> None:
        super()._check(keys)
        widths = self.projected_widths
        key = "mamba_d_ssm" if self.mamba_width == max(widths) else "mamba_d_state"
        expected = f"small enough for in_proj to have at most {MAX_PROJECTED:,} outputs"
        keys.require(sum(widths) <= MAX_PROJECTED, key, expected)


class _Attention(Attention):
    def __init__(self, *args: Any, config: FalconH1Config, **options: Any) -> None:
        scale = config.key_multiplier * config.head_dim**-0.5  # the same as scaling the keys
        super().__init__(*args, scale=scale, bias=config.attention_bias, **options)
        self.in_scale = config.attention_in_multiplier
        self.out_scale = config.attention_out_multiplier

    def forward(self, x: Tensor, step: Step, state: Any) -> Tensor:
        return times(super().forward(times(x, self.in_scale), step, state), self.out_scale)


class _Gate(nn.Module):
    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return ops.swiglu(gate, x)


class _Mamba(Mamba2Mixer):
    def __init__(self, *args: Any, config: FalconH1Config, factors: Tensor, **options: Any) -> None:
        super().__init__(*args, **options)
        if not config.mamba_rms_norm:
            self.norm = _Gate()
        elif config.mamba_norm_before_gate:
            self.norm = NormThenGate(self.inner, config.rms_norm_eps, self.groups)
        self.out_proj = Linear(self.inner, config.hidden_size, config.projectors_bias)
        self.in_scale, self.out_scale = config.ssm_in_multiplier, config.ssm_out_multiplier
        self._factors = factors  # not a buffer, since checkpoints do not store it

    def _plan_projection(self, plan: Plan, outputs: Cut) -> None:
        super()._plan_projection(plan, outputs)
        plan.tensors(outputs, "_factors")

    def _project(self, x: Tensor, step: Step) -> Tensor:
        out = super()._project(times(x, self.in_scale), step)
        return out * step.once((_Mamba, len(self._factors)), lambda: self._factors.to(out))

    def forward(self, x: Tensor, step: Step, state: Any) -> Tensor:
        return times(super().forward(x, step, state), self.out_scale)


class _MLP(GatedMLP):
    def __init__(self, config: FalconH1Config) -> None:
        super().__init__(config.hidden_size, config.intermediate_size, bias=config.mlp_bias)
        self.gate_scale, self.out_scale = config.mlp_multipliers

    def forward(self, x: Tensor, *experts: Tensor) -> Tensor:
        gate, up, down = self._projections()
        return times(down(ops.swiglu(times(gate(x), self.gate_scale), up(x))), self.out_scale)


def _folded(name: str, factor: Callable[[FalconH1Config], float | Tensor]) -> Stored:
    """llama.cpp has no multipliers, so they are folded into the weights."""
    return Stored(name, factor=factor)


GGUF = Architecture(
    "falcon-h1",
    {
        **tensors.TRANSFORMER,
        **tensors.mamba(".mamba", "mamba_n_groups"),
        ".pre_ff_layernorm.weight": "ffn_norm",
        ".feed_forward.up_proj": "ffn_up",
        "embed_tokens": _folded("token_embd", lambda c: c.embedding_multiplier),
        "lm_head": _folded("output", lambda c: c.lm_head_multiplier),
        ".self_attn.q_proj": _folded("attn_q", lambda c: c.attention_in_multiplier),
        ".self_attn.k_proj": _folded(
            "attn_k", lambda c: c.attention_in_multiplier * c.key_multiplier
        ),
        ".self_attn.v_proj": _folded("attn_v", lambda c: c.attention_in_multiplier),
        ".self_attn.o_proj": _folded("attn_output", lambda c: c.attention_out_multiplier),
        ".mamba.in_proj": _folded("ssm_in", lambda c: c.ssm_in_multiplier * c.projected_factors()),
        ".mamba.out_proj": _folded("ssm_out", lambda c: c.ssm_out_multiplier),
        ".feed_forward.gate_proj": _folded("ffn_gate", lambda c: c.mlp_multipliers[0]),
        ".feed_forward.down_proj": _folded("ffn_down", lambda c: c.mlp_multipliers[1]),
    },
    (
        *settings.TRANSFORMER,
        *GGUF_MAMBA,
        Setting(
            lambda file, values: {
                "mamba_d_ssm": file.get("ssm.inner_size", int),
                "mamba_norm_before_gate": False,
            }
        ),
        settings.if_tensor("ssm_norm.weight", "mamba_rms_norm"),
        settings.if_tensor("ffn_up.bias", "mlp_bias"),
        settings.only(attention_bias=False, projectors_bias=False),
        settings.needs(
            lambda config: not (config.mamba_rms_norm and config.mamba_norm_before_gate),
            "a mamba_norm_before_gate of False",
        ),
        ropes.rope(),
    ),
    ties=lambda config: config.embedding_multiplier == config.lm_head_multiplier,
)


@family(
    "falcon_h1",
    architecture="FalconH1ForCausalLM",
    names={"norm": "model.final_layernorm"},
    gguf=GGUF,
)
def falcon_h1(config: FalconH1Config) -> Decoder:
    rope = Rope(config.rope_parameters)
    factors = config.projected_factors()

    def block(layer: int) -> Block:
        mamba = config.mamba(_Mamba, config=config, factors=factors)
        attention = config.attention(rope, kind=_Attention, config=config)
        return Block(
            Branch(input_layernorm=config.norm(), mamba=mamba).beside(self_attn=attention),
            Branch(pre_ff_layernorm=config.norm(), feed_forward=_MLP(config)),
        )

    return config.decoder(
        block, embedding_scale=config.embedding_multiplier, logit_scale=config.lm_head_multiplier
    )
