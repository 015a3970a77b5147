"""Files that are corrupt, or made to do harm. Each is refused by name, before it costs much."""

import io
import json
import math
import os
import re
import tracemalloc
import zipfile

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load, save

import boostr
import tiny
import zoo
from boostr.checkpoint import files, quantization_config, tensors, tokenizer
from boostr.checkpoint.adapter_config import AdapterConfig
from boostr.checkpoint.gguf import header
from boostr.checkpoint.source import open_source
from boostr.models import config, reader
from boostr.models.families import falcon_h1
from fuzz import samples
from fuzz.file_targets import WEIGHTS, gguf_header

INDEX, STATE = f"{WEIGHTS}.index.json", "training_state.json"
ENDLESS = r"(.|.)*\W\W"


def lay(folder, contents):
    folder.mkdir(exist_ok=True)
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    return folder


def refused(*parts):
    return pytest.raises(boostr.CheckpointError, match=".*".join(parts))


def with_header(entries):
    text = json.dumps(entries).encode()
    return len(text).to_bytes(8, "little") + text


def with_tensors(content, **changes):
    return save({name: tensor.clone() for name, tensor in (load(content) | changes).items()})


@pytest.fixture
def folder(tmp_path):
    return lay(tmp_path / "model", samples.checkpoint())


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(files, "MAX_MATCH_SECONDS", 0.01)


class TestJson:
    @pytest.mark.parametrize("depth", [files.MAX_DEPTH, 600, 100_000])
    @pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
    def test_deep_nesting(self, folder, name, depth):
        (folder / name).write_text('{"x": ' + "[" * depth + "]" * depth + "}")
        with refused(name, "nested over"):
            boostr.load(folder)

    def test_the_deepest_that_is_read_can_be_saved(self, folder):
        depth = files.MAX_DEPTH - 1
        tiny.edit_json(folder / "config.json", x=(nest := json.loads("[" * depth + "]" * depth)))
        boostr.save(boostr.load(folder), folder)
        assert boostr.load(folder).config.source["x"] == nest

    def test_a_config_of_countless_values(self, folder):
        tiny.edit_json(folder / "config.json", x=[0] * files.MAX_CONFIG_VALUES)
        with refused("config.json", "over 1,000,000 keys and values"):
            boostr.load(folder)

    def test_a_header_of_millions_of_values_is_not_parsed_in_python(self, folder):
        text = b'{"x":[' + b"{}," * (files.MAX_VALUES // 2) + b"0]}"
        (folder / WEIGHTS).write_bytes(len(text).to_bytes(8, "little") + text)
        tracemalloc.start()
        try:
            with refused(WEIGHTS, "invalid JSON in header"):
                boostr.load(folder)
            assert tracemalloc.get_traced_memory()[1] < 2 * len(text)
        finally:
            tracemalloc.stop()

    @pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "chat_template.jinja"])
    def test_a_vast_file_is_not_read(self, folder, name):
        with (folder / name).open("wb") as file:
            file.truncate(1 << 36)  # a hole, which takes no room
        with refused(name, "over 100,000,000 bytes"):
            boostr.load(folder)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
