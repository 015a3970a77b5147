"""Users' code runs between native segments, and sees and does just what it would op by op."""

import copy
import dataclasses
import gc
import itertools
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrize, prune

import boostr
import tiny
import zoo
from boostr import ops
from boostr.models import State, layers
from boostr.ops.arguments import tensors_in
from boostr.ops.cpu.library import Library

pytestmark = pytest.mark.usefixtures("no_grad")
STEPS = 6


def compare(model, change, *, steps=STEPS, batch=1, tolerance=1e-5):
    """Decode with `change(model, kept)`, replayed and op by op. Logits and `kept` must agree."""
    ids, outcomes = tiny.ids(batch, steps), []
    for op_by_op in True, False:
        own, kept = copy.deepcopy(model), []
        change(own, kept)
        cache = own.new_cache(batch, steps)
        outs = [own(one, cache=cache, output_hidden_states=op_by_op) for one in ids.split(1, 1)]
        state = [tensor for layer in cache.layers for tensor in layer.tensors()]
        outcomes.append([*(out.logits for out in outs), *state, *tensors_in(kept)])
    for want, got in zip(*outcomes, strict=True):
        torch.testing.assert_close(got, want, atol=tolerance, rtol=tolerance)
    return cache.replay


def assert_replayed(replay):
    assert (replay.steps, replay.obstacle) == (STEPS - 1, None)


class Wrapper(nn.Module):
    def __init__(self, inner, kept):
        super().__init__()
        self.inner, self.kept, self.calls = inner, kept, 0
        if hasattr(inner, "new_state"):
            self.new_state = inner.new_state

    def forward(self, *args):
        self.calls += 1
        self.kept.append(out := self.inner(*args))
        return out * (1 + self.calls / 10)


def keeping(kept):
    def hook(module, args, out):
        kept.append((tensors_in(args[:1]), out))

    return hook


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_what_hooks_keep_is_never_overwritten(model, mode):
    def change(model, kept):
        for module in [*model.modules()][1:]:
            module.register_forward_hook(keeping(kept))
        model.layers[1].register_forward_pre_hook(lambda m, args: kept.append(args[1].positions))

    with mode():
        assert_replayed(compare(model, change, batch=2))


@pytest.mark.parametrize("name", zoo.FAMILIES)
def test_every_family_is_replayed_around_hooks_and_wrappers(name):
    def change(model, kept):
        for number, block in enumerate(model.layers):
            for layer in block.children():
                layer.register_forward_hook(keeping(kept))
            if number % 2 == 0:
                model.layers[number] = Wrapper(block, kept)

    replay = compare(zoo.model(name), change, steps=3, tolerance=1e-4)
    assert (replay.steps, replay.obstacle) == (2, None)


def every_other_time(function):
    turns = itertools.cycle([False, True])
    return lambda *args: function(*args) if next(turns) else None


HOOKS = {
    "returns": lambda: lambda module, args, out: out.sin(),
    "writes in place": lambda: lambda module, args, out: out[:, -1].add_(1) is None or None,
    "writes through numpy": lambda: lambda module, args, out: out.numpy().fill(0.5),
    "writes to the input": lambda: lambda module, args, out: args[0].mul_(2) is None or None,
    "sometimes returns": lambda: every_other_time(lambda module, args, out: -out),
    "returns a view": lambda: lambda module, args, out: out[..., :1].expand_as(out),
    "returns its input": lambda: lambda module, args, out: args[0],
    "branches on values": lambda: lambda module, args, out: out if out.sum() > 0 else -out,
    "keeps it on the module": lambda: (
        lambda module, args, out: setattr(module, "seen", out.numpy())
    ),
}


@pytest.mark.parametrize("hook", HOOKS.values(), ids=HOOKS)
def test_a_hook_may_do_anything_with_tensors(hook):
    def change(model, kept):
        block = model.layers[0]
        for module in block.input_layernorm, block.mlp, block:
            module.register_forward_hook(hook())

    assert_replayed(compare(tiny.model("llama"), change))


def test_pre_hooks_and_keywords(model):
    def change(model, kept):
        def doubled(module, args, kwargs):
            return args[:1], kwargs | {"step": args[1], "state": args[2]}

        model.norm.register_forward_pre_hook(lambda module, args: args[0] + 1)
        model.layers[0].register_forward_pre_hook(lambda module, args: (args[0] * 2, *args[1:]))
        model.layers[0].register_forward_pre_hook(doubled, with_kwargs=True)
        model.layers[0].register_forward_hook(
            lambda module, args, kwargs, out: out + kwargs["step"].positions, with_kwargs=True
        )

    assert_replayed(compare(model, change))


