import json
import math
import os
import subprocess
import sys
import zipfile

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import boostr
import tiny
from boostr import CheckpointError

IDS = torch.arange(20)[None]
pytestmark = pytest.mark.usefixtures("no_grad")


def edit_weights(folder, change):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def assert_loads_as(folder, theirs):
    model = boostr.load(folder)
    tiny.assert_matches(model(IDS).logits, theirs(IDS).logits)
    return model


@pytest.mark.parametrize("shard", ["1GB", "30KB"])
@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_what_transformers_saves_opens(tmp_path, family, shard):
    model = assert_loads_as(tmp_path, tiny.saved(tmp_path, family, max_shard_size=shard))
    assert (model.training, model.dtype, model.device.type) == (False, torch.float32, "cpu")
    assert all(
        p.requires_grad and p.untyped_storage().nbytes() == p.nbytes for p in model.parameters()
    )


def test_the_dtype_is_the_callers_then_the_configs_then_the_tensors(tmp_path, monkeypatch):
    monkeypatch.setattr("boostr.checkpoint.tensors._CHUNK", 100)
    theirs = tiny.oracle("llama").half()
    theirs.save_pretrained(tmp_path)
    cast = boostr.load(tmp_path, dtype="bfloat16")
    assert torch.equal(cast.lm_head.weight, theirs.lm_head.weight.bfloat16())
    for keys, want in [
        (dict(dtype="float32", torch_dtype="bfloat16"), torch.float32),
        (dict(torch_dtype="bfloat16"), torch.bfloat16),
        ({}, torch.float16),
    ]:
        tiny.edit_json(
            tmp_path / "config.json", remove=("dtype", "torch_dtype", "architectures"), **keys
        )
        assert boostr.load(tmp_path).dtype == want
    with pytest.raises(ValueError, match="dtype"):
        boostr.load(tmp_path, dtype="int4")
    with pytest.raises(ValueError, match="device"):
        boostr.load(tmp_path, device="abacus")


@pytest.mark.parametrize(
    "names", [["model.embed_tokens"], ["lm_head"], ["model.embed_tokens", "lm_head"]]
)
def test_a_tied_table_may_be_stored_under_either_name_or_both(tmp_path, names):
    def store(tensors):
        table = tensors.pop("model.embed_tokens.weight")
        tensors.update({f"{name}.weight": table.clone() for name in names})

    theirs = tiny.saved(tmp_path, "llama", tie_word_embeddings=True)
    edit_weights(tmp_path, store)
    model = assert_loads_as(tmp_path, theirs)
    assert model.lm_head.weight is model.embed_tokens.weight


def test_a_head_that_differs_is_used_though_the_config_says_tied(tmp_path):
    theirs = tiny.saved(tmp_path, "llama")
    tiny.edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    assert not assert_loads_as(tmp_path, theirs).config.tie_word_embeddings


