import copy
import pickle
import re
import shutil
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from gguf import GGMLQuantizationType as Type
from hypothesis import given, settings
from hypothesis import strategies as st

import boostr
import ggufs
import tiny
from boostr import CheckpointError
from boostr.checkpoint.gguf.header import read_header
from boostr.checkpoint.source import open_source
from boostr.quant.surgery import format_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
IDS = torch.arange(3, 43)[None]
DOWN = "blk.0.ffn_down.weight"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    torch.manual_seed(0)
    ggufs.saved(model := ggufs.model(dtype=torch.bfloat16), folder, "floats.gguf")
    ggufs.saved(boostr.quantize(model, "int4"), folder, "int4.gguf")
    return folder


@pytest.fixture
def floats(originals, tmp_path):
    return Path(shutil.copy(originals / "floats.gguf", tmp_path))


@pytest.fixture
def int4(originals, tmp_path):
    return Path(shutil.copy(originals / "int4.gguf", tmp_path))


def as_floats(name, data, kind):
    return gguf.dequantize(data, kind), Type.F32


def test_the_header_is_read_as_the_library_reads_it(floats):
    path = ggufs.edited(floats, {"general.alignment": 256, "a.flags": [True, False], "a.n": -3})
    (metadata, entries), theirs = read_header(open_source(path)), gguf.GGUFReader(path)
    want = {key: field.contents() for key, field in theirs.fields.items() if "GGUF." not in key}
    assert metadata == want | {"llama.attention.layer_norm_rms_epsilon": 1e-5}
    assert [(e.name, e.shape[::-1], e.type, e.offset) for e in entries.values()] == [
        (t.name, tuple(t.shape), t.tensor_type, t.data_offset) for t in theirs.tensors
    ]


@pytest.mark.parametrize("mix", ["Q4_K_M", "Q2_K", "IQ4_XS"])
def test_llama_cpps_own_quantisations_keep_their_blocks(tmp_path, mix):
    source = ggufs.saved(ggufs.model(hidden_size=256, intermediate_size=256), tmp_path)
    ggufs.run("llama-quantize", source, path := tmp_path / "mixed.gguf", mix, 1)
    got = tiny.dequantised(model := boostr.load(path)).state_dict()
    for name, want in boostr.load(ggufs.edited(path, tensors=as_floats)).state_dict().items():
        assert torch.equal(got[name], want), name
    files = (gguf.GGUFReader(file).tensors for file in (path, ggufs.saved(model, tmp_path)))
    before, after = ({t.name: t.data.tobytes() for t in tensors} for tensors in files)
    assert before == after


def test_types_may_differ_within_a_file(floats, tmp_path):
    kinds = {"attn_q": Type.Q4_0, "attn_k": Type.Q5_0, "ffn_up": Type.Q8_0, "ffn_gate": Type.F16}

    def mixed(name, data, kind):
        values, wanted = gguf.dequantize(data, kind), kinds.get(name.split(".")[-2], kind)
        return gguf.quantize(values, wanted), wanted

    path = ggufs.edited(floats, tensors=mixed)
    model = boostr.load(path, dtype="float32")
    want = boostr.load(ggufs.edited(path, tensors=as_floats))(IDS).logits
    assert format_of(model) == "int4" and torch.equal(tiny.dequantised(model)(IDS).logits, want)
    boostr.save(model, again := tmp_path / "again.gguf")
    assert torch.equal(boostr.load(again)(IDS).logits, model(IDS).logits)


def test_a_split_file_opens_from_any_part(int4, tmp_path):
    ggufs.run("llama-gguf-split", "--split-max-tensors", 8, int4, tmp_path / "part")
    first, second, third = sorted(tmp_path.glob("part-*"))
    for part in first, third:
        assert torch.equal(boostr.load(part)(IDS).logits, boostr.load(int4)(IDS).logits)
    with pytest.raises(CheckpointError, match="one of 3 parts"):
        boostr.load(shutil.copy(first, tmp_path / "renamed.gguf"))
    shutil.copy(third, second)
    with pytest.raises(CheckpointError, match="do not belong together"):
        boostr.load(first)
    second.unlink()
    with pytest.raises(CheckpointError, match=f"lacks the part {second.name}"):
        boostr.load(first)


def test_loads_options_apply(floats, int4):
    assert boostr.load(floats, dtype="float16").lm_head.weight.dtype == torch.float16
    assert boostr.load(int4, device="meta").device.type == "meta"
    want = boostr.load(int4)(IDS).logits
    for path in floats, int4:
        assert torch.equal(boostr.load(path, quant="int4")(IDS).logits, want)
    with pytest.raises(CheckpointError, match="already int4"):
        boostr.load(int4, quant="int8")
    with pytest.raises(CheckpointError, match="peft's format"):
        boostr.load(int4, adapter=floats)
    verse = tiny.ROOT / "weights/tiny-llama"
    assert boostr.load(int4, tokenizer=verse).tokenizer.eos_token == "<|endoftext|>"
    assert boostr.load(verse, tokenizer=int4).tokenizer.eos_token == "<|stop|>"


