"""A captured step, fused as it is, must give what the model's Python would have given."""

import gc
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import boostr
import card
import tiny
from boostr import ops
from boostr.lora import rows, surgery
from boostr.ops.registry import Op
from boostr.runtime.cuda import recorder
from card import DEVICE

pytestmark = pytest.mark.usefixtures("no_grad")


def small(family, **changes):
    narrow = {"intermediate_size": 21} if family == "llama" else {"num_heads": 2, "head_dim": 32}
    return card.copy_of(tiny.model(family, num_hidden_layers=1, **narrow | changes))


def decode(model, cache, steps=3, tolerance=1e-4):
    """Takes some steps, each checked against the references run op by op on a fork."""
    for _ in range(steps):
        ids = tiny.ids(len(cache.lengths), 1).to(DEVICE)
        with ops.use_backend("reference"):
            want = model(ids, cache=cache.fork())
        got = model(ids, cache=cache)
        assert card.relative_error(got.logits, want.logits) < tolerance
        assert card.relative_error(got.last_hidden_state, want.last_hidden_state) < tolerance
    return cache.replay


def fused_calls(replay):
    [graph] = replay.recorded.segments
    return Counter(t.name.strip("_") if isinstance(t, Op) else "torch" for t in graph.targets)


@pytest.mark.parametrize("quant", [None, *tiny.QUANTS])
@pytest.mark.parametrize("family", ["llama", "mamba2"])
def test_a_block_takes_few_launches(family, quant):
    model = small(family, **{"llama": {"mlp_bias": True}, "mamba2": {"n_groups": 1}}[family])
    model = boostr.quantize(model, quant, embeddings=False) if quant else model
    replay = decode(model, model.new_cache(1, 9))
    assert (replay.steps, replay.obstacle) == (2, None)
    block = {
        "llama": {"project_row": 4, "attend_step": 1},
        "mamba2": {"project_row": 2, "causal_conv1d": 1, "ssd_step_from_log": 1},
    }
    calls = fused_calls(replay)
    assert calls.pop("torch") <= 5  # the embedding, the angles and casts
    assert calls == Counter(block[family]) + Counter(project_row=1, rms_norm=1)


@card.every_dtype
@pytest.mark.parametrize("batch", [1, 2])
def test_a_hybrid_goes_on_from_a_prompt(batch, dtype):
    model = card.copy_of(tiny.hybrid()).to(dtype)
    cache = model.new_cache(batch, 300)
    model(tiny.ids(batch, 5).to(DEVICE), cache=cache)
    assert decode(model, cache, 2, max(8 * torch.finfo(dtype).eps, 1e-4)).steps == 1


def test_an_adapter_and_changing_angles_are_replayed():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model = small("llama", rope_parameters=rope, max_position_embeddings=2)
    tiny.randomise_adapter(boostr.add_lora(model, rank=4, targets=["v_proj"]))
    assert decode(model, model.new_cache(1, 9), 4).steps == 3


def test_a_masked_row_stands_still():
    model = card.copy_of(tiny.hybrid())
    cache, mask = model.new_cache(2, 9), torch.tensor([[1], [0]], device=DEVICE)
    for ids in tiny.ids(2, 2, 1).to(DEVICE):
        model(ids, mask, cache=cache)
    assert cache.replay.steps == 1
    assert not any(tensor[1].any() for state in cache.layers for tensor in state.tensors())


class Around(nn.Module):
    """Stands for the first MLP."""

    replayable = True

    def __init__(self, model, function):
        super().__init__()
        self.mlp, self.function, self.host = model.layers[0].mlp, function, torch.rand(48)
        model.layers[0].mlp = self

    def forward(self, x):
        return self.function(self, self.mlp, x)


def overwrites_the_input(layer, mlp, x):
    gate = mlp.gate_proj(x)
    return mlp.down_proj(ops.swiglu(gate, mlp.up_proj(x.mul_(2))))


def overwrites_a_result(layer, mlp, x):
    return mlp.down_proj(ops.swiglu(mlp.gate_proj(x).add_(1), mlp.up_proj(x))).mul_(3)


def reuses_results(layer, mlp, x):
    gate, up = mlp.gate_proj(x), mlp.up_proj(x)
    out = mlp.down_proj(ops.swiglu(gate, up) + gate)
    return (out + x) * out


def takes_parts(layer, mlp, x):
    both = torch.cat([mlp.gate_proj(x).flip(-1), mlp.up_proj(x)], -1)
    return torch.add(x, mlp.down_proj(ops.swiglu(*both.chunk(2, -1))), alpha=2).tanh()


def adds_twice(layer, mlp, x):
    return x + (mlp(x) + x[..., :1]) + (mlp(x) + 1)


def copies_from_the_host(layer, mlp, x):
    return mlp(x) * layer.host.to(x.device)


@pytest.mark.parametrize(
    "function",
    [overwrites_the_input, overwrites_a_result, reuses_results, takes_parts, adds_twice],
)
def test_a_users_layer_is_fused_only_where_that_is_safe(function):
    Around(model := small("llama"), function)
    assert decode(model, model.new_cache(1, 9), 2).steps == 1


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda _, mlp, x: mlp(x) * float(x.sum()), "reads a tensor in Python"),
        (lambda _, mlp, x: mlp(x) * x[x > 0].mean(), "depend on values"),
        (lambda _, mlp, x: mlp(x) * torch.tensor([2.0]).to(x.device), "values in Python"),
    ],
)
def test_what_cannot_be_captured_runs_op_by_op(function, reason):
    Around(model := small("llama"), function)
    replay = decode(model, model.new_cache(1, 9), 2)
    assert replay.steps == 0 and reason in replay.obstacle


