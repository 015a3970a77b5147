"""A run fits the memory that is free. The tiny models get as little as each test chooses."""

import copy
import functools
import itertools
import json
import re
import resource
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import boostr
import tiny
import zoo
from boostr.runtime import memory
from boostr.training import fitting, footprint, packing
from boostr.training.examples import Example

CPU = torch.device("cpu")
ROWS = tiny.rows(300, 290, 40, 7, 200, 120, 260, 31)
RUN = dict(steps=3, precision="fp32", lr=1e-2)
PLENTY, SHORT, SCANT, NONE = 10**11, 8_000_000, 2_900_000, 1_500_000  # bytes, for `deep()`


built = functools.cache(lambda: tiny.model("llama", num_hidden_layers=4))


def deep():
    return copy.deepcopy(built())


def run(free, model, rows=ROWS, output=None, **options):
    """Returns the losses, and the examples and recomputed blocks of each pass."""
    passes, recomputing = [], fitting.Plan.recomputing

    def noting(plan, examples):
        passes.append((examples, plan.recomputed(examples)))
        return recomputing(plan, examples)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "free_memory", lambda _: free)
        patch.setattr(fitting.Plan, "recomputing", noting)
        return boostr.finetune(model, rows, output, **RUN | options).losses, passes


def stop_at_two(metrics):
    if metrics["step"] == 2:
        raise KeyboardInterrupt


@pytest.mark.parametrize("packs", [True, False])
def test_less_memory_gives_smaller_passes_then_recomputation_and_the_same_losses(packs):
    want, passes = run(PLENTY, deep(), packing=packs, batch_size=4)
    assert [(len(examples), blocks) for examples, blocks in passes] == [(4, 0)] * 3
    for free, recomputes in (SHORT, False), (SCANT, True):
        losses, passes = run(free, deep(), packing=packs, batch_size=4)
        assert len(passes) > 3 and any(blocks for _, blocks in passes) == recomputes
        assert losses == pytest.approx(want, abs=2e-5)


def test_only_the_blocks_that_must_run_twice_do_and_no_bit_changes():
    model, calls = deep(), []
    for index, block in enumerate(model.layers):
        block.register_forward_pre_hook(lambda *_, index=index: calls.append(index))
    losses, passes = run(4_000_000, model, ROWS[:1])
    assert 0 < (blocks := passes[0][1]) < 4
    assert calls == [0, 1, 2, 3, *reversed(range(blocks))] * 3
    assert losses == run(PLENTY, deep(), ROWS[:1])[0]
    assert not model.recompute and not model._recomputed_blocks


@pytest.mark.parametrize("family", ["gemma4_text", "mixtral"])
def test_blocks_that_hand_values_to_later_ones_may_be_recomputed_alone(family):
    model, ids, found = zoo.model(family).train(), tiny.ids(1, 20), []
    for count in range(len(model.layers) + 1):
        model._recomputed_blocks = count
        found.append(torch.autograd.grad(model(ids, labels=ids).loss, [*model.parameters()]))
    tiny.assert_matches(found[1:], found[:1] * len(model.layers), 0)


@settings(max_examples=8)
@given(st.lists(st.integers(2, 300), min_size=1, max_size=9), st.booleans())
def test_a_step_runs_each_example_once_and_whole(lengths, packs):
    rows = tiny.rows(*lengths)
    _, passes = run(SHORT, deep(), rows, steps=1, batch_size=5, grad_accum=2, packing=packs)
    seen = [example.ids.tolist() for examples, _ in passes for example in examples]
    assert sorted(seen) == sorted(row["input_ids"] for row in rows)
    for sizes in ([len(e.ids) for e in examples] for examples, _ in passes):
        assert (sum(sizes) if packs else len(sizes) * max(sizes)) <= 512


def test_plenty_of_memory_is_not_used_up(monkeypatch):
    monkeypatch.setattr(fitting, "_MODEST_BYTES", 2.5e6)
    losses, passes = run(PLENTY, deep())
    assert max(len(examples) for examples, _ in passes) < 8 and any(n for _, n in passes)
    exact, passes = run(PLENTY, deep(), recompute=False)
    assert losses == exact and not any(n for _, n in passes)


@pytest.mark.parametrize("how", ["option", "attribute"])
def test_recomputation_that_was_asked_for_covers_every_block(how):
    model = deep()
    model.recompute = how == "attribute"
    _, passes = run(PLENTY, model, steps=1, recompute=how == "option" or None)
    assert [blocks for _, blocks in passes] == [4]


@pytest.mark.parametrize(
    ("free", "options", "message"),
    [
        (NONE, {}, "one example of 300 tokens needs about 3 MB even with recomp.*lower max_length"),
        (SCANT, {"recompute": False}, "without recomputation.* 3 MB free; pass recompute=True"),
        (900_000, {}, "gradients and AdamW's state, but cpu has 1 MB free; train an adapter"),
    ],
)
def test_a_run_that_cannot_fit_says_so_before_its_first_step(tmp_path, free, options, message):
    model, rows = deep(), [*ROWS[3:4] * 40, ROWS[0]]
    options |= dict(steps=None, batch_size=1, shuffle=False, on_step=pytest.fail)
    with pytest.raises(MemoryError, match=message):
        run(free, model, rows, tmp_path, **options)
    assert not model.training and not [*tmp_path.glob("[!.]*")]


def test_a_long_row_that_is_never_reached_or_a_high_limit_refuses_nothing():
    rows = [*ROWS[3:4] * 40, ROWS[0]]
    assert len(run(NONE, deep(), rows, shuffle=False)[0]) == 3
    assert len(run(NONE, deep(), itertools.cycle(rows), max_length=512)[0]) == 3