def test_a_wrapped_block_is_replayed_inside_its_wrapper(model, monkeypatch):
    for number, block in enumerate(model.layers):
        model.layers[number] = Wrapper(block, [])
    cache, launches, run = model.new_cache(1, 9), [], Library.run
    with ops.trace() as recorded:
        model(tiny.ids(1, 1), cache=cache)
    monkeypatch.setattr(Library, "run", lambda *args: launches.append(1) or run(*args))
    with ops.trace() as replayed:
        model(tiny.ids(1, 1), cache=cache)
    assert (launches, replayed) == ([], recorded)


def test_a_wrapper_may_call_its_layer_in_any_way():
    class Moody(Wrapper):
        def forward(self, x):
            self.calls += 1
            if self.calls == 2:
                return x
            if self.calls == 3:
                with torch.enable_grad():
                    x = x.clone().requires_grad_()
                    return torch.autograd.grad(self.inner(x).sum(), x)[0]
            if self.calls == 4:
                self.inner.down_proj.weight = nn.Parameter(self.inner.down_proj.weight * 3)
            many = self.inner(x.expand(1, self.calls, -1)).mean(1, keepdim=True)
            return self.inner(x) + self.inner(self.inner(x)) + many

    def change(model, kept):
        model.layers[0].mlp = Moody(model.layers[0].mlp, kept)

    assert compare(tiny.model("llama"), change, steps=12).steps == 11


def test_a_hook_may_call_the_models_layers_and_the_model():
    def change(model, kept):
        def lens(module, args, out):
            kept.append(model.lm_head(model.norm(out)))
            if not is_inside:
                is_inside.append(True)
                kept.append(model(ids).logits)
                kept.append(model(ids[:, :1], cache=other).logits)
                is_inside.clear()

        is_inside, ids, other = [], torch.tensor([[5, 6]]), model.new_cache(1, 9)
        model.layers[0].register_forward_hook(lens)

    assert_replayed(compare(tiny.model("llama"), change))


@dataclasses.dataclass(eq=False)
class Average(State):
    mean: torch.Tensor


class Averaging(layers.Mixer):
    def __init__(self, dim, rebinds):
        super().__init__()
        self.inner, self.outer = layers.Linear(dim, dim), nn.Linear(dim, dim)
        self.rebinds = rebinds

    def new_state(self, batch, max_length, dtype):
        return Average(torch.empty(batch, 1, self.inner.in_features, dtype=dtype))

    def forward(self, x, step, state):
        first = step.once("the first layer's input", lambda: x)
        mean = state.mean.lerp(self.inner(x) + first, 1 / (step.positions[..., None] + 2))
        if self.rebinds:
            state.mean = mean
        else:
            state.mean.copy_(mean)
        return self.outer(mean)


@pytest.mark.parametrize("wraps", [False, True])
@pytest.mark.parametrize("rebinds", [False, True])
def test_a_users_mixer_keeps_its_state_as_it_likes(rebinds, wraps):
    model = tiny.model("llama")
    for number, block in enumerate(model.layers):
        block.self_attn = Averaging(model.config.hidden_size, rebinds)
        model.layers[number] = Wrapper(block, []) if wraps and number else block
    assert_replayed(compare(model, lambda model, kept: None, batch=2))


def test_a_users_op_and_kernels_run_between_segments(model, monkeypatch):
    calls = Counter()
    for op in ops.write_cache, ops.ssd_step, ops.rms_norm:

        def kernel(*args, op=op, **kwargs):
            calls[op.name] += 1
            return op.reference(*args, **kwargs)

        monkeypatch.setattr(op, "kernels", list(op.kernels))
        op.kernel("cpu")(kernel)
    replay = compare(model, lambda model, kept: calls.clear())
    assert_replayed(replay)
    assert calls == Counter(name.removeprefix("the op ") for name in replay.in_python * STEPS)


def test_a_layer_that_holds_a_users_op_is_itself_replayed(monkeypatch):
    monkeypatch.setattr("boostr.ops.registry.all_ops", {})

    @ops.op
    def softsign_glu(gate, up):
        return gate / (1 + gate.abs()) * up

    def change(model, kept):
        model.layers[1].mlp.activation = softsign_glu

    replay = compare(tiny.model("llama"), change)
    assert (replay.steps, replay.in_python) == (STEPS - 1, ["the op softsign_glu"])


def shifted(step):
    return dataclasses.replace(step, positions=step.positions + 3)


def add_hooks(model, kept):
    for module in model.modules():
        if isinstance(module, layers.Linear):
            module.register_forward_hook(lambda module, args, out: kept.append(out) or out * 1.1)


