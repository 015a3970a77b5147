"""A replayed step must give what the model's Python would have given, whatever a user does."""

import copy
import gc
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import boostr
import tiny
import zoo
from boostr import ops
from boostr.runtime.attributes import Relevant

pytestmark = pytest.mark.usefixtures("no_grad")


def decode(model, cache, steps=4, tolerance=1e-5):
    """Takes some steps, each checked against the references run op by op on a fork."""
    for _ in range(steps):
        ids = tiny.ids(len(cache.lengths), 1)
        with ops.use_backend("reference"):
            want = model(ids, cache=cache.fork()).logits
        tiny.assert_matches(model(ids, cache=cache).logits, want, tolerance)
    return cache.replay


class Around(nn.Module):
    """Applies a function to the first block's last projection."""

    replayable = True

    def __init__(self, model, function):
        super().__init__()
        block = model.layers[0]
        owner, name = (
            (block.mlp, "down_proj") if hasattr(block, "mlp") else (block.mixer, "out_proj")
        )
        self.base, self.function, self.scale = getattr(owner, name), function, 0.5
        self.down = nn.Linear(self.base.in_features, 3, bias=False)
        self.up = nn.Linear(3, self.base.out_features)
        self.columns = nn.Parameter(torch.randn(self.base.in_features, 3) / 9)
        setattr(owner, name, self)

    def forward(self, x):
        return self.function(self, x, self.base(x))


def low_rank(layer, x, y):
    return y + layer.up(layer.down(x)) * layer.scale


@pytest.mark.parametrize("batch", [1, 3, 40])
@pytest.mark.parametrize("count", [1, 2, 7])
def test_steps_after_the_first_are_replayed(model, batch, count, threads):
    threads(count)
    replay = decode(model, model.new_cache(batch, 9))
    assert (replay.steps, replay.obstacle) == (3, None)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["llama", "mamba2"])
def test_a_replay_on_many_threads_equals_the_kernels_run_one_by_one(family, dtype, threads):
    threads(5)
    wider = {"llama": dict(intermediate_size=900), "mamba2": dict(num_heads=64)}[family]
    model = tiny.model(family, hidden_size=256, **wider).to(dtype)
    replayed, stepped = model.new_cache(3, 60), model.new_cache(3, 60)
    for ids in tiny.ids(60, 3, 1):
        want = model(ids, cache=stepped, output_hidden_states=True).logits
        tiny.assert_matches(
            model(ids, cache=replayed).logits, want, max(torch.finfo(dtype).eps * 8, 2e-5)
        )
    assert (replayed.replay.steps, stepped.replay.steps) == (59, 0)


def test_a_trace_counts_replayed_steps(model):
    cache, traces = model.new_cache(1, 9), []
    for _ in range(2):
        with ops.trace() as calls:
            model(tiny.ids(1, 1), cache=cache)
        traces.append(calls)
    assert cache.replay.steps == 1
    assert traces[0] == traces[1]
    assert {backend for _, backend in calls} == {"cpu"}


def test_calls_that_do_not_depend_on_each_other_share_a_barrier():
    model = tiny.model("llama", hidden_size=256, intermediate_size=512)
    plan = decode(model, model.new_cache(1, 9)).recorded
    [segment] = plan.segments
    assert 0 < segment.native.barriers < segment.labels.count("linear") * 3 / 2


