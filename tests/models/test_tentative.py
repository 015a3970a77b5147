"""Tentative passes, which `trim` can undo token by token."""

import pytest

import tiny
import zoo


@pytest.mark.parametrize("name", ["llama", "mamba2"])
def test_trim_reaches_into_a_tentative_pass(name, no_grad):
    model, ids = zoo.model(name), tiny.ids(1, 12)
    cache = model.new_cache(1, 20)
    model(ids[:, :5], cache=cache)
    with cache.tentative():
        model(ids[:, 5:11], cache=cache)
    cache.trim(0, 7)
    tiny.assert_matches(model(ids[:, 7:], cache=cache).logits, model(ids).logits[:, 7:])