def patch_blocks(model, kept):
    for block in model.layers:
        block.forward = lambda *args, forward=block.forward: kept.append(forward(*args)) or kept[-1]


def last_weight(model):
    return [module for module in model.layers[-1].modules() if isinstance(module, layers.Linear)][
        -1
    ]


# What a hook might do in one step only. Each returns the layer's new arguments, or None.
SURPRISES = {
    "another step": lambda model, kept, x, step, state: (x, shifted(step), state),
    "other positions": lambda model, kept, x, step, state: setattr(
        step, "positions", step.positions + 3
    ),
    "another state": lambda model, kept, x, step, state: (x, step, copy.deepcopy(state)),
    "a later weight": lambda model, *_: setattr(
        last_weight(model), "weight", nn.Parameter(last_weight(model).weight * 2)
    ),
    "a later weight's data": lambda model, *_: setattr(
        last_weight(model).weight, "data", last_weight(model).weight * 2
    ),
    "a weight in the private table": lambda model, *_: last_weight(model)._parameters.update(
        weight=last_weight(model).weight * 2
    ),
    "a new bias": lambda model, *_: last_weight(model).register_parameter(
        "bias", nn.Parameter(torch.ones(last_weight(model).out_features))
    ),
    "a norm's eps": lambda model, *_: setattr(model.norm, "eps", 1.0),
    "a new norm": lambda model, *_: model.add_module("norm", nn.Identity()),
    "shared memory": lambda model, *_: model.share_memory() and None,
    "an earlier weight": lambda model, *_: setattr(
        model.embed_tokens, "weight", nn.Parameter(model.embed_tokens.weight * 2)
    ),
    "the model's scale": lambda model, *_: setattr(model, "logit_scale", 3.0),
    "a state's tensors": lambda model, kept, x, step, state: vars(state).update(
        state.map(lambda tensor: tensor * 0.5)._named()
    ),
    "more hooks": lambda model, kept, *_: add_hooks(model, kept),
    "patched blocks": lambda model, kept, *_: patch_blocks(model, kept),
    "no more hook": lambda model, *_: model.layers[1]._forward_pre_hooks.clear(),
}


@pytest.mark.parametrize("at", [0, 2])
@pytest.mark.parametrize("surprise", SURPRISES.values(), ids=SURPRISES)
def test_a_change_in_the_middle_of_a_step_takes_effect_at_once(model, surprise, at):
    def change(model, kept):
        def hook(module, args):
            kept.append(args[0])
            return surprise(model, kept, *args) if next(count) == at else None

        count = itertools.count()
        model.layers[0].register_forward_hook(keeping(kept))
        model.layers[1].register_forward_pre_hook(hook)

    replay = compare(model, change)
    assert replay.steps or at == 0


@given(st.data())
def test_a_result_may_change_its_form_at_any_layer_and_step(data):
    model = tiny.hybrid()
    branch_ends = [f"layers.{n}.{[*b._modules][-1]}" for n, b in enumerate(model.layers)]
    names = [name for name, _ in model.named_modules() if name.count(".") > 1]
    odd, at = data.draw(st.sampled_from(branch_ends)), data.draw(st.integers(0, 3))
    hooked = data.draw(st.sets(st.sampled_from(names), max_size=4))
    wrapped = data.draw(st.sets(st.integers(0, len(model.layers) - 1), max_size=2))

    def change(model, kept):
        count = itertools.count()
        model.get_submodule(odd).register_forward_hook(
            lambda module, args, out: out[..., :1] if next(count) == at else None
        )
        for name in hooked:
            model.get_submodule(name).register_forward_hook(keeping(kept))
        for number in wrapped:
            model.layers[number] = Wrapper(model.layers[number], kept)

    with torch.no_grad():
        compare(model, change, steps=5)


def test_a_wrapper_may_give_its_block_other_positions():
    class Stretching(Wrapper):
        def forward(self, x, step, state):
            return self.inner(x, dataclasses.replace(step, positions=step.positions * 3), state)

    def change(model, kept):
        model.layers[1] = Stretching(model.layers[1], kept)

    model, ids = tiny.model("llama"), tiny.ids(1, 5)
    assert_replayed(compare(model, change))
    before = model(ids).logits
    change(model, [])
    assert not torch.allclose(model(ids).logits, before, atol=1e-3)


def test_a_hook_that_changes_what_an_earlier_layer_did_is_refused():
    model, count = tiny.model("llama"), itertools.count()

    def hook(*_):
        if next(count) == 2:
            for block in model.layers:
                block.scale = 0.5

    model.layers[0].register_forward_hook(hook)
    cache = model.new_cache(1, 9)
    with pytest.raises(RuntimeError, match="between steps"):
        for _ in range(3):
            model(tiny.ids(1, 1), cache=cache)


