"""Whole models under torch.compile. tests/ops/test_compiling.py covers single ops."""

import pytest
import torch

import boostr
import tiny
import zoo
from boostr import ops


@pytest.fixture(autouse=True)
def _forget_graphs():
    torch.compiler.reset()


def assert_alike(model, use, *, same_calls=True, tolerance=1e-4, **options):
    """`use` gives the same result, from the same kernels, for the model and its compiled form."""
    results, kernels = [], []
    for run in model, torch.compile(model, **{"backend": "aot_eager", "fullgraph": True} | options):
        with ops.trace() as calls:
            results.append(use(run))
        kernels.append({call: n for call, n in calls.items() if call[1] != "reference"})
    tiny.assert_matches(*results, tolerance)
    assert kernels[0] == kernels[1] if same_calls else kernels[0].keys() == kernels[1].keys()


def training_on(ids):
    def step(model):
        out = model(ids, labels=ids)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return out.loss, out.aux_loss, torch.autograd.grad(out.loss, trained)

    return step


def test_recomputed_blocks_routers_and_a_chunked_loss_compile_to_one_graph():
    model = zoo.model("qwen3_moe", **zoo.shallow("qwen3_moe")).train()
    model.recompute, model.logit_cap = True, 2.0
    assert_alike(model, training_on(tiny.ids(2, 7)), same_calls=False)


def test_an_adapter_on_quantised_weights_trains_under_autocast():
    model = tiny.model("llama", num_hidden_layers=1)
    boostr.quantize(model, "int4")
    boostr.add_lora(model, rank=2)
    step = torch.autocast("cpu")(training_on(tiny.ids(2, 7)))
    assert_alike(model.train(), step, tolerance=2e-2)


@torch.no_grad()
def test_a_cache_is_written_in_place():
    model, ids = tiny.hybrid(), tiny.ids(2, 6)

    def prefill_and_decode(run):
        cache = model.new_cache(2, 8)
        logits = [run(part, cache=cache).logits for part in ids.split(5, 1)]
        return logits, [state.tensors() for state in cache.layers]

    assert_alike(model, prefill_and_decode)


def test_generation_replays_steps_and_compiles_nothing():
    def refuse(graph, inputs):
        raise AssertionError("nothing should be compiled")

    model = tiny.model("llama", num_hidden_layers=1)
    got = boostr.generate(torch.compile(model, backend=refuse), [1, 2, 3], max_new_tokens=6)
    assert got.tokens == boostr.generate(model, [1, 2, 3], max_new_tokens=6).tokens
