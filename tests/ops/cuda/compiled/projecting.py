"""Calls of the projections and the experts, in each weight format."""

import torch
from compiled.tensors import floats, integers, wide

from boostr.ops.cuda import columns, experts, heads, one_row, quantized, routing, weights
from boostr.ops.formats import FORMATS, SYMMETRIC
from boostr.ops.integer import EXPONENTS


def weight_in(format, size=4096, group=None):
    if format == "float":
        return weights.of_floats(floats(size, size), None)
    if held := FORMATS.get(format):
        group = group or (128 if held.second == "zero" else held.size)
        codes = torch.empty(size // 16, size // held.size, held.words, 16, dtype=torch.int32)
        dtype = EXPONENTS if format == "mxfp4" else torch.float16
        scales = torch.empty(size // 16, size // group * held.floats, 16, dtype=dtype)
        layout = {"shape": (size, size), "group_size": group}
        return weights.of_integers(
            codes, scales, None, **layout, format=None if format in SYMMETRIC else format
        )
    if format == "e5m2":
        codes = torch.empty(size, size, dtype=torch.float8_e5m2)
        return weights.of_fp8(codes, wide(32, 32), floats(size), granularity=(128, 128))
    codes = torch.empty(size, size, dtype=torch.float8_e4m3fn)
    return weights.of_fp8(codes, wide(size, 1), None, granularity="row")


def stacked(weight, bias=None):
    values, scales = (t if t is None else torch.stack([t] * 8) for t in weight[:2])
    return weight._replace(values=values, scales=scales, bias=bias)


def calls_of_projections(formats=("float", "e4m3", "e5m2", "int8", "int4")):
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


def calls_of_other_integers():
    """Between them, these formats take every branch of the decoding."""
    x, dtype = floats(1, 4096), torch.get_default_dtype()
    for format in "uint4", "Q6_K", "IQ4_XS":
        weight = weight_in(format)
        one_row.project(x, [weight], dtype=dtype, residual=x, settled=True)
        weights.look_up(weight, integers(64), dtype)
    weights.look_up(weight_in("Q4_1"), integers(64), dtype)
    one_row.project(x, [weight_in("Q4_K")] * 2, dtype=dtype, gain=x[0], eps=1e-5, paired=True)
    mix = [weight_in(format) for format in ("Q4_K", "Q4_K", "Q6_K")]
    one_row.project(x, mix, dtype=dtype, gain=x[0], eps=1e-5, settled=True)
    quantized.linear(floats(8, 4096), weight_in("Q4_K"))
    quantized.linear(floats(64, 4096), weight_in("Q6_K"))
    order = torch.empty(8, 4096, dtype=torch.int32)
    columns.forward(x, order[0], None, inverse=False)
    columns.forward(x, order, integers(1, 2), inverse=True)


def calls_of_experts():
    options = dict(scoring="softmax", normalize=True, scale=1.0, bias=None, groups=1, top_groups=1)
    options |= dict(eps=1e-20, rated_by=2)
    routing.route(floats(64, 128), 8, **options)
    routing.route(wide(64, 128), 8, **options | dict(scoring="sigmoid", bias=wide(128), groups=4))
    routing.combine(floats(64, 8, 2048), wide(64, 8))
    for format in "float", "e4m3", "int4", "mxfp4", "Q4_K":
        stack = stacked(weight_in(format, 2048), floats(8, 2048) if format == "mxfp4" else None)
        for tokens in 1, 64:
            x, chosen = floats(tokens, 2048), integers(tokens, 2)
            out = experts.path(chosen, stack)(x, chosen, stack)
        experts.gradients(out, ["x", "weight"] if format == "float" else ["x"], x, chosen, stack)


def calls_with_a_scale_for_each_value():
    """Small groups and FP8 blocks load a whole tile of scales, so they need the most memory."""
    grouped, x, chosen = weight_in("uint4", group=16), floats(64, 4096), integers(64, 2)
    grouped = grouped._replace(scales=grouped.scales.float())
    for rows in x[:8], x:
        quantized.linear(rows, grouped)
    weights.look_up(grouped, integers(64), x.dtype)
    for weight in grouped, weight_in("e5m2"):
        heads.project(floats(64, 16, 4096), weight, (128, 256), False)
        experts.path(chosen, stacked(weight))(x, chosen, stacked(weight))
