"""Every family against llama.cpp: its converter, which is in $LLAMA_CPP_SRC, and its programs."""

import json
import os
import re
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch

import boostr
import gguf_zoo
import ggufs
import mtp_zoo
import tiny
from boostr.checkpoint.gguf.header import read_header
from boostr.checkpoint.source import open_source

SOURCE = os.environ.get("LLAMA_CPP_SRC")
pytestmark = pytest.mark.skipif(not SOURCE, reason="needs llama.cpp's source in $LLAMA_CPP_SRC")
IDS = torch.arange(3, 43)[None]
_TURNED = re.compile(r"attn_[qk]\.")
# The converter writes these for models that do not use them, and lifts a hybrid's length limit.
_IDLE = re.compile(r"\.(context_length$|expert_|ssm\.|rope\.(dimension_count|scaling\.finetuned))")
_OLDER = {"full_attention": "attention", "linear_attention": "mamba"}


def as_published(name, config):
    """transformers saves some keys in newer forms than the converter reads."""
    config = gguf_zoo.values(name) | config
    if name.startswith("granitemoehybrid"):
        config["layer_types"] = [_OLDER[kind] for kind in config["layer_types"]]
        config["num_experts_per_tok"] *= bool(config["num_local_experts"])
    if name.startswith("nemotron_h"):
        del config["layers_block_type"]
        config["num_hidden_layers"] = len(config["hybrid_override_pattern"])
        experts = [key for key in config if "expert" in key or key in ("n_group", "topk_group")]
        config = {k: v for k, v in config.items() if not (name.endswith("dense") and k in experts)}
    if name.startswith("gemma4"):
        config |= {"architectures": ["Gemma4ForCausalLM"]}
        config.setdefault("moe_intermediate_size", None)
    return config


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """For each family, a folder with the checkpoint and the converter's files, and its logits."""
    found = {}
    for name in gguf_zoo.CHANGES:
        (theirs := gguf_zoo.oracle(name)).save_pretrained(folder := tmp_path_factory.mktemp("hf"))
        with torch.no_grad():
            found[name] = folder, theirs(IDS, use_cache=False).logits
        config = as_published(name, json.loads((folder / "config.json").read_text()))
        (folder / "config.json").write_text(json.dumps(config))
        if name.startswith("gemma"):  # whose embedding is cut to the tokenizer's size
            pieces = {"model": {"vocab": [*range(ggufs.VOCAB)]}, "added_tokens": []}
            (folder / "tokenizer.json").write_text(json.dumps(pieces))
    convert(*(folder for folder, _ in found.values()))
    return found


def convert(*folders):
    command = sys.executable, "-B", tiny.ROOT / "tests/gguf_convert.py", SOURCE
    done = subprocess.run([*command, *folders], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-1500:]


def test_the_converters_prediction_heads_give_transformers_logits(tmp_path_factory, no_grad):
    # The converter drops DeepSeek-V3's head.
    names, heads = [name for name in mtp_zoo.BLOCKS if name != "deepseek_v3"], {}
    for name in names:
        folder, values = tmp_path_factory.mktemp("mtp"), gguf_zoo.values(name)
        heads[folder] = mtp_zoo.saved(folder, name, **values)
        config = as_published(name, json.loads((folder / "config.json").read_text()))
        (folder / "config.json").write_text(json.dumps(config))
    convert(*heads)
    hidden = torch.randn(*IDS.shape, 64)
    for folder, theirs in heads.items():
        assert not (error := folder / "error.txt").exists(), error.read_text()[-400:]
        for file in "model.gguf", "fused.gguf":
            got = mtp_zoo.logits(boostr.load(folder / file), IDS, hidden)
            tiny.assert_matches(got, theirs(IDS, hidden)[1])


@pytest.mark.parametrize("name", gguf_zoo.CHANGES)
def test_the_converters_files_give_transformers_logits(converted, no_grad, name):
    folder, want = converted[name]
    assert not (error := folder / "error.txt").exists(), error.read_text()[-400:]
    for file in "model.gguf", "fused.gguf":
        tiny.assert_matches(boostr.load(folder / file)(IDS).logits, want)


