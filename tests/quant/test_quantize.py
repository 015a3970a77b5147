import copy
import pickle
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import boostr
import tiny
from boostr import ops
from boostr.evaluation.report import weight_bytes
from boostr.quant.surgery import quantized_layers, quantized_weights

pytestmark = pytest.mark.usefixtures("no_grad")
every_format = pytest.mark.parametrize("quant", tiny.QUANTS)


def with_first_weight(values, quant, **options):
    """The quantised layer."""
    model = tiny.model("llama", num_hidden_layers=1)
    model.layers[0].extra = nn.Linear(values.shape[1], len(values), bias=False)
    model.layers[0].extra.weight.data = values
    return boostr.quantize(model, quant, **options).layers[0].extra


@every_format
def test_each_layer_matches_its_dequantised_copy_within_the_stated_tolerance(model, quant, backend):
    ids = tiny.ids(2, 40)
    assert boostr.quantize(model, quant) is model
    assert not [m for m in model.modules() if isinstance(m, nn.Linear | nn.Embedding)]
    floats, exact = tiny.dequantised(model), backend == "reference" or quant == "fp8"

    def check(path, layer, args, out):
        want = floats.get_submodule(path)(*args)
        assert (out - want).norm() <= (1e-6 if exact else 2e-2) * want.norm()

    for path, layer in quantized_layers(model).items():
        layer.register_forward_hook(partial(check, path))
    with ops.trace() as calls:
        got = model(ids).logits
    name = "fp8_linear" if quant == "fp8" else "int_linear"
    assert calls[name, backend] == len(quantized_layers(model)) - 1
    if exact:
        tiny.assert_matches(got, floats(ids).logits)


@every_format
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("batch", [1, 40])
def test_decoding_is_replayed(model, quant, dtype, batch):
    boostr.quantize(model.to(dtype), quant)
    cache = model.new_cache(batch, 4)
    for ids in tiny.ids(4, batch, 1):
        want = model(ids, cache=cache.fork(), output_hidden_states=True).logits
        tiny.assert_matches(model(ids, cache=cache).logits, want, 2e-2)
    assert (cache.replay.steps, cache.replay.obstacle) == (3, None)


@given(st.integers(1, 40), st.integers(1, 150), st.sampled_from([1, 7, 32, 128]), st.booleans())
def test_each_value_gets_the_nearest_code_of_its_group(rows, width, group_size, four):
    values = torch.randn(rows, width)
    back = with_first_weight(values, "int4" if four else "int8", group_size=group_size)
    for got, want in zip(
        *(t.split(group_size, 1) for t in (back.weight.dequantize(), values)), strict=True
    ):
        step = want.abs().amax(1, True) / (8 if four else 127)
        clipped = four & (want.abs() > 7.5 * step)  # there is no code 8
        assert ((got - want).abs() <= step * torch.where(clipped, 1.01, 0.505) + 1e-5).all()


@every_format
def test_a_zero_row_and_a_constant_row(quant, backend):
    values = torch.randn(64, 128)
    values[3], values[4] = 0, 0.37
    layer = with_first_weight(values, quant)
    back = layer.weight.dequantize()
    assert back.isfinite().all() and not back[3].any()
    tiny.assert_matches(back[4], values[4], 1e-3)
    assert not layer(torch.zeros(2, 128)).any()


@every_format
def test_casting_and_copying_leave_the_codes_alone(quant):
    model = boostr.quantize(tiny.model("llama", tie_word_embeddings=True), quant)
    ids, size = tiny.ids(1, 9), sum(weight.nbytes for weight in quantized_weights(model))
    want, weights = model(ids).logits, [w.dequantize() for w in quantized_weights(model)]
    fresh = boostr.quantize(
        tiny.model("llama", tie_word_embeddings=True).requires_grad_(False), quant
    )
    fresh.lm_head.weight.codes.zero_()
    fresh.load_state_dict(model.state_dict())
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)), fresh:
        assert twin.lm_head.weight is twin.embed_tokens.weight
        assert torch.equal(twin(ids).logits, want)
    for dtype in torch.bfloat16, torch.float16, torch.float64:
        assert model.to(dtype)(ids).logits.dtype == dtype == model.dtype
        for weight, before in zip(quantized_weights(model), weights, strict=True):
            assert torch.equal(weight.dequantize(torch.float32), before)
    assert sum(weight.nbytes for weight in quantized_weights(model)) == size
    assert model.to("meta")(ids.to("meta")).logits.shape == want.shape


