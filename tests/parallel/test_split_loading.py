"""Each rank reads its share of a checkpoint, and no more."""

import math
import os
import resource
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import boostr
import gguf_zoo
import mtp_zoo
import ranks
import tiny
import zoo
from boostr.checkpoint import slices, tensors
from boostr.checkpoint.loading import parse_device
from boostr.models.parallel import group_of, shares
from boostr.runtime import memory
from split_models import IDS, assert_holds_shares, assert_same_files, assert_same_logits, each, pair

WIDE = dict(hidden_size=256, intermediate_size=512, num_key_value_heads=4, vocab_size=512)
WIDE |= dict(num_hidden_layers=1)


@given(st.data())
def test_cuts_of_a_stored_tensor_read_as_indexing_does(tmp_path, data):
    shape = data.draw(st.lists(st.integers(1, 9), min_size=1, max_size=3))
    want = torch.randn(shape).to(data.draw(st.sampled_from([torch.bfloat16, torch.float64])))
    save_file({"before": torch.ones(3).double(), "x": want}, tmp_path / "x.safetensors")
    stored = tensors.list_file(tmp_path / "x.safetensors")["x"]
    if len(shape) > 1 and data.draw(st.booleans()):
        stored, want = tensors.TransposedTensor.of(stored), want.mT
    for dim in data.draw(st.lists(st.integers(0, len(shape) - 1), min_size=1, max_size=3)):
        ends = st.sets(st.integers(0, want.shape[dim]), min_size=2, max_size=2).map(sorted)
        ranges = tuple(range(*pair) for pair in data.draw(st.lists(ends, min_size=1, max_size=3)))
        stored = stored.cut(dim, ranges)
        want = want.index_select(dim, torch.tensor([i for run in ranges for i in run]))
    with mock.patch.object(slices, "_MAPPED_BYTES", 40), mock.patch.object(tensors, "_CHUNK", 7):
        stored.read_into(floats := torch.empty(want.shape, dtype=torch.float32))
        assert torch.equal(floats, want.float()) and torch.equal(stored.read(), want)
        assert torch.equal(stored.read(slice(len(want) // 2, len(want))), want[len(want) // 2 :])


def test_columns_are_read_without_mapping_and_a_short_file_is_an_error(tmp_path, monkeypatch):
    save_file({"x": (want := torch.randn(8, 8))}, path := tmp_path / "x.safetensors")
    stored = tensors.list_file(path)["x"].cut(1, (range(2, 5),))
    with mock.patch("mmap.mmap", side_effect=OSError):
        assert torch.equal(stored.read(), want[:, 2:5])
    os.truncate(path, path.stat().st_size - 40)
    with pytest.raises(boostr.CheckpointError, match="inside the tensor x"):
        stored.read()


def counted_load(source, **options):
    """Return the model, the bytes of tensors that were read, and the most that one read took."""
    sizes, fill, box = [], tensors.StoredTensor._fill, slices.read_box
    with (
        mock.patch.object(
            tensors.StoredTensor, "_fill", lambda s, t, at: sizes.append(t.nbytes) or fill(s, t, at)
        ),
        mock.patch.object(slices, "read_box", lambda *a: sizes.append(a[-1].nbytes) or box(*a)),
    ):
        model = boostr.load(source, **options)
    return model, sum(sizes), max(sizes)


def held(model):
    storages = (tensor.untyped_storage() for tensor in model.state_dict().values())
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def check_reads_a_share(source, options):
    whole, everything, largest = counted_load(source, **options)
    split, read, most = counted_load(source, tensor_parallel=True, **options)
    bound = 1.1 / group_of(split).size
    assert read <= bound * everything and held(split) <= bound * held(whole)
    assert most <= bound * largest or options  # rounding reads bands of one size
    assert_holds_shares(whole, split)
    assert_same_logits(whole, split)


def reading_shares(cases):
    each(check_reads_a_share, cases)


def test_a_rank_reads_and_holds_only_its_share(tmp_path):
    theirs = tiny.saved(tmp_path / "shards", "llama", max_shard_size="1MB", **WIDE)
    tiny.oracle("llama", **WIDE, tie_word_embeddings=True).config.save_pretrained(tmp_path / "bin")
    theirs.lm_head.weight = theirs.model.embed_tokens.weight
    torch.save(theirs.state_dict(), tmp_path / "bin/pytorch_model.bin")
    boostr.save(zoo.model("mixtral", **WIDE), tmp_path / "experts")
    small = dict(hidden_size=256, vocab_size=512, max_position_embeddings=16, num_hidden_layers=1)
    boostr.save(zoo.model("gpt2", **small), tmp_path / "transposed")
    with pytest.warns(UserWarning, match="no tokenizer"):
        boostr.save(boostr.load(tmp_path / "shards"), tmp_path / "floats.gguf")
        boostr.save(boostr.load(tmp_path / "shards", quant="int4"), tmp_path / "int4.gguf")
    boostr.save(boostr.load(tmp_path / "shards", quant="int4"), tmp_path / "int4")
    cases = [(path, {}) for path in sorted(tmp_path.iterdir())]
    cases += [(tmp_path / "shards", dict(quant="int4"))]
    ranks.run(2, reading_shares, cases)
    ranks.run(4, reading_shares, [(tmp_path / name, {}) for name in ("shards", "int4.gguf")])


def peak_growth(folder):
    boostr.from_config(zoo.values("mistral"), tensor_parallel=True)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    model = boostr.load(folder, tensor_parallel=True, dtype="bfloat16")
    return 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before), held(model)


@pytest.mark.skipif(os.uname().sysname != "Linux", reason="ru_maxrss has other units elsewhere")
def test_no_large_tensor_is_ever_whole_in_memory(tmp_path):
    sizes = dict(hidden_size=512, intermediate_size=24576, num_hidden_layers=1)
    boostr.save(boostr.from_config(zoo.values("mistral", **sizes)), tmp_path)
    for growth, share in ranks.run(2, peak_growth, tmp_path):
        assert growth < share + 512 * 24576 * 4 / 2


def check_family(source, folder):
    whole, split = pair(source)
    assert_holds_shares(whole, split)
    assert_same_files(whole, split, folder / source.name)


def families(cases):
    each(check_family, cases)


def test_each_way_to_store_a_layer_loads_in_shares_and_is_saved_whole(tmp_path):
    for name in "phi3", "mixtral", "qwen3_next", "falcon_h1", "gemma4_text":
        boostr.save(zoo.model(name), tmp_path / name)
    for name in "qwen3_5_text", "mamba2":
        boostr.save(gguf_zoo.model(name), tmp_path / f"{name}.gguf")
    ranks.run(2, families, [(path, tmp_path / "saved") for path in sorted(tmp_path.iterdir())])


def drawing():
    for name in "nemotron_h", "gemma4_text":
        torch.manual_seed(int(os.environ["RANK"]))
        split = boostr.from_config(zoo.values(name), tensor_parallel=2)
        torch.manual_seed(0)
        assert_holds_shares(boostr.from_config(zoo.values(name)), split)


def test_from_config_gives_every_group_the_first_ranks_model():
    ranks.run(4, drawing)


def drafting(folder):
    whole, split = pair(folder)
    assert shares(mtp_zoo.head_of(split))
    hidden = torch.arange(IDS.numel() * whole.config.hidden_size).view(*IDS.shape, -1).sin()
    with torch.no_grad():
        tiny.assert_matches(*(mtp_zoo.logits(model, IDS, hidden) for model in (split, whole)))


def test_the_prediction_head_is_split_too(tmp_path):
    mtp_zoo.saved(tmp_path, "qwen3_next")
    ranks.run(2, drafting, tmp_path)


def failing(folder, broken):
    is_last, load = os.environ["RANK"] == "3", boostr.load
    with pytest.raises(boostr.CheckpointError, match="missing the tensors") as caught:
        load(broken if is_last else folder, tensor_parallel=2)
    assert is_last or caught.value.__notes__ == ["This error was raised on rank 3."]
    fill = OSError("the disk has failed") if is_last else tensors.StoredTensor._fill
    with (
        mock.patch.object(tensors.StoredTensor, "_fill", autospec=True, side_effect=fill),
        pytest.raises(boostr.CheckpointError, match="the disk has failed"),
    ):
        load(folder, tensor_parallel=2)
    with pytest.raises(ValueError, match="the model to load must be the same on every rank"):
        load(folder, quant="int8" if is_last else None, tensor_parallel=2)
    with pytest.raises(ValueError, match="needs a multiple of 3 ranks, not 4"):
        load(folder, tensor_parallel=3)

    split, out = load(folder, tensor_parallel=2), folder.parent / "out"
    with (
        mock.patch.object(tensors, "write_steadily", side_effect=[None, OSError("it is full")]),
        pytest.raises(boostr.CheckpointError, match="it is full"),
    ):
        boostr.save(split, out)
    assert_same_files(load(folder), split, out)

    size = held(load(folder))
    with mock.patch.multiple(memory, _SURELY_FITS=0, free_memory=lambda _: math.ceil(1.5 * size)):
        with pytest.raises(MemoryError, match=r"shares of 4 ranks needs .* with dtype="):
            load(folder, tensor_parallel=2)
        assert group_of(load(folder, tensor_parallel=True)).size == 4


def test_a_failure_on_one_rank_is_raised_on_all_and_they_can_go_on(tmp_path):
    for name in "sound", "broken":
        tiny.saved(tmp_path / name, "llama", num_key_value_heads=4)
    stored = load_file(path := tmp_path / "broken/model.safetensors")
    save_file({k: t.clone() for k, t in stored.items() if "norm" not in k}, path)
    ranks.run(4, failing, tmp_path / "sound", tmp_path / "broken")


def test_one_process_gets_the_ordinary_model(tmp_path):
    tiny.saved(tmp_path, "llama")
    assert group_of(boostr.load(tmp_path, tensor_parallel=True)) is None
    with pytest.raises(ValueError, match="torchrun --nproc-per-node 2"):
        boostr.load(tmp_path, tensor_parallel=2)


@pytest.mark.parametrize(
    ("device", "local", "chosen", "want"),
    [("cuda", 2, 0, 2), ("auto", 2, 0, 2), ("cuda:1", 2, 0, 1), ("cuda", 2, 3, 3)],
)
def test_each_rank_takes_its_own_card(device, local, chosen, want, monkeypatch):
    """With a stand-in for torch.cuda. No memory may be taken on any other card."""
    variables = dict(WORLD_SIZE=4, LOCAL_WORLD_SIZE=4, MASTER_ADDR="127.0.0.1", LOCAL_RANK=local)
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    current, used = [chosen], []
    cuda = dict(
        is_available=lambda: True,
        is_initialized=lambda: bool(chosen),
        device_count=lambda: 4,
        current_device=lambda: current[-1],
        set_device=lambda device: current.append(device.index),
    )
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch(
            "torch.empty", lambda _, device: used.append(device) or mock.Mock(device=device)
        ),
    ):
        assert [parse_device(device)] == used == [torch.device("cuda", want)]
        assert current[-1] == (want if device in ("cuda", "auto") else chosen)
        monkeypatch.setenv("LOCAL_RANK", "4")
        monkeypatch.setenv("LOCAL_WORLD_SIZE", "5")
        current.append(0)
        with pytest.raises(ValueError, match="--nproc-per-node"):
            parse_device("cuda")
