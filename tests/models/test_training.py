"""What a loop of one's own gets from the model."""

import copy

import pytest
import torch

import boostr
import tiny
from boostr import ops


def gradients(model, *args, **kwargs):
    loss = model.train()(*args, **kwargs).loss
    return torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])


def test_every_op_trains_on_a_kernel(model):
    ids = tiny.ids(2, 20)
    with ops.trace() as calls:
        gradients(model, ids, labels=ids)
    assert {backend for _, backend in calls} == {"cpu"}
    assert calls["linear_cross_entropy", "cpu"] == 1


@pytest.mark.parametrize("extra", ["attention_mask", "position_ids"])
def test_padded_and_packed_gradients_are_those_of_the_rows_alone(model, backend, extra):
    ids = tiny.ids(1, 70)
    parts = [gradients(model, p, labels=p, num_items_in_batch=1) for p in ids.split([51, 19], 1)]
    value = torch.cat([torch.arange(51), torch.arange(19)])[None]
    if extra == "attention_mask":
        value = torch.arange(51) >= torch.tensor([[0], [32]])
        ids = torch.stack([ids[0, :51], ids[0, -51:]])
    got = gradients(model, ids, labels=ids, num_items_in_batch=1, **{extra: value})
    tiny.assert_matches(got, tuple(a + b for a, b in zip(*parts, strict=True)))


def test_recomputation_keeps_only_the_blocks_inputs(model, backend):
    boostr.add_lora(model, dropout=0.3)
    tiny.randomise_adapter(model)
    ids, found = tiny.ids(2, 30), []
    for model.recompute in False, True:
        sizes = []
        torch.manual_seed(0)
        note = lambda tensor, sizes=sizes: sizes.append(tensor.numel()) or tensor  # noqa: E731
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            loss = model.train()(ids, labels=ids).loss
        with ops.use_backend("cpu" if backend == "reference" else "reference"):
            trained = [p for p in model.parameters() if p.requires_grad]
            found.append((torch.autograd.grad(loss, trained), sum(sizes)))
    tiny.assert_matches(found[1][0], found[0][0], 0)
    assert found[1][1] < found[0][1] / 3


def test_what_is_kept_grows_no_faster_than_the_sequence(model):
    def kept(length):
        sizes, ids = [], tiny.ids(1, length)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes), id):
            model.train()(ids, labels=ids)
        return sum(sizes)

    assert kept(2000) - kept(1000) == 10 * (kept(200) - kept(100))


@pytest.mark.parametrize("mode", ["cast", "autocast"])
def test_bf16_gradients_are_near_those_of_fp32(model, mode):
    ids = tiny.ids(4, 64)
    want = torch.cat([g.flatten() for g in gradients(model.bfloat16().float(), ids, labels=ids)])
    with torch.autocast("cpu", enabled=mode == "autocast"):
        got = gradients(model if mode == "autocast" else model.bfloat16(), ids, labels=ids)
    assert (torch.cat([g.flatten() for g in got]) - want).norm() < 0.03 * want.norm()


def test_a_frequent_tokens_gradients_are_summed_in_fp32():
    table = copy.deepcopy(tiny.model("llama").embed_tokens).bfloat16()
    table(torch.zeros(1, 1024, dtype=torch.int64)).sum().backward()
    assert (table.weight.grad[0] == 1024).all()
