"""When a multi-token prediction head is read, and in which form."""

import copy
import pickle
import shutil
import weakref

import gguf
import pytest
import torch

import boostr
import gguf_zoo
import ggufs
import mtp_zoo
import tiny
import zoo
from boostr import ops
from boostr.checkpoint import building
from boostr.errors import CheckpointError
from boostr.quant.surgery import format_of
from mtp_zoo import head_of, logits, store, stored

pytestmark = pytest.mark.usefixtures("no_grad")
NAME, IDS = "qwen3_5_moe_text", torch.arange(4, 16)[None]
HIDDEN = torch.randn(1, 12, 64, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    torch.manual_seed(0)
    changes = gguf_zoo.CHANGES[NAME] | dict(hidden_size=64)
    theirs = mtp_zoo.saved(folder := tmp_path_factory.mktemp("mtp"), NAME, **changes)
    return folder, theirs(IDS, HIDDEN)[1].detach()


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "model")


@pytest.fixture
def want(original):
    return original[1]


def error_of(model, want):
    return float((logits(model, IDS, HIDDEN) - want).norm() / want.norm())


def test_the_head_is_read_on_first_use_and_is_no_part_of_the_model(folder, tmp_path):
    model = boostr.load(folder)
    before = [*model.state_dict()], [*model.modules()], torch.get_rng_state().tolist()
    boostr.generate(model, [4, 5, 6], max_new_tokens=3)
    assert model.metadata.mtp.head is None
    assert head_of(model) is head_of(model) is not None
    assert ([*model.state_dict()], [*model.modules()], torch.get_rng_state().tolist()) == before
    boostr.save(model, tmp_path / "saved")
    tiny.assert_matches(stored(tmp_path / "saved"), stored(folder), 0)
    head = weakref.ref(head_of(model))
    del model, before
    assert head() is None


def test_a_copy_of_the_model_reads_a_head_of_its_own(folder, want):
    head_of(model := boostr.load(folder))
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert other.metadata.mtp.head is None
        assert error_of(other, want) < 1e-4


def test_the_head_follows_the_model(folder, want):
    model = boostr.load(folder)
    assert error_of(model, want) < 1e-4
    model.to(torch.bfloat16).kv_dtype = "int8"
    assert (head_of(model).dtype, head_of(model).kv_dtype) == (torch.bfloat16, "int8")
    boostr.quantize(model, "int8")
    boostr.add_lora(model)
    assert format_of(head_of(model)) == "int8" and error_of(model, want) < 0.05


@pytest.mark.parametrize(("quant", "own"), [("fp8", "fp8"), ("int4", "int4"), ("Q6_K", "int8")])
def test_the_head_is_quantised_as_it_is_read(folder, want, quant, own):
    model = boostr.load(folder, quant=quant)
    assert format_of(head_of(model)) == own and error_of(model, want) < 0.3


def test_a_head_in_fp8_blocks_keeps_its_codes(folder, tmp_path):
    codes, floats = stored(folder), stored(folder)
    for name in [name for name in codes if "layers." in name and name.endswith("proj.weight")]:
        codes[name], scale = ops.fp8_quantize(floats[name], granularity=(32, 32))
        codes[f"{name}_scale_inv"] = scale
        floats[name] = ops.fp8_dequantize(codes[name], scale, granularity=(32, 32))
    store(folder, floats)
    want = logits(boostr.load(folder), IDS, HIDDEN)
    store(folder, codes)
    config = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    tiny.edit_json(folder / "config.json", quantization_config=config)
    boostr.save(model := boostr.load(folder), tmp_path / "saved")
    for each in model, boostr.load(tmp_path / "saved"):
        with ops.use_backend("reference"):
            assert format_of(head_of(each)) == "fp8" and error_of(each, want) < 1e-4


def test_stacked_experts_another_prefix_and_deeper_heads(folder, want):
    tensors, experts = stored(folder), "mtp.layers.0.mlp.experts"
    gate, up, down = (
        torch.stack([tensors.pop(f"{experts}.{n}.{kind}_proj.weight") for n in range(6)])
        for kind in ("gate", "up", "down")
    )
    tensors |= {f"{experts}.gate_up_proj": torch.cat([gate, up], 1), f"{experts}.down_proj": down}
    tensors["mtp.layers.1.input_layernorm.weight"] = torch.ones(64)
    store(folder, {"model." * name.startswith("mtp.") + name: t for name, t in tensors.items()})
    assert error_of(boostr.load(folder), want) < 1e-4


