"""The kernels' decoding of every integer format, and models that are held in those formats."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

import boostr
import card
import gptqs
import tiny
import zoo
from boostr import ops
from boostr.ops import experts, integer
from boostr.ops.checking import sample_calls
from boostr.ops.columns import permute_columns
from boostr.ops.cuda import columns, fused, projections
from boostr.ops.formats import FORMATS, LARGEST_EXPONENT, SYMMETRIC
from boostr.quant.surgery import quantized_weights
from card import DEVICE, assert_like_reference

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


@pytest.mark.parametrize("name", ["int4", "int8", "uint4", "mxfp4", "IQ4_NL"])
def test_without_ptx_plain_arithmetic_decodes_the_codes(name, monkeypatch):
    monkeypatch.setattr("boostr.ops.cuda.weights._NATIVE", {})
    args = torch.randn(1, 64).half(), *integer.random_format(name, (16, 64), 32), None
    assert_like_reference(integer.int_linear, *args, **layout_of(name, 16, 64))


@settings(max_examples=8)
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
    x, order = torch.randn(1, 9), torch.rand(2, 9).argsort().int()
    args = card.on_card((x, order, torch.tensor([[-1, 1, 2]])))
    got = columns.forward(*args, inverse=inverse).cpu()
    assert got[0, ::2].isnan().all()
    assert torch.equal(got[:, 1], permute_columns.reference(x, order[1], inverse=inverse))


def test_experts_in_the_small_tiles_of_a_t4(monkeypatch):
    monkeypatch.setattr("boostr.ops.cuda.experts.lacks_tensor_cores", lambda device: True)
    *_, (args, kwargs) = sample_calls(ops.expert_linear, torch.float32)
    assert_like_reference(ops.expert_linear, *args, **kwargs, trains=True)
    pair = [integer.random_format("mxfp4", (37, 64), 32) for _ in range(2)]
    stack = map(torch.stack, zip(*pair, strict=True))
    args = torch.randn(40, 64), (torch.arange(40)[:, None] > 34).long(), *stack
    options = layout_of("mxfp4", 37, 64) | {"bias": torch.randn(2, 37)}
    assert_like_reference(experts.int_expert_linear, *args, **options, trains=True)


def test_a_t4_rounds_a_product_of_bf16_before_it_adds_in_fp32(small_card):
    """There, torch raises an error when asked for the unrounded product."""
    a, b = card.on_card((torch.randn(5, 9).bfloat16(), torch.randn(9, 3).bfloat16()))
    out, want = torch.ones(3, 5, device=DEVICE).t(), (a @ b).float()
    assert torch.equal(projections.product(out, a, b, adds=True), want + 1)
    assert projections.product(out, a, b) is out and torch.equal(out, want)


def in_q4_k_m(folder):
    sizes = dict(hidden_size=256, intermediate_size=32, head_dim=32, vocab_size=32)
    model = zoo.model("mistral", **zoo.shallow("mistral") | sizes | {"num_attention_heads": 1})
    boostr.save(boostr.quantize(model, "Q4_K_M"), folder)
    return folder, {"Q4_K", "Q6_K", "Q5_0"}


def in_gptq(folder):
    config = dict(quant_method="gptq", bits=4, group_size=32, sym=False, desc_act=True)
    sizes = dict(hidden_size=64, intermediate_size=32, vocab_size=32)
    return gptqs.saved(folder, "gptq", config, **zoo.shallow("mistral") | sizes), {"uint4"}


def in_mxfp4(folder):
    sizes = dict(hidden_size=32, intermediate_size=32)
    zoo.saved(folder, "gpt_oss", **zoo.shallow("gpt_oss") | sizes)
    tensors = {name: tensor.clone() for name, tensor in gptqs.load(folder).items()}
    for name in [name for name in tensors if name.endswith("_proj")]:
        count, inputs, outputs = tensors.pop(name).shape
        groups = count, outputs, inputs // 32
        tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 124, groups, dtype=torch.uint8)
    save_file(tensors, folder / "model.safetensors")
    tiny.edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return folder, {"mxfp4"}


@pytest.mark.parametrize("saved", [in_q4_k_m, in_gptq, in_mxfp4])
def test_a_checkpoint_keeps_its_formats_and_decodes_and_trains_on_kernels(saved, tmp_path):
    with ops.use_backend("reference"):
        folder, formats = saved(tmp_path)
    models = [boostr.load(folder, device=device, dtype="float32") for device in (DEVICE, "cpu")]
    assert formats <= {weight.scheme.format for weight in quantized_weights(models[0])}
    ids = torch.tensor([[3, 1, 4, 15]])

    def decode(model):
        cache, parts = model.new_cache(1, 4), ids.to(model.device).split([2, 1, 1], 1)
        with torch.no_grad():
            return torch.cat([model(part, cache=cache).logits for part in parts], 1).cpu(), cache

    def train(model):
        boostr.add_lora(model, rank=2).train()
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        torch.manual_seed(0)
        for parameter in trained:
            parameter.detach().copy_(torch.randn(parameter.shape) / 10)
        loss = model(ids.to(model.device), labels=ids.to(model.device)).loss
        return [tensor.detach().cpu() for tensor in (loss, *torch.autograd.grad(loss, trained))]

    with ops.use_backend("reference"):
        want = decode(models[1])[0], *train(models[1])
    with ops.trace() as calls:
        logits, cache = decode(models[0])
        assert (cache.replay.steps, cache.replay.obstacle) == (1, None)
        [graph] = cache.replay.recorded.segments
        tiny.assert_matches([logits, *train(models[0])], list(want))
    assert integer.int_linear not in graph.targets
    if saved is in_q4_k_m:  # the head, and four for the block, although v_proj has another format
        assert graph.targets.count(fused.project_row) == 5
    others = {"attention", "clamped_swiglu", "qlora_cross_entropy"}  # the last calls int_linear
    assert {name for name, backend in calls if backend != "cuda"} <= others
