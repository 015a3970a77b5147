"""Compares a model that is split over ranks with a whole one. These run on every rank."""

import warnings
from pathlib import Path

import torch
from torch.testing import assert_close

import boostr
from boostr import ops
from boostr.checkpoint.fingerprints import of_tensors
from boostr.checkpoint.gathering import whole_state_dict
from boostr.lora.surgery import plain_name, plain_state
from boostr.models.parallel import shares
from boostr.runtime import ranks

IDS = torch.arange(4, 24).view(2, 10) * 7 % 97


def each(check, cases):
    """Name the case that fails. The other ranks may be stuck in it, so none follows."""
    warnings.simplefilter("ignore")
    for case in cases:
        try:
            check(*case)
        except BaseException as error:
            error.add_note(f"in the case {case}")
            raise


def pair(source, **options):
    return boostr.load(source, **options), boostr.load(source, tensor_parallel=True, **options)


def assert_holds_shares(whole, split):
    """Quantised weights are compared by their values, and all must be the same to the bit."""
    cuts = {plain_name(name): share for name, share in shares(split).items()}
    assert cuts
    states = [
        plain_state(model, merged=False)
        | {plain_name(name): p for name, p in model.named_parameters() if ".lora_" in name}
        for model in (whole, split)
    ]
    assert states[0].keys() == states[1].keys()
    for name in states[0]:
        want, got = (state[name] for state in states)
        assert isinstance(want, torch.Tensor) == isinstance(got, torch.Tensor), name
        want, got = (t if isinstance(t, torch.Tensor) else t.dequantize() for t in (want, got))
        assert torch.equal(got, cuts[name].take(want) if name in cuts else want), name
    trained = [{n for n, p in m.named_parameters() if p.requires_grad} for m in (whole, split)]
    assert trained[0] == trained[1]
    for model in whole, split:  # a file of answers is resumed by this checksum
        assert of_tensors(whole_state_dict(model)) == of_tensors(whole.state_dict().items())


def assert_same_logits(whole, split):
    """The kernels round a quantised layer's inputs in groups, which a cut may shift."""
    with torch.no_grad(), ops.use_backend("reference"):
        assert_close(split(IDS).logits, whole(IDS).logits, atol=1e-4, rtol=1e-4)


def assert_same_gradients(whole, split):
    with ops.use_backend("reference"):
        losses = [model.train()(IDS, labels=IDS).loss for model in (whole, split)]
        assert_close(losses[1], losses[0])
        for loss in losses:
            loss.backward()
    cuts = shares(split)
    for name, parameter in whole.named_parameters():
        if (grad := parameter.grad) is not None:
            want, bound = cuts[name].take(grad) if name in cuts else grad, grad.abs().max().item()
            got = split.get_parameter(name).grad
            assert_close(got, want, atol=1e-6 + 2e-4 * bound, rtol=0, msg=lambda m, n=name: n + m)
    for model in whole, split:
        model.eval().zero_grad()


def assert_same_files(whole, split, path, save=boostr.save, **options):
    """Both are saved to the same place, since an adapter may name a base inside its folder."""

    def contents():
        files = [path] if path.is_file() else [file for file in path.rglob("*") if file.is_file()]
        return {file: file.read_bytes() for file in files}

    path, team = Path(path), ranks.join("cpu")
    save(split, path, **options)
    ours = contents()  # every rank sees the files as soon as it has returned
    team.gather(None)
    with team.all_or_none():
        if team.rank == 0:
            for file in ours:
                file.unlink()
            save(whole, path, **options)
            theirs = contents()
            assert ours.keys() == theirs.keys()
            assert not [file.name for file in ours if ours[file] != theirs[file]]
