"""torch.compile in training. examples/with_compile.py covers the plain pass."""

import torch

import tiny
import zoo


def test_recomputed_blocks_routers_and_a_chunked_loss_compile_to_one_graph():
    model, ids = zoo.model("qwen3_moe", **zoo.shallow("qwen3_moe")).train(), tiny.ids(2, 7)
    model.recompute, model.logit_cap = True, 2.0  # with a cap, the loss is recomputed too
    results = []
    for run in model, torch.compile(model, backend="eager", fullgraph=True):
        out = run(ids, labels=ids)
        results.append(
            (out.loss, out.aux_loss, torch.autograd.grad(out.loss, [*model.parameters()]))
        )
    tiny.assert_matches(*results)
