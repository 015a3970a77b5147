import gc
import weakref

import pytest
import torch

import boostr
import tiny
from boostr.models import Cache
from boostr.ops import InvalidArgument
from boostr.ops.cpu.library import Library, NativeCalls

PROMPTS = ["a long shared beginning, and then " + "x" * count for count in range(12)]


@pytest.fixture
def held(monkeypatch):
    """The caches, their tensors and the plans that are alive. The collector frees none."""
    alive = weakref.WeakValueDictionary()
    for kind in Cache, NativeCalls:

        def noting(self, *arguments, init=kind.__init__):
            init(self, *arguments)
            tensors = (t for state in getattr(self, "layers", ()) for t in state.tensors())
            alive.update({id(part): part for part in (self, *tensors)})

        monkeypatch.setattr(kind, "__init__", noting)
    gc.disable()
    yield alive
    gc.enable()


@pytest.mark.parametrize("family", ["llama", "mamba2"])
class TestMemory:
    def test_an_abandoned_stream_frees_its_cache_at_once(self, family, held):
        model = tiny.talker(family)
        pieces = boostr.stream(model, "Hi", temperature=2, seed=0, ignore_eos=True)
        assert all(next(pieces) for _ in range(4)) and held
        del pieces
        assert not held

    def test_so_does_an_abandoned_batch(self, family, held):
        model = tiny.talker(family)
        answers = boostr.generate_batch(model, PROMPTS, batch_size=3, max_new_tokens=5)
        first = next(answers)
        assert first.tokens and any(isinstance(part, NativeCalls) for part in held.values())
        del answers
        assert not held

    def test_finished_work_keeps_only_empty_caches_which_die_with_the_model(self, family, held):
        model = tiny.talker(family)
        results = [
            boostr.generate(model, "Hi", max_new_tokens=5, temperature=1, logprobs=True),
            *boostr.generate_batch(model, PROMPTS, max_new_tokens=5),
            boostr.score(model, PROMPTS[3], ["yes", "no"]),
        ]
        caches = {part for part in held.values() if isinstance(part, Cache)}
        assert caches and caches == set(model.cache_pool._caches.values())
        assert not any(t.any() for c in caches for state in c.layers for t in state.tensors())
        del model, caches
        assert all(results) and not held


def ids(*values):
    return torch.tensor([values])


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("input_ids", dict(input_ids=ids(tiny.VOCAB))),
        ("input_ids", dict(input_ids=ids(-1))),
        ("input_ids", dict(input_ids=ids(1, 2**40))),
        ("labels", dict(input_ids=ids(1, 2), labels=ids(1, tiny.VOCAB))),
        ("cache", dict(input_ids=ids(1, 2, 3))),
        ("cache", dict(input_ids=torch.ones(2, 1, dtype=int))),
        ("attention_mask", dict(input_ids=ids(1, 2), attention_mask=ids(1))),
        ("attention_mask", dict(input_ids=ids(1), attention_mask=ids(1, 1))),
        ("attention_mask", dict(input_ids=ids(1), attention_mask=torch.ones(2, 1))),
        ("attention_mask", dict(input_ids=ids(1), attention_mask=torch.ones(1, 1, 1, 4))),
    ],
)
def test_bad_input_reaches_no_native_code(model, no_grad, monkeypatch, name, arguments):
    cache = model.new_cache(1, 5)
    for token in range(3):
        model(ids(token), cache=cache)
    assert cache.replay.steps
    want = model(ids(7), cache=cache.fork()).logits
    with monkeypatch.context() as patch, pytest.raises(InvalidArgument) as raised:
        patch.delattr(Library, "run")
        patch.delattr(NativeCalls, "run")
        model(**arguments, cache=cache)
    assert raised.value.arg == name
    tiny.assert_matches(model(ids(7), cache=cache).logits, want)


def test_a_replayed_step_does_not_run_past_a_full_cache(model, no_grad, monkeypatch):
    cache = model.new_cache(1, 3)
    for token in range(3):
        model(ids(token), cache=cache)
    monkeypatch.delattr(NativeCalls, "run")
    with pytest.raises(InvalidArgument, match="room for 4 tokens"):
        model(ids(1), cache=cache)
