"""Compiles the kernels for a card that need not be here: `python ahead_of_time.py 90`.

Calls of real sizes are made on meta tensors, and each launch compiles instead of running. It
prints a JSON object: for each kernel, the dtypes and shared memory of its builds.
"""

import json
import math
import sys
from collections import defaultdict

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from boostr.ops.cuda import launch

CAPABILITY = int(sys.argv[1])
launch.capability = lambda device: CAPABILITY  # before the modules that import it

from boostr.ops.cuda import (  # noqa: E402
    activation,
    attention,
    clipping,
    conv,
    delta,
    experts,
    fp8,
    loss,
    norm,
    one_row,
    prompt_attention,
    quantized,
    rope,
    routing,
    sampling,
    ssd,
    ssd_gradients,
    ssd_step,
    weights,
)

TARGET = GPUTarget("cuda", CAPABILITY, 32)
builds = defaultdict(dict)


def build(kernel, *args, grid, warmup, **options):
    """As a launch would specialise it."""
    backend = make_backend(TARGET)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    parsed, *source = kernel._pack_args(backend, options, *bind(*args, **options))
    built = triton.compile(ASTSource(kernel, *source), target=TARGET, options=parsed.__dict__)
    dtype = torch.get_default_dtype()
    builds[f"{kernel.__module__}.{kernel.__name__}"][built.hash, dtype] = built, dtype


def floats(*shape):
    return torch.empty(shape)


def wide(*shape):
    return torch.empty(shape, dtype=torch.float32)


def integers(*shape):
    return torch.empty(shape, dtype=torch.int64)


def rows():
    for width in 1024, 4096:
        x, weight = floats(64, width), floats(width)
        gate = x if width == 1024 else None
        norm.gated_forward(x, gate, weight, 1e-5, groups=1)
        norm.gated_backward(x, ["weight"], x, gate, weight, 1e-5, groups=1)
    norm.post_gated_forward(floats(64, 128), floats(64, 128), floats(128), 1e-5)
    norm.layer_forward(x, weight, weight, 1e-5)
    activation.clamped(x, alpha=1.7, limit=7.0)
    for gelu in False, True:
        activation.forward(x, x, gelu=gelu)
        activation.backward(x, [], x, x, gelu=gelu)
    heads, table = floats(2, 32, 64, 128), wide(128, 64)
    rope.forward(heads, table, table, positions=integers(2, 64))
    rope.forward(heads, table, table, positions=None, interleaved=True)
    sampling.greedy(x)
    loss.row_losses(x, integers(64), True)
    for kernel, last in (clipping._measure, 2), (clipping._rescale, 1):
        extra = torch.empty(last, dtype=torch.float64)
        launch.launch(kernel, (1,), x, integers(3), extra, **clipping.TILING)
    fp8.quantize(x, format="e4m3", granularity="tensor", scale=None)
    fp8.quantize(x, format="e5m2", granularity=(32, 128), scale=None)


