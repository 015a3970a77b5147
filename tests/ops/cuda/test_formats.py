"""The kernels' decoding of every integer format, and models that are held in those formats."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import card
from boostr.ops import integer
from boostr.ops.columns import permute_columns
from boostr.ops.formats import FORMATS, LARGEST_EXPONENT, SYMMETRIC
from card import assert_like_reference

every_format = pytest.mark.parametrize("name", FORMATS)
# Zeros, the smallest subnormal, the largest subnormal, the smallest normal and the largest value.
EXTREMES = torch.tensor([0.0, -0.0, 2.0**-24, 1023 * 2.0**-24, -(2.0**-14), 65504, -65504, 1 / 3])


def layout_of(name, outputs, width, group_size=None):
    return {
        "shape": (outputs, width),
        "group_size": group_size or FORMATS[name].size,
        "format": None if name in SYMMETRIC else name,
    }


def with_every_byte(name, width):
    """A weight of 256 rows, in which each byte of a row takes every value."""
    held = FORMATS[name]
    stored = torch.rand(256, width // held.size * held.words * 4).argsort(0).to(torch.uint8)
    codes = integer.tiled(stored.contiguous().view(torch.int32)).unflatten(1, (-1, held.words))
    shape = 16, width // held.size * held.floats, 16
    scales = EXTREMES[torch.randint(len(EXTREMES), shape)].half()
    if name == "mxfp4":
        exponents = torch.randperm(shape[1] * 256) % (LARGEST_EXPONENT + 1)
        scales = exponents.to(torch.uint8).view(shape).view(integer.EXPONENTS)
    if held.second == "zero":
        scales[:, 1::2].random_(2**held.bits)
    return codes.contiguous(), scales


@every_format
def test_every_code_and_extreme_scales_are_looked_up_exactly(name, monkeypatch):
    if not card.PRESENT:  # the interpreter takes as long for a small tile as for a large one
        monkeypatch.setattr("boostr.ops.cuda.weights._ROWS", 256)
    args = torch.arange(256), *with_every_byte(name, 512)
    options = layout_of(name, 256, 512) | {"dtype": torch.float32}
    want = integer.int_embedding.reference(*args, **options)
    [kernel] = (k for k in integer.int_embedding.kernels if k.backend == "cuda")
    got = kernel.run(*integer.int_embedding.bind(card.on_card(args), options))
    assert want.isfinite().all() and torch.equal(got.cpu(), want)


@pytest.mark.parametrize("exponent", [0, 1, 200, LARGEST_EXPONENT, 255])
def test_a_row_times_mxfp4_keeps_any_magnitude(exponent):
    codes, scales = integer.random_format("mxfp4", (16, 64), 32)
    scales.view(torch.uint8).fill_(exponent)
    x = torch.randn(1, 64) * 2.0 ** (60 if exponent < 127 else -60)
    assert_like_reference(integer.int_linear, x, codes, scales, None, **layout_of("mxfp4", 16, 64))


@every_format
def test_a_row_that_takes_several_steps_of_the_loop(name):
    layout = dict(integer.format_layouts(16, 4200))[name]
    weight = integer.random_format(name, layout["shape"], layout["group_size"])
    x = torch.randn(1, layout["shape"][1]).half() + 1  # a total that is far from 0
    assert_like_reference(integer.int_linear, x, *weight, None, **layout)


@settings(max_examples=12)
@given(
    st.sampled_from(list(FORMATS)),
    st.sampled_from([1, 1, 3, 70]),
    st.integers(1, 300),
    st.integers(1, 35),
    st.sampled_from([7, 16, 32, 64, 96, 999]),
    st.integers(0, 2**31),
)
def test_products_and_gradients_at_any_size(name, rows, width, outputs, group_size, seed):
    torch.manual_seed(seed)
    if (held := FORMATS[name]).subplanes or name == "mxfp4":
        group_size = held.size
        width += -width % held.size if held.subplanes else 0
    weight = integer.random_format(name, (outputs, width), group_size)
    args = torch.randn(rows, width), *weight, torch.randn(outputs)
    layout = layout_of(name, outputs, width, group_size)
    assert_like_reference(integer.int_linear, *args, **layout, trains=True)


@pytest.mark.parametrize("inverse", [False, True])
def test_permuting_for_an_unknown_expert_gives_nan(inverse):
    from boostr.ops.cuda import columns

    x, order = torch.randn(1, 9), torch.rand(2, 9).argsort().int()
    args = card.on_card((x, order, torch.tensor([[-1, 1, 2]])))
    got = columns.forward(*args, inverse=inverse).cpu()
    assert got[0, ::2].isnan().all()
    assert torch.equal(got[:, 1], permute_columns.reference(x, order[1], inverse=inverse))
