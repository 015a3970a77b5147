"""Config keys that several families share, and the layers that those describe.

Fields have the names that transformers gives them, and its defaults; these are Llama's.
"""

from collections.abc import Iterable
from typing import Any, ClassVar, Literal

from torch import nn

from boostr.models.config import IMPLIED, Config
from boostr.models.decoder import Decoder
from boostr.models.layers import Attention, Block, Branch, GatedMLP, RMSNorm, RopeConfig
from boostr.models.reader import Chance, Reader

Silu = Literal["silu", "swish"]


class AttentionConfig(Config):
    vocab_size: int = 32000
    hidden_size: int = 4096
    num_hidden_layers: int = 32
    intermediate_size: int = 11008
    num_attention_heads: int = 32
    num_key_value_heads: int = IMPLIED
    head_dim: int = IMPLIED
    max_position_embeddings: int = 2048
    attention_dropout: Chance = 0.0

    @classmethod
    def _read(cls, keys: Reader) -> dict[str, Any]:
        fields = super()._read(keys)
        heads, key = fields["num_attention_heads"], "num_key_value_heads"
        if key not in fields or keys.values.get(key, 0) is None:
            fields[key] = heads
        if heads % fields[key]:
            raise keys.refuse(key, f"a divisor of the {heads} attention heads")
        fields["head_dim"] = keys.size(
            "head_dim", fields.get("head_dim", fields["hidden_size"] // heads)
        )
        return fields

    @property
    def context_length(self) -> int:
        return self.max_position_embeddings

    def _attention(
        self, *args: Any, kind: type[Attention] = Attention, **options: Any
    ) -> Attention:
        sizes = self.hidden_size, self.num_attention_heads, self.num_key_value_heads, self.head_dim
        return kind(*sizes, *args, dropout=self.attention_dropout, **options)


class LlamaStyleConfig(AttentionConfig):
    hidden_act: Silu = "silu"
    rms_norm_eps: float = 1e-6
    rope_parameters: RopeConfig = IMPLIED
    _default_theta: ClassVar[float] = 1e4

    @classmethod
    def _read(cls, keys: Reader) -> dict[str, Any]:
        fields = super()._read(keys)
        rope = cls._read_rope(keys, fields["head_dim"], fields["max_position_embeddings"])
        return fields | {"rope_parameters": rope}

    @classmethod
    def _read_rope(cls, keys: Reader, head_dim: int, positions: int) -> RopeConfig:
        return RopeConfig.read(keys, head_dim, positions, theta=cls._default_theta)

    def to_dict(self) -> dict[str, Any]:
        return self.rope_parameters.written_into(super().to_dict())

    @property
    def context_length(self) -> int:
        return self.rope_parameters.context_length

    def _norm(self, width: int | None = None) -> RMSNorm:
        return RMSNorm(width or self.hidden_size, self.rms_norm_eps)

    def _mlp(self, **options: Any) -> GatedMLP:
        return GatedMLP(self.hidden_size, self.intermediate_size, **options)

    def _block(self, attention: Attention, mlp: nn.Module, *, scale: float = 1.0) -> Block:
        return Block(
            Branch(input_layernorm=self._norm(), self_attn=attention),
            Branch(post_attention_layernorm=self._norm(), mlp=mlp),
            scale=scale,
        )

    def _decoder(self, blocks: Iterable[Block], **options: Any) -> Decoder:
        return Decoder(self, blocks, self._norm(), **options)


class BiasesConfig(LlamaStyleConfig):
    attention_bias: bool = False
    mlp_bias: bool = False


class WindowsConfig(AttentionConfig):
    """Some layers see only a window."""

    sliding_window: int | None = 4096
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] | None = None

    def _check(self, keys: Reader) -> None:
        super()._check(keys)
        self._check_each_layer(keys, "layer_types")

    def _slides(self, layer: int) -> bool:
        if self.layer_types is None:
            return self._slides_by_default(layer)
        return self.layer_types[layer] == "sliding_attention"

    def _slides_by_default(self, layer: int) -> bool:
        return True

    def layer_window(self, layer: int) -> int | None:
        return self.sliding_window if self._slides(layer) else None


class ExpertsConfig(Config):
    """With a softmax router."""

    num_local_experts: int = 8
    num_experts_per_tok: int = 2
    router_aux_loss_coef: float = 0.001
    output_router_logits: bool = False

    def _check(self, keys: Reader) -> None:
        super()._check(keys)
        if 0 < self.num_local_experts < self.num_experts_per_tok:
            raise keys.refuse(
                "num_experts_per_tok", f"at most the {self.num_local_experts} experts"
            )
