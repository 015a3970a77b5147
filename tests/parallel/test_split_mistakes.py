"""Ranks that do not hold the same values get an error, and never a wrong result."""

import contextlib
import io
import time

import torch
from pytest import raises

import boostr
import ranks as launcher
import splits
import tiny
from boostr.runtime import lifelines, ranks


def check_arguments(whole, split, rank):
    ids = splits.some_ids(whole)
    for name, own in (
        ("input_ids", ids.flip(1)),
        ("input_ids", ids[:, 1:]),
        ("attention_mask", ids > ids.min()),
        ("position_ids", torch.arange(ids.shape[1]) * 2),
        ("labels", ids),
    ):
        with raises(ValueError, match=f"{name} must be the same on every rank"):
            split(**{"input_ids": ids} | ({name: own} if rank else {}))
    with raises(ValueError, match="the training mode must be the same"):
        split.train(bool(rank))(ids)
    with raises(ValueError, match="different hidden states"):
        split.eval()(inputs_embeds=whole.embed_tokens(ids.roll(rank, 0) // (1 + rank)))
    with raises(ValueError, match=r"20 items, with \[0, 1, 1, 1, 1, 1\] from index 3, and rank 1"):
        boostr.generate(split, [1, 1, 1, rank] + [1] * 16)
    splits.check_decoding(whole, split, ids)


def check_steering(whole, split, rank):
    def steered(model):
        with model.layers[0].register_forward_hook(lambda block, inputs, out: out + vector):
            return boostr.generate(model, [1, 2, 3], max_new_tokens=4, temperature=0).tokens

    vector = torch.randn(whole.config.hidden_size)  # the ranks began with different seeds
    assert steered(split) == steered(whole)
    vector *= 1 + rank
    with raises(ValueError, match="different hidden states"):
        steered(split)
    hook = split.layers[0].register_forward_hook(lambda block, inputs, out: out + vector)
    with hook, raises(ValueError, match="different hidden states"):
        boostr.check(split)
    boostr.check(split)


def on_two_ranks(folder):
    whole = boostr.load(folder / "model")
    split = boostr.load(folder / "model", tensor_parallel=True)
    check_steering(whole, split, rank := ranks.rank())
    check_arguments(whole, split, rank)
    lifelines.NOTICE_SECONDS = 0.05
    time.sleep(rank / 2)
    with contextlib.redirect_stderr(io.StringIO()) as notes:
        boostr.save(split, folder / "saved")
    return notes.getvalue()


def test_two_ranks(tmp_path):
    boostr.save(tiny.talker(), tmp_path / "model")
    notice, _ = launcher.run(2, on_two_ranks, tmp_path)
    assert "rank 0 has waited 0 s for the other ranks at 'save'" in notice