class TestPipes:
    @pytest.mark.parametrize(
        "name", ["config.json", "generation_config.json", "tokenizer.json", WEIGHTS]
    )
    def test_one_in_a_files_place(self, folder, name):
        (folder / name).unlink(missing_ok=True)
        os.mkfifo(folder / name)
        with refused(name, "pipe"):
            boostr.load(folder)

    @pytest.mark.parametrize("name", [STATE, "training_state.safetensors"])
    def test_resuming_waits_for_none(self, tmp_path, name):
        (lay(tmp_path, samples.run()) / name).unlink()
        os.mkfifo(tmp_path / name)
        with refused(name, "empty"):
            resume(tmp_path)

    def test_one_with_a_writer_is_read_up_to_the_limit(self, monkeypatch):
        monkeypatch.setattr(files, "MAX_BYTES", 1000)
        with refused("/dev/zero is over"):
            boostr.from_config("/dev/zero")
        out, into = os.pipe()
        with os.fdopen(out, "rb"):
            with os.fdopen(into, "w") as file:
                json.dump(zoo.values("llama"), file)
            assert boostr.from_config(f"/dev/fd/{out}").config.hidden_size == 32


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("llama", dict(num_hidden_layers=10**9), "num_hidden_layers"),
        ("llama", dict(head_dim=2**40), "head_dim"),
        ("llama", dict(hidden_size=2**40), "head_dim"),
        ("llama", dict(vocab_size=2**52, hidden_size=2**12), "cannot make a model"),
        ("llama", dict(rms_norm_eps=1e299), "rms_norm_eps"),
        ("llama", dict(rope_scaling=dict(type="linear", factor=1e299)), "factor"),
        ("llama", dict(rope_scaling=dict(type="yarn", beta_fast=1e-320)), "beta_fast"),
        ("llama", dict(eos_token_id="2"), "eos_token_id"),
        ("mamba2", dict(chunk_size=2**40), "chunk_size"),
        ("mamba2", dict(time_step_limit=[0, -(10**400)]), "time_step_limit"),
        ("mixtral", dict(num_experts=2**31), "num_local_experts"),
        ("bamba", dict(attn_layer_indices=[1] * 100_000), "attn_layer_indices"),
        ("nemotron_h", dict(hybrid_override_pattern="M" * 100_000), "hybrid_override_pattern"),
        ("falcon_h1", dict(mamba_d_state=2**40), "mamba_d_state"),
        ("falcon_h1", dict(mamba_d_ssm=2**40), "mamba_d_ssm"),
    ],
)
def test_an_absurd_config(tmp_path, family, changes, named):
    (tmp_path / "config.json").write_text(json.dumps(zoo.values(family, **changes)))
    with refused("config.json", named) as caught:
        boostr.from_config(tmp_path, device="meta")
    assert len(str(caught.value)) < 600


def test_experts_without_tensors_are_not_all_listed(tmp_path):
    lay(tmp_path, samples.checkpoint("mixtral"))
    tiny.edit_json(tmp_path / "config.json", num_local_experts=900, num_hidden_layers=3)
    with refused("too few tensors", "900 experts"):
        boostr.load(tmp_path)


@pytest.mark.parametrize(
    "values",
    [
        dict(do_sample="false"),
        dict(eos_token_id=[[2]]),
        dict(eos_token_id=2**63),
        dict(temperature=10**400),
        dict(top_k=math.inf),
        dict(top_p="0.9"),
        dict(stop_strings=[1]),
    ],
)
def test_a_generation_setting_of_the_wrong_type(folder, values):
    (folder / "generation_config.json").write_text(json.dumps(values))
    with refused("generation_config.json", *values):
        boostr.load(folder)


@pytest.mark.parametrize("values", [dict(do_sample="false"), dict(temperature=10**400)])
def test_such_a_setting_made_after_loading(values):
    (model := samples.small()).generation_config = values
    with refused("generation_config.json", *values):
        boostr.generate(model, [1])


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("x", dict(shape=[0, 2**63]), "no valid shape"),
        ("x" * 2000, {}, "name of over"),
        ("x", dict(dtype="y" * 2000), "unknown variant `y{40,200}\\)"),
    ],
    ids=["shape", "name", "dtype"],
)
def test_a_tensor_that_takes_no_room(folder, name, changes, cause):
    entry = dict(dtype="F32", shape=[0], data_offsets=[0, 0]) | changes
    (folder / WEIGHTS).write_bytes(with_header({name: entry}))
    with refused(WEIGHTS, cause):
        boostr.load(folder)


