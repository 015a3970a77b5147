import json
import shutil

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import boostr
import tiny
import zoo
from boostr import CheckpointError
from boostr.checkpoint.tensors import write_safetensors

DTYPES = torch.float64, torch.float32, torch.bfloat16, torch.int32, torch.bool, torch.float8_e4m3fn
IDS = torch.arange(40)[None]
pytestmark = pytest.mark.usefixtures("no_grad")
YARN = {
    "rope_type": "yarn",
    "factor": 4.0,
    "rope_theta": 300.0,
    "original_max_position_embeddings": 128,
}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"rope_parameters": YARN, "attention_bias": True}),
        ("mamba2", {}),
        ("mamba2", {"tie_word_embeddings": True, "time_step_limit": (0.01, 0.05)}),
    ],
)
def test_transformers_opens_it_with_the_same_logits(tmp_path, family, changes):
    model = tiny.model(family, **changes)
    boostr.save(model, tmp_path)
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert not any(report.values())
    tiny.assert_matches(theirs(IDS).logits, model(IDS).logits)
    again = boostr.load(tmp_path)
    assert again.config == model.config
    assert torch.equal(again(IDS).logits, model(IDS).logits)
    json.loads((tmp_path / "config.json").read_text(), parse_constant=pytest.fail)


def test_a_head_width_of_its_own_with_a_tokenizer_and_a_dtype(tmp_path):
    config = tiny.CONFIGS["llama"] | dict(model_type="llama", hidden_size=50, head_dim=16)
    model = boostr.from_config(config, tokenizer=tiny.tokenizer(template="x")).bfloat16()
    model.generation_config["eos_token_id"] = [2, 7]
    boostr.save(model, tmp_path / "new/folder")
    again = boostr.load(tmp_path / "new/folder")
    assert again.layers[0].self_attn.q_proj.weight.shape == (64, 50)
    assert torch.equal(again(IDS).logits, model(IDS).logits)
    assert again.tokenizer.encode("a b") == model.tokenizer.encode("a b")
    assert again.generation_config == {"eos_token_id": [2, 7]}


def test_it_replaces_a_checkpoint_and_touches_nothing_else(tmp_path):
    tiny.saved(tmp_path, "llama", max_shard_size="30KB")
    tiny.tokenizer(template="old").save_pretrained(tmp_path)
    others = {"notes.txt": b"mine", "other.safetensors": b"also mine"}
    for name, content in others.items():
        (tmp_path / name).write_bytes(content)
    boostr.save(tiny.talker("mamba2", template=None), tmp_path)
    again = boostr.load(tmp_path)
    assert (again.config.model_type, again.tokenizer.chat_template) == ("mamba2", None)
    assert others.items() <= contents(tmp_path).items()
    assert [path.name for path in tmp_path.glob("model*")] == ["model.safetensors"]


def test_a_model_can_be_saved_over_its_own_folder(tmp_path):
    boostr.save(tiny.talker(), tmp_path)
    model = boostr.load(tmp_path)
    model.norm.weight.mul_(2)
    boostr.save(model, tmp_path)
    again = boostr.load(tmp_path)
    assert torch.equal(again(IDS).logits, model(IDS).logits)
    assert again.tokenizer.chat_template == tiny.TEMPLATE


