import copy
import warnings

import gguf
import pytest
import torch

import boostr
import ggufs
import tiny
from boostr import CheckpointError
from boostr.checkpoint.gguf import encoding
from boostr.lora.layers import Adapted

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
IDS = torch.arange(3, 43)[None]
ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FACTORS = [1.0, 1.5, 2.0, 2.5, 3.0, 4.0, 5.0, 6.0]
LONGROPE = {"rope_type": "longrope", "short_factor": FACTORS, ORIGINAL: 64}
VARIANTS = {
    "llama": dict(head_dim=8),
    "biases": dict(attention_bias=True, mlp_bias=True, tie_word_embeddings=True),
    "linear": dict(rope_parameters={"rope_type": "linear", "factor": 2.5, "rope_theta": 500.0}),
    "llama3": dict(rope_parameters=LLAMA3 | {ORIGINAL: 32}),
    "yarn with betas": dict(rope_parameters=YARN | {"beta_fast": 4.0, "truncate": False}),
    "mistral": dict(model_type="mistral", sliding_window=256),
    "qwen2": dict(model_type="qwen2", rope_parameters=YARN),
    "qwen3": dict(model_type="qwen3", rope_parameters=YARN | {"attention_factor": 0.8}),
    "mamba2": dict(model_type="mamba2"),
    "no conv bias": dict(model_type="mamba2", use_conv_bias=False, tie_word_embeddings=True),
}


@pytest.fixture(autouse=True)
def _in_small_bands(monkeypatch, no_grad):
    monkeypatch.setattr(encoding, "_BAND", 1 << 10)
    monkeypatch.setattr("boostr.quant.weights._BAND", 1 << 10)


@pytest.mark.parametrize("variant", VARIANTS)
def test_llama_cpp_gives_our_predictions(tmp_path, variant):
    model = ggufs.model(**VARIANTS[variant])
    assert ggufs.gaps(model, ggufs.saved(model, tmp_path))[0] < 2e-3


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_file_loads_as_the_model_that_wrote_it(tmp_path, variant):
    model = ggufs.model(**VARIANTS[variant])
    again = boostr.load(ggufs.saved(model, tmp_path))
    tiny.assert_matches(again(IDS).logits, model(IDS).logits, 2e-5)
    assert again.config.context_length == model.config.context_length
    assert again.config.tie_word_embeddings == model.config.tie_word_embeddings


def test_llama3_scaling_comes_back_under_its_name(tmp_path):
    rope = LLAMA3 | {ORIGINAL: 8192, "rope_theta": 5e5, "factor": 32.0}
    model = ggufs.model(rope_parameters=rope, head_dim=64, max_position_embeddings=131072)
    again = boostr.load(ggufs.saved(model, tmp_path))
    assert again.config.rope_parameters == model.config.rope_parameters


@pytest.mark.parametrize("name", ["tiny-llama", "tiny-mamba2"])
@pytest.mark.parametrize("quant", [None, "int8", "int4"])
def test_llama_cpp_has_a_trained_models_perplexity(tmp_path, monkeypatch, name, quant):
    monkeypatch.setattr(ggufs, "TEXT", "ROMEO:\nBut soft, what light through yonder window?\n" * 3)
    monkeypatch.setattr(ggufs, "WINDOW", 128)
    model = boostr.load(tiny.ROOT / "weights" / name, quant=quant)
    assert ggufs.gaps(model, ggufs.saved(model, tmp_path))[1] < 0.01


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "mamba2"])
@pytest.mark.parametrize("quant", [None, "int8", "int4"])
def test_nothing_is_lost_between_the_formats(tmp_path, model_type, quant):
    model = ggufs.model(
        model_type, torch.bfloat16, **{"head_dim": 24} if model_type != "mamba2" else {}
    )
    path = ggufs.saved(boostr.quantize(model, quant) if quant else model, tmp_path)
    kinds = {None: {"BF16"}, "int8": {"Q8_0"}, "int4": {"Q4_0", "Q8_0"}}[quant]
    assert set(ggufs.types(path).values()) == {"F32", *kinds}
    again = boostr.load(path)
    assert again.dtype == torch.bfloat16 and torch.equal(again(IDS).logits, model(IDS).logits)
    boostr.save(again, tmp_path / "folder")
    last = ggufs.saved(boostr.load(tmp_path / "folder"), tmp_path, "last.gguf")
    tensors = (gguf.GGUFReader(file).tensors for file in (path, last))
    assert all(a.data.tobytes() == b.data.tobytes() for a, b in zip(*tensors, strict=True))


