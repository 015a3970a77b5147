"""Several adapters on one base, each held to the model that has loaded it alone."""

import copy

import pytest
import torch

import boostr
import tiny
from boostr.checkpoint.adapter_serving import with_adapters

OPTIONS = {
    "wide": dict(rank=19, alpha=7),
    "usual": dict(),
    "few": dict(rank=3, alpha=12, targets=["v_proj", "down_proj"]),
}
NAMES = ["few", None, "wide", "usual", "wide"]


def saved_adapters(base, folder):
    """Return each adapter's folder, and the base with that adapter alone."""
    alone = {
        name: tiny.randomise_adapter(boostr.add_lora(copy.deepcopy(base), **options))
        for name, options in OPTIONS.items()
    }
    for name, model in alone.items():
        boostr.save_adapter(model, folder / name)
    return {name: folder / name for name in alone}, alone | {None: base}


def decoded(model, ids, cache):
    parts = ids.split([ids.shape[1] - 4, 1, 1, 1, 1], 1)
    return torch.cat([model(part, cache=cache).logits for part in parts], 1)


def test_each_row_gets_its_own_adapter(tmp_path, no_grad, backend):
    folders, alone = saved_adapters(base := tiny.model("llama"), tmp_path)
    served, ids = with_adapters(base, folders), tiny.ids(5, 24)
    cache = served.new_cache(5, 24)
    for names in NAMES, NAMES[::-1]:
        served.select(names)
        cache.reset()
        got = decoded(served, ids, cache)
        for row, name in enumerate(names):
            tiny.assert_matches(got[row], alone[name](ids[row, None]).logits[0])
    assert cache.replay.steps == (7 if backend == "cpu" else 0), cache.replay.obstacle
