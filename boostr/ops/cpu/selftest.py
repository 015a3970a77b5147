"""Compares two builds for a few milliseconds, to catch a faulty compiler or processor."""

from collections.abc import Iterator
from typing import Any

import torch

from boostr.ops.cpu.library import Library
from boostr.ops.formats import FORMATS

Call = tuple[str, tuple[int, ...], tuple[Any, ...], tuple[float, ...]]


def disagreement(library: Library, trusted: Library) -> str | None:
    """Return the name of a kernel on which the two builds differ, or None."""
    for kernel, shape, tensors, scalars in _calls():
        dtype = tensors[0].dtype if tensors[0].itemsize > 1 else torch.float32
        got, want = torch.zeros(2, *shape, dtype=dtype, device="cpu")
        library.run(library.encode(kernel, (got, *tensors), scalars))
        trusted.run(trusted.encode(kernel, (want, *tensors), scalars))
        tolerance = max(2 * torch.finfo(want.dtype).eps, 1e-4)
        if not (got - want).abs().max() <= tolerance * want.abs().max():
            return kernel
    return None


def _calls() -> Iterator[Call]:
    """Yield calls that together use every instruction-specific function of the vector type."""
    generator = torch.Generator().manual_seed(0)  # the user's own random stream stays untouched
    values = torch.randn(8192, generator=generator, dtype=torch.float32, device="cpu")
    one = values.new_ones(1, 1)
    # Inputs that the integer kernels' rounding leaves unchanged.
    whole = values[:4480].sign().view(35, 128, 1).mul(values.new_tensor([1, -1])).view(35, 256)
    for number, (name, held) in enumerate(FORMATS.items()):
        if name in ("int4", "int8", "mxfp4", "Q4_K", "Q6_K"):
            blocks = 256 // held.size
            codes = values[: 48 * blocks * held.words].view(torch.int32).view(3, blocks, -1, 16)
            scales = values[: 48 * blocks * held.floats].half().view(3, -1, 16)
            if name == "mxfp4":
                scales = torch.full_like(scales, 125, dtype=torch.uint8).view(torch.float8_e5m2)
            # 35 rows cross a panel, with any matrix instructions. Fewer stream past the codes.
            for rows, precise in (35, False), (9, False), (1, False), (2, name == "int8"):
                tensors = whole[:rows], codes, scales, None
                yield "int_linear", (rows, 48), tensors, (held.size, number, precise)
    for dtype in torch.bfloat16, torch.float16, torch.float32:
        typed = values.to(dtype)
        x, weight = typed[:980].view(14, 70), typed[1000:5900].view(70, 70)
        yield "linear_few", (14, 70), (x, weight, typed[:70]), ()
        yield "linear_many", (14, 70), (x, weight, None), ()
        yield "product", (70, 70), (weight.t(), weight.t(), *[None] * 4), (0, False)
        yield "fp8_linear_few", (14, 70), (x, weight.to(torch.float8_e4m3fn), None, one), (70, 70)
        yield "fp8_rows", (14, 70), (x.to(torch.float8_e4m3fn), one, None), (70, 70, False)
        yield "swiglu", (14, 70), (x, weight[:14]), ()
        q, k, v = (typed[i : i + 2880].view(1, 2, 20, 72) for i in (0, 2000, 4000))
        yield "attention_tiled", (1, 2, 20, 72), (q, k, v, None), (0.1,)
        yield "attention_decode", (1, 2, 1, 72), (q[:, :, :1], k, v, None), (0.1,)
