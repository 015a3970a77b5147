"""Weights that hold their columns in another order, and formats that are widened for a GPU."""

import pytest
import torch

import boostr
import tiny
import zoo
from boostr import ops
from boostr.ops.formats import FORMATS, SYMMETRIC
from boostr.quant import surgery, widening
from boostr.quant.schemes import Scheme
from boostr.quant.weights import give_memory, new_weight

CPU = torch.device("cpu")


def reordered(name, quant):
    """A quantised model with a random order for every matrix, and its float twin."""
    model = boostr.quantize(zoo.model(name), quant)
    floats = tiny.dequantised(model)
    for weight in surgery.quantized_weights(model):
        weight.order = torch.rand(*weight.shape[:-2], weight.shape[-1]).argsort().int()
    for path, layer in surgery.quantized_layers(model).items():
        held = floats.get_submodule(path).weight.data
        index = layer.weight.order.long().unsqueeze(-2).expand(held.shape)
        floats.get_submodule(path).weight.data = torch.empty_like(held).scatter_(-1, index, held)
    return model, floats


FAMILIES = pytest.mark.parametrize("name", ["llama", "mixtral", "deepseek_v3"])


@FAMILIES
@pytest.mark.parametrize("quant", ["fp8", "int8"])
@pytest.mark.usefixtures("no_grad")
def test_it_computes_and_replays_as_the_float_weight_does(name, quant):
    (model, floats), ids = reordered(name, quant), tiny.ids(1, 6)
    torch.testing.assert_close(tiny.dequantised(model).state_dict(), floats.state_dict())
    with ops.use_backend("reference"):
        cache, want = model.new_cache(1, 6), floats(ids).logits
        steps = [model(token, cache=cache).logits for token in ids.split(1, 1)]
    tiny.assert_matches(torch.cat(steps, 1), want)
    cache = model.new_cache(1, 6)
    for token in ids.split(1, 1):
        unrecorded = model(token, cache=cache.fork(), output_hidden_states=True).logits
        tiny.assert_matches(model(token, cache=cache).logits, unrecorded, 2e-2)
    assert (cache.replay.steps, cache.replay.obstacle) == (5, None)


@FAMILIES
def test_an_adapter_trains_on_it_and_merges(name):
    models, ids = reordered(name, "fp8"), tiny.ids(2, 9)  # FP8's kernels do not round their inputs
    for model in models:
        torch.manual_seed(0)
        tiny.randomise_adapter(boostr.add_lora(model, rank=2, alpha=1))
        model(ids, labels=ids).loss.backward()
    grads = ({k: p.grad for k, p in m.named_parameters() if p.requires_grad} for m in models)
    tiny.assert_matches(*grads, 1e-3)
    merged = (tiny.dequantised(boostr.merge_lora(model)).state_dict() for model in models)
    tiny.assert_matches(*merged)


def test_the_state_dict_has_the_order():
    model, other = (reordered("mixtral", "int4")[0] for _ in range(2))
    other.load_state_dict(model.state_dict())
    assert torch.equal(other(ids := tiny.ids(1, 5)).logits, model(ids).logits)
    with pytest.raises(RuntimeError, match=r"quantised differently.*order"):
        boostr.quantize(zoo.model("mixtral"), "int4").load_state_dict(model.state_dict())


@pytest.mark.parametrize("name", sorted(FORMATS.keys() - SYMMETRIC))
def test_widening_is_exact_where_it_says_so(name):
    held = FORMATS[name]
    size = 100 if held.second == "zero" else held.size
    own = new_weight((21, 512), Scheme(name, (1, size)))
    give_memory([own, wide := widening.widened(own)], torch.float32, CPU)
    own.codes.random_(-(2**31), 2**31)
    own.scales.normal_(0, 0.01)
    if held.second == "zero":
        own.scales[:, 1::2].random_(2**held.bits)
    widening.widen_into(wide, own)
    got, want = wide.dequantize(), own.dequantize()
    assert wide.scheme.format == "int8" and (got - want).norm() < 0.01 * want.norm()
    assert torch.equal(got, want) == widening.is_exact(name)
