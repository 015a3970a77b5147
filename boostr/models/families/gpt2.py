"""GPT-2: LayerNorm, learned positions, biases everywhere, and an MLP with no gate."""

from typing import Any, Literal

from torch import nn

from boostr.models.config import Config
from boostr.models.decoder import Decoder
from boostr.models.gguf import Architecture, Setting, settings, tensors
from boostr.models.layers import Block, Branch, FusedAttention
from boostr.models.layers.mlp import GeluMLP
from boostr.models.layers.norm import LayerNorm
from boostr.models.learned_positions import LearnedPositionsDecoder
from boostr.models.reader import Probability, Reader
from boostr.models.registry import family


class Gpt2Config(Config):
    vocab_size: int = 50257
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    max_position_embeddings: int = 1024
    tie_word_embeddings: bool = True
    n_inner: int | None = None
    activation_function: Literal["gelu_new", "gelu_pytorch_tanh"] = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    embd_pdrop: Probability = 0.1
    attn_pdrop: Probability = 0.1
    resid_pdrop: Probability = 0.1
    fp8_tables = False  # a head in e4m3 doubles the published model's perplexity
    _aliases = (
        ("n_embd", "hidden_size"),
        ("n_layer", "num_hidden_layers"),
        ("n_head", "num_attention_heads"),
        ("n_positions", "max_position_embeddings"),
    )

    def _check(self, keys: Reader) -> None:
        fits = self.hidden_size % self.num_attention_heads == 0
        keys.require(fits, "n_head", f"a divisor of the {self.hidden_size} channels")
        key = "add_cross_attention"
        keys.require(not keys.values.get(key), key, "false, since boostr runs no encoder")

    def to_dict(self) -> dict[str, Any]:
        values = super().to_dict()
        for key, name in self._aliases:
            values[key] = values.pop(name)
        return values

    @property
    def context_length(self) -> int:
        return self.max_position_embeddings

    @property
    def _padding_idx(self) -> None:
        return None


class _Attention(FusedAttention):
    _names, _fused = ("c_proj", "q_norm", "k_norm"), "c_attn"


_CHILDREN = dict(embed_tokens="wte", wpe="wpe", layers="h", norm="ln_f")


GGUF = Architecture(
    "gpt2",
    {
        **tensors.ENDS,
        "wpe": "position_embd",
        ".ln_1": "attn_norm",
        ".attn.c_attn": "attn_qkv",
        ".attn.c_proj": "attn_output",
        ".ln_2": "ffn_norm",
        ".mlp.c_fc": "ffn_up",
        ".mlp.c_proj": "ffn_down",
    },
    (
        settings.CONTEXT,
        settings.HEADS,
        settings.implied(settings.KV_COUNT, lambda config: config.num_attention_heads),
        settings.key("attention.layer_norm_epsilon", "layer_norm_epsilon", float),
        Setting(
            lambda file, values: {"n_inner": file.get("feed_forward_length", int)},
            lambda config: {"feed_forward_length": config.n_inner or 4 * config.hidden_size},
        ),
        settings.only(scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False),
    ),
)


@family(
    "gpt2",
    architecture="GPT2LMHeadModel",
    names={own: f"transformer.{stored}" for own, stored in _CHILDREN.items()},
    # The published files have no prefix, and store each layer's causal mask.
    spellings={r".*\.attn\.(masked_)?bias$": "", r"^(?=(wte|wpe|h|ln_f)\.)": "transformer."},
    transposed=[r"\.c_(attn|proj|fc)\.weight$"],
    gguf=GGUF,
)
def gpt2(config: Gpt2Config) -> Decoder:
    dim, heads = config.hidden_size, config.num_attention_heads

    def norm() -> LayerNorm:
        return LayerNorm(dim, config.layer_norm_epsilon)

    def block(layer: int) -> Block:
        scale = (dim // heads) ** -0.5 if config.scale_attn_weights else 1.0
        scale /= layer + 1 if config.scale_attn_by_inverse_layer_idx else 1
        sizes = dim, heads, heads, dim // heads
        attention = _Attention(*sizes, scale=scale, bias=True, dropout=config.attn_pdrop)
        mlp = GeluMLP(dim, config.n_inner or 4 * dim, names=("c_fc", "c_proj"))
        return Block(
            Branch(ln_1=norm(), attn=attention, attn_dropout=nn.Dropout(config.resid_pdrop)),
            Branch(ln_2=norm(), mlp=mlp, mlp_dropout=nn.Dropout(config.resid_pdrop)),
        )

    blocks, positions = map(block, range(config.num_hidden_layers)), config.max_position_embeddings
    return LearnedPositionsDecoder(
        config, blocks, norm(), positions=positions, dropout=config.embd_pdrop
    )
