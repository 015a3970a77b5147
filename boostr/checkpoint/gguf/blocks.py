"""Q8_0 and Q4_0, which hold the same numbers as int8 and int4 do in groups of 32.

A block is an fp16 scale and then the codes. Q8_0's are signed bytes. Q4_0's are each plus 8, the
first 16 in the low nibbles and the others in the high ones. Our words are in `ops/integer.py`.
"""

import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

BLOCK = 32
BY_BITS = {8: Type.Q8_0, 4: Type.Q4_0}
FLOATS = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}


def from_blocks(rows: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Rows of bytes, as rows of words and of scales."""
    blocks = rows.view(torch.int16).view(len(rows), -1, 1 + 2 * bits)
    scales, pairs = blocks[..., 0].view(torch.float16), blocks[..., 1:].contiguous()
    if bits == 8:
        codes = pairs.view(torch.uint8) ^ 0x80
    else:  # two bytes at a time, whose like nibbles are neighbours
        middle = pairs >> 4
        halves = (pairs & 0x0F) | (middle & 0xF0), (middle & 0x0F) | (pairs >> 8 & 0xF0)
        codes = torch.cat(halves, -1).to(torch.uint8)
    return codes.flatten(1).view(torch.int32), scales


def to_blocks(words: Tensor, scales: Tensor, bits: int) -> Tensor:
    """Undoes `from_blocks`."""
    codes = words.contiguous().view(-1).view(torch.uint8).view(*scales.shape, 4 * bits)
    if bits == 8:
        codes = codes ^ 0x80
    else:
        nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(2)
        codes = nibbles[..., :16] | nibbles[..., 16:] << 4
    heads = scales.contiguous().view(-1).view(torch.uint8).view(*scales.shape, 2)
    return torch.cat([heads, codes], -1).flatten(1)
