"""GGUF's tensor names, shapes, row order and quantised blocks, to and from boostr's."""

import dataclasses

import torch
from einops import rearrange
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from boostr.models.config import Config
from boostr.models.families.common import AttentionConfig
from boostr.models.families.mamba2 import Mamba2Config
from boostr.models.registry import Family, find_family

# The GGUF architecture for each `model_type`. A file loads as the family of the same name.
ARCHITECTURES = dict(llama="llama", mistral="llama", qwen2="qwen2", qwen3="qwen3", mamba2="mamba2")
EMBEDDING, HEAD, ROPE_DIVISORS = "token_embd.weight", "output.weight", "rope_freqs.weight"
DECAY = ".ssm_a"  # holds -exp(A_log)
BLOCK = 32  # values that share a scale, in Q8_0 and Q4_0
BY_BITS = {8: Type.Q8_0, 4: Type.Q4_0}
FLOATS = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}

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
    ".norm": ".attn_norm",  # must follow ".mixer.norm", which it would match too
}


def family_of(config: Config) -> Family:
    """Return the model's family, with GGUF's tensor names as its checkpoint names."""
    return dataclasses.replace(find_family(config.model_type), names=_NAMES, spellings={})


def reshaped(name: str, config: Config) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """Return a tensor's shape in the model and its shape in the file, if they differ."""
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
    """Return the head size if GGUF interleaves this tensor's rows, so that RoPE's pairs adjoin."""
    if (".attn_q." in name or ".attn_k." in name) and isinstance(config, AttentionConfig):
        return config.head_dim if ARCHITECTURES[config.model_type] == "llama" else None
    return None


def interleaved(rows: Tensor, head: int) -> Tensor:
    """Move rows j and j + head / 2 of each head to 2j and 2j + 1."""
    return rearrange(rows, "(head half j) ... -> (head j half) ...", half=2, j=head // 2)


def in_halves(rows: Tensor, head: int) -> Tensor:
    """Undo `interleaved`."""
    return rearrange(rows, "(head j half) ... -> (head half j) ...", half=2, j=head // 2)


def from_blocks(rows: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Convert rows of Q8_0 or Q4_0 bytes to the packed words and the scales of int8 or int4.

    A block is an fp16 scale and 32 codes. In Q8_0 they are signed bytes. In Q4_0 they are offset
    by 8, with the first 16 in the low nibbles. `ops/integer.py` describes our words.
    """
    blocks = rows.view(torch.int16).view(len(rows), -1, 1 + 2 * bits)
    scales, pairs = blocks[..., 0].view(torch.float16), blocks[..., 1:].contiguous()
    if bits == 8:
        codes = pairs.view(torch.uint8) ^ 0x80
    else:  # two bytes hold two adjacent codes from each half of the block
        middle = pairs >> 4
        halves = (pairs & 0x0F) | (middle & 0xF0), (middle & 0x0F) | (pairs >> 8 & 0xF0)
        codes = torch.cat(halves, -1).to(torch.uint8)
    return codes.flatten(1).view(torch.int32), scales


def to_blocks(words: Tensor, scales: Tensor, bits: int) -> Tensor:
    """Undo `from_blocks`."""
    codes = words.contiguous().view(-1).view(torch.uint8).view(*scales.shape, 4 * bits)
    if bits == 8:
        codes = codes ^ 0x80
    else:
        nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(2)
        codes = nibbles[..., :16] | nibbles[..., 16:] << 4
    heads = scales.contiguous().view(-1).view(torch.uint8).view(*scales.shape, 2)
    return torch.cat([heads, codes], -1).flatten(1)
