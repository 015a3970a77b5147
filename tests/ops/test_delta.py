import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from boostr import ops

TOKENWISE = "q", "k", "v", "a", "b"
backends = st.sampled_from(["reference", "cpu"])


def inputs(length, *, groups=2, heads=4, keys=5, values=3, batch=2):
    """With a decay so slow that the state crosses chunks."""
    shapes = dict(
        q=(batch, length, groups, keys),
        k=(batch, length, groups, keys),
        v=(batch, length, heads, values),
        a=(batch, length, heads),
        b=(batch, length, heads),
        dt_bias=(heads,),
        initial_state=(batch, heads, keys, values),
    )
    drawn = {name: torch.randn(shape) for name, shape in shapes.items()}
    return drawn | {"a_log": torch.randn(heads) - 4}


def tokens(given, index, rows=slice(None)):
    return {name: t[rows, index] if name in TOKENWISE else t for name, t in given.items()}


def recurrence(initial_state, beta_scale=1.0, seq_idx=None, **given):
    """The step's reference, token by token in float64."""
    given = {name: tensor.double() for name, tensor in given.items()}
    state, ys = initial_state.double(), []
    for t in range(given["v"].shape[1]):
        if seq_idx is not None and t:
            state = state * (seq_idx[:, t] == seq_idx[:, t - 1])[:, None, None, None]
        state = state.clone()
        step = ops.gated_delta_step.reference
        ys.append(step(**tokens(given, t), state=state, beta_scale=beta_scale))
    return torch.stack(ys, 1), state


def with_gradients(scan, given, **options):
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in given.items()}
    outputs = scan(**leaves, **options)
    seeds = [torch.arange(t.numel()).view(t.shape).cos().bfloat16().to(t) for t in outputs]
    grads = torch.autograd.grad(outputs, list(leaves.values()), seeds)
    return dict(zip(["y", "final", *leaves], [*outputs, *grads], strict=True))


def assert_like_recurrence(given, tolerance, **options):
    """The outputs and every gradient, each relative to its own norm."""
    got = with_gradients(ops.gated_delta_rule, given, **options)
    for name, want in with_gradients(recurrence, given, **options).items():
        assert (got[name].double() - want).norm() <= tolerance * want.norm() + 1e-30, name


def assert_near(got, want, tolerance=1e-5):
    torch.testing.assert_close(got, want, atol=tolerance, rtol=tolerance, check_dtype=False)


@pytest.mark.parametrize("beta_scale", [1.0, 2.0])
def test_it_is_the_recurrence_of_transformers(beta_scale, backend):
    def theirs(q, k, v, a, b, a_log, dt_bias, initial_state, beta_scale):
        gates = -a_log.exp() * F.softplus(a + dt_bias), beta_scale * b.sigmoid()
        options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
        return torch_recurrent_gated_delta_rule(q, k, v, *gates, initial_state, **options)

    given = inputs(75, keys=24, values=40)
    got = with_gradients(ops.gated_delta_rule, given, beta_scale=beta_scale)
    assert_near(got, with_gradients(theirs, given, beta_scale=beta_scale), 1e-4)


@given(st.integers(1, 70), st.sampled_from([1, 2, 4]), st.booleans())
def test_the_chunked_reference_is_the_recurrence(length, groups, packed):
    given = {name: tensor.double() for name, tensor in inputs(length, groups=groups).items()}
    seq_idx = (torch.rand(2, length) < 0.2).cumsum(1) % 2 if packed else None  # numbers may recur
    assert_like_recurrence(given, 1e-9, beta_scale=2.0, seq_idx=seq_idx)


@given(
    st.integers(8, 50), st.integers(1, 3), st.integers(3, 70), st.integers(1, 150), st.booleans()
)
def test_the_kernels_at_any_size(length, sharing, keys, values, packed):
    given = inputs(length, heads=2 * sharing, keys=keys, values=values)
    seq_idx = (torch.rand(2, length) < 0.1).cumsum(1) % 2 if packed else None
    with ops.trace() as calls:
        assert_like_recurrence(given, 2e-5, beta_scale=2.0, seq_idx=seq_idx)
    assert calls == {("gated_delta_rule", "cpu"): 1}


@pytest.mark.parametrize("length", [256, 257, 530])
def test_gradients_cross_the_segments_that_the_backward_pass_recomputes(length):
    given = inputs(length, keys=64, batch=1)
    given["a_log"] -= 3
    assert_like_recurrence(given, 2e-5)


@given(st.lists(st.sampled_from([1, 1, 2, 15, 16, 17, 65]), min_size=1, max_size=6), backends)
def test_any_split_into_scans_and_steps_gives_the_same(lengths, backend):
    given = inputs(sum(lengths), keys=9, values=20)
    want, state, ys = recurrence(**given, beta_scale=2.0), given.pop("initial_state"), []
    with ops.use_backend(backend):
        for part in torch.arange(sum(lengths)).split(lengths):
            if len(part) == 1:
                y = ops.gated_delta_step(**tokens(given, part[0]), state=state, beta_scale=2.0)
                ys.append(y[:, None])
            else:
                options = {"initial_state": state, "beta_scale": 2.0}
                y, state = ops.gated_delta_rule(**tokens(given, part), **options)
                ys.append(y)
    assert_near((torch.cat(ys, 1), state), want)


