"""Runs the native kernel that moves a GGUF file's blocks into tiles. See `quant/blocks.py`."""

import torch
from torch import Tensor

from boostr.ops.cpu.launch import launch, readable

_BYTE = torch.float8_e5m2  # kernels take any byte as an 8-bit float


def tile_blocks(
    codes: Tensor, scales: Tensor, raw: Tensor, moves: Tensor, floats_last: bool, signed: bool
) -> bool:
    """Fill whole tiles from the bytes [N, blocks, block size], or return False if it cannot.

    Each row of `moves` has a word of the tiles, a word of the block, how far to rotate that to the
    left, and a mask of the bits to keep. Codes that are `signed` bytes are made unsigned.
    """
    scales = torch.unflatten(scales, 1, (raw.shape[1], -1))
    tensors = codes, scales.view(_BYTE) if scales.itemsize == 1 else scales, raw.view(_BYTE), moves
    if applies := readable(*tensors, rare=True) and raw.stride(2) == 1:
        try:
            launch("tile_blocks", tensors, (floats_last, signed))
        except ValueError as error:  # callers take this type to mean that the file is at fault
            if "not finite" in str(error):
                raise
            raise RuntimeError(f"boostr's CPU kernels failed ({error}); reinstall it") from error
    return applies
