"""gpt-oss: attention with sinks, every other layer in a window, and experts with clamped SwiGLU."""

from typing import Any

import torch
from torch import Tensor, nn

from boostr import ops
from boostr.models.decoder import Decoder
from boostr.models.families.common import ExpertsConfig, LlamaStyleConfig, WindowsConfig
from boostr.models.gguf import Architecture, Stored, ropes, settings, tensors
from boostr.models.layers import Block, MixtureOfExperts, Rope, RopeConfig, Router
from boostr.models.layers.attention import SinkAttention
from boostr.models.layers.mlp import ClampedGatedMLP
from boostr.models.reader import Positive, Reader
from boostr.models.registry import WHOLE_STACKS, family

_YARN = dict(rope_type="yarn", factor=32.0, truncate=False, original_max_position_embeddings=4096)


class GptOssConfig(LlamaStyleConfig, WindowsConfig, ExpertsConfig):
    vocab_size: int = 201088
    hidden_size: int = 2880
    num_hidden_layers: int = 36
    intermediate_size: int = 2880
    num_attention_heads: int = 64
    num_key_value_heads: int = 8
    head_dim: int = 64
    max_position_embeddings: int = 131072
    rms_norm_eps: float = 1e-5
    attention_bias: bool = True
    sliding_window: int | None = 128
    num_local_experts: int = 128
    num_experts_per_tok: int = 4
    swiglu_alpha: Positive = 1.702
    swiglu_limit: Positive = 7.0
    _default_theta = 150000.0
    _aliases = (("num_experts", "num_local_experts"),)

    @classmethod
    def _read_rope(cls, keys: Reader, fields: dict[str, Any]) -> RopeConfig:
        if not (keys.has("rope_parameters") or keys.has("rope_scaling")):
            keys = Reader({**keys.values, "rope_parameters": _YARN})
        return super()._read_rope(keys, fields)

    def _is_sliding_by_default(self, layer: int) -> bool:
        return layer % 2 == 0


class BiasedRouter(Router):
    """A `Router` whose logits have a bias."""

    def __init__(self, dim: int, experts: int, top_k: int) -> None:
        super().__init__(dim, experts, top_k)
        self.bias = nn.Parameter(torch.zeros(experts))

    def initialize_weights(self, std: float) -> None:
        super().initialize_weights(std)
        self.bias.zero_()

    def _logits(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight, self.bias)


GGUF = Architecture(
    "gpt-oss",
    {
        **tensors.TRANSFORMER,
        **tensors.POST_NORMS,
        **tensors.experts(".mlp"),
        ".self_attn.sinks": "attn_sinks.weight",
        ".mlp.experts.gate_up_proj": Stored(
            ("ffn_gate_exps", "ffn_up_exps"), lambda config, rows: (rows[::2], rows[1::2])
        ),
    },
    (
        *settings.TRANSFORMER,
        *settings.EXPERTS,
        settings.implied("expert_feed_forward_length", lambda config: config.intermediate_size),
        settings.windows(2),
        ropes.rope(truncate=False),
        settings.implied(ropes.SLIDING_THETA, lambda config: config.rope_parameters.rope_theta),
        settings.only(attention_bias=True, swiglu_alpha=1.702, swiglu_limit=7.0),
    ),
    ties=False,
)


@family(
    "gpt_oss",
    architecture="GptOssForCausalLM",
    names={".mlp.gate": ".mlp.router"}
    | {f".experts.{stack}.weight": f".experts.{stack}" for stack in WHOLE_STACKS}
    | {f".experts.{stack}.bias": f".experts.{stack}_bias" for stack in WHOLE_STACKS},
    transposed=[r"\.experts\.(gate_up|down)_proj$"],
    gguf=GGUF,
)
def gpt_oss(config: GptOssConfig) -> Decoder:
    dim, count, rope = config.hidden_size, config.num_local_experts, Rope(config.rope_parameters)
    alpha, limit = config.swiglu_alpha, config.swiglu_limit

    def block(layer: int) -> Block:
        window, bias = config.layer_window(layer), config.attention_bias
        attention = config.attention(rope, kind=SinkAttention, window=window, bias=bias)
        experts = MixtureOfExperts(
            BiasedRouter(dim, count, config.num_experts_per_tok),
            ClampedGatedMLP(dim, config.intermediate_size, alpha=alpha, limit=limit, experts=count),
        )
        return config.block(attention, experts)

    return config.decoder(block)