class TestShards:
    @pytest.fixture
    def index(self, folder):
        """A function that writes one. The weights are by then outside the folder."""
        names = load((folder / WEIGHTS).read_bytes())
        (folder / WEIGHTS).rename(folder.parent / "blob")
        return lambda file: (folder / INDEX).write_text(
            json.dumps({"weight_map": dict.fromkeys(names, file)})
        )

    @pytest.mark.parametrize("name", ["../blob", "a/../../blob", "..\\blob", "{}/blob", "up/blob"])
    def test_a_name_cannot_reach_outside(self, folder, index, name):
        (folder / "up").symlink_to(folder.parent)
        index(name.format(folder.parent))
        with refused("outside"):
            boostr.load(folder)

    def test_one_may_be_a_link_as_in_the_hubs_cache(self, folder, index):
        (folder / "a.safetensors").symlink_to("../blob")
        index("a.safetensors")
        boostr.save(boostr.load(folder), folder)
        assert not (folder / "a.safetensors").is_symlink() and (folder.parent / "blob").exists()

    def test_saving_deletes_nothing_else_that_an_old_index_names(self, folder):
        kept = ["optimizer.bin", "adapter_model.safetensors", "../model-1-of-2.safetensors"]
        lay(folder, dict.fromkeys(kept, save({"other": torch.ones(1)})))
        lay(folder / "data-1-of-1.bin", {"rows": b""})
        names = *kept, "data-1-of-1.bin", "\0.bin", "x" * 300 + ".bin", "", ".."
        (folder / INDEX).write_text(json.dumps({"weight_map": dict(enumerate(names))}))
        boostr.save(samples.small(), folder)
        assert all((folder / name).exists() for name in (*kept, "data-1-of-1.bin/rows"))

    def test_a_finished_save_that_is_a_link_moves_nothing(self, folder):
        other = lay(folder.parent / "other", {"notes": b""})
        (folder / ".boostr-written").symlink_to(other)
        boostr.load(folder)
        assert (other / "notes").exists() and not (folder / "notes").exists()


class TestTorchFile:
    @pytest.fixture
    def path(self, folder):
        (folder / WEIGHTS).unlink()
        return folder / "pytorch_model.bin"

    @pytest.mark.parametrize(
        "tensor",
        [torch.ones(1).expand(2**36), torch.ones(3, 2, device="meta").T],
        ids=["one", "no"],
    )
    def test_a_tensor_without_its_values(self, path, tensor):
        torch.save({"x": tensor}, path)
        with refused(path.name, "larger than the values"):
            boostr.load(path.parent)

    def test_an_archive_that_unpacks_to_far_more(self, path, monkeypatch):
        monkeypatch.setattr(files, "MAX_BYTES", 10_000)
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("archive/data/0", bytes(100_000))
        with refused(path.name, "unpack to 100,000 bytes"):
            boostr.load(path.parent)

    def test_an_archive_whose_directory_is_garbled(self, path):
        torch.save({"x": torch.ones(1)}, file := io.BytesIO())
        path.write_bytes(file.getvalue().replace(b"data.pkl", b"data.\xff\xff\xff"))
        with refused(path.name, "damaged"):
            boostr.load(path.parent)


