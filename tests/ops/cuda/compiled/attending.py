"""Calls of the attention kernels."""

from compiled.tensors import floats, integers, wide

from boostr.ops.cuda import attention, prompt_attention


def calls_of_attention():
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