def test_outputs_are_not_overwritten_by_later_steps(model):
    cache, ids = model.new_cache(1, 9), tiny.ids(1, 4)
    outs = [model(part, cache=cache) for part in ids.split(1, 1)]
    whole = model(ids)
    tiny.assert_matches(torch.cat([out.logits for out in outs], 1), whole.logits)
    tiny.assert_matches(
        torch.cat([out.last_hidden_state for out in outs], 1), whole.last_hidden_state
    )


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "function",
    [
        low_rank,
        lambda layer, x, y: y + x @ layer.columns @ layer.up.weight.data.T,
        lambda layer, x, y: y + layer.up(torch.einsum("bsi,ir->bsr", x, layer.columns)),
        lambda layer, x, y: y.add_(x @ layer.down.weight.T @ layer.up.weight.T, alpha=0.3),
        lambda layer, x, y: y + ops.linear(ops.linear(x, layer.down.weight), layer.up.weight),
        lambda layer, x, y: (
            (1 - F.silu(y).clamp(-0.1, 0.2)) / (2 + y.relu()) ** 2 - y.clone().neg_()
        ),
        lambda layer, x, y: y + y.view(2, 4, -1).transpose(1, 2).reshape(y.shape) * y[0, 0, 1],
        # These have no native form.
        lambda layer, x, y: y.erf() + y.sort().values.cumsum_(-1) * torch.ones(1),
        lambda layer, x, y: (y.double() * 2).float(),
        lambda layer, x, y: y + y.div(1e6, rounding_mode="trunc"),
    ],
)
def test_a_replayable_layer_may_use_any_torch_op(model, function, mode):
    Around(model, function)
    with mode():
        replay = decode(model, model.new_cache(2, 9))
    assert (replay.steps, replay.obstacle) == (3, None)


def counting(layer, x, y):
    layer.calls = getattr(layer, "calls", 0) + 1
    return y


@pytest.mark.parametrize(
    ("function", "obstacle"),
    [
        (lambda layer, x, y: y if y[0, 0, 0] > 0 else -y, "bool"),
        (lambda layer, x, y: y if y[0, 0, 0].item() > 0 else -y, "item"),
        (lambda layer, x, y: y * float(y[0, 0, 0]), "item"),
        (lambda layer, x, y: y if y.tolist()[0][0][0] > 0 else -y, "tolist"),
        (lambda layer, x, y: torch.from_numpy(y.numpy() * 2), "numpy"),
        (lambda layer, x, y: y * len(str(y[0, 0, 0] * 1e-9)), "__repr__"),
        (lambda layer, x, y: torch.tensor([0.5]).add_(y[0, 0, :1]) * y, "values in Python"),
        (lambda layer, x, y: y * y[y > 0].mean(), "depend on values"),
        (counting, "changes its own attributes"),
    ],
)
def test_a_replayable_layer_that_needs_its_python_runs_op_by_op(model, function, obstacle):
    Around(model, function)
    replay = decode(model, model.new_cache(1, 9), 8)
    assert replay.steps == 0
    assert obstacle in replay.obstacle


def test_a_layer_can_opt_out(model):
    strength = [1.0]
    Around(model, lambda layer, x, y: y * strength[0]).replayable = False
    cache = model.new_cache(1, 9)
    decode(model, cache)
    strength[0] = 3.0
    assert len(decode(model, cache).in_python) == 1


def test_a_users_kernel_runs_on_every_step(model, monkeypatch):
    cache, calls = model.new_cache(1, 20), []
    decode(model, cache)
    monkeypatch.setattr(ops.rms_norm, "kernels", list(ops.rms_norm.kernels))
    ops.rms_norm.kernel("cpu")(lambda *args: calls.append(1) or ops.rms_norm.reference(*args))
    counts = [decode(model, cache, 1) and len(calls) for _ in range(3)]
    assert 0 < counts[0] == counts[2] / 3


def test_a_hook_runs_on_every_step_until_it_is_removed(model):
    cache, seen = model.new_cache(1, 20), []
    decode(model, cache)
    handle = model.layers[1].register_forward_hook(lambda m, args, out: seen.append(1) or out * 2)
    replay = decode(model, cache)
    assert (len(seen), replay.steps, replay.in_python) == (8, 6, ["a hook on layers.1"])
    handle.remove()
    assert (decode(model, cache).steps, replay.in_python) == (9, [])


