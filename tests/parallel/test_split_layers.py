"""Collectives, the loss by vocabulary, random draws and users' layers, on several ranks."""

import copy
import os
import pickle
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import boostr
import ranks
import zoo
from boostr import ops
from boostr.errors import RankError
from boostr.models import parallel
from boostr.models.layers import Attention
from boostr.models.layers.linear import computes_loss
from boostr.models.layers.shared_keys import BorrowingAttention
from boostr.models.parallel import vocabulary
from boostr.ops import collectives
from boostr.runtime.ranks import mesh
from splits import (
    check_decoding,
    check_gradients,
    check_training,
    is_split,
    pair,
    some_ids,
    split_copy,
    whole_model,
)

PAGE = Path(__file__).parents[2] / "docs" / "extending.md"
SMOL = dict(hidden_size=36, num_attention_heads=9, num_key_value_heads=3)


def on_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def sums_are_rounded_once():
    group = parallel.Group(mesh(True, "cpu"))
    for dtype in torch.bfloat16, torch.float16, torch.float32:
        for shape in (), (3, 0), (5, 7), (3, 50_001):  # the last is summed in slices
            torch.manual_seed(0)
            terms = torch.randn(group.size, *shape).to(dtype)
            total = collectives.all_reduce(terms[group.rank], group)
            assert torch.equal(total, sum(term.float() for term in terms).to(dtype))
    column = torch.full((1, 5), group.rank == 1)[:, 2]
    assert collectives.stacked(column, group).nonzero().tolist() == [[1, 0]]


def collectives_have_second_derivatives():
    group = parallel.Group(mesh(True, "cpu"))
    x = torch.tensor([2.0], requires_grad=True)
    y = collectives.all_reduce(collectives.fan_out(x, group) ** 3 * (group.rank + 1), group)
    [slope] = torch.autograd.grad(y, x, create_graph=True)
    factor = sum(range(group.size + 1))
    assert (slope.item(), torch.autograd.grad(slope, x)[0].item()) == (12 * factor, 12 * factor)


def shares_are_gathered():
    whole, split = pair("bamba", mamba_n_groups=1)
    for name, share in parallel.shares(split).items():
        if name.startswith(("layers.0.", "lm_head")):
            own, expected = (model.get_parameter(name).detach() for model in (split, whole))
            assert torch.equal(share.gather(own), expected), name
            assert torch.equal(share.as_dtensor(own).full_tensor(), expected), name


def one_all_reduce_a_layer():
    whole, split = pair("qwen3_5_moe_text")
    with torch.no_grad(), ops.trace() as calls:
        split(some_ids(whole))
    assert calls["sum_over_ranks", "reference"] == 2 * len(split.layers) + 1
    assert calls["join_over_ranks", "reference"] == 1


def uneven_groups():
    whole, split = pair("llama", tie_word_embeddings=True, pad_token_id=60, **SMOL)
    expected = {2: [(6, 2), (3, 1)], 4: [(2, 1), (1, 1), (3, 1), (3, 1)]}[dist.get_world_size()]
    attention, ids = split.layers[0].self_attn, some_ids(whole)
    assert on_all_ranks((attention.heads, attention.kv_heads)) == expected
    assert split.lm_head.weight is split.embed_tokens.weight
    ids[0, 2] = 60
    check_decoding(whole, split, ids)
    check_training(whole, split, ids)

    outs = [m(ids, output_attentions=True, output_hidden_states=True) for m in (whole, split)]
    assert_close(outs[1].hidden_states, outs[0].hidden_states)
    assert_close(outs[1].attentions, outs[0].attentions)
    for out in outs:
        out.attentions[0].retain_grad()
        (out.logits.square().mean() + out.attentions[1].square().mean()).backward()
    assert_close(outs[1].attentions[0].grad, outs[0].attentions[0].grad)
    check_gradients(whole, split)


def the_loss_takes_every_option():
    vocabulary._CPU_LOGITS, vocabulary._LEAST_ROWS = 1, 4
    whole, split = pair("llama")
    assert computes_loss(split.lm_head)
    labels = some_ids(whole).masked_fill(torch.rand(2, 9) < 0.3, -100)
    given = torch.randn(2, 9, 32), torch.randn(2, 9, 3), torch.randn(whole.num_embeddings, 3)
    slopes = torch.randn(2, 9)
    for targets, options in (
        (labels, dict(cap=1.5, reduction="none")),
        (labels, {}),
        (torch.full_like(labels, -100), {}),
    ):
        results = []
        for model in whole, split:
            x, narrow, up = inputs = [t.clone().requires_grad_() for t in given]
            loss = model.lm_head(x, labels=targets, narrow=narrow, up=up, **options)
            (loss * slopes).sum().backward()
            results.append([loss, *(t.grad for t in inputs)])
        assert_close(results[1], results[0], atol=1e-4, rtol=1e-4)
        check_gradients(whole, split)
    with pytest.raises(ops.InvalidArgument, match="labels"):
        split.lm_head(given[0], labels=labels.abs())
    with pytest.raises(ops.InvalidArgument, match="ids"):
        split.embed_tokens(labels.abs())


