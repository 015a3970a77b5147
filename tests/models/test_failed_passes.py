"""An exception in a user's code leaves the cache as it was, whichever kind of pass it ends."""

import contextlib
from dataclasses import dataclass

import pytest
import torch

import tiny
import zoo
from boostr import ops
from boostr.models import layers
from boostr.models.state import State


def interrupt(*_, **__):
    raise KeyboardInterrupt


def assert_unchanged_by_failures(model, failing, lengths=(1, 3, 9)):
    """`failing()` surrounds each pass that must fail. The test configs' rings wrap meanwhile."""
    cache = model.new_cache(2, 40)
    twin = cache.fork()
    for length in (2, *lengths):
        ids, mask = tiny.ids(2, length), torch.ones(2, length, dtype=torch.bool)
        mask[0, 1:2] = False
        for kind in contextlib.nullcontext, cache.tentative:
            with failing(), kind(), pytest.raises(KeyboardInterrupt):
                model(tiny.ids(2, length), mask, cache=cache)
            assert torch.equal(cache.lengths, twin.lengths) and cache.histories == twin.histories
            for ours, theirs in zip(cache.layers, twin.layers, strict=True):
                assert all(map(torch.equal, ours.tensors(), theirs.tensors()))
        got, want = (model(ids, mask, cache=each).logits[mask] for each in (cache, twin))
        assert torch.equal(got, want)


@pytest.mark.parametrize(
    "name", ["llama", "falcon_h1", "gemma4_text", "olmo_hybrid", "lfm2", "deepseek_v3"]
)
def test_a_hook_on_the_head(name, no_grad):
    model = zoo.model(name)
    assert_unchanged_by_failures(model, lambda: model.lm_head.register_forward_hook(interrupt))


def test_a_hook_midway_with_an_int8_ring(no_grad):
    model = zoo.model("mistral")
    model.kv_dtype = "int8"
    hook = model.layers[1].register_forward_pre_hook
    assert_unchanged_by_failures(model, lambda: hook(interrupt))


def test_a_pass_with_gradients():
    model = tiny.hybrid()
    assert_unchanged_by_failures(model, lambda: model.norm.register_forward_hook(interrupt), [1])


@contextlib.contextmanager
def armed(flags):
    flags.append(True)
    yield
    flags.clear()


def test_a_kernel_in_a_step_that_has_run_before(no_grad, monkeypatch):
    model, flags = tiny.hybrid(), []
    monkeypatch.setattr(ops.linear, "kernels", [*ops.linear.kernels])

    @ops.linear.kernel("cpu", when=lambda x, weight, bias: weight is model.lm_head.weight)
    def head(x, weight, bias):
        return interrupt() if flags else x @ weight.T

    assert_unchanged_by_failures(model, lambda: armed(flags), [1, 1, 1, 2])


@dataclass(eq=False)
class Totals(State):
    in_place: torch.Tensor
    rebound: torch.Tensor


@dataclass(eq=False)
class Log(State):
    """It grows, and can be trimmed."""

    inputs: torch.Tensor  # [B, 1, T, dim]

    def resized(self, batch, max_length):
        return self.map(lambda t: t.new_empty(batch, 1, max_length, t.shape[3], device="meta"))

    def used(self, length):
        return self.map(lambda tensor: tensor[:, :, :length])

    def can_trim(self, held):
        return True

    def trim(self, row, held, length):
        self.inputs[row, :, length:held] = 0


class Totalling(layers.Mixer):
    def new_state(self, batch, max_length, dtype):
        return Totals(*torch.empty(2, batch, 1, 1, dtype=dtype))

    def forward(self, x, step, state):
        state.in_place += x.mean((1, 2), keepdim=True)
        state.rebound = state.rebound + state.in_place
        return x * state.rebound


class Logging(layers.Mixer):
    def new_state(self, batch, max_length, dtype):
        return Log(torch.empty(batch, 1, max_length, 1, dtype=dtype))

    def forward(self, x, step, state):
        ops.write_cache(state.inputs, x[:, None, :, :1], step.slots)
        return x + state.inputs.mean(2)


def test_a_users_own_states(no_grad):
    model, flags = tiny.model("llama"), []
    model.layers.append(layers.Block(layers.Branch(totals=Totalling(), log=Logging())))
    model.norm.register_forward_hook(lambda *_: interrupt() if flags else None)
    assert_unchanged_by_failures(model, lambda: armed(flags), [1, 1, 1, 3])


def test_an_interrupt_in_boostrs_own_recurrence_is_not_mistaken_for_a_whole_pass(
    no_grad, monkeypatch
):
    model = tiny.model("mamba2")
    cache = model.new_cache(1, 9)
    snapshot = cache.snapshot()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("boostr.models.decoder.times", interrupt)
        model(tiny.ids(1, 3), cache=cache)
    with pytest.raises(RuntimeError, match="half advanced"):
        cache.snapshot()
    cache.restore(snapshot)
    tiny.assert_matches(model(ids := tiny.ids(1, 3), cache=cache).logits, model(ids).logits)
