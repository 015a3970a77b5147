"""Every family gives on several ranks what it gives in one process."""

import copy
import traceback

import pytest
import torch
from torch.testing import assert_close

import ranks
import zoo
from boostr.models import parallel
from boostr.runtime.ranks import mesh
from tiny_configs import CONFIGS


def pair(name, **changes):
    """A model, and a split copy of it."""
    torch.manual_seed(0)
    whole = zoo.model(name, **changes)
    parallel.split(split := copy.deepcopy(whole), mesh(True, "cpu"))
    return whole, split


def check_decoding(whole, split, ids):
    with torch.no_grad():
        expected = whole(ids).logits
        cache = split.new_cache(len(ids), ids.shape[1])
        parts = ids.split([ids.shape[1] - 3, 1, 1, 1], 1)
        logits = torch.cat([split(part, cache=cache).logits for part in parts], 1)
    assert_close(logits, expected, atol=1e-4, rtol=1e-4)
    assert (cache.replay.obstacle, cache.replay.steps, cache.replay.in_python) == (None, 2, [])
    return logits


def check_gradients(whole, split, ids):
    outs = [model.train()(ids, labels=ids) for model in (whole, split)]
    assert_close(outs[1].loss, outs[0].loss)
    for out in outs:
        (out.loss if out.aux_loss is None else out.loss + out.aux_loss).backward()
    shares = parallel.shares(split)
    for name, parameter in whole.named_parameters():
        grad, own = parameter.grad, split.get_parameter(name).grad
        if grad is None:
            assert own is None or not own.any(), name
        else:
            expected = shares[name].take(grad) if name in shares else grad
            bound = 1e-6 + 2e-4 * grad.abs().max().item()
            assert_close(own, expected, atol=bound, rtol=0, msg=lambda m, n=name: f"{n}: {m}")


def check_shares(whole, split):
    """Every mixer, MLP, mixture and table is split, and its shares make up the whole."""
    assert not [p for p, layer in layers_with_plans(split) if "_split" not in vars(layer)]
    shares, tensors = parallel.shares(split), split.state_dict()
    assert {"embed_tokens.weight", "lm_head.weight"} <= shares.keys()
    for name, tensor in whole.state_dict().items():
        if name in shares:
            assert torch.equal(shares[name].take(tensor), tensors[name])
    names = [name for name, _ in whole.named_parameters() if name != "wpe.weight"]
    own, total = (sum(m.get_parameter(n).numel() for n in names) for m in (split, whole))
    return own / total


def layers_with_plans(model):
    named = (item for block in model.layers for item in block.named_children())
    return [(name, layer) for name, layer in named if hasattr(layer, "split_plan")]


def without_dropout(name):
    return dict.fromkeys(["embd_pdrop", "attn_pdrop", "resid_pdrop"] if "gpt2" in name else [], 0)


def compare(names):
    results = {}
    for name in names:
        try:
            whole, split = pair(name, **without_dropout(name))
            ids = torch.randint(whole.num_embeddings, (2, 9))
            share = check_shares(whole, split)
            logits = check_decoding(whole, split, ids)
            check_gradients(whole, split, ids)
            results[name] = share, logits
        except AssertionError:  # comparisons come after the collectives, so the others go on
            results[name] = traceback.format_exc()
    return results


@pytest.mark.parametrize("size", [2, 4])
def test_families(size):
    results = ranks.run(size, compare, list(CONFIGS))
    errors = {name: r for own in results for name, r in own.items() if isinstance(r, str)}
    assert not errors, "\n".join(f"{name}: {error}" for name, error in errors.items())
    for name in CONFIGS:
        shares, logits = zip(*(own[name] for own in results), strict=True)
        assert all(torch.equal(own, logits[0]) for own in logits), name
        assert max(shares) < 1 / size + 0.2, (name, shares)
