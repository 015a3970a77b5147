"""Triton functions that the kernels share."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def at(view: tl.tuple, indices: tl.tuple) -> tl.tensor:
    """Return pointers to `indices` of a `launch.view`, computed with 64-bit offsets."""
    pointers = view[0]
    for dim in tl.static_range(len(indices)):
        pointers = pointers + tl.cast(indices[dim], tl.int64) * view[dim + 1]
    return pointers


@triton.jit
def read(view: tl.tuple, indices: tl.tuple, live: tl.tensor) -> tl.tensor:
    """Load values as fp32, with zeros where not `live`."""
    return tl.load(at(view, indices), live, other=0.0).to(tl.float32)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x / (1 + tl.exp(-x))


@triton.jit
def silu_slope(x: tl.tensor) -> tl.tensor:
    gate = sigmoid(x)
    return gate * (1 + x * (1 - gate))


@triton.jit
def limited(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.where(x < low, low, tl.where(x > high, high, x))  # a NaN stays NaN


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """Return sums + a @ b from the tensor cores, at about fp32's accuracy for any two dtypes.

    An fp32 factor that is multiplied by a bf16 one is split into two bf16 terms, which costs a
    third as much as the general case.
    """
    if a.dtype == b.dtype and a.dtype != tl.float32:
        sums = tl.dot(a, b, sums)
    elif a.dtype == tl.float32 and b.dtype == tl.bfloat16:
        high = a.to(tl.bfloat16)
        sums = tl.dot(high, b, tl.dot((a - high).to(tl.bfloat16), b, sums))
    elif a.dtype == tl.bfloat16 and b.dtype == tl.float32:
        high = b.to(tl.bfloat16)
        sums = tl.dot(a, high, tl.dot(a, (b - high).to(tl.bfloat16), sums))
    else:
        sums = tl.dot(a.to(tl.float32), b.to(tl.float32), sums, input_precision="tf32x3")
    return sums


@triton.jit
def compact_dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """Like `dot`, with a loop over the three TF32 products of its general case.

    A kernel with many products then compiles in half the time, and spills fewer registers.
    """
    ALIKE: tl.constexpr = a.dtype == b.dtype and a.dtype != tl.float32
    if ALIKE or (a.dtype == tl.bfloat16 or b.dtype == tl.bfloat16):
        sums = dot(a, b, sums)
    else:
        a, b = a.to(tl.float32), b.to(tl.float32)
        a_high = (a.to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)
        b_high = (b.to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)
        for term in range(3):
            left = tl.where(term == 0, a - a_high, a_high)
            right = tl.where(term == 1, b - b_high, b_high)
            sums = tl.dot(left, right, sums, input_precision="tf32")
    return sums


@triton.jit
def release(HOPPER: tl.constexpr) -> None:
    """Let the next kernel start, as far as its `wait`."""
    if HOPPER:
        gdc_launch_dependents()


@triton.jit
def wait(HOPPER: tl.constexpr) -> None:
    """Let the next kernel start, and wait until the earlier ones have ended."""
    if HOPPER:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def touch(view: tl.tuple, indices: tl.tuple, live: tl.tensor, HOPPER: tl.constexpr) -> None:
    """Like `prefetch`, for the cache lines of scattered values. `view` may be None."""
    if HOPPER and view is not None:
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.s32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.u32 $0, 0; }",
            "=r,l,r",
            [at(view, indices).to(tl.int64), tl.cast(live, tl.int32)],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def prefetch(start: tl.tensor, count: tl.tensor, HOPPER: tl.constexpr) -> None:
    """Fetch values into the L2 cache. That cache is coherent, so this may precede `wait`."""
    if HOPPER:
        first = start.to(tl.int64)
        end = (start + count).to(tl.int64) & -16  # the instruction takes whole 16-byte pieces
        first = (first + 15) & -16
        tl.inline_asm_elementwise(
            """{ .reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0;
                 setp.gt.and.s32 p, $2, 0, p; @p cp.async.bulk.prefetch.L2.global [$1], $2; }""",
            "=&r,l,r",
            [first, (end - first).to(tl.int32)],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )
