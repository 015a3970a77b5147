import copy

import gguf
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import boostr
import ggufs
import tiny
import zoo
from boostr.checkpoint.building import build_on_meta
from boostr.evaluation.fidelity import compare
from boostr.models.registry import find_family
from boostr.quant import gptq, surgery
from boostr.quant.blocks import SCHEMES, read_blocks
from boostr.quant.mixes import MIXES, mix_of
from boostr.quant.schemes import Recipe
from boostr.quant.weights import give_memory, new_weight

pytestmark = pytest.mark.filterwarnings("ignore:.*several thousand")

# The squared error that ggml's own search leaves in Gaussian weights, as a share of their square.
GGML_ERRORS = dict(Q4_1=0.00614, Q5_0=0.00182, Q5_1=0.00143, IQ4_NL=0.00579, IQ4_XS=0.00588)
GGML_ERRORS |= dict(Q2_K=0.0882, Q3_K=0.0227, Q4_K=0.00511, Q5_K=0.0013, Q6_K=0.000314)
WIDE = dict(hidden_size=256, intermediate_size=256)


def empty(shape, name):
    give_memory([weight := new_weight(shape, SCHEMES[name])], torch.float32, torch.device("cpu"))
    return weight


def rounded(values, name):
    (weight := empty(values.shape, name)).round_rows(slice(0, len(values)), values)
    return weight


def formats(mix, name="llama", **changes):
    """The format of each layer of a model that is never given memory."""
    values = zoo.values(name, **WIDE | changes)
    model = build_on_meta(find_family(values["model_type"]).config.from_dict(values))
    schemes = Recipe(mix).schemes(model, surgery.float_layers(model))
    return {path: scheme.format for path, scheme in schemes.items()}


@pytest.mark.parametrize("name", GGML_ERRORS)
def test_rounding_is_closer_than_ggmls_and_gguf_reads_the_same_values(name):
    values = torch.randn(67, 2048) * 0.02
    weight = rounded(values, name)
    raw = read_blocks(weight, slice(0, 67)).numpy()
    back = torch.from_numpy(gguf.dequantize(raw, gguf.GGMLQuantizationType[name]))
    assert torch.equal(back, weight.dequantize())
    assert (back - values).square().sum() < GGML_ERRORS[name] * values.square().sum()


@settings(max_examples=60)
@given(
    st.sampled_from(list(GGML_ERRORS)),
    st.sampled_from([1e-3, 1.0, 300.0]),
    st.sampled_from([0.0, 0.01, 1.0]),
    st.sampled_from([-3.0, 0.0, 3.0]),
    st.sampled_from([0.0, 50.0]),
)
def test_flat_shifted_and_spiked_rows_stay_within_a_step(name, size, spread, shift, spike):
    values = torch.randn(3, 512, generator=torch.Generator().manual_seed(0)) * spread + shift
    values[:, 7] += spike
    values[:, 288:320] = 0
    values *= size
    error = (rounded(values, name).dequantize() - values).square().mean().sqrt()
    assert error <= values.abs().max() / 2 ** (SCHEMES[name].bits - 1)


@pytest.mark.parametrize("name", ["Q4_K", "Q6_K", "Q5_1", "IQ4_NL"])
@pytest.mark.parametrize("bad", [torch.nan, -torch.inf, 1e12])
def test_a_value_that_cannot_be_held_is_refused(name, bad):
    (values := torch.randn(2, 256))[1, 9] = bad
    with pytest.raises(ValueError, match="NaN"):
        rounded(values, name)


@pytest.mark.parametrize("name", GGML_ERRORS)
def test_calibration_lowers_the_error_on_other_inputs(name):
    x = torch.randn(4000, 256) @ (torch.randn(256, 256) * torch.logspace(0, -2, 256)[:, None])
    values, inputs = torch.randn(20, 256), gptq.Statistics(256, x.device)
    inputs.add(x[:2000])
    weight = empty(values.shape, name)
    gptq.Solver(inputs, weight.scheme.span(values.shape)).fill(weight, values)
    calibrated, plain = (
        (x[2000:] @ (own.dequantize() - values).T).square().sum()
        for own in (weight, rounded(values, name))
    )
    assert calibrated < 0.6 * plain