class TestAdapters:
    @pytest.fixture
    def adapter(self, tmp_path):
        return lay(tmp_path / "adapter", samples.adapter("llama"))

    @pytest.mark.usefixtures("impatient")
    @pytest.mark.parametrize(
        ("pattern", "cause"),
        [
            (ENDLESS, "too long"),
            ("a{999999999}", "too large"),
            ("((a{99}){99}){99}", "too large"),
            ("(?x:a{9 9 9 9 9 9 9 9 9})", "too large"),
            ("(" * 999, "invalid"),
        ],
        ids=["endless", "repeat", "repeats", "verbose", "deep"],
    )
    def test_a_costly_pattern(self, folder, adapter, pattern, cause):
        tiny.edit_json(adapter / "adapter_config.json", rank_pattern={pattern: 2})
        with refused("adapter_config.json", "rank_pattern", cause):
            boostr.load(folder, adapter=adapter)

    @given(
        texts=st.lists(st.text("ab._", max_size=4) | st.sampled_from(["a.*", "a|b"]), unique=True),
        path=st.text("ab._", min_size=1, max_size=5),
    )
    def test_patterns_match_as_in_peft(self, texts, path):
        texts = [*texts, path[-3:].replace("_", ".")]
        ranks = {text: 10 + n for n, text in enumerate(texts)}
        found = (rank for text, rank in ranks.items() if re.match(rf"(.*\.)?({text})$", path))
        config = AdapterConfig(dict(peft_type="LORA", r=3, rank_pattern=ranks))
        assert config.rank_and_scale(path)[0] == next(found, 3)

    def test_a_vast_rank_that_a_tensor_of_no_size_agrees_with(self, folder, adapter):
        path = adapter / "adapter_model.safetensors"
        hollow = {name: torch.ones(2**36, 0) for name in load(path.read_bytes())}
        path.write_bytes(save(hollow))
        tiny.edit_json(adapter / "adapter_config.json", r=2**36)
        with refused(path.name, "needs floats of shape"):
            boostr.load(folder, adapter=adapter)

    @pytest.mark.parametrize("name", ["~\0", "~\ud800", "x" * 2000], ids=["nul", "half", "long"])
    def test_a_base_that_is_no_name(self, adapter, name):
        tiny.edit_json(adapter / "adapter_config.json", base_model_name_or_path=name)
        with refused("adapter_config.json", "base_model_name_or_path"):
            boostr.load(adapter)

    def test_a_base_that_is_no_checkpoint(self, adapter):
        tiny.edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(adapter.parent))
        with refused("base of the adapter", "no config.json"):
            boostr.load(adapter)


class TestQuantized:
    @pytest.fixture
    def folder(self, tmp_path):
        return lay(tmp_path, samples.checkpoint("llama", "int4"))

    @pytest.mark.usefixtures("impatient")
    def test_a_target_that_would_never_finish_matching(self, folder):
        values = json.loads((folder / "config.json").read_text())["quantization_config"]
        values["config_groups"]["group_0"]["targets"] = [f"re:{ENDLESS}"]
        tiny.edit_json(folder / "config.json", quantization_config=values)
        with refused("config.json", "too long"):
            boostr.load(folder)

    @pytest.mark.parametrize("dtype", [torch.float8_e5m2, torch.float64])
    def test_a_shape_that_is_not_finite(self, folder, dtype):
        shape = {"lm_head.weight_shape": torch.full((2,), math.inf).to(dtype)}
        (folder / WEIGHTS).write_bytes(with_tensors((folder / WEIGHTS).read_bytes(), **shape))
        with refused(WEIGHTS, "lm_head", "shape of a matrix"):
            boostr.load(folder)


class TestTokenizers:
    @pytest.mark.parametrize(
        ("name", "text", "cause"),
        [
            ("tokenizer.json", "{", "tokenizer.json is not valid JSON"),
            ("tokenizer_config.json", "[]", "tokenizer_config.json must hold"),
            ("tokenizer_config.json", '{"model_input_names": 3}', "TypeError"),
            ("tokenizer_config.json", '{"model_max_length": "x"}', "TypeError"),
            ("tokenizer_config.json", '{"chat_template": 5}', "chat_template"),
        ],
    )
    def test_a_spoilt_file(self, folder, name, text, cause):
        lay(folder, samples.tokenizer() | {name: text.encode()})
        (folder / "chat_template.jinja").unlink()
        with refused("cannot load the tokenizer", cause):
            _ = boostr.load(folder).tokenizer

    def test_one_that_makes_the_library_panic(self, folder):
        path = lay(folder, samples.tokenizer()) / "tokenizer.json"
        tiny.edit_json(path, normalizer=dict(type="Precompiled", precompiled_charsmap=None))
        with refused("cannot load the tokenizer"):
            _ = boostr.load(folder).tokenizer


