"""A user's Python runs at every step, and gets no packing or pads, unless it opts in."""

import functools
import multiprocessing
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import boostr
import tiny
import zoo
from boostr.models import State, layers


class Wrapped(nn.Module):
    def __init__(self, inner, note):
        super().__init__()
        self.inner, self.note = inner, note

    def forward(self, x):
        self.note()
        return self.inner(x)


def noting(function, note):
    return functools.wraps(function)(lambda *arguments: (note(), function(*arguments))[1])


@pytest.mark.parametrize("way", ["instance", "class", "method", "module", "activation"])
def test_it_runs_at_every_step(way, monkeypatch):
    def note():
        nonlocal calls
        calls += 1

    model, calls = tiny.model("llama", num_hidden_layers=1), 0
    want, block = boostr.generate(model, [1, 2], max_new_tokens=12).tokens, model.layers[0]
    if way == "module":
        block.mlp = Wrapped(block.mlp, note)
    else:
        owner, name = {
            "instance": (block.mlp, "forward"),
            "class": (layers.GatedMLP, "forward"),
            "method": (block.self_attn, "_project"),
            "activation": (block.mlp, "activation"),
        }[way]
        monkeypatch.setattr(owner, name, noting(getattr(owner, name), note))
    assert (boostr.generate(model, [1, 2], max_new_tokens=12).tokens, calls) == (want, 12)


def test_a_module_can_opt_in_to_replay():
    model = tiny.model("llama")
    model.layers[0].mlp = Wrapped(model.layers[0].mlp, lambda: None)
    for replayable, calls in (False, ["layers.0.mlp"]), (True, []):
        model.layers[0].mlp.replayable = replayable
        boostr.generate(model, [1, 2], max_new_tokens=4, cache=(cache := model.new_cache(1, 9)))
        assert (cache.replay.steps, cache.replay.in_python) == (3, calls)


class RunningMean(layers.Mixer):
    """It knows nothing of documents or of pads."""

    def new_state(self, batch, max_length, dtype):
        return Total(torch.empty(batch, 1, 48, dtype=dtype))

    def forward(self, x, step, state):
        sums = x.cumsum(1) if state is None else x.cumsum(1) + state.total
        if state is not None:
            state.total.copy_(sums[:, -1:])
        return sums / 4


@dataclass(eq=False)
class Total(State):
    total: torch.Tensor


def careless():
    model = tiny.model("llama")
    model.layers[0] = layers.Block(layers.Branch(mixer=RunningMean()))
    return model


def test_a_mixer_that_ignores_documents_is_not_packed():
    rows = tiny.rows(9, 5, 7)
    with torch.no_grad():
        ids = [torch.tensor([row["input_ids"]]) for row in rows]
        alone = sum(careless()(i, labels=i, num_items_in_batch=18).loss for i in ids).item()
    result = boostr.finetune(careless(), rows, None, eval_data=rows, precision="fp32")
    assert [result.losses[0], result.eval_losses[0]] == pytest.approx([alone] * 2, abs=1e-5)


def test_a_mixer_that_ignores_pads_gets_none():
    model, prompts = careless(), [[5, 6, 7, 8], [9, 10], [11, 12, 13]]
    options = dict(max_new_tokens=3, logprobs=True)
    for prompt, done in zip(prompts, boostr.generate_batch(model, prompts, **options), strict=True):
        assert done.logprobs == pytest.approx(
            boostr.generate(model, prompt, **options).logprobs, abs=1e-4
        )


FORKED = {}


def answer(prompt):
    return boostr.generate(FORKED["model"], prompt, max_new_tokens=3).tokens


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="cannot fork")
def test_a_forked_pool_generates(threads, monkeypatch):
    threads(2)
    monkeypatch.setitem(FORKED, "model", zoo.model("llama", hidden_size=512, intermediate_size=512))
    prompts = [[*range(90)], [3, 4]]
    want = [*map(answer, prompts)]
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.map_async(answer, prompts).get(timeout=120) == want
    assert answer(prompts[0]) == want[0]


def smeared(x):
    return x + x.cumsum(1) / 4


class Smearing(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    @torch.enable_grad()  # a decorator must not make this look like torch's own code
    def forward(self, *arguments):
        return smeared(self.inner(*arguments))


@pytest.mark.parametrize(
    "way", ["hook", "pre-hook", "global hook", "patch", "wrapper", "hook on a packable class"]
)
def test_code_that_mixes_tokens_is_not_packed(way, request, monkeypatch):
    model, rows = tiny.model("llama"), tiny.rows(9, 5, 7)
    block, mlp = model.layers[0], model.layers[0].mlp
    if way == "hook on a packable class":
        monkeypatch.setattr(layers.Block, "packable", True, raising=False)
    if way.startswith("hook"):
        block.register_forward_hook(lambda _, __, out: smeared(out))
    elif way == "pre-hook":
        mlp.register_forward_pre_hook(lambda _, given: smeared(*given))
    elif way == "global hook":
        register = nn.modules.module.register_module_forward_hook
        request.addfinalizer(register(lambda m, _, out: smeared(out) if m is mlp else None).remove)
    elif way == "patch":
        mlp.forward = smeared
    else:
        model.layers[0] = Smearing(block)
    ids = [torch.tensor([row["input_ids"]]) for row in rows]
    alone = sum(model(i, labels=i, num_items_in_batch=18).loss for i in ids).item()
    result = boostr.finetune(model, rows, None, precision="fp32")
    assert result.losses[0] == pytest.approx(alone, abs=1e-5)


def test_a_hooked_layer_can_opt_in_to_packing():
    model, shapes = tiny.model("llama"), []
    model.layers[0].register_forward_hook(lambda _, __, out: shapes.append(out.shape[:2]))
    for model.layers[0].packable in False, True:
        boostr.finetune(model, tiny.rows(9, 5, 7), None)
    assert shapes == [(3, 9), (1, 21)]
