"""Each CUDA kernel against its reference in eager and compiled torch, and the card's bandwidth.

The shapes are an 8B Llama's and a 2.7B Mamba2's, in bf16. docs/performance.md gives the method.
"""

import argparse
import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from gpu_timing import CARD, PRESENT, bandwidth, device_seconds, failures, machine, randn, reported
from torch import Tensor

from boostr import ops
from boostr.ops import fp8, integer
from boostr.ops.arguments import tensors_in
from boostr.ops.registry import Op

TOKENS, INNER, VOCABULARY = (4096, 14336, 128256) if PRESENT else (64, 64, 64)


@dataclass
class Case:
    label: str
    op: Op[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    trains: bool = False


def cases() -> Iterator[Case]:
    wide = functools.partial(randn, dtype=torch.float32)
    x, inner = randn(TOKENS, 4096), randn(TOKENS, 5120)
    heads, tables = randn(1, TOKENS, 32, 128).transpose(1, 2), (wide(TOKENS, 64), wide(TOKENS, 64))
    xs, dt, a = randn(2, TOKENS // 2, 80, 64), randn(2, TOKENS // 2, 80), -wide(80).abs()
    b, c = randn(2, 2, TOKENS // 2, 1, 128)
    labels = torch.randint(VOCABULARY, (TOKENS // 4,), device=CARD)
    both = [
        Case("", ops.rms_norm, (x, randn(4096), 1e-5)),
        Case("", ops.gated_rms_norm, (inner, inner.clone(), randn(5120), 1e-5)),
        Case("", ops.swiglu, tuple(randn(2, TOKENS, INNER))),
        Case("", ops.apply_rope, (heads, *tables)),
        Case("", ops.causal_conv1d, (randn(1, TOKENS, 5376), randn(5376, 4), randn(5376))),
        Case("", ops.ssd_scan, (xs, dt, a, b, c), {"chunk_size": 256}),
    ]
    for case in both:
        yield case
        yield Case("and backward", case.op, case.args, case.kwargs, trains=True)
    head = x[: len(labels)], randn(VOCABULARY, 4096) / 64, labels
    yield Case("and backward, 1,024 tokens", ops.linear_cross_entropy, head, trains=True)
    del head
    yield Case("", ops.apply_rope_interleaved, (heads, *tables))
    yield Case("", ops.apply_rope_yarn, (heads, *tables, 1.1))
    steps, states = (
        ops.ssd_chunk_cumsum.reference(dt, a, None, 256, True),
        wide(2, -(-TOKENS // 512), 80, 64, 128),
    )
    yield Case("", ops.ssd_chunk_cumsum, (dt, a, None, 256, True))
    yield Case("", ops.ssd_chunk_state, (xs, b, *steps))
    yield Case("", ops.ssd_state_passing, (states, steps[1]))
    yield Case("", ops.ssd_chunk_scan, (xs, b, c, *steps, states))
    step = xs[0, :16], dt[0, :16], a, b[0, :16], c[0, :16], wide(16, 80, 64, 128)
    yield Case("16 rows", ops.ssd_step, step)
    yield Case("32,768 keys", ops.attention, (randn(1, 32, 1, 128), *randn(2, 1, 8, 32768, 128)))
    yield Case("", ops.fp8_quantize, (x,), {"granularity": "row"})
    yield Case("16 tensors", ops.fused_grad_unscale_clip, (list(wide(16, TOKENS * 1024)), 1.0, 8.0))
    weight = randn(INNER, 4096)
    codes = fp8.fp8_quantize.reference(weight, granularity="row")
    yield Case("1 row", ops.linear, (x[:1], weight))
    for rows, label in (1, "1 row"), (16, "16 rows"), (TOKENS, "4,096 rows"):
        yield Case(label, ops.fp8_linear, (x[:rows], *codes), {"granularity": "row"})
        for bits in 8, 4:
            with CARD:
                tiles, scales = integer.random_weight(INNER, 4096, bits, 32)
            args, layout = (x[:rows], tiles, scales.half(), None), {"shape": (INNER, 4096)}
            yield Case(f"int{bits}, {label}", integer.int_linear, args, layout | {"group_size": 32})


def runner(function: Callable[..., Any], case: Case) -> Callable[[], list[Tensor]]:
    """In training, the first argument and the floats of its dtype get gradients."""
    args = [
        arg.detach().requires_grad_() if case.trains and _trains(arg, case) else arg
        for arg in case.args
    ]

    def run() -> list[Tensor]:
        outputs = tensors_in([function(*args, **case.kwargs)])
        if not case.trains:
            return outputs
        leaves = [tensor for tensor in tensors_in(args) if tensor.requires_grad]
        return [*outputs, *torch.autograd.grad(outputs[0], leaves, outputs[0].detach())]

    return run


def _trains(arg: object, case: Case) -> bool:
    return isinstance(arg, Tensor) and arg.dtype == case.args[0].dtype


def timed(case: Case, compiled: bool, ceiling: float) -> str:
    """Return the case's row of the table."""
    functions: list[Callable[..., Any]] = [case.op, case.op.reference]
    if compiled and case.op is not ops.fused_grad_unscale_clip:  # it reads values
        torch.compiler.reset()
        functions.append(torch.compile(case.op.reference, dynamic=False))
    times = []
    for function in functions:
        with ops.use_backend(CARD.type if function is case.op else "reference"):
            run = runner(function, case)
            results = run()
            times.append(device_seconds(run))
    # Inputs are read once and results written once; a backward pass reads as much again.
    inputs = sum(tensor.nbytes for tensor in tensors_in(case.args))
    moved = inputs * (1 + case.trains) + sum(tensor.nbytes for tensor in results)
    moved += results[0].nbytes * case.trains
    ratios = [f"{seconds / times[0]:.1f}x" for seconds in times[1:]] + [""]
    cells = f"`{case.op.name}` {case.label}".strip(), f"{times[0] * 1e6:.0f}"
    return f"| {' | '.join((*cells, f'{moved / times[0] / ceiling:.0%}', *ratios[:2]))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compiled", action="store_true", help="time torch.compile too")
    args = parser.parse_args()
    ceiling = bandwidth()
    print(f"{machine()}: {ceiling / 1e9:.0f} GB/s")
    print("\n| Op | µs | Of bandwidth | Eager | Compiled |\n|---|--:|--:|--:|--:|")
    for case in cases():
        with reported(f"{case.op.name} {case.label}"):
            print(timed(case, args.compiled, ceiling))
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
