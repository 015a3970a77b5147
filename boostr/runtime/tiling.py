"""Runs the native kernel that moves a GGUF file's blocks into tiles. See `quant/blocks.py`."""

import torch
from torch import Tensor

from boostr.ops.cpu.launch import launch, readable

_BYTE = torch.float8_e5m2  # kernels take any byte as an 8-bit float


def tile_blocks(codes: Tensor, scales: Tensor, raw: Tensor, floats_last: bool, change: int) -> bool:
    """Fill whole tiles from the bytes [N, blocks, block size], or return False if it cannot."""
    scales = torch.unflatten(scales, 1, (raw.shape[1], -1))
    tensors = codes, scales.view(_BYTE) if scales.itemsize == 1 else scales, raw.view(_BYTE)
    if applies := readable(*tensors, rare=True) and raw.stride(2) == 1:
        launch("tile_blocks", tensors, (floats_last, change))
    return applies