def test_what_is_quantised_and_what_stays():
    model = tiny.model("mamba2", tie_word_embeddings=True, use_bias=True)
    kept = {
        n: p
        for n, p in model.named_parameters()
        if not n.endswith(("proj.weight", "tokens.weight"))
    }
    boostr.quantize(model, "int4")
    assert dict(model.named_parameters()).keys() == kept.keys()
    assert all(model.get_parameter(name) is parameter for name, parameter in kept.items())
    formats = {
        p.rpartition(".")[2]: m.weight.scheme.format for p, m in quantized_layers(model).items()
    }
    assert formats == dict(embed_tokens="int8", in_proj="int4", out_proj="int4", lm_head="int8")
    assert model.lm_head.weight is model.embed_tokens.weight

    model = boostr.quantize(tiny.model("llama"), "int4", embeddings=False)
    assert isinstance(model.lm_head, nn.Linear) and isinstance(model.embed_tokens, nn.Embedding)


@every_format
def test_it_runs_under_autocast_and_refuses_an_id_outside_the_table(quant, backend):
    model = boostr.quantize(tiny.model("llama", attention_bias=True), quant)
    ids = tiny.ids(1, 9)
    with torch.autocast("cpu", torch.bfloat16):
        got = model(ids).logits
    tiny.assert_matches(got.float(), model(ids).logits, 0.1)
    for bad in -1, tiny.VOCAB:
        with pytest.raises(ops.InvalidArgument, match="ids"):
            model.embed_tokens(torch.tensor([bad]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(quant="int3"), "one of fp8, int8, int4"),
        (dict(quant="int4", group_size=0), "group_size"),
        (dict(quant="fp8", group_size=64), "no group_size"),
        (dict(quant="int4", embeddings="no"), "embeddings"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        boostr.quantize(tiny.model("llama"), **arguments)


@every_format
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_weight_is_named_and_the_model_stays_whole(quant, bad):
    model = tiny.model("llama")
    model.layers[1].mlp.up_proj.weight[5, 7] = bad
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.up_proj\.weight"):
        boostr.quantize(model, quant)
    assert not quantized_layers(model)


def test_a_model_is_not_rounded_twice():
    with pytest.raises(ValueError, match="already int8"):
        boostr.quantize(boostr.quantize(tiny.model("llama"), "int8"), "int4")


@pytest.mark.hub
def test_smollm2_with_a_group_that_does_not_divide_its_width(smol):
    model = boostr.quantize(copy.deepcopy(smol), "int4", group_size=128)
    weights = quantized_weights(model.layers)
    assert len(weights) == 210 and all(8 * w.nbytes < 4.2 * w.shape.numel() for w in weights)
    assert weight_bytes(model) < 0.32 * weight_bytes(smol)
    assert (
        "Paris" in boostr.generate(model, "What is the capital of France?", max_new_tokens=12).text
    )


def test_a_layer_with_code_of_its_own_is_left_with_a_warning():
    model = tiny.model("llama")
    normed = nn.utils.parametrizations.weight_norm(model.layers[1].mlp.up_proj)
    with pytest.warns(UserWarning, match=r"stay in float: layers\.1\.mlp\.up_proj"):
        boostr.quantize(model, "int8")
    assert model.layers[1].mlp.up_proj is normed


def test_weights_can_be_assigned_to_a_model_on_the_meta_device():
    real, ids = boostr.quantize(tiny.model("llama"), "int4"), tiny.ids(1, 5)
    shell = boostr.quantize(tiny.model("llama").to("meta"), "int4")
    shell.load_state_dict(real.state_dict(), assign=True)
    assert torch.equal(shell.to("cpu")(ids).logits, real(ids).logits)
