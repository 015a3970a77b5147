"""Ops that each replace several ops of a decode step, so that it takes fewer launches.

Only `runtime.cuda.fusion` calls them, and they are not in `all_ops`.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from boostr.ops import fp8, integer, ssd
from boostr.ops.activation import swiglu
from boostr.ops.attention import attention, write_cache
from boostr.ops.checking import normal, sliced
from boostr.ops.cuda.weights import Weight, of_floats, of_fp8, of_integers
from boostr.ops.formats import FORMATS
from boostr.ops.norm import gated_rms_norm, rms_norm
from boostr.ops.registry import Op, Sample
from boostr.ops.rope import apply_rope


def _project_row(
    x: Tensor,
    weights: Sequence[Weight],
    *,
    dtype: torch.dtype,
    gate: Tensor | None = None,
    gain: Tensor | None = None,
    eps: float = 0.0,
    offset: float = 0.0,
    paired: bool = False,
    residual: Tensor | None = None,
    settled: bool = False,
) -> list[Tensor]:
    """Multiply the single row of x, in `dtype`, by each of up to four weights.

    With a `gain`, the row first goes through RMSNorm, gated if there is a `gate`. Two `paired`
    products are combined by SwiGLU. A `residual` is added to a single result. `settled` promises
    that no kernel still running writes the weights, so that they may be read early.
    """
    x = x.to(dtype)
    if gain is not None and gate is not None:
        x = gated_rms_norm.reference(x, gate, gain, eps)
    elif gain is not None:
        x = rms_norm.reference(x, gain, eps, offset=offset)
    outs = [weight.by_reference(x) for weight in weights]
    outs = [swiglu.reference(*outs)] if paired else outs
    return outs if residual is None else [outs[0] + residual]


def _attend_step(
    q: Tensor,
    new_k: Tensor,
    new_v: Tensor,
    k: Tensor,
    v: Tensor,
    slots: Tensor,
    spans: Tensor,
    scale: float | None,
    rope: tuple[Tensor, Tensor, Tensor] | None,
    sinks: Tensor | None,
) -> Tensor:
    """Rotate a token's query and key by (cos, sin, positions), cache the token, and attend.

    It calls the ops, so that heads too wide for the fused kernel still run on the ops' own.
    """
    if rope is not None:
        q, new_k = (apply_rope(t, *rope[:2], positions=rope[2]) for t in (q, new_k))
    k, v = write_cache(k, new_k, slots), write_cache(v, new_v, slots)
    return attention(q, k, v, spans=spans, scale=scale, sinks=sinks)


def _ssd_step_from_log(
    x: Tensor, dt: Tensor, a_log: Tensor, b: Tensor, c: Tensor, state: Tensor, options: Any
) -> Tensor:
    """Run `ssd_step` with a = -exp(a_log) and the keywords in the dict `options`."""
    return ssd.ssd_step.reference(x, dt, -a_log.float().exp(), b, c, state, **options)


def _weights(
    format: str, dtype: torch.dtype, counts: Sequence[int], width: int, biased: bool
) -> list[Weight]:
    def one(outputs: int) -> Weight:
        bias, floats = normal(dtype, outputs) if biased else None, torch.randn(outputs, width)
        if format == "float":
            return of_floats((floats * width**-0.5).to(dtype), bias)
        if format in fp8.FORMATS:
            granularity = (16, 24) if biased else "row"
            codes = fp8.fp8_quantize.reference(
                floats * width**-0.5, format=format, granularity=granularity
            )
            return of_fp8(*codes, bias, granularity=granularity)
        layout = dict(integer.format_layouts(outputs, width))[format]
        if format not in ("int4", "int8"):
            tiles = integer.random_format(format, layout["shape"], layout["group_size"])
            return of_integers(*tiles, bias, **layout)
        size = 64 if biased else 32
        tiles = integer.random_weight(outputs, width, int(format[-1]), size)
        return of_integers(*tiles, bias, shape=(outputs, width), group_size=size)

    return list(map(one, counts))


def _row_samples(dtype: torch.dtype) -> Iterator[Sample]:
    for format in "float", "e4m3", "int8", "int4":
        x, norm = normal(dtype, 1, 1, 101), {"gain": normal(dtype, 101), "eps": 0.1, "dtype": dtype}
        yield Sample(x.float(), _weights(format, dtype, (33, 17, 16, 18), 101, True), **norm)
        pair = _weights(format, dtype, (19, 19), 101, False)
        yield Sample(x, pair, **norm, offset=1.0, paired=True, settled=True)
        x, gate, gain = normal(dtype, 3, 2112)
        yield Sample(
            x, _weights(format, dtype, (21,), 2112, False),
            dtype=dtype, gate=gate, gain=gain, eps=1e-5, residual=normal(dtype, 21), settled=True,
        )  # fmt: skip
    for format in [name for name in FORMATS if name not in ("int8", "int4")]:
        x, norm = normal(dtype, 1, 1, 256), {"gain": normal(dtype, 256), "eps": 0.1, "dtype": dtype}
        pair = _weights(format, dtype, (13, 13), 256, True)
        yield Sample(x, pair[:1], **norm)
        yield Sample(x, pair, **norm, paired=True, settled=True)
    mix = ("Q4_K", 17), ("Q6_K", 19), ("Q4_K", 5)
    yield Sample(x, [_weights(name, dtype, (n,), 256, True)[0] for name, n in mix], **norm)


def _attention_samples(dtype: torch.dtype) -> Iterator[Sample]:
    for heads, groups, keys, width in (4, 2, 9, 24), (4, 1, 400, 64):
        q, new_k, new_v = (sliced(dtype, 3, count, 1, width) for count in (heads, groups, groups))
        k, v = normal(dtype, 2, 3, groups, keys, width)
        slots = torch.tensor([[keys - 1], [keys // 2], [-1]])
        spans = torch.stack([torch.tensor([[2], [0], [0]]), slots + 1], -1)
        angles = normal(torch.float32, 5, width // 2, scale=3)
        rope = angles.cos(), angles.sin(), torch.tensor([[4], [0], [2]])
        yield Sample(q, new_k, new_v, k, v, slots, spans, 0.3, None, normal(dtype, heads, scale=3))
        yield Sample(q, new_k, new_v, k, v, slots, spans, None, rope, None)


def _ssd_samples(dtype: torch.dtype) -> Iterator[Sample]:
    for sample in ssd.step_samples(dtype):
        (x, dt, a, *others), options = ssd.ssd_step.bind(sample.args, sample.kwargs)
        yield Sample(x, dt, (-a).log().to(dtype), *others, options)


project_row = Op(_project_row, _row_samples)
attend_step = Op(_attend_step, _attention_samples)
ssd_step_from_log = Op(_ssd_step_from_log, _ssd_samples)
