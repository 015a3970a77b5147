"""Each CUDA kernel against its reference in eager and compiled torch, and the card's bandwidth.

The shapes are real models', in bf16. The error is relative to the reference's results and
gradients, which are in bf16 too. docs/performance.md gives the method.
"""

import argparse
import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from gpu_cases import run_cases
from gpu_timing import CARD, PRESENT, bandwidth, device_seconds, machine, randn
from torch import Tensor

from boostr import ops
from boostr.ops import fp8, integer
from boostr.ops.arguments import map_tensors, tensors_in
from boostr.ops.registry import Op

TOKENS, INNER, VOCABULARY = (4096, 14336, 128256) if PRESENT else (64, 64, 64)
wide = partial(randn, dtype=torch.float32)
_bandwidth = functools.cache(bandwidth)


@dataclass
class Case:
    label: str
    op: Op[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    trains: bool | None = False  # None is both without and with the backward pass

    def copied(self) -> "Case":
        """Some ops change their arguments in place."""
        return dataclasses.replace(self, args=map_tensors(Tensor.clone, self.args))


def delta_cases() -> Iterator[Case]:
    """Qwen3.5 9B's recurrent layer, and the norms and activations of other new families."""
    (q, k), v, (a, b) = (
        randn(2, 1, TOKENS, 16, 128),
        randn(1, TOKENS, 32, 128),
        randn(2, 1, TOKENS, 32),
    )
    rates = randn(32) - 3, randn(32)
    yield Case("", ops.gated_delta_rule, (q, k, v, a, b, *rates), trains=None)
    for rows in 1, 16:
        step = *(t[0, :rows] for t in (q, k, v, a, b)), *rates, wide(rows, 32, 128, 128)
        yield Case(f"batch {rows}", ops.gated_delta_step, step)
    yield Case("", ops.post_gated_rms_norm, (v, v.flip(1), randn(128), 1e-6), trains=None)
    yield Case("", ops.layer_norm, (randn(TOKENS, 4096), *randn(2, 4096), 1e-5), trains=None)
    yield Case("", ops.clamped_swiglu, (randn(TOKENS, 5760),), trains=None)
    short = randn(1, TOKENS, 2048), randn(2048, 3), None
    yield Case("3 taps", ops.causal_conv1d, short, {"activation": None}, trains=None)


def attention_cases() -> Iterator[Case]:
    """Llama 8B's heads, gpt-oss's with sinks and a window, and DeepSeek's over a latent."""
    keys = 8 * TOKENS
    yield Case("32,768 keys", ops.attention, (randn(1, 32, 1, 128), *randn(2, 1, 8, keys, 128)))
    plain = randn(1, 32, TOKENS, 128), *randn(2, 1, 8, TOKENS, 128)
    yield Case("a prompt", ops.attention, plain, trains=None)
    half, ends = TOKENS // 2, torch.arange(1, TOKENS // 2 + 1, device=CARD)
    narrow, sinks = (randn(1, 64, half, 64), *randn(2, 1, 8, half, 64)), {"sinks": randn(64)}
    yield Case("sinks", ops.attention, narrow, sinks, trains=None)
    window = {"spans": torch.stack([(ends - 128).clamp(min=0), ends], -1)[None]}
    yield Case("sinks and a window", ops.attention, narrow, sinks | window, trains=None)
    expanded = *randn(2, 1, 16, half, 192), randn(1, 16, half, 128)
    yield Case("keys wider than values", ops.attention, expanded, trains=None)
    latents = randn(1, 1, TOKENS, 576)
    for heads, queries in (16, 1), (128, 1), (16, 8):
        given = randn(1, heads, queries, 576), latents, latents[..., :512]
        yield Case(f"a latent, {heads} heads of {queries}", ops.attention, given)


def format_cases() -> Iterator[Case]:
    x, shape = randn(TOKENS, 4096), (INNER, 4096)
    weight = randn(*shape)
    codes = fp8.fp8_quantize.reference(weight, granularity="row")
    yield Case("1 row", ops.linear, (x[:1], weight))
    sizes = {"1 row": 1, "16 rows": 16, "4,096 rows": TOKENS}
    for name, layout in integer.format_layouts(*shape):
        if name in ("int4", "int8", "mxfp4", "uint4", "Q4_K", "Q6_K"):
            layout["group_size"] = 128 if name == "uint4" else layout["group_size"]
            with CARD:
                tiles, scales = integer.random_format(name, shape, layout["group_size"])
            scales = scales.half() if scales.dtype == torch.float32 else scales
            for label, rows in sizes.items():
                args = x[:rows], tiles, scales, None
                yield Case(f"{name}, {label}", integer.int_linear, args, layout)
    for label, rows in sizes.items():
        yield Case(label, ops.fp8_linear, (x[:rows], *codes), {"granularity": "row"})


def expert_cases() -> Iterator[Case]:
    """Qwen3 30B's experts. A few tokens read only some, so their share of bandwidth is too high."""
    count = 128 if PRESENT else 8
    weight, x = randn(count, 768 if PRESENT else 32, 2048) / 45, randn(TOKENS // 4, 2048)
    chosen = torch.rand(len(x), count, device=CARD).topk(8).indices
    for rows in 1, 16:
        yield Case(f"batch {rows}", ops.expert_linear, (x[:rows], chosen[:rows], weight))
    yield Case("1,024 tokens", ops.expert_linear, (x, chosen, weight), trains=None)
    for rows in 1, 16:
        logits, uniform = randn(rows, VOCABULARY) * 3, torch.rand(rows, device=CARD)
        yield Case(f"greedy, batch {rows}", ops.sample_token, (logits,))
        yield Case(f"top_p, batch {rows}", ops.sample_token, (logits, uniform), {"top_p": 0.9})


def dense_cases() -> Iterator[Case]:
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
    yield from (dataclasses.replace(case, trains=None) for case in both)
    head = x[: len(labels)], randn(VOCABULARY, 4096) / 64, labels
    yield Case("1,024 tokens", ops.linear_cross_entropy, head, trains=True)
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
    yield Case("", ops.fp8_quantize, (x,), {"granularity": "row"})
    yield Case("16 tensors", ops.fused_grad_unscale_clip, (list(wide(16, TOKENS * 1024)), 1.0, 8.0))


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


def timed(case: Case, compiled: bool) -> None:
    """Print the case's row of the table. The reference comes last, since it may not fit."""
    unchanged = case.copied()
    with ops.use_backend(CARD.type), ops.trace() as calls:
        results = runner(case.op, case.copied())()
        seconds = device_seconds(runner(case.op, case))
    # Inputs are read once and results written once; a backward pass reads as much again.
    inputs = sum(tensor.nbytes for tensor in tensors_in(case.args))
    moved = inputs * (2 if case.trains else 1) + sum(tensor.nbytes for tensor in results)
    moved += results[0].nbytes * bool(case.trains)
    name = f"`{case.op.name}` {case.label}".strip()
    name += " (no kernel)" * bool(calls[case.op.name, "reference"])
    cells = [name, f"{seconds * 1e6:.0f}", f"{moved / seconds / _bandwidth():.0%}"]
    try:
        with ops.use_backend("reference"):
            wanted = runner(case.op.reference, unchanged)()
            pairs = [(a.double(), b.double()) for a, b in zip(results, wanted, strict=True)]
            errors = [((a - b).norm() / b.norm().clamp(min=1e-30)).detach() for a, b in pairs]
            cells.append(f"{torch.stack(errors).max():.1e}" if errors else "")
            del results, wanted, pairs
            references = [case.op.reference]
            if compiled and case.op is not ops.fused_grad_unscale_clip:  # it reads values
                torch.compiler.reset()
                references.append(torch.compile(case.op.reference, dynamic=False))
            for function in references:
                cells.append(f"{device_seconds(runner(function, case), 3) / seconds:.1f}x")
    finally:
        print(f"| {' | '.join(cells)} |")


def cases(args: argparse.Namespace) -> Iterator[tuple[str, Callable[[], None]]]:
    for group in delta_cases, attention_cases, format_cases, expert_cases, dense_cases:
        try:
            for case in group():
                for trains in (False, True) if case.trains is None else (case.trains,):
                    label = f"{case.label}{', and backward' * trains}".removeprefix(", ")
                    own = dataclasses.replace(case, label=label, trains=trains)
                    if all(word in f"{case.op.name} {label}" for word in args.only):
                        yield f"{case.op.name} {label}", partial(timed, own, args.compiled)
        except Exception as error:
            yield group.__name__, partial(_raise, error)


def _raise(error: Exception) -> None:
    raise error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="words that a case must have, such as delta")
    parser.add_argument("--compiled", action="store_true", help="time torch.compile too")
    args = parser.parse_args()
    print(f"{machine()}: {bandwidth() / 1e9:.0f} GB/s")
    print("\n| Op | µs | Of bandwidth | Error | Eager | Compiled |\n|---|--:|--:|--:|--:|--:|")
    run_cases(partial(cases, args))


if __name__ == "__main__":
    main()