class TestGguf:
    @pytest.mark.parametrize(
        ("metadata", "cause"),
        [
            ({"a": [0] * 60, "b": [0] * 60}, "impossible count 60"),
            ({"x" * 2000: 1}, "name of over"),
        ],
        ids=["arrays", "name"],
    )
    def test_a_header_that_holds_too_much(self, tmp_path, monkeypatch, metadata, cause):
        monkeypatch.setattr(header, "MAX_VALUES", 100)
        (path := tmp_path / "model.gguf").write_bytes(gguf_header(metadata, {}))
        with refused(path.name, cause):
            boostr.load(path)

    def test_a_token_with_too_many_ways_to_cut_it(self, tmp_path, folder):
        path = lay(tmp_path, samples.gguf("llama", None)) / "model.gguf"
        metadata, _ = header.read_header(open_source(path))
        metadata["tokenizer.ggml.tokens"][300] = "x" * 100_000
        path.write_bytes(gguf_header(metadata, {}))
        with refused(path.name, "tokens of up to"):
            _ = boostr.load(folder, tokenizer=path).tokenizer


def resume(folder):
    return boostr.finetune(samples.small(), samples.ROWS, folder, resume=True, **samples.TRAINING)


class TestTrainingState:
    @pytest.mark.parametrize(
        "values",
        [dict(started=1e30), dict(step=1.5), dict(updates=2**52), dict(loss_scale=1e-320)],
        ids=str,
    )
    def test_an_impossible_number(self, tmp_path, values):
        tiny.edit_json(lay(tmp_path, samples.run()) / STATE, **values)
        with refused(STATE, *values):
            resume(tmp_path)

    @pytest.mark.parametrize(
        ("key", "tensor"),
        [
            ("eval_losses", torch.full((1, 2), math.nan)),
            ("losses", torch.ones(3)),
            ("weight/norm.weight", torch.ones(16, dtype=torch.int32)),
            ("exp_avg/other", torch.ones(1)),
        ],
    )
    def test_an_impossible_tensor(self, tmp_path, key, tensor):
        path = lay(tmp_path, samples.run()) / "training_state.safetensors"
        path.write_bytes(with_tensors(path.read_bytes(), **{key: tensor}))
        with refused(path.name, key):
            resume(tmp_path)


def test_each_limit_in_the_docs_is_the_one_in_the_code():
    limits = {  # by words that only its row has
        "Bytes in a JSON file": files.MAX_BYTES,
        "in a config or training state": files.MAX_CONFIG_VALUES,
        "in an index": files.MAX_VALUES,
        "`vocab.json`": tokenizer.MAX_VOCABULARY_VALUES,
        "nesting": files.MAX_DEPTH,
        "name of a tensor": files.MAX_NAME,
        "in a GGUF file": header.MAX_NAMES,
        "Dimensions": tensors.MAX_DIMS,
        "Elements": tensors.MAX_ELEMENTS,
        "Compression": tensors.MAX_COMPRESSION,
        "Layers": config.LIMITS["num_hidden_layers"],
        "Experts": config.LIMITS["num_local_experts"],
        "`head_dim`": config.LIMITS["head_dim"],
        "chunk size": config.LIMITS["chunk_size"],
        "Falcon-H1": falcon_h1.MAX_PROJECTED,
        "Items in a list": reader.MAX_ITEMS,
        "Groups": quantization_config.MAX_GROUPS,
        "counted repeats": files.MAX_PATTERN,
        "Seconds": files.MAX_MATCH_SECONDS,
    }
    page = (tiny.ROOT / "docs/files.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| ([^|]+) \| ([\d,]+) \|$", page, re.M)
    stated = [(key, int(n.replace(",", ""))) for row, n in rows for key in limits if key in row]
    assert stated == [*limits.items()] and len(rows) == len(limits)
