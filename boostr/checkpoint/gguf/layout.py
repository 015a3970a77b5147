"""How GGUF names a model's tensors, and how it arranges those that it holds differently."""

import dataclasses

from torch import Tensor

from boostr.models.config import Config
from boostr.models.families.common import AttentionConfig
from boostr.models.families.mamba2 import Mamba2Config
from boostr.models.registry import Family, find_family

# By `model_type`. On reading, each is the family of its own name.
ARCHITECTURES = {
    "llama": "llama",
    "mistral": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "mamba2": "mamba2",
}
EMBEDDING, HEAD, ROPE_DIVISORS = "token_embd.weight", "output.weight", "rope_freqs.weight"
DECAY = ".ssm_a"  # holds -exp(A_log)

_NAMES = {
    "embed_tokens": "token_embd",
    "layers": "blk",
    "norm": "output_norm",
    "lm_head": "output",
    ".input_layernorm": ".attn_norm",
    **{f".self_attn.{x}_proj": f".attn_{x}" for x in "qkv"},
    **{f".self_attn.{x}_norm": f".attn_{x}_norm" for x in "qk"},
    ".self_attn.o_proj": ".attn_output",
    ".post_attention_layernorm": ".ffn_norm",
    **{f".mlp.{x}_proj": f".ffn_{x}" for x in ("gate", "up", "down")},
    **{f".mixer.{x}_proj": f".ssm_{x}" for x in ("in", "out")},
    ".mixer.conv1d": ".ssm_conv1d",
    ".mixer.dt_bias": ".ssm_dt.bias",
    ".mixer.A_log": DECAY,
    ".mixer.D": ".ssm_d",
    ".mixer.norm": ".ssm_norm",
    ".norm": ".attn_norm",  # after the mixer's, which it would match too
}


def family_of(config: Config) -> Family:
    """With GGUF's names as its names on disk."""
    return dataclasses.replace(find_family(config.model_type), names=_NAMES, spellings={})


def reshaped(name: str, config: Config) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """A tensor's shape in the model and in the file, if they differ."""
    if not isinstance(config, Mamba2Config):
        return None
    heads, groups, taps = config.num_heads, config.n_groups, config.conv_kernel
    inner = heads * config.head_dim
    channels = inner + 2 * groups * config.state_size
    return {
        "ssm_conv1d.weight": ((channels, 1, taps), (channels, taps)),
        "ssm_a": ((heads,), (heads, 1)),
        "ssm_d": ((heads,), (heads, 1)),
        "ssm_norm.weight": ((inner,), (groups, inner // groups)),
    }.get(name.split(".", 2)[-1])


def interleaved_head(name: str, config: Config) -> int | None:
    """The rows in a head, if the file has this tensor's in pairs that RoPE turns together."""
    turned = ".attn_q." in name or ".attn_k." in name
    if turned and isinstance(config, AttentionConfig):
        return config.head_dim if ARCHITECTURES[config.model_type] == "llama" else None
    return None


def interleaved(rows: Tensor, head: int) -> Tensor:
    """Rows j and j + head / 2 of each head become rows 2j and 2j + 1."""
    return rows.reshape(-1, 2, head // 2, *rows.shape[1:]).transpose(1, 2).reshape(rows.shape)


def in_halves(rows: Tensor, head: int) -> Tensor:
    """Undoes `interleaved`."""
    return rows.reshape(-1, head // 2, 2, *rows.shape[1:]).transpose(1, 2).reshape(rows.shape)