def attending():
    for width in 64, 128, 256:
        for sharing in 4, 32:
            q, new = floats(1, 2 * sharing, 1, width), floats(1, 2, 1, width)
            cache, spans = floats(1, 2, 4096, width), integers(1, 1, 2)
            tables = wide(1, width // 2), wide(1, width // 2), integers(1, 1)
            if sharing == 4:
                attention.step(q, new, new, cache, cache, integers(1, 1), spans, None, tables, None)
            else:
                attention.decode(q, cache, cache, spans=spans, scale=None, sinks=floats(64))
        for length in 8, 512:
            q, spans = floats(1, 8, length, width), integers(1, length, 2)
            prompt_attention.attend(q, cache, cache, spans=spans, scale=None, sinks=None)
    attention.write_cache(cache, new, integers(1, 1))


def scanning():
    x, taps, bias = floats(2, 256, 5376), floats(5376, 4), floats(5376)
    marks = {"mask": torch.empty(2, 256, dtype=torch.bool), "seq_idx": integers(2, 256)}
    state = floats(2, 3, 5376)
    conv.forward(x[:, :1], taps, bias, activation="silu", state=state, mask=None, seq_idx=None)
    conv.forward(x, taps, bias, activation="silu", state=state, **marks)
    conv.backward(x, ["weight"], x, taps, bias, activation="silu", state=None, **marks)
    x, dt, a, b = floats(2, 256, 80, 64), floats(2, 256, 80), wide(80), floats(2, 256, 1, 128)
    state = wide(2, 80, 64, 128)
    options = dict(d=floats(80), dt_bias=floats(80), dt_softplus=True, dt_limit=(0, math.inf))
    scan = options | marks | {"chunk_size": 256, "initial_state": state}
    ssd.scan(x, dt, a, b, b, **scan)
    ssd_gradients.backward(x, state, [], x, dt, a, b, b, **scan)
    for depth in 128, 256:
        b, state = floats(2, 1, depth), wide(2, 80, 64, depth)
        ssd_step.step(x[:, 0], dt[:, 0], a, b, b, state, **options, mask=None, logarithm=True)
    q, v, a = floats(2, 256, 16, 128), floats(2, 256, 32, 128), floats(2, 256, 32)
    inputs, rates, state = (q, q, v, a, a), (wide(32), wide(32)), wide(2, 32, 128, 128)
    delta.rule(*inputs, *rates, beta_scale=1.0, initial_state=state, **marks)
    delta.step(*(t[:, 0] for t in inputs), *rates, state, beta_scale=1.0, mask=None)


def weight_in(format, size=4096):
    if format == "float":
        return weights.of_floats(floats(size, size), None)
    if format.startswith("int"):
        codes = torch.empty(size // 16, size // 32, int(format[-1]), 16, dtype=torch.int32)
        scales = torch.empty(size // 16, size // 32, 16, dtype=torch.float16)
        return weights.of_integers(codes, scales, None, shape=(size, size), group_size=32)
    if format == "e5m2":
        codes = torch.empty(size, size, dtype=torch.float8_e5m2)
        return weights.of_fp8(codes, wide(32, 32), floats(size), granularity=(128, 128))
    codes = torch.empty(size, size, dtype=torch.float8_e4m3fn)
    return weights.of_fp8(codes, wide(size, 1), None, granularity="row")


def projecting(formats=("float", "e4m3", "e5m2", "int8", "int4")):
    x, dtype = floats(1, 4096), torch.get_default_dtype()
    for format in formats:
        weight = weight_in(format)
        one_row.project(x, [weight], dtype=dtype, residual=x, settled=True)
        if format != "e5m2":  # whose tiles are e4m3's
            if format != "e4m3":  # which has the same tiles with a norm as without
                one_row.project(x, [weight] * 3, dtype=dtype, gain=x[0], eps=1e-5)
            one_row.project(x, [weight] * 2, dtype=dtype, gain=x[0], eps=1e-5, paired=True)
        if format != "float":
            weights.look_up(weight, integers(64), dtype)
            for count in 8, 64:
                quantized.linear(floats(count, 4096), weight)


def choosing():
    options = dict(scoring="softmax", normalize=True, scale=1.0, bias=None, groups=1, top_groups=1)
    options |= dict(eps=1e-20, rated_by=2)
    routing.route(floats(64, 128), 8, **options)
    routing.route(wide(64, 128), 8, **options | dict(scoring="sigmoid", bias=wide(128), groups=4))
    routing.combine(floats(64, 8, 2048), wide(64, 8))
    for format in "float", "e4m3", "int8", "int4":
        one = weight_in(format, 2048)
        values, scales = (t if t is None else torch.stack([t] * 8) for t in one[:2])
        stack = one._replace(values=values, scales=scales)
        for tokens in 1, 64:
            x, chosen = floats(tokens, 2048), integers(tokens, 2)
            out = experts.path(chosen, stack)(x, chosen, stack)
        experts.gradients(out, ["x", "weight"] if format == "float" else ["x"], x, chosen, stack)


if __name__ == "__main__":
    JITFunction.run = build
    torch.set_default_device("meta")
    for dtype in torch.bfloat16, torch.float16, torch.float32:
        torch.set_default_dtype(dtype)
        for calls in rows, attending, scanning, projecting, choosing:
            calls()
    report = {
        name: [[str(dtype), built.metadata.shared] for built, dtype in each.values()]
        for name, each in builds.items()
    }
    print(json.dumps(report))