def test_a_stream_stops_at_the_step_that_cannot_fit_and_keeps_the_others(tmp_path):
    with pytest.raises(MemoryError, match="300 tokens"):
        run(NONE, deep(), iter([ROWS[3], ROWS[3], ROWS[0]]), tmp_path, batch_size=1)
    assert json.loads((tmp_path / "training_state.json").read_text())["step"] == 2


@pytest.mark.parametrize(("first", "then"), [(SHORT, PLENTY), (PLENTY, 12_000_000)])
def test_a_run_resumes_to_the_bit_with_other_free_memory(tmp_path, first, then):
    want, _ = run(first, deep(), steps=4)
    with pytest.raises(KeyboardInterrupt):
        run(first, deep(), output=tmp_path, steps=4, on_step=stop_at_two)
    losses, passes = run(then, deep(), output=tmp_path, steps=4, resume=True)
    assert losses == want and any(blocks for _, blocks in passes) == (then < first)


def test_a_run_whose_passes_no_longer_fit_resumes_with_a_warning(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run(PLENTY, deep(), output=tmp_path, on_step=stop_at_two)
    with pytest.warns(UserWarning, match="smaller passes"):
        losses, _ = run(SCANT, deep(), output=tmp_path, resume=True)
    assert losses == pytest.approx(run(PLENTY, deep())[0], abs=2e-5)


class Counting(nn.Module):
    """Keeps a running mean in a buffer, and a record of its calls."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.calls, self.widths = inner, 0, []
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.widths.append(x.shape[1])
        self.mean.lerp_(x.detach().mean(), 0.5)
        return self.inner(x - self.mean.clone())


def counting():
    model = deep()
    model.layers[1].mlp = Counting(model.layers[1].mlp)
    return model


def dropping():
    torch.manual_seed(0)
    return boostr.add_lora(deep(), dropout=0.3)


def balanced():
    torch.manual_seed(0)
    return zoo.model("mixtral", router_aux_loss_coef=0.5, max_position_embeddings=512)


@pytest.mark.filterwarnings("ignore:.*emulation")
@pytest.mark.parametrize(
    ("make", "options", "reason"),
    [
        (dropping, {}, "dropout's masks"),
        (balanced, {}, "load-balancing loss"),
        (deep, {"precision": "fp8"}, "FP8's scales"),
        (counting, {}, "a layer's buffers"),
    ],
)
def test_free_memory_never_splits_a_pass_whose_loss_depends_on_it(make, options, reason):
    with pytest.raises(MemoryError, match=f"8 examples.*lower batch_size.*{reason}") as caught:
        run(SCANT, make(), **options)
    least = 1e6 * (float(re.search(r"about (\d+) MB", str(caught.value))[1]) + 0.5)
    losses, passes = run(least, make(), **options)
    assert len(passes) == 3 and bool(passes[0][1]) == (make is not counting)
    assert losses == run(PLENTY, make(), **options)[0]


def test_the_probes_leave_no_trace():
    model, seen, state = counting(), [], torch.get_rng_state()
    model.norm.register_forward_hook(lambda _, __, out: seen.append(out.shape[1]))
    with nn.modules.module.register_module_forward_hook(
        lambda module, *_: seen.append("head") if module is model.lm_head else None
    ):
        losses, _ = run(PLENTY, model, ROWS[3:4], steps=1)
    assert seen == [7, "head"] and torch.equal(state, torch.get_rng_state())
    layer, ids, twin = model.layers[1].mlp, torch.tensor([ROWS[3]["input_ids"]]), counting()
    assert losses == [pytest.approx(twin(ids, labels=ids).loss.item(), abs=1e-5)]
    assert (layer.calls, layer.widths, layer.mean) == (1, [7], twin.layers[1].mlp.mean)


def test_a_layer_that_cannot_run_without_its_hook_still_trains():
    class Gated(nn.Module):
        def forward(self, x):
            return x * self.gate

    model = deep()
    model.layers[0].mlp = Gated()
    model.layers[0].mlp.register_forward_pre_hook(lambda self, _: setattr(self, "gate", 0.5))
    with pytest.warns(UserWarning, match="cannot estimate.*gate"):
        assert len(run(PLENTY, model)[0]) == 3


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize(
    ("family", "changes"),
    [("llama", {"attention_dropout": 0.1}), ("bamba", {}), ("gpt_oss", {}), ("qwen3_next", {})],
)
def test_two_short_probes_predict_what_a_long_pass_saves(family, changes, rows):
    model, saved = zoo.model(family, **changes).train(), {}
    ids = np.array_split(np.arange(400, dtype=np.int32) % 90, rows)

    def loss(examples):
        return packing.summed_losses(model, examples, CPU, True)

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    found = footprint.measure(model, CPU, loss, True)
    with torch.autograd.graph.saved_tensors_hooks(note, id):
        loss([Example(row, row) for row in ids])
    for tensor in *model.parameters(), *model.buffers():
        saved.pop(tensor.untyped_storage().data_ptr(), None)
    sizes = found.fixed + 400 * (found.per_token + 400 * found.per_pair[rows > 1])
    want = sum(storage.nbytes() for storage in saved.values())
    assert sizes[:-3].sum() + sizes[-2] == pytest.approx(want, rel=0.03)


@pytest.mark.skipif(not Path("/proc/self/limits").exists(), reason="needs Linux")
def test_free_memory_is_within_a_ulimit():
    used = 1024 * int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    before = resource.getrlimit(resource.RLIMIT_DATA)
    try:
        resource.setrlimit(resource.RLIMIT_DATA, (used + 300_000_000, before[1]))
        assert 250e6 < memory.free_memory(CPU) < 350e6
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