@pytest.mark.parametrize("family", ["llama", "mamba2"])
def test_users_code_runs_between_graphs(family):
    class Wrapper(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, x):
            return self.inner(x) * (2 if x.sum() > 0 else 0.5)

    model, kept = small(family), []
    model.layers[0].register_forward_hook(lambda module, args, out: kept.append(out.mul_(3)))
    model.lm_head = Wrapper(model.lm_head)
    replay = decode(model, model.new_cache(1, 9))
    assert (replay.steps, replay.in_python) == (2, ["a hook on layers.0", "lm_head"])
    assert not replay.recorded.asynchronous  # or `generate` would run the hook past the end
    for want, got in zip(kept[::2], kept[1::2], strict=True):
        assert card.relative_error(got, want) < 1e-4


def test_a_step_goes_on_op_by_op_when_a_result_changes_its_form():
    model, shapes = card.copy_of(tiny.hybrid()), iter([False] * 4 + [True] * 2)
    layer = [*model.layers[1].children()][1]
    layer.register_forward_hook(lambda module, args, out: out[..., :1] if next(shapes) else None)
    assert decode(model, model.new_cache(1, 9)).steps == 1


def test_changes_to_the_model_are_noticed():
    layer = Around(model := small("llama"), copies_from_the_host)
    decode(model, cache := model.new_cache(1, 9), 1)
    model.norm.weight.mul_(2)
    assert decode(model, cache, 1).steps == 1
    layer.host.mul_(3)
    decode(model, cache, 1)
    model.lm_head.weight.data = model.lm_head.weight.data * 2
    decode(model, cache, 1)


def test_a_trace_counts_a_replay_as_the_ops_of_the_model():
    model, traces = small("llama"), []
    cache = model.new_cache(1, 9)
    for _ in range(2):
        with ops.trace() as calls, torch.inference_mode():
            model(tiny.ids(1, 1).to(DEVICE), cache=cache)
        traces.append(calls)
    assert cache.replay.steps == 1 and traces[0] == traces[1]
    assert {backend for _, backend in calls} == {"cuda"}


@pytest.mark.parametrize("family", ["llama", "mamba2"])
def test_later_answers_reuse_the_step_and_nothing_else(family, monkeypatch):
    model, plans, make = small(family), [], recorder.GraphSegment
    monkeypatch.setattr(recorder, "GraphSegment", lambda *args: plans.append(None) or make(*args))
    options = {"max_new_tokens": 4, "temperature": 1, "seed": 1, "repetition_penalty": 1.5}
    for prompt in [1, 2, 3], [4, 5, 6]:
        with ops.use_backend("reference"):
            want = boostr.generate(card.copy_of(model), prompt, **options).tokens
        assert boostr.generate(model, prompt, **options).tokens == want
    stopped = boostr.generate(model, prompt, stop_tokens=want[2:3], **options)
    assert stopped.tokens == want[: want.index(want[2])]
    assert len(plans) == 1


@pytest.mark.parametrize(
    "change", [lambda model: model.half(), lambda model: boostr.quantize(model, "int8"), None]
)
def test_a_kept_step_holds_on_to_no_old_weights(change):
    model = small("llama")
    boostr.generate(model, [1, 2], max_new_tokens=2)
    kept = weakref.ref(*model.cache_pool._caches.values())
    gc.disable()
    try:
        model = change and change(model)
        assert kept() is None
    finally:
        gc.enable()


@pytest.mark.gpu
def test_threads_share_a_model(model):
    def answer(first):
        return boostr.generate(model, [first, 2], max_new_tokens=20, ignore_eos=True).tokens

    model = card.copy_of(model)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, range(12))) == list(map(answer, range(12)))


@pytest.mark.gpu
@pytest.mark.parametrize("quant", [None, "int4"])
@pytest.mark.parametrize("family", ["llama", "mamba2"])
def test_overlapping_kernels_do_not_race_at_a_real_size(family, quant):
    wider = {
        "llama": dict(intermediate_size=8192, num_attention_heads=16),
        "mamba2": dict(num_heads=64, head_dim=64, n_groups=1, state_size=128),
    }
    config = tiny.CONFIGS[family] | wider[family] | {"model_type": family, "hidden_size": 2048}
    model = boostr.from_config(config, device=DEVICE, dtype="bfloat16")
    model = boostr.quantize(model, quant) if quant else model
    ids = tiny.ids(1, 300).to(DEVICE)
    runs = []
    for _ in range(2):
        cache = model.new_cache(1, 300)
        runs.append(torch.cat([model(one, cache=cache).logits for one in ids.split(1, 1)], 1))
    assert torch.equal(*runs)
    with ops.use_backend("reference"):
        errors = (runs[0] - (want := model.float()(ids).logits)).norm(dim=-1) / want.norm(dim=-1)
    assert errors.max() < 0.05


def test_rows_change_adapter_within_one_graph():
    model = small("llama")
    alone = tiny.randomise_adapter(boostr.add_lora(rows.sharing_weights(model), rank=4))
    served = rows.row_adapted(model, {"one": surgery.adapted_layers(alone)})
    cache = served.new_cache(2, 9)
    for names in ["one", None], [None, "one"]:
        served.select(names)
        decode(served, cache, 1)
    assert cache.replay.steps == 1 and len(cache.replay.recorded.segments) == 1
