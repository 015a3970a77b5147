"""Calls of the attention kernels."""

import torch
from compiled.projecting import weight_in
from compiled.tensors import floats, integers, wide

from boostr.ops.cuda import attention, attention_gradients, heads, int8_attention, prompt_attention


def inputs(count, groups, length, width, value_width):
    """Return q, k and v, and the keywords."""
    k, v = floats(1, groups, 4096, width), floats(1, groups, 4096, value_width)
    options = {"spans": integers(1, length, 2), "scale": None, "sinks": floats(count)}
    return (floats(1, count, length, width), k, v), options


def calls_of_one_query():
    for width in 64, 128, 256:
        (q, cache, _), options = inputs(64, 2, 1, width, width)
        attention.decode(q, cache, cache, **options)
        q, new, slots = floats(1, 8, 1, width), floats(1, 2, 1, width), integers(1, 1)
        tables = wide(1, width // 2), wide(1, width // 2), integers(1, 1)
        attention.step(q, new, new, cache, cache, slots, options["spans"], None, tables, None)
    attention.write_cache(cache, new, slots)


def calls_of_one_query_in_a_long_cache():
    """Each program has enough keys for a pipeline, which takes more shared memory."""
    for width in 128, 256:
        cache = floats(1, 2, 1 << 16, width)
        attention.decode(floats(1, 64, 1, width), cache, cache, spans=None, scale=None, sinks=None)


def calls_of_a_few_queries():
    for width, length in (128, 4), (256, 4), (256, 16):
        tensors, options = inputs(8, 2, length, width, width)
        prompt_attention.attend(*tensors, **options)
    attention_gradients.backward(tensors[0], ["k"], *tensors, **options)


def calls_of_wide_heads():
    for count in 16, 128:
        (q, latents, _), options = inputs(count, 1, 1, 576, 512)
        prompt_attention.attend(q, latents, latents[..., :512], **options)
    for length, width in (2, 576), (512, 512):  # with values of their own
        tensors, options = inputs(16, 1, length, width, 512)
        prompt_attention.attend(*tensors, **options)


def calls_of_training():
    for widths in (64, 64), (128, 128), (192, 128), (256, 256):
        tensors, options = inputs(32, 8, 4096, *widths)
        out = prompt_attention.attend(*tensors, **options)
        attention_gradients.backward(out, ["k"], *tensors, **options)


def calls_of_the_int8_cache():
    for length, width in (1, 128), (512, 256):
        (q, k, _), options = inputs(32, 8, length, width, width)
        codes, scales = k.to(torch.int8), wide(1, 8, 4096)
        int8_attention.attend(q, codes, codes, scales, scales, **options)
    int8_attention.write(codes, scales, floats(1, 8, 1, width), integers(1, 1))


def calls_of_head_products():
    heads.project(floats(1, 16, 4096), weight_in("int4"), (128, 256), False)
    for format, tokens in ("int4", 1), ("e5m2", 64):
        heads.project(floats(tokens, 16, 128), weight_in(format), (0, 128), True)