def draws_agree():
    for name, changes in (
        ("gpt2", dict(attn_pdrop=0.0, resid_pdrop=0.3)),
        ("mixtral", dict(router_jitter_noise=0.3)),
    ):
        whole, split = pair(name, **changes)
        ids, losses, split.recompute = some_ids(whole), [], True
        for model, seed in (whole, 0), (split, dist.get_rank()):
            torch.manual_seed(seed)
            losses.append(model.train()(ids, labels=ids).loss)
            losses[-1].backward()
        assert_close(losses[1], losses[0])
        check_gradients(whole, split)

    whole, split = pair("gpt2", hidden_size=30, num_attention_heads=5, attn_pdrop=0.5)
    first, second = (split.train()(ids, output_attentions=True) for _ in range(2))
    assert not torch.equal(first.logits, second.logits)
    assert all(torch.equal(other, second.logits) for other in on_all_ranks(second.logits.detach()))
    masks = {str(head.bool().tolist()) for head in first.attentions[0].unbind(1)}
    assert len(masks) == 5


class Squashed(Attention):
    def forward(self, x, step, state):
        return super().forward(x, step, state).tanh()


class Doubled(Attention):
    split_plan = Attention.split_plan

    def forward(self, x, step, state):
        return 2 * super().forward(x, step, state)


class OwnBorrower(BorrowingAttention):
    pass


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.gain = inner, nn.Parameter(torch.ones(()))

    def forward(self, *args):
        return self.gain * self.inner(*args).tanh()


def users_layers():
    [example] = re.findall(r"```python\n(class MyMLP.*?)```", PAGE.read_text("utf-8"), re.S)
    exec(example, names := {"torch": torch, "__name__": "example"})
    whole = whole_model("llama", num_hidden_layers=3, tie_word_embeddings=True)
    first, second, third = whole.layers
    first.self_attn.__class__, second.self_attn.__class__ = Squashed, Doubled
    first.mlp, second.mlp.down_proj = names["MyMLP"](32, 50), Wrapper(second.mlp.down_proj)
    third.self_attn.o_proj.register_forward_hook(lambda layer, args, out: out.tanh())
    whole.lm_head = Wrapper(whole.lm_head)  # so the embedding, which is tied, stays whole too
    split = split_copy(whole)
    found = [name for name, layer in split.named_modules() if is_split(layer)]
    assert found == ["layers.0.mlp", "layers.1.self_attn", "layers.2.mlp"]
    for model in whole, split:
        model.layers[2].mlp = Wrapper(model.layers[2].mlp)
        model.layers[1].self_attn.register_forward_hook(lambda layer, args, out: out.tanh())
    assert check_decoding(whole, split, some_ids(whole))[1].steps == 2
    check_training(whole, split, some_ids(whole))

    split.layers[0].mlp.up = Wrapper(split.layers[0].mlp.up)
    with pytest.raises(TypeError, match=r"up\.gain was added"):
        split(some_ids(whole))


def a_lender_stays_whole_for_its_borrower():
    whole = whole_model("gemma4_text")
    borrower = whole.layers[-1].self_attn
    borrower.__class__ = OwnBorrower
    split = split_copy(whole)
    for layer in (block.self_attn for block in split.layers):
        assert is_split(layer) == (
            borrower.borrows not in map(vars(layer).get, ("lends", "borrows"))
        )
    check_training(whole, split, some_ids(whole))


def too_few_heads():
    whole, split = pair("llama", num_attention_heads=1, num_key_value_heads=1)
    assert not is_split(split.layers[0].self_attn) and is_split(split.layers[0].mlp)
    check_training(whole, split, some_ids(whole))


def sixteen_bits():
    whole, split = (model.bfloat16() for model in pair("bamba", mamba_n_groups=1))
    with torch.no_grad():
        ids = some_ids(whole)
        exact = copy.deepcopy(whole).float()(ids).logits
        errors = [(model(ids).logits - exact).square().mean().sqrt() for model in (whole, split)]
    assert errors[1] < 1.5 * errors[0]


def meta_models_and_refusals():
    whole, split = pair("falcon_h1")
    meta = split_copy(boostr.from_config(zoo.values("falcon_h1"), device="meta"))
    assert parallel.shares(meta) == parallel.shares(split)
    assert [p.shape for p in meta.parameters()] == [p.shape for p in split.parameters()]
    assert parallel.group_of(whole) is None
    twin = copy.deepcopy(split)
    assert parallel.group_of(twin) is parallel.group_of(split)
    check_decoding(whole, twin, some_ids(whole))
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(split)
    with pytest.raises(ValueError, match="already split"):
        split_copy(split)
    boostr.add_lora(whole)
    with pytest.raises(ValueError, match="split the model before"):
        split_copy(whole)


def every_case():
    sums_are_rounded_once()
    collectives_have_second_derivatives()
    shares_are_gathered()
    one_all_reduce_a_layer()
    uneven_groups()
    the_loss_takes_every_option()
    draws_agree()
    users_layers()
    a_lender_stays_whole_for_its_borrower()
    too_few_heads()
    sixteen_bits()
    meta_models_and_refusals()


@pytest.mark.parametrize("size", [2, 4])
def test_split_layers(size):
    ranks.run(size, every_case)


def lose_a_rank():
    from torch.distributed.device_mesh import init_device_mesh

    dist.init_process_group("gloo")
    group = parallel.Group(init_device_mesh("cpu", (2,)))
    collectives.all_reduce(torch.ones(2), group)
    if group.rank:
        os._exit(3)
    with pytest.raises(RankError, match="has died"):
        collectives.all_reduce(torch.ones(2), group)
    return "raised"


def test_a_collective_with_a_dead_rank_raises():
    assert ranks.outcomes(2, lose_a_rank, timeout=60)[0].result == "raised"