def test_pruning_and_parametrizations_take_effect():
    class Growing(nn.Module):
        calls = 0

        def forward(self, weight):
            self.calls += 1
            return weight * self.calls

    def prunes(model, kept):
        prune.l1_unstructured(model.layers[0].mlp.up_proj, "weight", 0.5)
        model.norm.register_forward_hook(
            lambda *_: model.layers[0].mlp.up_proj.weight_orig.mul_(1.5) is None or None
        )

    def parametrizes(model, kept):
        parametrize.register_parametrization(model.layers[0].mlp.up_proj, "weight", Growing())

    assert compare(tiny.model("llama"), prunes).steps == 0
    assert_replayed(compare(tiny.model("llama"), parametrizes))


def test_a_step_that_keeps_changing_is_seldom_recorded(monkeypatch):
    model, recordings = tiny.model("llama", num_hidden_layers=1), []
    cache, record = model.new_cache(1, 200), type(model.new_cache(1, 1).replay)._record
    monkeypatch.setattr(
        type(cache.replay), "_record", lambda *a: recordings.append(1) or record(*a)
    )
    for number in range(100):
        model.logit_scale = 1.0 + number
        model(tiny.ids(1, 1), cache=cache)
    assert len(recordings) < 12
    for _ in range(100):
        model(tiny.ids(1, 1), cache=cache)
    assert cache.replay.steps > 20


def test_a_trainable_vector_gets_its_gradient_through_a_frozen_model():
    model, vector = tiny.model("llama").requires_grad_(False), torch.ones(48, requires_grad=True)
    model.layers[-1].register_forward_hook(lambda module, args, out: out + vector)
    cache, ids = model.new_cache(1, 9), tiny.ids(1, 3)
    with torch.enable_grad():
        stepped = sum(model(one, cache=cache).logits.sum() for one in ids.split(1, 1))
        whole = model(ids).logits.sum()
        tiny.assert_matches(*(torch.autograd.grad(total, vector)[0] for total in (stepped, whole)))


def test_an_exception_leaves_no_trace_on_the_thread_or_the_model():
    model, fails = tiny.model("llama"), itertools.cycle([True, False, False])
    model.layers[0] = Wrapper(model.layers[0], [])
    model.layers[0].inner.mlp.register_forward_hook(lambda *_: 1 / 0 if next(fails) else None)
    cache = model.new_cache(1, 9)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            model(tiny.ids(1, 1), cache=cache)
        cache.reset()
        assert not torch.overrides._get_current_function_mode_stack()
        assert not any("_compiled_call_impl" in vars(module) for module in model.modules())
        for _ in range(2):
            model(tiny.ids(1, 1), cache=cache)
    assert cache.replay.steps == 3


def test_a_compiled_layer_runs_as_compiled():
    def change(model, kept):
        model.layers[0].mlp = torch.compile(model.layers[0].mlp, backend="eager")
        model.layers[1].mlp.compile(backend="eager")

    replay = compare(tiny.model("llama"), change)
    assert (replay.steps, replay.in_python) == (STEPS - 1, ["layers.0.mlp", "layers.1.mlp"])


def test_an_overridden_method_of_the_model_runs_on_every_step():
    def change(model, kept):
        logits = model.compute_logits
        model.compute_logits = lambda hidden: kept.append(hidden) or logits(hidden)

    assert "compute_logits" in compare(tiny.model("llama"), change).obstacle


def test_generate_reuses_its_plan_and_calls_each_hook_once_a_token(model):
    calls = Counter()
    for block in model.layers:
        block.register_forward_hook(lambda module, *_: calls.update([module]))
    for _ in range(2):
        boostr.generate(model, [1, 2], max_new_tokens=7, ignore_eos=True)
    [cache] = model.cache_pool._caches.values()
    assert (set(calls.values()), cache.replay.steps) == ({14}, 11)


def test_a_hooked_model_is_freed_at_once():
    model = tiny.model("llama")
    model.layers[0] = Wrapper(model.layers[0], [])
    model.layers[1].register_forward_hook(lambda *_: None)
    boostr.generate(model, [1, 2], max_new_tokens=4)
    weights = [weakref.ref(weight) for weight in model.parameters()]
    gc.disable()
    try:
        del model
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


