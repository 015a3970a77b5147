import functools

import pytest
import torch

from boostr import ops

VARIANTS = {
    "halves": ops.apply_rope,
    "interleaved": ops.apply_rope_interleaved,
    "yarn 1.0": functools.partial(ops.apply_rope_yarn, attn_scale=1.0),
    "yarn 1.0826": functools.partial(ops.apply_rope_yarn, attn_scale=1.0826),
}
every_variant = pytest.mark.parametrize("rope", VARIANTS.values(), ids=VARIANTS)


def caches(rows=4, width=4, dtype=torch.float32):
    angles = torch.randn(rows, width, dtype=dtype)
    return angles.cos(), angles.sin()


def test_it_is_a_product_of_complex_numbers(backend):
    x, (cos, sin) = torch.randn(2, 3, 4, 8), caches()
    turn = torch.complex(cos, sin)
    halves = torch.complex(x[..., :4], x[..., 4:]) * turn
    halves = torch.cat([halves.real, halves.imag], -1)
    neighbours = torch.view_as_real(torch.view_as_complex(x.view(2, 3, 4, 4, 2)) * turn).flatten(-2)
    torch.testing.assert_close(ops.apply_rope(x, cos, sin), halves)
    torch.testing.assert_close(ops.apply_rope_yarn(x, cos, sin, 1.0826), halves * 1.0826)
    torch.testing.assert_close(ops.apply_rope_interleaved(x, cos, sin), neighbours)


@every_variant
def test_gradients_agree_with_finite_differences(rope):
    x = torch.randn(1, 2, 4, 8, dtype=torch.float64, requires_grad=True)
    cos, sin = caches(dtype=torch.float64)
    assert torch.autograd.gradcheck(lambda x: rope(x, cos, sin), x)
    rope(x, cos, sin).sum().backward()
    assert x.grad.ne(0).all()


@every_variant
def test_longer_caches_are_narrowed_and_positions_pick_rows(rope, backend):
    x, (cos, sin) = torch.randn(1, 2, 4, 8), caches(9)
    assert torch.equal(rope(x, cos, sin), rope(x, cos[:4], sin[:4]))
    picked = rope(x, cos, sin, positions=torch.arange(5, 9)[None])
    assert torch.equal(picked, rope(x, cos[5:], sin[5:]))


@every_variant
def test_fp32_caches_serve_bf16_input(rope, backend):
    x, (cos, sin) = torch.randn(1, 2, 4, 8).bfloat16(), caches()
    torch.testing.assert_close(
        rope(x, cos, sin), rope(x.float(), cos, sin).bfloat16(), atol=2e-2, rtol=2e-2
    )


@every_variant
@pytest.mark.parametrize(
    ("arg", "shape"),
    [
        ("x", (2, 4, 8)),
        ("x", (1, 2, 4, 7)),
        *[
            (arg, shape)
            for arg in ("cos_cache", "sin_cache")
            for shape in ((4,), (1, 4, 4), (4, 8), (3, 4))
        ],
    ],
)
def test_a_bad_argument_is_named(rope, arg, shape, backend):
    good = dict(x=torch.ones(1, 2, 4, 8), cos_cache=torch.ones(4, 4), sin_cache=torch.ones(4, 4))
    with pytest.raises(ops.InvalidArgument, match=arg) as caught:
        rope(**good | {arg: torch.ones(shape)})
    assert caught.value.arg == arg


@pytest.mark.parametrize("position", [-1, 4])
def test_a_position_outside_the_caches_is_refused(position, backend):
    with pytest.raises(ops.InvalidArgument, match="positions"):
        ops.apply_rope(torch.ones(1, 1, 1, 8), *caches(), positions=torch.tensor([[position]]))