def test_a_global_hook_runs_on_every_step(model):
    cache = model.new_cache(1, 20)
    decode(model, cache)
    scale = lambda module, args, out: out * 2 if module is model.norm else None  # noqa: E731
    with nn.modules.module.register_module_forward_hook(scale):
        assert "a hook on norm" in decode(model, cache).in_python


CHANGES = {
    "weights in place": lambda model, layer: model.norm.weight.mul_(2),
    "weights through data": lambda model, layer: setattr(
        model.norm.weight, "data", model.norm.weight * 2
    ),
    "a view of the same data": lambda model, layer: setattr(
        model.lm_head.weight, "data", model.lm_head.weight[:50]
    ),
    "a new parameter": lambda model, layer: setattr(
        model.norm, "weight", nn.Parameter(-model.norm.weight)
    ),
    "a new bias": lambda model, layer: setattr(
        model.lm_head, "bias", nn.Parameter(torch.ones(tiny.VOCAB))
    ),
    "a swapped module": lambda model, layer: setattr(
        layer, "up", nn.Linear(3, layer.up.out_features)
    ),
    "a wrapped module": lambda model, layer: setattr(
        layer, "up", nn.Sequential(layer.up, nn.SiLU())
    ),
    "a number": lambda model, layer: setattr(layer, "scale", 4.0),
    "an instance's forward": lambda model, layer: setattr(layer, "forward", layer.base),
    "shared memory": lambda model, layer: model.share_memory(),
    "a round trip through bf16": lambda model, layer: model.bfloat16().float(),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_between_two_steps_takes_effect(model, change):
    layer, cache = Around(model, low_rank), model.new_cache(1, 20)
    decode(model, cache)
    change(model, layer)
    gc.collect()
    replay = decode(model, cache)
    assert replay.obstacle is None
    assert replay.steps >= 6


@pytest.mark.parametrize(
    ("held", "read", "change"),
    [
        ({"a": {"s": 1}}, lambda h: h["a"]["s"], lambda h: h["a"].update(s=5)),
        (([1],), lambda h: h[0][0], lambda h: h[0].insert(0, 5)),
        ({1: True}, lambda h: next(iter(h)), lambda h: h.update({5: h.pop(1)})),
        (SimpleNamespace(s=1), lambda h: h.s, lambda h: setattr(h, "s", 5)),
        ((torch.ones(1),), lambda h: h[0], lambda h: setattr(h[0], "data", h[0] * 5)),
        (
            [nn.PReLU()],
            lambda h: h[0].weight,
            lambda h: setattr(h[0], "weight", nn.Parameter(torch.ones(1))),
        ),
        (np.ones(1), lambda h: float(h[0]), lambda h: h.fill(5)),
    ],
)
def test_a_change_deep_inside_an_attribute_takes_effect(held, read, change):
    model = tiny.model("llama")
    Around(model, lambda layer, x, y: y * read(layer.held)).held = held
    cache = model.new_cache(1, 20)
    decode(model, cache)
    change(held)
    assert decode(model, cache).steps == (0 if isinstance(held, np.ndarray) else 6)


def test_a_hook_on_a_module_in_a_plain_list_runs(model):
    Around(model, lambda layer, x, y: layer.held[0](y)).held = held = [nn.Identity()]
    held[0].register_forward_hook(lambda module, args, out: out * 2)
    assert decode(model, model.new_cache(1, 9)).in_python == ["a hook on Identity"]


def test_a_new_class_or_class_attribute_takes_effect(model):
    class Scaled(type(model.norm)):
        factor, replayable = 2, True

        def forward(self, x):
            return super().forward(x) * self.factor

    cache = model.new_cache(1, 20)
    decode(model, cache)
    model.norm.__class__ = Scaled
    decode(model, cache)
    Scaled.factor = 3
    assert decode(model, cache).steps == 9


def test_ctrl_c_waits_for_the_end_of_a_recording(model):
    finished = []
    Around(model, lambda layer, x, y: signal.raise_signal(signal.SIGINT) or finished.append(1) or y)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            model(tiny.ids(1, 1), cache=model.new_cache(1, 9))
    finally:
        assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    other = tiny.model("llama")
    assert (finished, decode(other, other.new_cache(1, 9)).steps) == ([1], 3)


def test_a_patched_class_takes_effect(model, monkeypatch):
    cache = model.new_cache(1, 20)
    decode(model, cache)
    monkeypatch.setattr(type(model.norm), "forward", lambda self, x: x * 0.1)
    assert "norm" in decode(model, cache).in_python  # until it opts in
    monkeypatch.setattr(type(model.norm), "replayable", True, raising=False)
    assert (decode(model, cache).steps, cache.replay.in_python) == (9, [])


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.1), (torch.float64, 1e-5)])
def test_a_cast_between_two_steps_takes_effect(model, dtype, tolerance):
    cache = model.new_cache(1, 20)
    decode(model, cache)
    decode(model.to(dtype), cache, tolerance=tolerance)
    assert model(tiny.ids(1, 1), cache=cache).last_hidden_state.dtype == dtype