def test_old_rope_buffers_are_skipped(tmp_path):
    theirs = tiny.saved(tmp_path, "llama")
    edit_weights(
        tmp_path,
        lambda t: t.update({"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(6)}),
    )
    assert_loads_as(tmp_path, theirs)


@pytest.mark.parametrize("infinity", [math.inf, {"__float__": "Infinity"}])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_both_spellings_of_infinity_in_any_encoding(tmp_path, infinity, encoding):
    theirs, path = tiny.saved(tmp_path, "mamba2"), tmp_path / "config.json"
    tiny.edit_json(path, time_step_limit=[0, infinity])
    path.write_text(path.read_text(), encoding=encoding)
    assert_loads_as(tmp_path, theirs)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop("model.norm.weight"), "missing.*model.norm.weight"),
        (lambda t: t.pop("lm_head.weight"), "missing.*lm_head.weight"),
        (lambda t: t.update({"model.extra.bias": torch.ones(1)}), "unexpected.*model.extra.bias"),
        (
            lambda t: t.update({"model.norm.weight": torch.ones(5)}),
            r"model.norm.weight.*\[5\].*\[48\]",
        ),
        (
            lambda t: t.update({"model.norm.weight": torch.ones(48).char()}),
            "model.norm.weight.*int8",
        ),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(tmp_path, change, message):
    tiny.saved(tmp_path, "llama")
    edit_weights(tmp_path, change)
    with pytest.raises(CheckpointError, match=message):
        boostr.load(tmp_path)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (
            lambda whole: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
            "git lfs pull",
        ),
        (lambda whole: b"", "empty"),
        (lambda whole: whole[:100], "truncated"),
        (lambda whole: whole[: len(whole) // 2], "truncated.*not fully covered"),
        (lambda whole: whole + b"x", "damaged.*not fully covered"),
        (lambda whole: b"<!DOCTYPE html><html>Not found</html>", "damaged"),
    ],
)
def test_a_spoiled_file_is_named_with_the_likely_cause(tmp_path, spoil, cause):
    tiny.saved(tmp_path, "llama")
    path = tmp_path / "model.safetensors"
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(CheckpointError, match=f"model.safetensors.*{cause}"):
        boostr.load(tmp_path)


@given(place=st.integers(0, 2000), byte=st.sampled_from(b'09-"[{,:\0\xff'))
def test_a_garbled_header_never_loads_other_weights(tmp_path, place, byte):
    theirs, path = tiny.saved(tmp_path, "llama"), tmp_path / "model.safetensors"
    content = bytearray(path.read_bytes())
    content[place % (8 + int.from_bytes(content[:8], "little"))] = byte
    path.write_bytes(content)
    try:
        assert_loads_as(tmp_path, theirs)
    except CheckpointError as error:
        assert str(tmp_path) in str(error)


def test_shards_are_exactly_those_that_the_index_names(tmp_path):
    theirs = tiny.saved(tmp_path, "llama", max_shard_size="80KB")
    (tmp_path / "consolidated.safetensors").write_text("not read")
    assert_loads_as(tmp_path, theirs)
    shard = sorted(tmp_path.glob("model-*"))[1]
    shard.unlink()
    with pytest.raises(CheckpointError, match=shard.name):
        boostr.load(tmp_path)
    tiny.edit_json(
        tmp_path / "model.safetensors.index.json", weight_map={"x": "../other.safetensors"}
    )
    with pytest.raises(CheckpointError, match="outside"):
        boostr.load(tmp_path)


def test_what_is_not_a_checkpoint_is_said_so(tmp_path):
    for source, message in [(tmp_path / "absent", "no folder"), (tmp_path, "no config.json")]:
        with pytest.raises(CheckpointError, match=message):
            boostr.load(source)
    config = tmp_path / "config.json"
    for text, message in (
        ("{", "not valid JSON"),
        ('{"a": 1,\n// note\n"b": 2}', "not valid JSON.*line 2 column 1"),
        ("[]", "JSON object"),
        ('{"model_type": "llama"}', "no weights"),
    ):
        config.write_text(text)
        with pytest.raises(CheckpointError, match=message):
            boostr.load(tmp_path)
    with pytest.raises(CheckpointError, match="is a file"):
        boostr.load(config)


class TestOriginalMamba2:
    @pytest.fixture
    def theirs(self, tmp_path):
        theirs = tiny.oracle("mamba2", vocab_size=112, n_groups=1, tie_word_embeddings=True)
        ssm = dict(layer="Mamba2", d_state=12, headdim=8)
        config = dict(d_model=32, n_layer=2, vocab_size=97, pad_vocab_size_multiple=16, ssm_cfg=ssm)
        (tmp_path / "config.json").write_text(
            json.dumps(config | dict(d_intermediate=0, attn_layer_idx=[]))
        )
        self.tensors = {
            k.replace("embeddings", "embedding"): v for k, v in theirs.state_dict().items()
        }
        self.path = tmp_path / "pytorch_model.bin"
        torch.save(self.tensors, self.path)
        return theirs

    def test_it_opens_and_saves_in_transformers_layout(self, tmp_path, theirs):
        boostr.save(assert_loads_as(tmp_path, theirs), tmp_path)
        assert not self.path.exists()
        tiny.assert_matches(type(theirs).from_pretrained(tmp_path)(IDS).logits, theirs(IDS).logits)

    @pytest.mark.parametrize(
        "form",
        ["legacy", "strided", "offset", "prefixed", zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED],
    )
    def test_every_form_of_the_file_opens(self, tmp_path, theirs, form):
        changes = {
            "strided": lambda k, v: (k, v.transpose(0, -1).contiguous().transpose(0, -1)),
            "offset": lambda k, v: (k, torch.stack([v * 0, v])[1]),
            "prefixed": lambda k, v: (f"model.{k}", v),
        }
        tensors = dict(
            changes.get(form, lambda *item: item)(*item) for item in self.tensors.items()
        )
        torch.save(tensors, self.path, _use_new_zipfile_serialization=form != "legacy")
        if isinstance(form, int):  # unpacked and packed again by another program
            with zipfile.ZipFile(self.path) as archive:
                entries = {name: archive.read(name) for name in archive.namelist()}
            with zipfile.ZipFile(self.path, "w", form) as archive:
                for name, content in entries.items():
                    archive.writestr(name, content)
        assert_loads_as(tmp_path, theirs)

    def test_nothing_in_it_is_executed(self, tmp_path, theirs):
        class Payload:
            def __reduce__(self):
                return os.mkdir, (str(tmp_path / "ran"),)

        torch.save({"x": Payload()}, self.path)
        with pytest.raises(CheckpointError, match="run code"):
            boostr.load(tmp_path)
        assert not (tmp_path / "ran").exists()

    def test_a_cut_file_is_refused(self, tmp_path, theirs):
        self.path.write_bytes(self.path.read_bytes()[:9000])
        with pytest.raises(CheckpointError, match=r"pytorch_model.bin.*truncated"):
            boostr.load(tmp_path)

    @pytest.mark.parametrize(
        ("change", "named"),
        [
            ({"ssm_cfg": {}}, "Mamba 1"),
            ({"d_intermediate": 64}, "d_intermediate"),
            ({"attn_layer_idx": [1]}, "attn_layer_idx"),
            ({"ssm_cfg": {"layer": "Mamba2", "norm_before_gate": True}}, "norm_before_gate"),
        ],
    )
    def test_other_maths_is_refused(self, tmp_path, theirs, change, named):
        tiny.edit_json(tmp_path / "config.json", **change)
        with pytest.raises(CheckpointError, match=named):
            boostr.load(tmp_path)


def test_a_tokenizer_comes_from_the_folder_or_from_elsewhere(tmp_path):
    tiny.saved(tmp_path / "model", "llama")
    with pytest.raises(CheckpointError, match="tokenizer="):
        _ = boostr.load(tmp_path / "model").tokenizer
    tiny.tokenizer(template="x").save_pretrained(tmp_path / "words")
    assert (
        boostr.load(tmp_path / "model", tokenizer=tmp_path / "words").tokenizer.chat_template == "x"
    )
    (tmp_path / "model/tokenizer.json").write_text("{")
    with pytest.raises(CheckpointError, match="cannot load the tokenizer"):
        _ = boostr.load(tmp_path / "model").tokenizer


def test_token_ids_need_neither_transformers_nor_torchs_compiler(tmp_path):
    tiny.saved(tmp_path, "mamba2")
    program = (
        "import sys, boostr; boostr.generate(boostr.load(sys.argv[1]), [1, 2], max_new_tokens=4);"
        "print(sorted({'transformers', 'torch._dynamo', 'sympy'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True) == "[]\n"
