"""Padding, packing, the loss, and the model as an ordinary module."""

import copy
import pickle

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import tiny
from boostr import ops

masks = st.lists(
    st.lists(st.booleans(), min_size=12, max_size=12).filter(any), min_size=1, max_size=2
)


@given(mask=masks)
@example(mask=[[False] * 3 + [True] * 5])
@example(mask=[[False] * 3 + [True] * 5] * 2)
def test_pads_anywhere_are_as_good_as_absent(model, backend, no_grad, mask):
    mask = torch.tensor(mask)
    ids, more = tiny.ids(*mask.shape), tiny.ids(len(mask), 4)
    cache = model.new_cache(len(mask), 16)
    uncached, cached = model(ids, mask.long()).logits, model(ids, mask, cache=cache).logits
    steps = torch.cat([model(one, cache=cache).logits for one in more.split(1, 1)], 1)
    assert cache.lengths.tolist() == (mask.sum(1) + 4).tolist()
    for row, real in enumerate(mask):
        alone = model(torch.cat([ids[row, real], more[row]])[None]).logits[0]
        tiny.assert_matches(uncached[row, real], alone[:-4])
        tiny.assert_matches(torch.cat([cached[row, real], steps[row]]), alone)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_long_left_padding_stays_finite(model, backend, dtype):
    ids, mask = tiny.ids(2, 33), torch.ones(2, 33)
    mask[0, :-1] = 0
    with torch.no_grad():
        logits = model.to(dtype)(ids, mask).logits
        assert logits.isfinite().all()
        if dtype == torch.float32:
            tiny.assert_matches(logits[:1, -1:], model(ids[:1, -1:]).logits)
            tiny.assert_matches(logits[1:], model(ids[1:]).logits)
    model(ids, mask, labels=ids).loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("training", [False, True])
def test_no_loss_term_involves_a_pad(model, training):
    ids, mask = tiny.ids(1, 9), torch.tensor([[0, 0, 1, 1, 0, 1, 1, 1, 0]]).bool()
    real = ids[mask][None]
    model.train(training)
    tiny.assert_matches(model(ids, mask, labels=ids).loss, model(real, labels=real).loss)


@pytest.mark.parametrize("pads", [0, 3])
def test_packed_documents_see_nothing_of_each_other(model, backend, no_grad, pads):
    documents = [tiny.ids(1, length) for length in (5, 1, 11)]
    parts = [tiny.ids(1, pads), *documents, tiny.ids(1, pads)]
    ids, positions = torch.cat(parts, 1), torch.cat([torch.arange(part.shape[1]) for part in parts])
    mask = torch.tensor([[0] * pads + [1] * 17 + [0] * pads])
    packed = model(ids, mask, position_ids=positions[None], labels=ids, num_items_in_batch=1)
    alone = [model(ids, labels=ids, num_items_in_batch=1) for ids in documents]
    tiny.assert_matches(
        packed.logits[:, pads : pads + 17], torch.cat([out.logits for out in alone], 1)
    )
    tiny.assert_matches(packed.loss, sum(out.loss for out in alone))


def test_dynamic_rope_goes_by_each_sequences_own_length(no_grad):
    rope = dict(rope_type="dynamic", factor=4.0, rope_theta=100.0)
    model, ids = (
        tiny.model("llama", max_position_embeddings=8, rope_parameters=rope),
        tiny.ids(2, 30),
    )
    want = model(ids[:1, :10]).logits[0]
    mask = torch.arange(30) < torch.tensor([[10], [30]])
    positions = torch.cat([torch.arange(10), torch.arange(20)])
    tiny.assert_matches(model(ids, mask).logits[0, :10], want)
    tiny.assert_matches(model(ids, position_ids=positions).logits[0, :10], want)


def test_training_keeps_no_logits_unless_asked(model):
    ids = tiny.ids(2, 7)
    want = model(ids, labels=ids)
    out = model.train()(ids, labels=ids)
    with pytest.raises(RuntimeError, match="keep_logits"):
        _ = out.logits
    tiny.assert_matches(out.loss, want.loss)
    tiny.assert_matches(model(ids, labels=ids, keep_logits=True).logits, want.logits)


