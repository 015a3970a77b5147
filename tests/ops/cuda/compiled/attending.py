"""Calls of the attention kernels."""

from compiled.tensors import floats, integers, wide

from boostr.ops.cuda import attention, attention_gradients, prompt_attention


def calls_of_one_query():
    for width in 64, 128, 256:
        for sharing in 4, 32:
            q, new = floats(1, 2 * sharing, 1, width), floats(1, 2, 1, width)
            cache, spans = floats(1, 2, 4096, width), integers(1, 1, 2)
            tables = wide(1, width // 2), wide(1, width // 2), integers(1, 1)
            if sharing == 4:
                attention.step(q, new, new, cache, cache, integers(1, 1), spans, None, tables, None)
            else:
                attention.decode(q, cache, cache, spans=spans, scale=None, sinks=floats(64))
    attention.write_cache(cache, new, integers(1, 1))


def calls_of_a_few_queries():
    for width, length in (128, 4), (256, 4), (256, 16):
        q, k, v = floats(1, 8, length, width), *(floats(1, 2, 4096, width) for _ in "kv")
        prompt_attention.attend(q, k, v, spans=integers(1, length, 2), scale=None, sinks=None)


def calls_of_wide_heads():
    latents, options = (
        floats(1, 1, 4096, 576),
        dict(spans=integers(1, 1, 2), scale=None, sinks=None),
    )
    for heads in 16, 128:
        prompt_attention.attend(floats(1, heads, 1, 576), latents, latents[..., :512], **options)
    for heads in 16, 128:  # with values of their own, as in the op's sample and in Gemma 4
        prompt_attention.attend(
            floats(1, heads, 1, 576), latents, floats(1, 1, 4096, 512), **options
        )


def calls_of_training():
    for width, value_width in (64, 64), (128, 128), (192, 128), (256, 256):
        q, k, v = (
            floats(1, 32, 4096, width),
            floats(1, 8, 4096, width),
            floats(1, 8, 4096, value_width),
        )
        options = dict(spans=integers(1, 4096, 2), scale=None, sinks=floats(32))
        out = prompt_attention.attend(q, k, v, **options)
        attention_gradients.backward(out, ["k"], q, k, v, **options)


def calls_of_training_on_a_few_queries():
    for width in (256,):
        q, k, v = floats(1, 8, 64, width), *(floats(1, 2, 64, width) for _ in "kv")
        attention_gradients.backward(q, ["k"], q, k, v, spans=None, scale=None, sinks=None)
