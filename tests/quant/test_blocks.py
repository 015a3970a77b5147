"""GGUF's blocks against the `gguf` package, which says what they mean."""

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from boostr.ops.formats import FORMATS
from boostr.quant import blocks
from boostr.quant.weights import give_memory, new_weight


def random_blocks(name, rows, count):
    """Return random bytes of a GGUF type, and their values. Blocks with wild scales are redrawn."""
    kind = gguf.GGMLQuantizationType[name]
    raw = torch.randint(256, (20 * rows * count + 200, gguf.GGML_QUANT_SIZES[kind][1]))
    raw = raw.to(torch.uint8)
    with np.errstate(all="ignore"):
        values = torch.from_numpy(gguf.dequantize(raw.numpy(), kind))
    kept = (values.abs() < 1e30).all(1).nonzero()[: rows * count, 0]
    return raw[kept].view(rows, -1), values[kept].view(rows, -1)


@pytest.mark.parametrize("name", blocks.SCHEMES)
@given(rows=st.integers(1, 35), count=st.integers(1, 3))
def test_blocks_keep_their_bits_and_their_values(name, rows, count):
    raw, values = random_blocks(name, rows, count)
    weight = new_weight(values.shape, blocks.SCHEMES[name])
    give_memory([weight], torch.float32, torch.device("cpu"))
    blocks.write_blocks(weight, slice(0, rows), raw)
    assert torch.equal(weight.dequantize(), values)
    assert torch.equal(blocks.read_blocks(weight, slice(0, rows)), raw)


@pytest.mark.parametrize("name", blocks.SCHEMES)
def test_a_weight_takes_the_memory_of_its_blocks(name):
    size, nbytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    padding = 2 * (name == "IQ4_XS")  # to whole words
    assert new_weight((16, size), blocks.SCHEMES[name]).nbytes == 16 * (nbytes + padding)


@pytest.mark.parametrize("name", FORMATS)
def test_packing_undoes_unpacking(name):
    held = FORMATS[name]
    words = torch.randint(-(2**31), 2**31, (5, 3, held.words)).int()
    if name == "IQ4_XS":
        words[..., 0] &= -(2**16)
    assert torch.equal(held.pack(held.unpack(words.flatten(1))), words.flatten(1))


@pytest.fixture(params=["native", "torch"])
def either_way(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(blocks, "tile_blocks", lambda *_: False)


@pytest.mark.parametrize("name", blocks.SCHEMES)
def test_bands_fill_a_weight_and_a_bad_scale_is_refused(name, either_way, monkeypatch):
    monkeypatch.setattr(blocks, "_BAND", 1)
    raw, values = random_blocks(name, 37, 3)
    weight = new_weight(values.shape, blocks.SCHEMES[name])
    give_memory([weight], torch.float32, torch.device("cpu"))
    for rows in reversed(blocks.bands(weight)):
        blocks.write_blocks(weight, rows, raw[rows])
    assert torch.equal(weight.dequantize(), values)
    raw[-1, -raw.shape[1] // 3 :] = 0xFD  # NaN in fp16, and too large an exponent
    with pytest.raises(ValueError, match="not finite"):
        blocks.write_blocks(weight, slice(0, 37), raw)