@pytest.mark.parametrize(
    ("fault", "raised"),
    [(OSError(28, "No space left"), CheckpointError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failed_save_leaves_the_earlier_checkpoint(tmp_path, monkeypatch, fault, raised):
    def write_half(file, content):
        file.write(b"half")
        raise fault

    boostr.save(tiny.model("llama"), tmp_path)
    before = contents(tmp_path)
    monkeypatch.setattr("boostr.checkpoint.tensors.write_steadily", write_half)
    with pytest.raises(raised):
        boostr.save(tiny.model("mamba2"), tmp_path)
    assert contents(tmp_path) == before


@given(
    st.dictionaries(
        st.text(st.characters(codec="utf-8"), max_size=4),
        st.tuples(st.sampled_from(DTYPES), st.lists(st.integers(0, 3), max_size=3), st.booleans()),
    )
)
def test_the_safetensors_library_reads_what_is_written(tmp_path, specs):
    tensors = {}
    for name, (dtype, shape, strided) in specs.items():
        values = torch.randint(9, (*shape, 2)).to(dtype)[..., 0]
        tensors[name] = values if strided else values.clone()
    write_safetensors(
        tmp_path / "file", tensors | {"twice": (both := torch.ones(3)), "again": both}
    )
    read = load_file(tmp_path / "file")
    assert read.pop("twice").tolist() == read.pop("again").tolist() == [1, 1, 1]
    torch.testing.assert_close(read, tensors, atol=0, rtol=0)


def test_an_untied_head_is_saved_as_such(tmp_path):
    model = tiny.model("llama", tie_word_embeddings=True)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight * 2)
    boostr.save(model, tmp_path)
    assert torch.equal(boostr.load(tmp_path)(IDS).logits, model(IDS).logits)


def test_what_could_not_be_loaded_again_is_not_written(tmp_path):
    model = tiny.model("llama")
    with pytest.raises(CheckpointError, match="GGUF"):
        boostr.save_adapter(boostr.add_lora(tiny.model("llama")), tmp_path / "model.gguf")
    model.layers[1] = torch.nn.Identity()
    with pytest.raises(CheckpointError, match=r"layers\.1"):
        boostr.save(model, tmp_path)
    assert not contents(tmp_path)


def test_nothing_is_removed_from_a_folder_that_held_no_checkpoint(tmp_path):
    mine = dict.fromkeys(["vocab.json", "merges.txt", "pytorch_model.bin"], b"mine")
    for name, content in mine.items():
        (tmp_path / name).write_bytes(content)
    boostr.save(tiny.talker(), tmp_path)
    assert mine.items() <= contents(tmp_path).items()


def test_no_model_gets_another_models_tokenizer(tmp_path):
    boostr.save(tiny.talker(), tmp_path)
    first = boostr.load(tmp_path)
    boostr.save(tiny.model("llama", vocab_size=tiny.FIRST_PIECE), tmp_path)
    assert (tmp_path / "tokenizer.json").exists()  # it still fits
    boostr.save(tiny.model("mamba2"), tmp_path)
    with pytest.raises(CheckpointError, match="no tokenizer"):
        _ = boostr.load(tmp_path).tokenizer
    assert first.tokenizer.chat_template == tiny.TEMPLATE


def swap_layers(model):
    model.layers[0], model.layers[1] = model.layers[1], model.layers[0]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: setattr(m.norm, "eps", 0.5), r"norm\.eps was changed"),
        (swap_layers, r"layers\.\d\.self_attn"),
        (lambda m: m.layers[0].self_attn.rope._frequencies.mul_(2), "_frequencies"),
        (lambda m: setattr(m.embed_tokens, "gain", 2.0), "gain"),
        (lambda m: setattr(m.layers[1].mlp, "forward", torch.tanh), r"mlp\.forward was replaced"),
        (lambda m: setattr(m, "norm", torch.nn.RMSNorm(32)), "norm is a RMSNorm"),
        (lambda m: m.norm.weight[3:].fill_(torch.inf), r"norm\.weight holds NaN or an infinity"),
    ],
)
def test_a_change_that_a_checkpoint_cannot_hold_is_refused(tmp_path, change, cause):
    zoo.saved(tmp_path / "base", "gemma3_text")
    change(model := boostr.add_lora(boostr.load(tmp_path / "base")))
    train = lambda model, folder: boostr.finetune(model, tiny.rows(9), folder)  # noqa: E731
    for save in boostr.save, boostr.save_adapter, train:
        with pytest.raises(CheckpointError, match=cause):
            save(model, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_head_that_transformers_would_not_tie_is_written(tmp_path):
    boostr.save(model := zoo.model("nemotron_h", tie_word_embeddings=True), tmp_path)
    tiny.assert_matches(zoo.reopened(tmp_path)(IDS).logits, model(IDS).logits)
    assert boostr.load(tmp_path).config.tie_word_embeddings


def multimodal(folder):
    vision = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
    config = transformers.Gemma3Config(
        text_config=zoo.values("gemma3_text", intermediate_size=64),
        vision_config=dict(vision, image_size=8, patch_size=4),
        mm_tokens_per_image=4,
    )
    (theirs := tiny.randomised(config)).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text("{}")
    return theirs


@pytest.mark.parametrize("way", ["over it", "elsewhere", "quantised", "trained", "from text"])
def test_a_vision_tower_is_kept(tmp_path, way):
    before, model = multimodal(tmp_path / "a"), boostr.load(tmp_path / "a")
    out = tmp_path / ("a" if way in ("over it", "from text") else "b")
    model.norm.weight += 0.5
    if way == "trained":
        boostr.finetune(model, tiny.rows(9), out)
    else:
        model.metadata.unread = None if way == "from text" else model.metadata.unread
        boostr.save(boostr.quantize(model, "int4") if way == "quantised" else model, out)
    after = zoo.reopened(out)
    for part in "vision_tower", "multi_modal_projector":
        tensors = (getattr(m.model, part).state_dict() for m in (after, before))
        torch.testing.assert_close(*tensors, atol=0, rtol=0)
    tiny.assert_matches(after(input_ids=IDS).logits, tiny.dequantised(model)(IDS).logits, 1e-2)
    tiny.assert_matches(boostr.load(out)(IDS).logits, model(IDS).logits, 0)
    assert (out / "preprocessor_config.json").exists()


def test_prediction_heads_are_kept(tmp_path):
    zoo.saved(tmp_path, "nemotron_h")
    tensors = {name: t.clone() for name, t in load_file(tmp_path / "model.safetensors").items()}
    write_safetensors(tmp_path / "model.safetensors", tensors | {"mtp.0.weight": torch.arange(3.0)})
    model = boostr.load(tmp_path)
    for folder in tmp_path, tmp_path / "other":
        boostr.save(model, folder)
        assert load_file(folder / "model.safetensors")["mtp.0.weight"].tolist() == [0, 1, 2]


def test_a_vision_tower_outlives_its_source_in_a_later_save(tmp_path):
    multimodal(tmp_path / "0")
    wrapper = boostr.as_transformers(boostr.load(tmp_path / "0"))
    for number in 1, 2:
        wrapper.save_pretrained(tmp_path / str(number))
        shutil.rmtree(tmp_path / str(number - 1))
    assert zoo.reopened(tmp_path / "2").config.model_type == "gemma3"
    shutil.rmtree(tmp_path / "2")
    with pytest.warns(UserWarning, match="only the language model is saved"):
        wrapper.save_pretrained(tmp_path / "3")


def test_a_forward_that_is_patched_on_its_class_is_refused(tmp_path, monkeypatch):
    model = tiny.model("llama")
    monkeypatch.setattr(type(model.layers[0].mlp), "forward", lambda self, x: x)
    with pytest.raises(CheckpointError, match="forward was replaced"):
        boostr.save(model, tmp_path)
    with pytest.warns(UserWarning, match="checkpoints will be refused"):
        boostr.as_transformers(model)
