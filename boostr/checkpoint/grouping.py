"""Find the several tensors of each quantised weight in a checkpoint, and check that they fit."""

import re
from dataclasses import replace

import torch

from boostr.checkpoint import gptq
from boostr.checkpoint.packed import StoredPacked, words_for
from boostr.checkpoint.quantization_config import KEY, Group
from boostr.checkpoint.quantized import (
    EXPONENT_DTYPES,
    SCALE_DTYPES,
    StoredBlocks,
    StoredMxfp4,
    StoredQuantized,
)
from boostr.checkpoint.tensors import Shape, StoredTensor, Tensors, is_valid_shape
from boostr.errors import CheckpointError
from boostr.models.registry import WHOLE_STACKS
from boostr.ops.formats import FORMATS, GGUF_NAMED
from boostr.ops.integer import CHUNK
from boostr.quant.schemes import FP8, MXFP4, Scheme

# The bytes in a block of each format that is saved as in a GGUF file.
BLOCK_BYTES = {
    name: (held.size * held.bits + held.size // held.span * held.floats * held.subbits) // 8
    + 2 * held.floats
    for name, held in FORMATS.items()
    if name in GGUF_NAMED
}
# Static scales for activations and the cache, which boostr does not quantise.
_UNUSED = re.compile(r"\.((input|output|activation|[qkv]|kv|prob)_(scale|zero_point))$")
# After a weight's name: packed integers, MXFP4, or a GGUF type.
CODES = re.compile(f"_(packed|blocks|{'|'.join(BLOCK_BYTES)})$")


def group_parts(tensors: Tensors, groups: list[Group], embedding: str) -> Tensors:
    """Replace the several tensors of each quantised weight by one StoredQuantized."""
    left, has_codes = dict(tensors), False
    for name, codes in tensors.items():
        weight = re.sub(r"\.qweight$", ".weight", CODES.sub("", name))
        is_float = codes.dtype.is_floating_point and codes.dtype.itemsize > 1
        is_weight = weight.rpartition(".")[2] in ("weight", *WHOLE_STACKS)
        if not is_weight or isinstance(codes, StoredQuantized) or (is_float and weight == name):
            continue
        if weight != name and weight in left:
            raise CheckpointError(f"{codes.path} holds both {name} and {left[weight].name}")
        module, has_codes = weight.removesuffix(".weight"), True
        if name.endswith(".qweight"):
            left[weight] = gptq.pop_weight(module, left, groups)
        else:
            ranked = sorted(groups, key=lambda group: -group.priority(module, module == embedding))
            left[weight] = pop_weight(name, left, [g for g in ranked if not g.packing])
    if has_codes and "lm_head.weight" not in left:
        left.pop("lm_head.weight_scale", None)  # a tied head's copy of the embedding's scales
    return {name: t for name, t in left.items() if not (has_codes and _UNUSED.search(name))}


def pop_weight(name: str, left: Tensors, groups: list[Group]) -> StoredQuantized:
    """Remove from `left` the codes called `name`, and the other tensors of their weight."""
    codes, weight = left.pop(name), CODES.sub("", name)
    if (suffix := name[len(weight) + 1 :]) in BLOCK_BYTES:
        found = _blocks(codes, suffix)
    elif suffix == "blocks":
        found = _pop_mxfp4(f"{weight}_scales", codes, left)
    elif suffix and codes.dtype == torch.uint8 and any(g.scheme == MXFP4 for g in groups):
        if codes.shape and not codes.shape[-1] % (CHUNK // 2):
            codes = codes.reshaped(*codes.shape[:-1], 2 * codes.shape[-1] // CHUNK, CHUNK // 2)
        found = _pop_mxfp4(f"{weight}_scale", codes, left)
    else:
        found = _pop_codes(weight, codes, left, groups)
    return pop_order(weight, replace(found, name=CODES.sub("", codes.name)), left)


def pop_order(weight: str, found: StoredQuantized, left: Tensors) -> StoredQuantized:
    """Add the order that boostr saves beside a weight whose columns it holds permuted."""
    if found.order or (order := left.pop(f"{weight}_order", None)) is None:
        return found
    fits = order.shape == (*found.shape[:-2], found.shape[-1]) and order.dtype == torch.int32
    if (
        not fits
        or (order.read().sort().values != torch.arange(found.shape[-1], device="cpu")).any()
    ):
        raise order.error(f"is not an order of {found.shape[-1]} columns")
    return replace(found, order=order)


def _blocks(raw: StoredTensor, format: str) -> StoredQuantized:
    size, length = FORMATS[format].size, BLOCK_BYTES[format]
    is_matrix = len(raw.shape) in (3, 4) and raw.numel and raw.shape[-1] == length
    if not is_matrix or raw.dtype != torch.uint8:
        raise raw.error(f"({raw.dtype}, {list(raw.shape)}) is not rows of {length}-byte blocks")
    return StoredBlocks.of((*raw.shape[:-2], size * raw.shape[-2]), Scheme(format, (1, size)), raw)


def _pop_mxfp4(name: str, blocks: StoredTensor, left: Tensors) -> StoredQuantized:
    if (scales := left.pop(name, None)) is None:
        raise blocks.error(f"holds MXFP4 codes, but its {name} is missing")
    is_matrix = (
        len(scales.shape) in (2, 3) and scales.numel and blocks.shape == (*scales.shape, CHUNK // 2)
    )
    if not is_matrix or blocks.dtype != torch.uint8 or scales.dtype not in EXPONENT_DTYPES:
        raise blocks.error(
            f"({blocks.dtype}, {list(blocks.shape)}) and its scales ({scales.dtype}, "
            f"{list(scales.shape)}) are not MXFP4, which has 16 bytes for each one-byte scale"
        )
    return StoredMxfp4.of((*scales.shape[:-1], CHUNK * scales.shape[-1]), MXFP4, blocks, scales)


def _pop_codes(
    weight: str, codes: StoredTensor, left: Tensors, groups: list[Group]
) -> StoredQuantized:
    """Remove a weight's other tensors from `left`, and use the first scheme that fits them."""

    def pop(*suffixes: str) -> StoredTensor:
        names = [f"{weight}_{suffix}" for suffix in suffixes]
        for name in filter(left.__contains__, names):
            return left.pop(name)
        raise codes.error(f"is {codes.dtype}, but its {' or '.join(names)} is missing")

    is_packed, shape = codes.name.endswith("_packed"), codes.shape
    if codes.dtype not in ((torch.int32,) if is_packed else (FP8, torch.int8)):
        raise codes.error(f"is {codes.dtype}; boostr reads e4m3, int8 and integers packed in int32")
    scales = pop("scale", *(["scale_inv"] if codes.dtype == FP8 else []))
    if scales.dtype not in (*SCALE_DTYPES, *EXPONENT_DTYPES):
        raise scales.error(f"is {scales.dtype}, which is not a dtype for scales")
    if is_packed:
        sizes = pop("shape")
        listed = sizes.read().double().nan_to_num(0, 0, 0) if sizes.shape == (len(shape),) else ()
        shape = tuple(map(int, listed))
    if len(shape) not in (2, 3) or min(shape) < 1 or not is_valid_shape(shape):
        raise codes.error("does not have the shape of a matrix")
    for group in groups:
        if _fits(group.scheme, shape, codes, scales):
            return _pop_extras(
                weight, StoredQuantized.of(shape, group.scheme, codes, scales), group, left
            )
    raise codes.error(
        f"({codes.dtype}, {list(codes.shape)}) and its scales ({list(scales.shape)}) fit no scheme "
        f"in the config's {KEY}. Check that config.json belongs to these weights"
    )


def _pop_extras(
    weight: str, plain: StoredQuantized, group: Group, left: Tensors
) -> StoredQuantized:
    """Add compressed-tensors' zero points and activation order, if the weight has them."""
    zeros, (codes, scales) = left.pop(f"{weight}_zero_point", None), plain.tensors
    if group.is_symmetric:
        if zeros and zeros.read().float().any():
            raise zeros.error("holds zero points, but the config does not say it is asymmetric")
        zeros = None
    elif zeros is None:
        raise codes.error(f"is asymmetric, but its {weight}_zero_point is missing")
    else:
        stack, count = plain.shape[:-2], plain.scheme.grid(plain.shape[-2:])[1]
        as_words = *stack, words_for(plain.shape[-2], plain.scheme.bits), count
        if (zeros.dtype, zeros.shape) not in ((torch.int32, as_words), (torch.int8, scales.shape)):
            found = f"{zeros.dtype}, {list(zeros.shape)}"
            raise zeros.error(f"({found}) does not hold a zero point for each scale")
    g_idx = left.pop(f"{weight}_g_idx", None) if codes.dtype != FP8 else None
    if g_idx is None and group.is_ordered and isinstance(plain.scheme.granularity, tuple):
        raise codes.error(f"has actorder 'group', but its {weight}_g_idx is missing")
    if g_idx is None and not plain.scheme.format.startswith("uint"):
        return plain
    packed = replace(StoredPacked.of(plain.shape, plain.scheme, codes, scales), zeros=zeros)
    return packed.with_groups(g_idx) if g_idx else packed


def _fits(scheme: Scheme, shape: Shape, codes: StoredTensor, scales: StoredTensor) -> bool:
    if len(shape) == 3:  # a stack of experts
        parts = (replace(tensor, shape=tensor.shape[1:]) for tensor in (codes, scales))
        return shape[:1] == codes.shape[:1] == scales.shape[:1] and _fits(scheme, shape[1:], *parts)
    grid, words = scheme.grid(shape), words_for(shape[1], scheme.bits)
    is_flat = grid[1] == 1 and len(scales.shape) < 2 and scales.numel == grid[0]
    return (
        scheme != MXFP4
        and (scheme.format == "fp8") == (codes.dtype == FP8)
        and (codes.dtype != torch.int32 or codes.shape == (shape[0], words))
        and (scales.shape == grid or is_flat)
    )