@pytest.mark.parametrize(
    ("quant", "group_size", "width", "kind", "said"),
    [
        ("int4", 64, 96, "Q4_0", None),
        ("int8", 1000, 96, "Q8_0", None),
        ("int4", 16, 96, "Q8_0", "int4 groups of 16, which GGUF lacks, were rounded to Q8_0"),
        ("fp8", 32, 96, "Q8_0", "fp8, which GGUF lacks, were rounded to Q8_0"),
        ("int4", 32, 101, "F32", "2 tensors in int4 were written as F32"),
    ],
)
def test_other_schemes_are_exact_or_say_what_they_became(
    tmp_path, quant, group_size, width, kind, said
):
    model = boostr.quantize(ggufs.model(intermediate_size=width), quant, group_size=group_size)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        path = ggufs.saved(model, tmp_path)
    assert any(said in str(warning.message) for warning in caught) if said else not caught
    assert ggufs.types(path)["blk.0.ffn_down.weight"] == kind
    got = tiny.dequantised(boostr.load(path)).state_dict()
    for name, want in tiny.dequantised(model).state_dict().items():
        step = want.abs().max() / 127 if said and kind == "Q8_0" else 0
        assert (got[name] - want).abs().max() <= 0.51 * step, name


@pytest.mark.parametrize("quant", [None, "int4"])
def test_an_adapter_is_merged_a_layer_at_a_time_and_stays(tmp_path, monkeypatch, quant):
    model = ggufs.model(tie_word_embeddings=True)
    model = boostr.quantize(model, quant) if quant else model
    tiny.randomise_adapter(boostr.add_lora(model, rank=2, targets=["q_proj", "lm_head"]))
    want, merge, written = boostr.merge_lora(copy.deepcopy(model)), Adapted.merged_weight, []

    def noted(layer):
        written.append(sum(file.stat().st_size for file in tmp_path.iterdir()))
        return merge(layer)

    monkeypatch.setattr(Adapted, "merged_weight", noted)
    again = boostr.load(ggufs.saved(model, tmp_path))
    assert torch.equal(again(IDS).logits, want(IDS).logits) and isinstance(model.lm_head, Adapted)
    assert len(set(written)) == 3


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (dict(model_type="lfm3"), "its family is lfm3"),
        (dict(model_type="mistral", sliding_window=255), "sliding_window of 255"),
        (
            dict(
                model_type="qwen2", use_sliding_window=True, sliding_window=9, max_window_layers=1
            ),
            "sliding_window of 9",
        ),
        (dict(model_type="qwen2", head_dim=8), "head_dim"),
        (dict(model_type="qwen3", attention_bias=True), "attention_bias"),
        (dict(model_type="qwen3", rope_parameters=LLAMA3), "rope_type is llama3"),
        (dict(model_type="qwen2", rope_parameters=YARN | {"beta_fast": 8}), "beta_fast"),
        (dict(rope_parameters={"rope_type": "dynamic", "factor": 2}), "dynamic"),
        (dict(rope_parameters=LONGROPE | {"long_factor": FACTORS[::-1]}), "longrope"),
        (dict(model_type="mamba2", use_bias=True), "use_bias"),
        (dict(model_type="mamba2", time_step_limit=[0.0, 0.1]), "time_step_limit"),
        (dict(vocab_size=300), "tokens, and the model 300"),
    ],
)
def test_what_llama_cpp_would_run_differently_is_refused(tmp_path, changes, words):
    with pytest.raises(CheckpointError, match=f"model.gguf: .*{words}"):
        ggufs.saved(ggufs.model(**changes), tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_earlier_file(tmp_path, monkeypatch, error):
    before = (path := ggufs.saved(ggufs.model(), tmp_path)).read_bytes()

    def failing(tensor):
        yield torch.zeros(8)
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(encoding, "bands", failing)
        with pytest.raises(CheckpointError if isinstance(error, OSError) else KeyboardInterrupt):
            ggufs.saved(ggufs.model(), tmp_path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == before
    assert ggufs.saved(ggufs.model(), tmp_path).read_bytes() != before


def test_a_model_with_no_tokenizer_is_written_and_says_so(tmp_path):
    (model := ggufs.model()).tokenizer = None
    with pytest.warns(UserWarning, match="no tokenizer"):
        again = boostr.load(ggufs.saved(model, tmp_path / "new"))
    assert torch.equal(again(IDS).logits, model(IDS).logits)
    with pytest.raises(CheckpointError, match="no tokenizer"):
        boostr.generate(again, "a")
