"""Tentative passes and their rollback, on the CUDA backend."""

import pytest
import torch

import card
import tiny
import zoo
from boostr import ops
from card import DEVICE


@pytest.mark.parametrize("name", ["mistral", "mamba2", "qwen3_5_text"])
def test_a_replayed_draft_and_its_rollback_match_the_references(name, no_grad):
    small = {"num_hidden_layers": 1, "num_heads": 2, "head_dim": 32}
    if name == "mistral":
        small = zoo.shallow(name) | {"sliding_window": 2}
    if name == "qwen3_5_text":
        small = zoo.shallow(name) | {"layer_types": ["linear_attention"]}
    model = card.copy_of(zoo.model(name, **small))
    cache, kept = model.new_cache(1, 9), torch.empty(1, 0, dtype=torch.int64, device=DEVICE)
    for accepted in 2, 1, 3:
        ids, start = tiny.ids(1, 3).to(DEVICE), cache.length()
        with cache.tentative():
            got = model(ids, cache=cache).logits
        with ops.use_backend("reference"):
            want = model(torch.cat([kept, ids], 1)).logits[:, start:]
        assert card.relative_error(got, want) < 1e-4
        cache.trim(0, start + accepted)
        kept = torch.cat([kept, ids[:, :accepted]], 1)
    [shape] = cache._tentative.shapes.values()
    assert (shape.replay.obstacle, shape.replay.steps) == (None, 2)
    assert cache._tentative._rollbacks[0][1].steps == 1
