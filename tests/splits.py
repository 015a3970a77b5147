"""Builds a model and its split copy on a rank, and compares them."""

import copy

import torch
from torch.testing import assert_close

import zoo
from boostr.models import parallel
from boostr.runtime.ranks import mesh


def whole_model(name, **changes):
    torch.manual_seed(0)
    return zoo.model(name, **changes)


def split_copy(whole, size=True):
    parallel.split(split := copy.deepcopy(whole), mesh(size, "cpu"))
    return split


def pair(name, **changes):
    return (whole := whole_model(name, **changes)), split_copy(whole)


def some_ids(model, length=9):
    generator = torch.Generator().manual_seed(1)
    return torch.randint(model.num_embeddings, (2, length), generator=generator)


def check_decoding(whole, split, ids):
    """Return the logits, and the cache's recording."""
    with torch.no_grad():
        expected = whole(ids).logits
        cache = split.new_cache(len(ids), ids.shape[1])
        parts = ids.split([ids.shape[1] - 3, 1, 1, 1], 1)
        logits = torch.cat([split(part, cache=cache).logits for part in parts], 1)
    assert_close(logits, expected, atol=1e-4, rtol=1e-4)
    return logits, cache.replay


def check_training(whole, split, ids):
    outs = [model.train()(ids, labels=ids) for model in (whole, split)]
    assert_close(outs[1].loss, outs[0].loss)
    for out in outs:
        (out.loss if out.aux_loss is None else out.loss + out.aux_loss).backward()
    check_gradients(whole, split)


def check_gradients(whole, split):
    shares = parallel.shares(split)
    for name, parameter in whole.named_parameters():
        grad, own = parameter.grad, split.get_parameter(name).grad
        if grad is None:
            assert own is None or not own.any(), name
        else:
            expected = shares[name].take(grad) if name in shares else grad
            bound = 1e-6 + 2e-4 * grad.abs().max().item()
            assert_close(own, expected, atol=bound, rtol=0, msg=lambda m, n=name: f"{n}: {m}")
    whole.zero_grad()
    split.zero_grad()


def is_split(layer):
    return type(layer).__name__.startswith("Split") and "_split" in vars(layer)