@pytest.mark.parametrize("name", ["deepseek_v3", "qwen3_next", "nemotron_h", "llama"])
def test_a_head_that_only_the_config_promises_is_no_head(tmp_path, name):
    zoo.saved(tmp_path, name)
    tiny.edit_json(tmp_path / "config.json", num_nextn_predict_layers=1, mtp_num_hidden_layers=1)
    assert head_of(boostr.load(tmp_path)) is None


def test_a_gguf_file_that_boostr_writes_has_no_head(tmp_path):
    model = gguf_zoo.model(NAME)
    assert head_of(model) is head_of(boostr.load(ggufs.saved(model, tmp_path))) is None


def test_a_gguf_files_extra_block_is_its_head(tmp_path):
    """The head has the weights of a second model's block, and takes just the embedding."""
    model = gguf_zoo.model("qwen3_5_text")
    other = gguf_zoo.model("qwen3_5_text", **mtp_zoo.BLOCKS["qwen3_5_text"])
    block = {t.name: t.data.copy() for t in gguf.GGUFReader(ggufs.saved(other, tmp_path)).tensors}
    extra = {f"blk.2.{name[6:]}": t for name, t in block.items() if name.startswith("blk.0.")}
    ends = dict(enorm=torch.ones(64), hnorm=torch.ones(64), eh_proj=torch.eye(64, 128))
    ends |= dict(shared_head_norm=other.norm.weight + 1, embed_tokens=model.embed_tokens.weight)
    extra |= {f"blk.2.nextn.{name}.weight": t.detach().numpy() for name, t in ends.items()}
    keys = dict(block_count=3, nextn_predict_layers=1) | {"attention.recurrent_layers": [1, 0, 0]}
    keys = {f"qwen35.{key}": value for key, value in keys.items()}
    loaded = boostr.load(ggufs.edited(ggufs.saved(model, tmp_path), keys, extra=extra))
    embedded = torch.rms_norm(model.embed_tokens(IDS), [64], eps=1e-6)
    want = model.lm_head(other(inputs_embeds=embedded).last_hidden_state)
    assert error_of(pickle.loads(pickle.dumps(loaded)), want) < 1e-4


def test_a_nemotron_head_of_other_layers_is_left_alone(tmp_path):
    mtp_zoo.saved(tmp_path, "nemotron_h")
    tiny.edit_json(tmp_path / "config.json", mtp_layers_block_type=["mamba", "moe"])
    assert head_of(boostr.load(tmp_path)) is None


def test_files_that_were_overwritten_or_moved_give_no_head(folder, want):
    used, first, second = (boostr.load(folder) for _ in range(3))
    head_of(used)
    store(folder, {name: -t for name, t in stored(folder).items()} | {"mtp.x": torch.ones(1)})
    assert head_of(first) is None
    shutil.rmtree(folder)
    assert head_of(second) is None
    boostr.quantize(used, "int8")  # one that was read already stays as it is
    assert error_of(used, want) < 0.05


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mtp.fc.weight": None}, "missing the tensors mtp.fc.weight"),
        ({"mtp.norm.weight": torch.ones(3)}, r"mtp.norm.weight.* has shape \[3\]"),
        ({"mtp.fc.weight": torch.ones(64, 128).char()}, "mtp.fc.weight_scale is missing"),
    ],
)
def test_a_damaged_head_is_an_error_only_when_it_is_asked_for(folder, change, message):
    store(folder, {name: t for name, t in (stored(folder) | change).items() if t is not None})
    model = boostr.load(folder)
    boostr.generate(model, [4, 5, 6], max_new_tokens=3)
    with pytest.raises(CheckpointError, match=f"multi-token prediction head: .*{message}"):
        head_of(model)


def test_a_head_that_does_not_fit_is_done_without(folder, monkeypatch):
    def refuse(*args):
        raise MemoryError

    model = boostr.load(folder)
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="does not fit"):
        patch.setattr(building, "require_memory", refuse)
        assert head_of(model) is None
    assert head_of(model) is not None