def test_a_quantised_file_is_in_fp32_if_bf16_would_round_its_norms(tmp_path):
    model = boostr.quantize(ggufs.model(), "int8")
    assert torch.equal(boostr.load(ggufs.saved(model, tmp_path))(IDS).logits, model(IDS).logits)


def test_the_model_needs_its_file_no_longer_and_builds_its_tokenizer_late(int4):
    model = boostr.load(int4)
    maps = Path("/proc/self/maps")
    assert not (maps.exists() and str(int4) in maps.read_text())
    int4.unlink()
    assert model.metadata.load_tokenizer._tokenizer is None
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert twin.tokenizer.encode(ggufs.TEXT) == ggufs.byte_level().encode(ggufs.TEXT)


def test_a_model_too_large_is_refused_before_it_is_read(floats, monkeypatch):
    monkeypatch.setattr("boostr.runtime.memory._SURELY_FITS", 0)
    monkeypatch.setattr("boostr.runtime.host.free_memory", lambda: floats.stat().st_size * 0.7)
    with pytest.raises(MemoryError, match='quant="int8"'):
        boostr.load(floats)


def test_it_generates_by_replay_and_trains_an_adapter_that_finds_it(int4, tmp_path):
    model = boostr.load(int4)
    assert len(boostr.generate(model, "the fox", max_new_tokens=4, ignore_eos=True).tokens) == 4
    cache = model.new_cache(1, 8)
    with torch.no_grad():
        for token in IDS[:, :3].split(1, 1):
            model(token, cache=cache)
    assert cache.replay.steps and cache.replay.obstacle is None
    rows, output = [{"input_ids": IDS[0].tolist()}], tmp_path / "adapter"
    losses = boostr.finetune(boostr.add_lora(model, rank=2), rows, output, steps=3, lr=1e-2).losses
    assert losses[-1] < losses[0] and not (output / "boostr_base").exists()
    for again in boostr.load(output), boostr.load(int4, adapter=output):
        assert torch.equal(again(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize(
    ("keys", "divisors"),
    [
        ({"rope.scaling.factor": 2.0, "rope.scaling.attn_factor": 1.2}, [1, 2, 3, 4, 5, 6, 7, 8]),
        ({"rope.scale_linear": 3.0}, None),
        ({"rope.scaling.type": "none", "rope.scaling.factor": 3.0}, None),
    ],
)
def test_rope_turns_as_in_llama_cpp_and_then_in_transformers(tmp_path, keys, divisors):
    keys, extra = {f"llama.{k}": v for k, v in keys.items()}, {"rope_freqs.weight": divisors}
    path = ggufs.edited(ggufs.saved(ggufs.model(), tmp_path), keys, extra=extra if divisors else ())
    boostr.save(model := boostr.load(path), tmp_path / "folder")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "folder")
    tiny.assert_matches(theirs(IDS).logits, model(IDS).logits)
    assert ggufs.gaps(model, path)[0] < 2e-3


def test_yarns_notes_count_as_they_did_in_the_original(floats):
    keys = {"type": "yarn", "factor": 4.0, "yarn_beta_fast": 4.0, "yarn_attn_factor": 0.9}
    path = ggufs.edited(floats, {f"llama.rope.scaling.{k}": v for k, v in keys.items()})
    with pytest.warns(UserWarning, match="yarn_attn_factor is not applied"):
        rope = boostr.load(path).config.rope_parameters
    assert (rope.beta_fast, rope.attention_factor) == (4, pytest.approx(1 + 0.1 * np.log(4)))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("general.architecture", "bert"),
        ("general.type", "other"),
        ("llama.expert_shared_count", 8),
        ("llama.attention.causal", False),
        ("llama.attention.sliding_window", 16),
        ("llama.attention.value_length", 8),
        ("llama.attention.head_count_kv", [2, 1]),
        ("llama.rope.dimension_count", 8),
        ("llama.rope.scaling.type", "longrope"),
        ("llama.rope.scaling.yarn_log_multiplier", 0.1),
        ("llama.final_logit_softcapping", 30.0),
        ("llama.block_count", None),
        ("llama.attention.layer_norm_rms_epsilon", "small"),
        ("tokenizer.ggml.token_type", [1, 1]),
    ],
)
def test_metadata_that_is_not_implemented_is_refused_by_name(floats, key, value):
    with pytest.raises(CheckpointError, match=f"floats.gguf: .*'{re.escape(key)}'"):
        boostr.load(ggufs.edited(floats, {key: value}))