def test_the_loss_goes_through_a_wrapped_or_hooked_head(model):
    ids = tiny.ids(2, 7)
    uniform = torch.tensor(float(tiny.VOCAB)).log()
    handle = model.train().lm_head.register_forward_hook(lambda module, args, out: out * 0)
    tiny.assert_matches(model(ids, labels=ids).loss, uniform)
    handle.remove()
    silence = lambda module, args, out: out * 0 if module is model.lm_head else None  # noqa: E731
    with torch.nn.modules.module.register_module_forward_hook(silence):
        tiny.assert_matches(model(ids, labels=ids).loss, uniform)
    model.lm_head.forward = lambda x: x.new_zeros(2, 7, tiny.VOCAB)
    tiny.assert_matches(model(ids, labels=ids).loss, uniform)
    model.lm_head = torch.nn.Sequential(model.lm_head, torch.nn.Dropout(1.0))
    tiny.assert_matches(model(ids, labels=ids).loss, uniform)


def test_embeddings_and_the_last_logits_alone(model, no_grad):
    ids = tiny.ids(2, 7)
    want = model(ids, labels=ids)
    got = model(inputs_embeds=model.embed_tokens(ids), logits_to_keep=2, labels=ids)
    tiny.assert_matches((got.logits, got.loss), (want.logits[:, -2:], want.loss))
    tiny.assert_matches(
        model(ids, logits_to_keep=torch.tensor([0, 4])).logits, want.logits[:, [0, 4]]
    )


def test_attention_dropout_acts_only_in_training():
    model, ids = tiny.model("llama", attention_dropout=0.5), tiny.ids(1, 9)
    assert torch.equal(model(ids).logits, model(ids).logits)
    assert not torch.allclose(model.train()(ids).logits, model(ids).logits)


def test_it_is_an_ordinary_module(model):
    ids = tiny.ids(2, 7)
    before = model(ids, labels=ids).loss
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    before.backward()
    torch.optim.SGD(model.parameters(), 0.01).step()
    assert model(ids, labels=ids).loss < before
    assert all(other(ids, labels=ids).loss == before for other in copies)
    projections = [module for name, module in model.named_modules() if name.endswith("_proj")]
    assert all(isinstance(module, torch.nn.Linear) for module in projections)


def test_a_wrapped_embedding_serves(model, no_grad):
    ids = tiny.ids(1, 3)
    want = model(ids).logits
    model.embed_tokens = torch.nn.Sequential(model.embed_tokens)
    tiny.assert_matches(model(ids, cache=model.new_cache(1, 3)).logits, want)


def test_it_compiles_to_one_graph(model):
    ids = tiny.ids(2, 7)
    tiny.assert_matches(
        torch.compile(model, backend="eager", fullgraph=True)(ids).logits, model(ids).logits
    )


def test_it_runs_on_another_device(model):
    model, ids = model.to("meta"), torch.ones(2, 5, dtype=torch.int64, device="meta")
    model(ids, ids, position_ids=ids, labels=ids).loss.backward()
    cache = model.new_cache(2, 9)
    with torch.no_grad():
        shapes = [model(part, cache=cache).logits.shape for part in (ids, ids[:, :1])]
    assert shapes == [(2, 5, tiny.VOCAB), (2, 1, tiny.VOCAB)]


@pytest.mark.parametrize(
    ("arg", "value"),
    [
        ("input_ids", None),
        ("input_ids", [[1, 2, 3]]),
        ("input_ids", torch.tensor([1, 2, 3])),
        ("input_ids", torch.ones(1, 3)),
        ("input_ids", torch.ones(1, 0).long()),
        ("input_ids", torch.tensor([[1, 2, tiny.VOCAB]])),
        ("input_ids", torch.tensor([[-1]])),
        ("attention_mask", torch.ones(1, 2)),
        ("attention_mask", torch.ones(1, 5)),
        ("attention_mask", torch.ones(1, 1, 3, 3)),
        ("attention_mask", torch.tensor([[0, 0, -torch.inf]])),
        ("position_ids", torch.arange(4)[None]),
        ("labels", torch.tensor([[1, 2]])),
        ("labels", torch.tensor([[1, 2, -1]])),
        ("logits_to_keep", -1),
    ],
)
def test_a_bad_argument_is_named_and_changes_nothing(model, no_grad, arg, value):
    cache = model.new_cache(1, 9)
    with pytest.raises(ops.InvalidArgument) as caught:
        model(**{"input_ids": tiny.ids(1, 3), "cache": cache, arg: value})
    assert caught.value.arg == arg
    model(tiny.ids(1, 3), cache=cache)
    assert cache.lengths.tolist() == [3]
