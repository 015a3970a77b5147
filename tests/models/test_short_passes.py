"""Passes of a few tokens, as speculative decoding makes, are replayed once they have repeated."""

import pytest
import torch

import tiny
import zoo


def assert_like_one_pass(model, sizes, mask=None):
    """Returns the cache."""
    ids, cache = tiny.ids(2, sum(sizes)), model.new_cache(2, sum(sizes))
    real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask
    parts = zip(ids.split(sizes, 1), real.split(sizes, 1), strict=True)
    outputs = [model(*part, cache=cache) for part in parts]
    got = torch.cat([output.logits for output in outputs], 1)
    tiny.assert_matches(got[real], model(ids, mask).logits[real])
    return cache


@pytest.mark.parametrize("name", zoo.CONFIGS)
def test_every_family_gives_the_logits_of_one_pass(name, no_grad):
    wide = {"sliding_window": 11} if zoo.values(name).get("sliding_window") else {}
    cache = assert_like_one_pass(zoo.model(name, **wide), [2, 2, 2, 2, 1, 2, 2])
    assert cache._short_replays[2].steps == (2 if cache._windows else 3)  # until a ring wraps


def test_each_length_keeps_its_own_recording_and_pads_are_absent(no_grad):
    mask = torch.ones(2, 54, dtype=torch.bool)
    mask[0, 2::6] = False  # in each pass of three
    cache = assert_like_one_pass(tiny.model("llama"), [2, 3, 1] * 9, mask)
    assert {size: replay.steps for size, replay in cache._short_replays.items()} == {2: 6, 3: 6}
    assert cache.replay.steps == 8


def test_a_replayed_pass_still_reports_its_routes(no_grad):
    model = zoo.model("mixtral")
    cache = model.new_cache(1, 3)
    for _ in range(7):
        cache.reset()
        got = model(ids := tiny.ids(1, 3), cache=cache).routes
    assert cache._short_replays[3].steps
    torch.testing.assert_close(got, model(ids).routes)


def test_a_pass_with_gradients_in_between_drops_the_recordings():
    model, ids = tiny.model("llama"), tiny.ids(1, 20)
    cache, got = model.new_cache(1, 20), []
    for number, part in enumerate(ids.split(2, 1)):
        with torch.set_grad_enabled(number == 6):
            got.append(model(part, cache=cache).logits)
    tiny.assert_matches(torch.cat(got, 1), model(ids).logits)