def spoilt_scale(data, kind):
    data = data.copy()
    data[3, :2] = np.array([np.nan], np.float16).view(np.uint8)
    return data, kind


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda data, kind: None, f"missing the tensors {DOWN}"),
        (lambda data, kind: (data[:-1], kind), f"{DOWN} has shape"),
        (
            lambda data, kind: (np.zeros((64, 96), np.int8), Type.I8),
            "is I8, which boostr",
        ),
        (spoilt_scale, f"{DOWN} holds a scale that is not finite"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(int4, change, words):
    path = ggufs.edited(int4, tensors=lambda name, *held: change(*held) if name == DOWN else held)
    with pytest.raises(CheckpointError, match=f"int4.gguf.*{words}"):
        boostr.load(path)


def test_a_tensor_with_no_place_is_not_passed_over(int4):
    with pytest.raises(CheckpointError, match=r"unexpected tensors output\.bias"):
        boostr.load(ggufs.edited(int4, extra={"output.bias": np.ones(ggufs.VOCAB)}))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda whole: b"", "is empty"),
        (lambda whole: b"<html>" + whole, "does not start as a GGUF file does"),
        (lambda whole: b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (lambda whole: b"GGUF\1\0\0\0" + whole[8:], "version 1"),
        (lambda whole: b"GGUF\0\0\0\3" + whole[8:], "big-endian"),
        (lambda whole: whole[:8] + b"\xff" * 8 + whole[16:], "impossible count"),
        (lambda whole: whole[:24] + b"\xff" * 8 + whole[32:], "header claims"),
        (lambda whole: whole + bytes(64), "stray bytes"),
    ],
)
def test_a_damaged_file_says_how(int4, spoil, words):
    int4.write_bytes(spoil(int4.read_bytes()))
    with pytest.raises(CheckpointError, match=f"int4.gguf.*{words}"):
        boostr.load(int4)


@given(length=st.integers(1, 14_000) | st.integers(14_000, 100_000))
def test_a_file_cut_anywhere_is_called_truncated(originals, tmp_path, length):
    (path := tmp_path / "cut.gguf").write_bytes((originals / "int4.gguf").read_bytes()[:length])
    with pytest.raises(CheckpointError, match=r"cut\.gguf is truncated"):
        boostr.load(path)


@settings(max_examples=100)
@pytest.mark.filterwarnings("ignore:.*converted to int8")
@given(place=st.integers(-1500, 800), byte=st.integers(0, 255))
def test_a_changed_header_loads_or_gets_an_error_that_names_it(originals, tmp_path, place, byte):
    whole = bytearray((originals / "int4.gguf").read_bytes())
    whole[place if place >= 0 else whole.index(b"output_norm.weight") + 100 + place] = byte
    (path := tmp_path / "changed.gguf").write_bytes(whole)
    try:
        assert boostr.load(path)(IDS).logits.shape == (*IDS.shape, ggufs.VOCAB)
    except CheckpointError as error:
        assert "changed.gguf" in str(error)


def test_a_file_is_found_by_its_contents_and_a_folder_of_them_says_to_name_one(int4, tmp_path):
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 7}')
    blob = shutil.copy(int4, tmp_path / "sha256:0123")
    assert boostr.load(blob).generation_config["eos_token_id"] == [1, 2]
    shutil.copy(int4, tmp_path / "z.gguf")
    with pytest.raises(CheckpointError, match=f"name one, as in {re.escape(str(int4))}"):
        boostr.load(tmp_path)
    with pytest.raises(CheckpointError, match="there is no file"):
        boostr.load(str(tmp_path / "absent.gguf"))


def test_a_missing_extra_is_named(int4, monkeypatch):
    model = boostr.load(int4)
    for name in [name for name in sys.modules if name.startswith("boostr.checkpoint.gguf")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "gguf", None)
    for use in lambda: boostr.load(int4), lambda: boostr.save(model, int4):
        with pytest.raises(CheckpointError, match="gguf extra"):
            use()


@pytest.mark.parametrize(("kind", "named"), [("imatrix", "importance"), ("adapter", "LoRA")])
def test_a_file_that_is_no_model_says_what_it_is(int4, kind, named):
    with pytest.raises(CheckpointError, match=named):
        boostr.load(ggufs.edited(int4, {"general.type": kind, "general.architecture": None}))


def test_a_failing_kernel_is_not_blamed_on_the_file(int4, monkeypatch):
    def launch(*_):
        raise ValueError("unknown kernel")

    monkeypatch.setattr("boostr.runtime.tiling.readable", lambda *_, **__: True)
    monkeypatch.setattr("boostr.runtime.tiling.launch", launch)
    with pytest.raises(RuntimeError, match=r"unknown kernel.*reinstall"):
        boostr.load(int4)