def test_threads_generate_from_one_changed_model(model):
    class Halved(Wrapper):
        def forward(self, *args):
            return self.inner(*args) / 2

    def answer(seed):
        return boostr.generate(model, [seed], max_new_tokens=30, temperature=1, seed=seed).tokens

    model.layers[0] = Halved(model.layers[0], None)
    model.layers[1].register_forward_hook(lambda module, args, out: out.sin())
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, range(12))) == list(map(answer, range(12)))


@pytest.mark.parametrize("source", ["an input", "a result", "an output"])
def test_a_hook_may_change_a_tensor_that_an_earlier_one_kept(model, source):
    def change(model, kept):
        def keep(x):
            kept.append(x)
            return x

        if source == "an input":
            model.layers[1].register_forward_pre_hook(lambda _, args: kept.append(args[0]))
        else:
            new = torch.sin if source == "a result" else lambda out: out
            model.layers[0].register_forward_hook(lambda _, args, out: keep(new(out)))
        mixer = [*model.layers[1].children()][1]
        mixer.register_forward_hook(lambda *_: kept[-1][..., :9].zero_() is None or None)

    assert_replayed(compare(model, change))


def test_a_patched_op_runs_for_just_as_long_as_it_is_patched(monkeypatch):
    def answers():
        done = boostr.generate(model, [1, 2], max_new_tokens=6, logprobs=True)
        logits = model(torch.tensor([[1, 2, *done.tokens]])).logits[0, 1:-1]
        return done.logprobs, logits.log_softmax(-1).amax(-1).tolist()

    model, attention = tiny.model("llama"), ops.attention
    for patched in False, True, False:
        with monkeypatch.context() as patch:
            if patched:
                patch.setattr(ops, "attention", lambda *a, **k: attention(*a, **k) * 0)
            got, want = answers()
        assert got == pytest.approx(want, abs=1e-4)


@pytest.mark.parametrize("kind", [layers.GatedMLP, nn.Module])
def test_a_patched_call_runs_on_every_step(kind, monkeypatch):
    model, kept, call = tiny.model("llama"), [], kind.__call__

    def keeping_call(module, *args, **kwargs):
        kept.extend([module] * isinstance(module, layers.GatedMLP))
        return call(module, *args, **kwargs)

    boostr.generate(model, [1, 2], max_new_tokens=6)
    monkeypatch.setattr(kind, "__call__", keeping_call, raising=False)
    boostr.generate(model, [1, 2], max_new_tokens=6)
    assert len(kept) == 6 * len(model.layers)


@pytest.mark.parametrize(
    ("name", "hook", "message"),
    [
        ("layers.0", lambda module, args, out: (out,), "Block or its hook returned a tuple"),
        ("layers.0", lambda module, args, out: out[0], r"returned shape \[2, 48\]"),
        ("layers.0.self_attn", lambda module, args, out: (out, None), "Attention or its hook"),
        ("layers.0.self_attn", None, "A pre-hook must return"),
    ],
)
def test_a_hook_in_transformers_style_gets_a_clear_error(name, hook, message):
    layer = (model := tiny.model("llama")).get_submodule(name)
    if hook is None:
        layer.register_forward_pre_hook(lambda module, args: (args[0],))
    else:
        layer.register_forward_hook(hook)
    with pytest.raises(TypeError, match=message):
        boostr.generate(model, [1, 2], max_new_tokens=2)


@pytest.mark.parametrize("at", [0, 2])
def test_a_hook_on_a_layer_that_is_running_starts_with_its_next_call(at):
    def change(model, kept):
        def hook(*_):
            if next(count) == at:
                model.layers[1].register_forward_hook(keeping(kept))

        count = itertools.count()
        model.layers[1].mlp.register_forward_hook(hook)

    compare(tiny.model("llama"), change)


def test_a_replayable_layer_may_read_any_attribute_of_its_children():
    class Gained(nn.Module):
        replayable = True

        def __init__(self, inner):
            super().__init__()
            self.inner, inner.strength = inner, 1.0

        def forward(self, x):
            return self.inner(x) * self.inner.strength

    model = tiny.model("llama")
    model.layers[0].mlp = Gained(model.layers[0].mlp)
    cache, ids = model.new_cache(1, 4), tiny.ids(1, 1)
    model(ids, cache=cache)
    model.layers[0].mlp.inner.strength = 3.0
    tiny.assert_matches(model(ids, cache=cache.fork()).logits, model(ids, cache=cache).logits)


def test_a_parametrized_layer_is_freed():
    model = tiny.model("llama")
    layer = parametrize.register_parametrization(last_weight(model), "weight", nn.Tanh())
    boostr.generate(model, [1, 2], max_new_tokens=4)
    layer = weakref.ref(layer)  # its class, which torch has made for it, refers to it
    del model
    gc.collect()
    assert layer() is None