def test_as_few_tokens_as_features_do_not_overfit():
    x, values = torch.randn(512, 512), torch.randn(64, 512)
    (inputs := gptq.Statistics(512, x.device)).add(x)
    gptq.Solver(inputs, 32).fill(weight := empty(values.shape, "Q4_K"), values)
    errors = [(w.dequantize() - values).square().sum() for w in (weight, rounded(values, "Q4_K"))]
    assert errors[0] < 1.15 * errors[1]


def test_q4_k_m_gives_more_bits_to_half_of_the_values_and_down_projections():
    found = formats("Q4_K_M", num_hidden_layers=24, tie_word_embeddings=False)
    more = 0, 1, 2, 5, 8, 11, 14, 17, 20, 21, 22, 23
    names = [f"layers.{n}.{own}" for n in more for own in ("self_attn.v_proj", "mlp.down_proj")]
    assert {path for path, own in found.items() if own == "Q6_K"} == {*names, "lm_head"}
    assert set(found.values()) == {"Q4_K", "Q6_K"}
    assert formats("Q4_K_M", tie_word_embeddings=True)["embed_tokens"] == "Q6_K"


def test_narrow_rows_fall_back_to_small_blocks_or_to_floats():
    found = formats("Q4_K_M", hidden_size=96, intermediate_size=101)
    assert found["layers.0.mlp.up_proj"] == "Q5_0" and found["lm_head"] == "int8"
    assert "layers.0.mlp.down_proj" not in found


def test_eight_experts_give_attention_more_bits():
    found = formats("Q3_K_M", "mixtral", num_local_experts=8)
    attention = [found[f"layers.0.self_attn.{letter}_proj"] for letter in "qkvo"]
    assert attention == ["Q3_K", "int8", "int8", "Q5_K"]


@pytest.mark.parametrize("mix", [mix for mix in MIXES if not mix.startswith("IQ")])
def test_the_types_are_those_of_llama_quantize(mix, tmp_path):
    model = ggufs.model(num_hidden_layers=8, num_key_value_heads=1, **WIDE)
    ggufs.run("llama-quantize", ggufs.saved(model, tmp_path), tmp_path / "theirs.gguf", mix, 1)
    ours = ggufs.saved(boostr.quantize(model, mix), tmp_path, "ours.gguf")
    assert ggufs.types(ours) == ggufs.types(tmp_path / "theirs.gguf")


def test_loading_rounds_as_quantize_does(tmp_path):
    boostr.save(ggufs.model(**WIDE), tmp_path / "base")
    model, ids = boostr.load(tmp_path / "base", quant="q4_k"), tiny.ids(1, 9)
    assert mix_of(model, surgery.quantized_layers(model)) == "Q4_K_M"
    want = boostr.quantize(boostr.load(tmp_path / "base"), "Q4_K_M")(ids).logits
    assert torch.equal(model(ids).logits, want)


def test_a_calibrated_file_is_nearer_to_the_float_model(tmp_path):
    exact, texts = ggufs.model(**WIDE), tiny.ids(12, 200).tolist()
    plain = boostr.quantize(copy.deepcopy(exact), "Q3_K_M")
    calibrated = boostr.quantize(copy.deepcopy(exact), "Q3_K_M", calibration=texts[:10])
    opened = boostr.load(ggufs.saved(calibrated, tmp_path), dtype="float32")
    assert mix_of(opened, surgery.quantized_layers(opened)) == "Q3_K_M"
    held_out = [(text, text) for text in texts[10:]]
    before, after, saved = (
        compare(model, exact, held_out).kl_divergence for model in (plain, calibrated, opened)
    )
    assert saved == after < 0.8 * before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(quant="Q4_K_XL"), "one of .*Q4_K_M"),
        (dict(quant="Q4_K_M", group_size=64), "takes no group_size"),
        (dict(quant="Q4_K_M", calibration_tokens=512), "needs calibration"),
        (dict(quant="Q4_K_M", calibration=True, calibration_tokens=0), "calibration_tokens"),
    ],
)
def test_an_impossible_request_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        boostr.quantize(tiny.model("llama"), **options)