@pytest.mark.parametrize("name", gguf_zoo.CHANGES)
def test_our_file_has_the_converters_tensors_and_metadata(converted, tmp_path, name):
    folder, _ = converted[name]
    paths = (
        ggufs.saved(boostr.load(folder, tokenizer=ggufs.byte_level()), tmp_path),
        folder / "model.gguf",
    )
    ours, theirs = ({t.name: t.data for t in gguf.GGUFReader(path).tensors} for path in paths)
    assert ours.keys() == theirs.keys()
    if name == "bamba":  # see the last test
        theirs = {key: data for key, data in theirs.items() if not _TURNED.search(key)}
    for key, want in theirs.items():
        np.testing.assert_allclose(ours[key], want, rtol=1e-6, err_msg=key, strict=True)
    ours, theirs = (read_header(open_source(path))[0] for path in paths)
    prefix = f"{theirs['general.architecture']}."
    for key in (key for key in theirs if key.startswith(prefix)):
        if not (name.startswith(("granitemoe", "nemotron", "deepseek_v2")) and _IDLE.search(key)):
            assert np.all(np.array(ours.get(key)) == theirs[key]), key  # one may be per layer
        else:
            assert key not in ours or ours[key] == theirs[key] or theirs[key] == 1 << 20, key


@pytest.mark.parametrize("name", gguf_zoo.CHANGES)
def test_llama_cpp_gives_our_predictions(tmp_path, name):
    truncated = dict(rope_parameters=gguf_zoo.OSS_ROPE)  # llama.cpp's yarn always is
    model = gguf_zoo.model(name, **truncated if name == "gpt_oss" else {})
    most = 5e-3 if name.startswith("gemma") else 2e-3  # llama.cpp's GELU is a table in fp16
    assert ggufs.gaps(model, ggufs.saved(model, tmp_path))[0] < most


def test_llama_cpp_runs_its_converters_bamba_wrongly_which_is_why_ours_differs(converted, tmp_path):
    folder, _ = converted["bamba"]
    model = boostr.load(folder, tokenizer=ggufs.byte_level())
    theirs = {t.name: t.data for t in gguf.GGUFReader(folder / "model.gguf").tensors}
    path = ggufs.saved(model, tmp_path)
    mixed = ggufs.edited(path, tensors=lambda name, data, kind: (theirs[name], kind))
    assert ggufs.gaps(model, path)[0] < 2e-3 and ggufs.gaps(model, mixed)[0] > 2e-2


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "name",
    [
        "mixtral",
        "gemma4_text/experts",
        "qwen3_5_moe_text",
        "granitemoehybrid",
        "phi3",
        "qwen3_next",
        "deepseek_v3",
    ],
)
def test_llama_cpps_q4_k_m_has_the_librarys_values_and_is_written_back(tmp_path, name):
    wide = dict(hidden_size=256, intermediate_size=256, moe_intermediate_size=256)
    wide |= dict(linear_key_head_dim=128, linear_value_head_dim=128, mamba_d_head=64)
    wide |= dict(partial_rotary_factor=0.1875) if name == "phi3" else {}
    source = ggufs.saved(gguf_zoo.model(name, **wide), tmp_path)
    ggufs.run("llama-quantize", source, path := tmp_path / "Q4_K_M.gguf", "Q4_K_M", 1)
    assert "Q4_K" in ggufs.types(path).values()
    gguf_zoo.assert_loads_exactly(model := boostr.load(path), path)
    assert gguf_zoo.contents(ggufs.saved(model, tmp_path)) == gguf_zoo.contents(path)
    assert ggufs.gaps(model, path)[1] < 0.02


def test_llama_cpp_opens_our_split_files(tmp_path):
    boostr.save(model := gguf_zoo.model("mixtral"), tmp_path / "a.gguf", max_shard_size="400kB")
    first, *others = sorted(tmp_path.iterdir())
    assert others and ggufs.gaps(model, first)[0] < 2e-3
