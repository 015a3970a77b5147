"""The tensors that stand for a quantised weight on disk."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
from torch import Tensor

from boostr.checkpoint.grouping import BLOCK_BYTES, group_parts
from boostr.checkpoint.packed import to_streams, words_for
from boostr.checkpoint.quantization_config import Group, Layout
from boostr.checkpoint.quantized import StoredQuantized
from boostr.checkpoint.tensors import LazyTensor, Shape, Tensors, Writable
from boostr.ops.formats import FORMATS
from boostr.ops.integer import CHUNK
from boostr.quant.blocks import read_blocks
from boostr.quant.schemes import MXFP4, Scheme
from boostr.quant.weights import IntWeight, QuantizedWeight


def to_tensors(name: str, weight: QuantizedWeight, layout: Layout) -> dict[str, Writable]:
    """Return a weight's tensors. Its codes are in the order in which it holds them."""
    order: dict[str, Writable] = {} if weight.order is None else {f"{name}_order": weight.order}
    if weight.scheme == MXFP4:
        return _mxfp4_tensors(name, weight) | order
    if (format := weight.scheme.format) in BLOCK_BYTES:
        shape = weight.shape[-2], weight.shape[-1] // FORMATS[format].size, BLOCK_BYTES[format]
        blocks = _lazy(
            weight, shape, torch.uint8, lambda m: map(partial(read_blocks, m), m.bands())
        )
        return {f"{name}_{format}": blocks} | order
    if format.startswith("uint"):
        return _asymmetric_tensors(name, weight) | order
    return _symmetric_tensors(name, weight, layout) | order


def _lazy(
    weight: QuantizedWeight,
    shape: Shape,
    dtype: torch.dtype,
    parts: Callable[[IntWeight], Iterable[Tensor]],
) -> LazyTensor:
    """Return a tensor that has `shape`, and these `parts`, for each of a weight's matrices."""

    def all_parts() -> Iterator[Tensor]:
        for matrix in weight.matrices():
            assert isinstance(matrix, IntWeight)
            yield from parts(matrix)

    return LazyTensor((*weight.shape[:-2], *shape), dtype, all_parts)


def _asymmetric_tensors(name: str, weight: QuantizedWeight) -> dict[str, Writable]:
    held, (outputs, width) = FORMATS[weight.scheme.format], weight.shape[-2:]
    bits, count = held.bits, weight.scheme.grid((outputs, width))[1]

    def words(matrix: IntWeight) -> Iterator[Tensor]:
        for rows in matrix.bands():
            codes = held.unpack(matrix.stored(rows)[0]).codes[:, :width]
            yield to_streams(codes.t().int(), bits).t()

    def zeros(matrix: IntWeight) -> list[Tensor]:
        return [to_streams(matrix.stored()[1][:, 1::2].int(), bits)]

    scales = _lazy(weight, (outputs, count), weight.scales.dtype, lambda m: [m.stored()[1][:, ::2]])
    return {
        f"{name}_packed": _lazy(weight, (outputs, words_for(width, bits)), torch.int32, words),
        f"{name}_scale": scales,
        f"{name}_zero_point": _lazy(weight, (words_for(outputs, bits), count), torch.int32, zeros),
        f"{name}_shape": torch.tensor(weight.shape, device="cpu"),
    }


def _symmetric_tensors(name: str, weight: QuantizedWeight, layout: Layout) -> dict[str, Writable]:
    codes, scales = weight.stored()
    if weight.scheme.format == "fp8":
        if weight.scheme.granularity == "tensor":
            scales = scales.view(*weight.shape[:-2], 1)
        return {name: codes, name + ("_scale_inv" if layout.fp8_block else "_scale"): scales}
    if name.removesuffix(".weight") in layout.unpacked:  # a packed code is stored plus 128
        signed = (codes.contiguous().view(torch.uint8) ^ 128).view(torch.int8)
        return {name: signed[:, : weight.shape[1]], f"{name}_scale": scales}
    shape = torch.tensor(weight.shape, device="cpu")
    return {f"{name}_packed": codes, f"{name}_scale": scales, f"{name}_shape": shape}


def _mxfp4_tensors(name: str, weight: QuantizedWeight) -> dict[str, Writable]:
    grid = weight.shape[-2], weight.shape[-1] // CHUNK
    return {
        f"{name}_blocks": _lazy(weight, (*grid, CHUNK // 2), torch.uint8, lambda m: m.stored()[:1]),
        f"{name}_scales": _lazy(weight, grid, torch.uint8, lambda m: m.stored()[1:]),
    }


def are_fp8_blocks(tensors: Tensors, groups: list[Group], block: tuple[int, int]) -> bool:
    """Return whether each quantised weight among them is as the method "fp8" stores such blocks."""
    return all(
        stored.scheme == Scheme("fp8", block) and stored.tensors[1].name.endswith("_scale_inv")
        for stored in group_parts(tensors, groups, "").values()
        if isinstance(stored, StoredQuantized)
    )


def as_floats(tensors: Tensors, groups: list[Group]) -> dict[str, Writable]:
    """Return tensors for copying to another file, with any quantised weights in bf16."""

    def parts(stored: StoredQuantized) -> Iterator[Tensor]:
        for matrix in stored.unbind() if len(stored.shape) == 3 else [stored]:
            yield from matrix.on_cpu().float_parts(torch.bfloat16, transposed=False)

    return {
        name: LazyTensor(t.shape, torch.bfloat16, partial(parts, t))
        if isinstance(t, StoredQuantized)
        else t
        for name, t in group_parts(tensors, groups, "").items()
    }
