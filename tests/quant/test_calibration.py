import copy
import json

import pytest
import torch

import boostr
import tiny
import zoo
from boostr.evaluation.fidelity import compare
from boostr.models.layers.linear import StackedLinear
from boostr.quant import calibration, gptq
from boostr.quant.schemes import Scheme
from boostr.quant.surgery import quantized_layers
from boostr.quant.weights import give_memory, new_weight

pytestmark = pytest.mark.filterwarnings("ignore:.*several thousand")


@pytest.fixture(autouse=True)
def _short_samples(monkeypatch):
    monkeypatch.setattr(calibration, "WINDOW", 96)


@pytest.mark.parametrize("name", ["tiny-llama", "tiny-mamba2"])
def test_its_own_text_brings_a_model_nearer_to_the_float_one(name):
    folder = tiny.ROOT / "weights" / name
    exact = boostr.load(folder, dtype="float32")
    options = dict(max_new_tokens=90, temperature=1.0, seed=5, ignore_eos=True)
    texts = [
        d.prompt_tokens + d.tokens for d in boostr.generate_batch(exact, ["\n"] * 48, **options)
    ]
    state = torch.get_rng_state()
    rounded, calibrated = (
        compare(
            boostr.quantize(boostr.load(folder), "int4", calibration=own),
            exact,
            zip(texts, texts, strict=True),
        )
        for own in (None, True)
    )
    assert calibrated.kl_divergence < 0.8 * rounded.kl_divergence
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("format", tiny.QUANTS)
@pytest.mark.parametrize("width", [101, 300])
def test_error_feedback_lowers_the_error_of_the_outputs(format, width):
    scheme = Scheme(format, "row" if format == "fp8" else (1, 32))
    x = torch.randn(2000, width) @ (
        torch.randn(width, width) * torch.logspace(0, -2, width)[:, None]
    )
    x[:, 5] = 0
    weight = torch.randn(20, width)

    def error(seen):
        inputs = gptq.Statistics(width, x.device)
        inputs.add(seen)
        give_memory([held := new_weight(weight.shape, scheme)], weight.dtype, weight.device)
        gptq.Solver(inputs, scheme.span(weight.shape)).fill(held, weight)
        return (x @ (held.dequantize() - weight).T).square().sum()

    assert error(x) < 0.5 * error(torch.eye(width))
    assert error(torch.zeros(width, width)) < 1.2 * error(torch.eye(width))


@pytest.mark.parametrize("name", ["mixtral", "granitemoehybrid"])
def test_each_expert_is_calibrated_on_its_own_tokens(name):
    exact, ids = zoo.model(name).eval(), torch.randint(6, (8, 96))
    calibrated = boostr.quantize(copy.deepcopy(exact), "int4", calibration=ids.tolist())
    rounded = boostr.quantize(copy.deepcopy(exact), "int4")
    layers, seen = exact.layers[0].named_modules(prefix="layers.0"), {}
    stacks = {layer: path for path, layer in layers if isinstance(layer, StackedLinear)}
    for layer in stacks:
        layer.register_forward_hook(lambda layer, args, out: seen.update({layer: (args, out)}))
    exact(ids)
    assert seen
    for layer, (args, want) in seen.items():
        after, before = (
            (tiny.dequantised(model).get_submodule(stacks[layer])(*args) - want).square().sum()
            for model in (calibrated, rounded)
        )
        assert after < 0.7 * before


def test_a_bad_weight_is_found_before_any_text_is_read():
    model = tiny.model("llama")
    model.layers[1].mlp.up_proj.weight.data[40, 3] = torch.nan
    with pytest.raises(ValueError, match=r"layers.1.mlp.up_proj.weight: it holds NaN"):
        boostr.quantize(model, "int4", calibration=(1 / 0 for _ in range(1)))


def test_more_tokens_than_memory_holds_are_refused_at_once():
    with pytest.raises(MemoryError, match="does not calibrate"):
        boostr.quantize(tiny.model("llama"), "int4", calibration=True, calibration_tokens=10**12)


def test_texts_rows_and_files_give_the_same_model(tmp_path):
    texts = ["To be, or not to be. " * 9, "日本語", "  ", "Who goes there?"]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in texts))
    (tmp_path / "one.txt").write_text(texts[0], encoding="utf-8-sig")

    def codes(calibration):
        model = boostr.quantize(tiny.talker(), "int4", calibration=calibration)
        return model.layers[1].mlp.down_proj.weight.codes

    want = codes(texts)
    assert torch.equal(codes(str(tmp_path / "rows.jsonl")), want)
    assert torch.equal(codes(iter(texts)), want)
    assert torch.equal(codes(tmp_path / "one.txt"), codes(texts[:1]))
    for other in None, texts[:1], [{"question": "Why?", "answer": "So."}], [[5, 6, 7]]:
        assert not torch.equal(codes(other), want)


def test_long_data_is_sampled_evenly_and_an_endless_stream_ends(monkeypatch):
    monkeypatch.setattr(calibration, "_MAX_READ", 3 * 16 * 96)
    rows = ([n % 97] * 96 for n in range(10**12))
    documents = calibration.documents_of(tiny.model("llama"), rows, False)
    assert [document[0] for document in documents] == list(range(0, 48, 3))
    assert len(calibration.documents_of(tiny.model("llama"), rows, False, 5 * 96)) == 5


@pytest.mark.parametrize(
    ("calibration", "error", "message"),
    [
        ([], boostr.DataError, "holds no text"),
        ("not a file, but a sentence", boostr.DataError, "cannot read"),
        (["fine", {"colour": "red"}], boostr.DataError, "row 2"),
        ([[1, 10**6]], boostr.DataError, "outside"),
        (7, TypeError, "texts, a file or True"),
    ],
)
def test_bad_calibration_is_refused(calibration, error, message):
    with pytest.raises(error, match=message):
        boostr.quantize(tiny.talker(), "int4", calibration=calibration)


def test_an_interruption_leaves_the_float_model():
    def interrupt(*_):
        raise KeyboardInterrupt

    model, ids = tiny.model("llama").train(), tiny.ids(1, 9)
    want = model(ids).logits
    with model.layers[1].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        boostr.quantize(model, "int4", calibration=ids.tolist())
    assert not quantized_layers(model) and all(module.training for module in model.modules())
    assert torch.equal(model(ids).logits, want)
    assert not any(module._forward_pre_hooks for module in model.modules())
