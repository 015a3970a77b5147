"""Resetting, copying, trimming and restoring rows, each against a pass with no cache."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import boostr
import tiny
import zoo
from boostr.models import State
from boostr.ops import InvalidArgument

pytestmark = pytest.mark.usefixtures("no_grad")
rows = st.integers(0, 1)
edits = st.one_of(
    st.tuples(st.just("extend"), rows, st.integers(1, 7)),
    st.tuples(st.sampled_from(["copy", "reorder"]), rows, rows),
    st.tuples(st.just("trim"), rows, st.integers(0, 5)),
    st.tuples(st.sampled_from(["reset", "snapshot", "restore"]), rows, st.none()),
)


@pytest.mark.parametrize("family", ["llama", "mamba2", "gemma3_text", "falcon_h1", "nemotron_h"])
@settings(max_examples=12)
@given(script=st.lists(edits, min_size=4, max_size=9))
def test_edited_rows_continue_as_their_tokens_would(family, script):
    model = zoo.model(family)
    cache, held = model.new_cache(2, 80), tiny.ids(2, 5).tolist()
    model(torch.tensor(held), cache=cache)
    saved = cache.snapshot(1), held[1]
    for edit, row, value in script:
        if edit == "extend":
            ids, mask = tiny.ids(2, value), (torch.arange(2) == row)[:, None].expand(2, value)
            model(ids, mask, cache=cache)
            held[row] = held[row] + ids[row].tolist()
        elif edit == "copy":
            cache.copy_row(row, cache, value)
            held[row] = held[value]
        elif edit == "reorder":
            cache.reorder_rows([row, value])
            held = [held[row], held[value]]
        elif edit == "trim" and cache.can_trim(row, length := max(len(held[row]) - value, 0)):
            cache.trim(row, length)
            held[row] = held[row][:length]
        elif edit == "reset":
            cache.reset_row(row)
            held[row] = []
        elif edit == "snapshot":
            saved = cache.snapshot(row), held[row]
        elif edit == "restore":
            cache.restore(saved[0], row)
            held[row] = saved[1]
    assert cache.lengths.tolist() == [*map(len, held)]
    assert [cache.known_ids(row) for row in range(2)] == held
    got = model(torch.tensor([[7], [7]]), cache=cache).logits
    for row, tokens in enumerate(held):
        tiny.assert_matches(got[row, -1], model(torch.tensor([[*tokens, 7]])).logits[0, -1])


@pytest.mark.parametrize(
    ("family", "length", "can"),
    [
        ("llama", 40, True),
        ("gemma3_text", 3, True),
        ("gemma3_text", 40, False),
        ("mamba2", 3, False),
        ("falcon_h1", 3, False),
    ],
)
def test_only_state_that_kept_its_past_can_be_trimmed(family, length, can):
    model, ids = zoo.model(family), tiny.ids(1, length)
    model(ids, cache=(cache := model.new_cache(1, 50)))
    assert [cache.can_trim(0, n) for n in (0, 2, length)] == [True, can, True]
    if can:
        cache.trim(0, 2)
    else:
        with pytest.raises(ValueError, match="snapshot"):
            cache.trim(0, 2)
    assert cache.known_ids() == ids[0, : 2 if can else None].tolist()


def test_rows_and_lengths_may_come_from_torch_or_numpy(model):
    model(tiny.ids(2, 5), cache=(cache := model.new_cache(2, 9)))
    cache.trim(np.int64(0), np.int64(0))
    cache.trim(1, cache.lengths[1])
    assert cache.select([cache.lengths.argmax(), np.int32(0)]).lengths.tolist() == [5, 0]


def test_generation_after_a_trim_to_below_longropes_threshold():
    model = zoo.model("phi3", sliding_window=None)  # the threshold is 64
    prompt, options = tiny.ids(1, 50)[0], dict(ignore_eos=True, logprobs=True)
    cache = model.new_cache(1, 99)
    want = boostr.generate(model, prompt, cache=cache, max_new_tokens=20, **options)
    cache.trim(0, 49)
    got = boostr.generate(model, prompt, cache=cache, max_new_tokens=8, **options)
    assert got.logprobs == pytest.approx(want.logprobs[:8], abs=1e-4)


def test_growing_state_without_its_methods_is_named():
    @dataclass(eq=False)
    class Past(State):
        inputs: torch.Tensor

    with pytest.raises(TypeError, match="Past grows with max_length"):
        Past(torch.zeros(1, 9)).copy_row(0, Past(torch.ones(1, 1)), 0, 1)


def test_edits_keep_the_recorded_step(model):
    cache, token = model.new_cache(1, 9), torch.tensor([[3]])
    first = model(token, cache=cache).logits
    snapshot, second = cache.snapshot(), model(token, cache=cache).logits
    cache.restore(snapshot)
    assert torch.equal(model(token, cache=cache).logits, second)
    cache.reset()
    assert torch.equal(model(token, cache=cache).logits, first) and cache.replay.steps == 3


def test_an_edit_does_not_spoil_a_backward_pass_that_is_still_to_come(model):
    def gradient(edit):
        with torch.enable_grad():
            cache = model.new_cache(2, 9)
            loss = model(torch.arange(10).view(2, 5), cache=cache).logits.square().sum()
            edit(cache)
            return torch.autograd.grad(loss, model.embed_tokens.weight)[0]

    want = gradient(lambda cache: None)
    for edit in lambda c: c.reset(), lambda c: c.copy_row(0, c, 1):
        assert torch.equal(gradient(edit), want)


@pytest.mark.parametrize(
    ("edit", "argument"),
    [
        (lambda cache: cache.reset_row(2), "row"),
        (lambda cache: cache.snapshot("0"), "row"),
        (lambda cache: cache.trim(0, 6), "length"),
        (lambda cache: cache.trim(0, -1), "length"),
        (lambda cache: cache.reorder_rows([0]), "rows"),
        (lambda cache: cache.restore(None), "source"),
        (lambda cache: cache.restore(tiny.model("mamba2").new_cache(1, 9)), "source"),
        (lambda cache: tiny.model("llama").new_cache(1, 4).copy_row(0, cache), "max_length"),
    ],
)
def test_a_bad_edit_is_refused_and_changes_nothing(edit, argument):
    model = tiny.model("llama")
    model(tiny.ids(2, 5), cache=(cache := model.new_cache(2, 9)))
    keys = cache.layers[0].keys.clone()
    with pytest.raises(InvalidArgument) as raised:
        edit(cache)
    assert raised.value.arg == argument and torch.equal(cache.layers[0].keys, keys)