def test_a_replaced_state_tensor_takes_effect(model):
    cache = model.new_cache(1, 20)
    decode(model, cache)
    for name, tensor in cache.layers[0]._named().items():
        setattr(cache.layers[0], name, tensor * 0.5)
    assert decode(model, cache).steps == 6


def test_a_cache_passed_to_another_model_gets_that_models_answers(model):
    cache, other = model.new_cache(1, 20), copy.deepcopy(model)
    other.norm.weight.mul_(2)
    decode(model, cache)
    assert decode(other, cache).steps == 6


@pytest.mark.parametrize(
    "clone", [lambda c: c.fork(), copy.copy, copy.deepcopy, lambda c: pickle.loads(pickle.dumps(c))]
)
def test_a_copy_of_a_cache_records_its_own_plan(model, clone):
    cache = model.new_cache(1, 20)
    clone(cache)  # a first pickling adds an attribute to classes, which would count as a change
    decode(model, cache)
    other = clone(cache)
    assert decode(model, other).steps == 3
    assert (cache.lengths.item(), other.lengths.item()) == (4, 8)
    assert decode(model, cache).steps == 7


def test_autocast_between_two_steps_takes_effect(model):
    cache = model.new_cache(1, 20)
    decode(model, cache)
    with torch.autocast("cpu", torch.bfloat16):
        assert decode(model, cache, tolerance=0.1).obstacle == "autocast is on"


def test_a_change_made_while_streaming_takes_effect():
    def only(letter):
        return nn.Parameter(F.one_hot(torch.tensor(4 + ord(letter)), tiny.FIRST_PIECE) * 100.0)

    model = tiny.talker()
    model.lm_head.bias = only("a")
    pieces = boostr.stream(model, "Hi", max_new_tokens=7)
    assert [next(pieces) for _ in range(4)] == list("aaaa")
    model.lm_head.bias = only("b")
    assert list(pieces) == list("bbb")


def test_threads_generate_from_one_model(model):
    def answer(seed):
        return boostr.generate(model, [seed], max_new_tokens=60, temperature=1, seed=seed).tokens

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, range(12))) == list(map(answer, range(12)))


@pytest.mark.parametrize("name", zoo.FAMILIES)
def test_every_attribute_of_a_built_in_layer_is_watched(name):
    model = zoo.model(name)
    model(tiny.ids(1, 1), cache=model.new_cache(1, 2))  # after which its classes report edits
    adapted = boostr.add_lora(boostr.quantize(copy.deepcopy(model), "int8"))
    for module in (*model.modules(), *adapted.modules()):
        own = vars(module).keys() - vars(nn.Module()) - set(getattr(module, "_unwatched", ()))
        assert own <= Relevant(type(module), vars(module), is_users=False).names, module
