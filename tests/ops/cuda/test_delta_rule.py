"""The chunked delta rule and its gradients, on the inputs that are hardest for them."""

import math

import pytest
import torch

import card
from boostr import ops
from boostr.ops.checking import padding
from boostr.ops.cuda import delta, delta_chunks
from card import DEVICE, assert_like_reference

TOKENWISE = "q", "k", "v", "a", "b"


def inputs(length, dtype=torch.float32, *, heads=1, keys=12, values=9):
    """One row and one key head, with a decay so slow that the state crosses chunks."""
    q, k = torch.randn(2, 1, length, 1, keys)
    a, b = torch.randn(2, 1, length, heads)
    given = dict(q=q, k=k, v=torch.randn(1, length, heads, values), a=a, b=b)
    given |= dict(a_log=torch.randn(heads) - 4, dt_bias=torch.randn(heads))
    given = {name: tensor.to(dtype) for name, tensor in given.items()}
    return given | dict(initial_state=torch.randn(1, heads, keys, values))


def assert_right(given, **options):
    *args, initial = given.values()
    options = {"initial_state": initial, "trains": True} | options
    assert_like_reference(ops.gated_delta_rule, *args, **options)


def test_a_plain_prompt_over_several_chunks_and_tiles():
    assert_right(inputs(65, keys=40, values=20), initial_state=None)


def test_a_few_tokens_train_too():
    assert_right(inputs(5))


def test_extreme_decays():
    given = inputs(40, heads=3)
    given["a_log"] = torch.tensor([-math.inf, 3.0, 80.0])
    assert_right(given)


def test_a_weak_decay_after_a_strong_one_is_not_lost():
    given = inputs(40)
    given["a"][:, 3::20] = 1e9
    assert_right(given)


def test_one_key_repeated_with_beta_near_2_and_no_decay():
    """Every entry of the triangular system is then beta, and its powers overflow."""
    given = inputs(64)
    given["k"] = given["k"][:, :1].repeat(1, 64, 1, 1)
    given["b"].fill_(4)
    given["a_log"].fill_(-20)

    def results(device, dtype):
        leaves = {
            name: t.to(device, dtype, copy=True).requires_grad_() for name, t in given.items()
        }
        y, final = ops.gated_delta_rule(**leaves, beta_scale=2.0)
        return y, final, *torch.autograd.grad(y.sin().sum() + final.sum(), [*leaves.values()])

    errors = map(card.relative_error, results(DEVICE, torch.float32), results("cpu", torch.float64))
    assert all(error < 3e-4 for error in errors)  # as for the CPU's kernels


def test_pads_may_hold_nan_and_documents_may_open_at_a_chunks_edge():
    given, mask = inputs(100), torch.ones(1, 100, dtype=torch.bool)
    mask[:, 30:64] = mask[:, 80] = False  # which empties a whole chunk
    for name in TOKENWISE:
        given[name][~mask] = math.nan
    given["q"][:, 5] = given["k"][:, 7] = 0
    seq_idx = torch.isin(torch.arange(100), torch.tensor([80, 95, 96])).cumsum(0)[None] % 2
    assert_right(given, mask=mask, seq_idx=seq_idx)


def test_a_row_of_only_pads_keeps_its_state_to_the_bit():
    given = card.on_card(inputs(20) | {"mask": padding(1, 20), "seq_idx": torch.arange(20)[None]})
    y, final = ops.gated_delta_rule(**given)
    assert torch.equal(final, given["initial_state"]) and not y.any()


def test_the_short_chunks_of_a_t4(small_card):
    given = inputs(35, keys=20)
    assert delta_chunks.tiling_for(given["k"].to(DEVICE)).chunk == 16
    assert_right(given, seq_idx=(torch.arange(35)[None] > 20).long())


def test_the_widest_keys():
    assert_right(inputs(17, keys=delta.MAX_KEY_WIDTH))


@pytest.fixture
def bf16(monkeypatch):
    """Makes the interpreter round to bf16 and multiply it as a GPU does."""
    if card.PRESENT:
        return
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    cast, dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot

    def widened(x):
        if x.dtype != tl.bfloat16:
            return x
        return TensorHandle((x.data.astype("uint32") << 16).view("float32"), tl.float32)

    def rounding_cast(self, x, dtype):
        if dtype.scalar != tl.bfloat16:
            return cast(self, widened(x), dtype)
        rounded = torch.tensor(widened(x).data).bfloat16()
        return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def widening_dot(self, a, b, *others):
        return dot(self, widened(a), widened(b), *others)

    monkeypatch.setattr(InterpreterBuilder, "cast_impl", rounding_cast)
    monkeypatch.setattr(InterpreterBuilder, "create_dot", widening_dot)
    monkeypatch.setattr("boostr.ops.cuda.launch.FLOATS", (torch.float32, torch.bfloat16))


def test_bf16_inputs_give_a_state_within_the_tolerance_of_fp32(bf16):
    assert_right(inputs(70, torch.bfloat16, keys=32, values=16), beta_scale=2.0)


@pytest.mark.gpu
@card.every_dtype
@pytest.mark.parametrize(("keys", "values"), [(128, 128), (96, 192)])
def test_real_heads_over_a_long_prompt(keys, values, dtype):
    assert_right(inputs(1000, dtype, heads=2, keys=keys, values=values))


@pytest.mark.gpu
def test_rows_times_heads_may_exceed_a_grid_dimension():
    given = card.on_card(inputs(20, heads=32))
    rates = {name: given.pop(name) for name in ("a_log", "dt_bias")}

    def last_row(rows):
        leaves = {n: t.repeat_interleave(rows, 0).requires_grad_() for n, t in given.items()}
        y, final = ops.gated_delta_rule(**leaves, **rates)
        grads = torch.autograd.grad(y.sum() + final.sum(), [*leaves.values()])
        return [tensor[-1] for tensor in (y, final, *grads)]

    torch.testing.assert_close(last_row(2050), last_row(1))