@given(st.lists(st.integers(1, 40), min_size=1, max_size=4), backends)
def test_packed_documents_are_the_documents_alone(lengths, backend):
    given = inputs(sum(lengths), batch=1)
    del given["initial_state"]
    seq_idx = torch.repeat_interleave(torch.tensor(lengths))[None]
    with ops.use_backend(backend):
        got = ops.gated_delta_rule(**given, seq_idx=seq_idx)
        parts = torch.arange(sum(lengths)).split(lengths)
        ys, finals = zip(*(ops.gated_delta_rule(**tokens(given, p)) for p in parts), strict=True)
    assert_near(got, (torch.cat(ys, 1), finals[-1]))


@given(st.integers(1, 80), st.floats(0.1, 0.9), st.booleans(), backends)
def test_a_pad_is_absent_whatever_it_holds(length, share, packed, backend):
    given, real = inputs(length, batch=1), torch.rand(length) < share
    real[0] = True
    seq_idx = (torch.rand(1, length) < 0.1 * packed).cumsum(1)
    for name in TOKENWISE:
        given[name][:, ~real] = math.nan

    def padded(**given):
        y, final = ops.gated_delta_rule(**given, mask=real[None], seq_idx=seq_idx)
        assert not y[:, ~real].any()
        return y[:, real], final

    def alone(**given):
        return recurrence(**tokens(given, real), seq_idx=seq_idx[:, real])

    with ops.use_backend(backend):
        assert_near(with_gradients(padded, given), with_gradients(alone, given), 1e-4)


def test_rows_of_only_pads_keep_their_state_to_the_bit(backend):
    given, mask = inputs(20), torch.zeros(2, 20, dtype=torch.bool)
    _, state = ops.gated_delta_rule(**given, mask=mask, seq_idx=torch.arange(20).expand(2, -1))
    initial = given.pop("initial_state")
    y = ops.gated_delta_step(**tokens(given, 0), state=state, mask=mask[:, 0])
    assert torch.equal(state, initial) and not y.any()


@pytest.mark.parametrize("a_log", [-math.inf, -12.0, 3.0, 20.0, 80.0])
def test_extreme_decays_stay_finite_and_right(a_log, backend):
    given = inputs(100)
    given["a_log"][1] = a_log
    assert_like_recurrence(given, 2e-5)


def test_a_weak_decay_after_a_strong_one_is_not_lost(backend):
    given = inputs(100)
    given["a"][:, 3::20] = 1e9
    assert_like_recurrence(given, 2e-5)


@pytest.mark.parametrize("b", [0.0, 4.0, 30.0])
def test_one_key_repeated_with_beta_up_to_2_and_no_decay(b, backend):
    """The triangular system is then at its worst: every entry is beta."""
    given = inputs(200, keys=32, values=8)
    given["k"] = given["k"][:, :1].repeat(1, 200, 1, 1)
    given["b"].fill_(b)
    given["a_log"].fill_(-20)
    fixed = {"b": given.pop("b")} if b == 30 else {}  # there the sigmoid's slope is 0 in fp32
    assert_like_recurrence(given, 3e-4, beta_scale=2.0, **fixed)


def test_queries_and_keys_of_zero_are_safe(backend):
    given = inputs(40)
    given["q"][:, ::3] = given["k"][:, ::4] = 0
    assert_like_recurrence(given, 2e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_inputs_are_rounded_only_on_the_way_out(dtype, backend):
    given = inputs(150, keys=32, values=16)
    given |= {name: given[name].to(dtype) for name in TOKENWISE}
    y, final = ops.gated_delta_rule(**given, beta_scale=2.0)
    assert (y.dtype, final.dtype) == (dtype, torch.float32)
    assert_near(final, recurrence(**given, beta_scale=2.0)[1])
    assert_like_recurrence(given, torch.finfo(dtype).eps, beta_scale=2.0)


def test_the_kernel_saves_only_its_inputs():
    given, saved = {name: t.requires_grad_() for name, t in inputs(300).items()}, []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes), lambda t: t):
        ops.gated_delta_rule(**given)
    assert sum(saved) == sum(tensor.nbytes for tensor in given.values())


@pytest.mark.parametrize("output", [0, 1])
def test_either_output_alone_has_gradients(output, backend):
    def only(scan):
        return lambda **given: [scan(**given)[output]] * 2

    given = inputs(20)
    fixed = {"q": given.pop("q")}  # the final state does not depend on it
    got = with_gradients(only(ops.gated_delta_rule), given, **fixed)
    assert_near(got, with_gradients(only(recurrence), given, **fixed), 1e-4)


def test_no_tokens_leave_the_state_as_it_was():
    given = inputs(0)
    y, final = ops.gated_delta_rule(**given, seq_idx=torch.zeros(2, 0, dtype=torch.int64))
    assert y.shape == (2, 0, 4, 3) and torch.equal(final, given["initial_state"])


@pytest.mark.parametrize(
    ("arg", "sizes", "options"), [("q", {"groups": 3}, {}), ("beta_scale", {}, {"beta_scale": 2.5})]
)
def test_a_bad_argument_is_named(arg, sizes, options):
    with pytest.raises(ops.InvalidArgument) as caught:
        ops.gated_delta_rule(**inputs(4, **sizes), **options)
    assert caught.value.arg == arg
