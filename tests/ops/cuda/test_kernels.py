"""Every Triton kernel against its reference."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_map_only

import card
import tiny
from boostr import ops
from boostr.ops import fp8, integer
from boostr.ops.arguments import tensors_in
from boostr.ops.attention import attend_in_runs
from boostr.ops.checking import assert_close, compare, documents, normal, padding, sample_calls
from boostr.ops.cuda import fused, loss, one_row, quantized
from boostr.ops.fp8 import multiplies_fp8
from boostr.ops.int8_cache import write_int8_cache
from boostr.ops.registry import all_ops
from boostr.ops.torch_internals import no_function_modes
from card import DEVICE, assert_like_reference

OPS = [*all_ops.values(), fused.project_row, fused.attend_step, fused.ssd_step_from_log]
KERNELS = [
    pytest.param(op, k, id=f"{op.name}{'-backward' * k.differentiable}")
    for op in OPS
    for k in op.kernels
    if k.backend == "cuda"
]
TRAINED = [op for op in OPS if any(k.backend == "cuda" and k.differentiable for k in op.kernels)]
UNTRAINED = [
    op
    for op in all_ops.values()
    if op not in TRAINED and any(k.backend == "cuda" for k in op.kernels)
]
# Three write to their first input. LayerNorm of a constant row only magnifies its mean's rounding.
NOT_EXPANDED = ops.write_cache, write_int8_cache, ops.fused_grad_unscale_clip, ops.layer_norm
dtypes = st.sampled_from(card.DTYPES)
few = settings(max_examples=6)  # on a card, most examples take a compilation


def is_meant_for(op, kernel, args, kwargs):
    """Every kernel must take every sample of its op, except for these."""
    if op in (ops.linear, ops.lora_linear) and not kernel.differentiable:
        one_row = args[0].numel() == args[0].shape[-1]
        return one_row and all(tensor.is_contiguous() for tensor in tensors_in(args[1:]))
    if op is ops.attention:
        q, _, v = args
        _, wide, one_query = (k for k in op.kernels if k.backend == "cuda")
        if kernel is one_query:
            return q.shape[2] == 1 and v.shape[3] == q.shape[3]
        return (kernel is wide) == (q.shape[3] > 256)
    if op is ops.sample_token:
        return args[1] is None and kwargs["seen"] is None
    if op is ops.causal_conv1d and kernel.differentiable:
        return kwargs["state"] is None
    return True


@pytest.fixture
def launches(monkeypatch):
    """The Triton kernels launched so far. Without a GPU, new tensors also start out as NaN."""
    from triton.runtime.jit import KernelInterface

    seen, launcher = [], KernelInterface.__getitem__
    monkeypatch.setattr(
        KernelInterface, "__getitem__", lambda self, grid: seen.append(self) or launcher(self, grid)
    )
    torch.use_deterministic_algorithms(not card.PRESENT)
    yield seen
    torch.use_deterministic_algorithms(False)


@card.every_dtype
@pytest.mark.parametrize(("op", "kernel"), KERNELS)
def test_it_takes_each_sample_and_matches_the_reference(op, kernel, dtype, launches):
    calls = list(sample_calls(op, dtype))
    assert calls or (dtype != torch.float32 and op in (ops.fp8_dequantize, ops.ssd_state_passing))
    meant = [is_meant_for(op, kernel, *call) for call in calls]
    assert [kernel.applies(*card.on_card(call)) for call in calls] == meant
    assert any(meant) or not calls
    only_torch = op in (ops.linear, ops.lora_linear) and kernel.differentiable
    only_torch |= op.name == "add_low_rank"
    for number, call in enumerate(calls):
        # The interpreter is slow at this op, so it runs only the sample with every option.
        slow = op is ops.gated_delta_rule and call[1]["mask"] is None
        if meant[number] and (card.PRESENT or not slow):
            launches.clear()
            compare(op, kernel.run, call, DEVICE, kernel.differentiable, f"sample {number}")
            no_labels = op is ops.linear_cross_entropy and (call[0][2] < 0).all()
            assert launches or only_torch or no_labels or op is fp8.fp8_matmul, "no kernel ran"


def test_only_these_ops_have_no_kernel():
    lacking = {op.name for op in OPS if all(k.backend != "cuda" for k in op.kernels)}
    assert ("fp8_matmul" in lacking) != multiplies_fp8(DEVICE)
    assert lacking - {"fp8_matmul"} == {
        "dynamic_loss_scale_update",
        "head_linear",  # its reference is one product in cuBLAS
        "qlora_cross_entropy",  # its reference calls other ops' kernels
    }


def stepped(tensor):
    between = torch.full_like(tensor, torch.nan if tensor.is_floating_point() else -1)
    return torch.stack([tensor, between], -1)[..., 0]


def transposed(tensor):
    order = tuple(reversed(range(tensor.dim())))
    return tensor.permute(order).contiguous().permute(order)


def expanded(tensor):
    return tensor[..., :1].expand(tensor.shape) if tensor.dim() else tensor


def in_every_layout(chosen):
    cases = [
        pytest.param(op, layout, id=f"{op.name}-{layout.__name__}")
        for op in chosen
        for layout in (stepped, transposed, expanded)
        if layout is not expanded or op not in NOT_EXPANDED
    ]
    return pytest.mark.parametrize(("op", "layout"), cases)


@in_every_layout(TRAINED)
def test_inputs_and_gradients_may_have_any_strides(op, layout):
    calls = [c for c in sample_calls(op, torch.float32) if c[1].get("state") is None]
    calls = [c for c in calls if min(c[0][0].shape[-2:]) > 1 and c[0][0].numel() > 20]
    call = min(reversed(calls), key=lambda call: call[0][0].numel())
    frozen = tiny.frozen(op, *call)

    def results(device):
        leaves = []

        def laid_out(tensor):
            if not tensor.is_floating_point() or any(tensor is other for other in frozen):
                return tensor.to(device)
            varies = layout is not expanded or not leaves  # else the gradients would be degenerate
            leaves.append((layout if varies else torch.clone)(tensor.to(device)).requires_grad_())
            return leaves[-1]

        args, kwargs = tree_map_only(torch.Tensor, laid_out, call)
        outputs = [out for out in tensors_in([op(*args, **kwargs)]) if out.is_floating_point()]
        torch.manual_seed(1)
        seeds = [layout(torch.randn(out.shape).to(device)) for out in outputs]
        grads = torch.autograd.grad(outputs, leaves, seeds)
        return [tensor.detach().cpu() for tensor in (*outputs, *grads, *leaves, *seeds)]

    with ops.trace() as calls:
        got = results(DEVICE)
    assert calls[op.name, "cuda"] and not calls[op.name, "reference"]
    with ops.use_backend("reference"):
        want = results("cpu")
    for number, pair in enumerate(zip(got, want, strict=True)):
        assert_close(*pair, f"tensor {number}")


@in_every_layout(UNTRAINED)
def test_inputs_of_forward_only_kernels_may_have_any_strides(op, layout):
    def laid_out(tensor):
        return layout(tensor) if tensor is call[0][0] else tensor

    calls = [c for c in sample_calls(op, torch.float32) if isinstance(c[0][0], torch.Tensor)]
    call = card.on_card(min(calls, key=lambda c: (c[0][0].numel() < 20, c[0][0].numel())))
    args, kwargs = tree_map_only(torch.Tensor, laid_out, call)
    plain = tree_map_only(torch.Tensor, lambda t: t.contiguous().cpu().clone(), (args, kwargs))
    got = tensors_in([op(*args, **kwargs), args, kwargs])
    with ops.use_backend("reference"):
        want = tensors_in([op(*plain[0], **plain[1]), plain])
    for number, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        assert_close(ours.cpu(), theirs, f"tensor {number}")


@pytest.mark.parametrize("width", [8, 24, 80, 96])
def test_heads_of_any_width(width):
    q, (k, v) = torch.randn(2, 4, 3, width), torch.randn(2, 2, 2, 300, width)
    angles = torch.randn(3, width // 2)
    assert_like_reference(ops.apply_rope, q, angles.cos(), angles.sin(), trains=True)
    assert_like_reference(ops.attention, q[:, :, :1], k, v)
    if not card.PRESENT:  # `test_attention.py` has the cases with several tiles
        q, k, v = q[:1], k[:1, :, :40], v[:1, :, :40]

    def results(device):  # of several queries, which torch's attention takes on a card
        leaves = [tensor.to(device, copy=True).requires_grad_() for tensor in (q, k, v)]
        out = ops.attention(*leaves)
        return [t.cpu() for t in (out, *torch.autograd.grad(out, leaves, q.to(device)))]

    got = results(DEVICE)
    with ops.use_backend("reference"):
        tiny.assert_matches(got, results("cpu"), 1e-3)


def test_very_strong_decay_stays_finite_and_right():
    length, a = 512 if card.PRESENT else 70, -torch.tensor([-1.0, 20.0]).exp()
    x, dt = torch.randn(1, length + 4, 2, 4), torch.randn(1, length + 4, 2)
    b, c = torch.randn(2, 1, length + 4, 1, 4)

    def results(device, dtype):
        leaves = [t.to(device, dtype, copy=True).requires_grad_() for t in (x, dt, b, c)]
        rates, prompt = a.to(device, dtype), [t[:, :length] for t in leaves]
        y, state = ops.ssd_scan(*prompt[:2], rates, *prompt[2:])
        found, state = [y, *torch.autograd.grad(y.sum(), leaves)], state.detach().clone()
        for at in range(length, length + 4):
            token = [t.detach()[:, at] for t in leaves]
            found.append(ops.ssd_step(*token[:2], rates, *token[2:], state))
        return [t.detach().cpu().double() for t in found]

    got = results(DEVICE, torch.float32)
    with ops.use_backend("reference"):
        tiny.assert_matches(got, results("cpu", torch.float64), 1e-3)


def test_the_scan_with_heads_and_a_state_that_are_no_power_of_two():
    x, dt, (b, c) = torch.randn(1, 9, 2, 24), torch.randn(1, 9, 2), torch.randn(2, 1, 9, 1, 12)
    assert_like_reference(ops.ssd_scan, x, dt, -torch.rand(2), b, c, chunk_size=8, trains=True)


@few
@given(st.integers(1, 1500), st.integers(1, 20), st.integers(1, 256), dtypes)
def test_decode_attention_at_any_size(keys, sharing, width, dtype):
    q, (k, v) = normal(dtype, 1, 2 * sharing, 1, width), normal(dtype, 2, 1, 2, keys, width)
    assert_like_reference(ops.attention, q, k, v)


def test_decode_attention_never_reads_past_its_span():
    q, (k, v) = torch.randn(1, 2, 1, 16), torch.randn(2, 1, 1, 700, 16)
    for unused in slice(7), slice(450, None):
        k[:, :, unused] = v[:, :, unused] = torch.nan
    q, k, v, spans = card.on_card((q, k, v, torch.tensor([[[7, 450]]])))
    assert ops.attention(q, k, v, spans=spans).isfinite().all()


@few
@given(st.integers(1, 150), st.integers(1, 2), st.integers(2, 80), st.integers(2, 80), dtypes)
def test_the_scan_at_any_size(length, sharing, width, size, dtype):
    x, dt = normal(dtype, 1, length, sharing, width), normal(dtype, 1, length, sharing)
    (b, c), a = normal(dtype, 2, 1, length, 1, size), -torch.rand(sharing) / 4
    assert_like_reference(ops.ssd_scan, x, dt, a, b, c, chunk_size=8)


def test_the_scans_gradients_cross_chunks_and_tiles():
    x, dt, (b, c) = (
        torch.randn(1, 150, 2, 70),
        torch.randn(1, 150, 2),
        torch.randn(2, 1, 150, 1, 70),
    )
    starts = torch.isin(torch.arange(150), torch.tensor([128, 140])).cumsum(0)[None]
    options = {"initial_state": torch.randn(1, 2, 70, 70), "d": torch.randn(2), "chunk_size": 8}
    for seq_idx in None, starts:
        a = torch.tensor([-0.01, -0.3])
        assert_like_reference(ops.ssd_scan, x, dt, a, b, c, seq_idx=seq_idx, trains=True, **options)


def test_the_scans_stages_take_chunks_longer_than_a_tile():
    x, dt, (b, c) = torch.randn(1, 230, 2, 8), torch.randn(1, 230, 2), torch.randn(2, 1, 230, 1, 5)
    first = dt, -torch.rand(2) / 20, None, 150, True
    assert_like_reference(ops.ssd_chunk_cumsum, *first)
    steps, seq_idx = ops.ssd_chunk_cumsum.reference(*first), (torch.arange(230)[None] > 30).long()
    assert_like_reference(ops.ssd_chunk_state, x, b, *steps, seq_idx=seq_idx)
    entering = torch.randn(1, 2, 2, 8, 5)
    assert_like_reference(ops.ssd_chunk_scan, x, b, c, *steps, entering, seq_idx=seq_idx)


@few
@given(
    st.sampled_from([1, 1, 9]), st.integers(1, 4500), st.integers(1, 40), st.sampled_from([4, 8])
)
def test_integer_products_at_any_size(rows, width, outputs, bits):
    if rows > 1 and not card.PRESENT:  # that kernel's loop takes far shorter steps
        width = width % 600 + 1
    weight, x = integer.random_weight(outputs, width, bits, 32), torch.randn(rows, width)
    layout = {"shape": (outputs, width), "group_size": 32}
    assert_like_reference(integer.int_linear, x, *weight, torch.randn(outputs), **layout)


@card.every_dtype
def test_a_quantised_weight_is_decoded_in_bands(dtype, monkeypatch):
    monkeypatch.setattr(quantized, "_BAND", 1)
    weight, x, bias = integer.random_weight(40, 64, 4, 32), normal(dtype, 70, 64), normal(dtype, 40)
    layout = {"shape": (40, 64), "group_size": 32}
    assert_like_reference(integer.int_linear, x, *weight, bias, **layout, trains=True)


@pytest.mark.parametrize("format", fp8.FORMATS)
def test_fp8_codes_are_torchs_to_the_bit(format):
    every = torch.arange(256).to(torch.uint8).view(fp8.FORMATS[format])
    assert_like_reference(ops.fp8_dequantize, every, torch.tensor(1.0))
    values = every.float()
    ties = (values[1:] + values[:-1]) / 2
    x = torch.cat([values, ties, ties.nextafter(-ties), ties.nextafter(2 * ties), values * 1e9])
    assert_like_reference(ops.fp8_quantize, x, format=format, scale=1.0)
    for odd in 0.0, 1e-42, torch.inf, torch.nan:
        x = torch.tensor([[odd, odd], [1.0, odd]])
        assert_like_reference(ops.fp8_quantize, x, format=format, granularity="row")


def test_the_loss_in_several_chunks(monkeypatch):
    monkeypatch.setattr(loss.linear_cross_entropy, "logits_bytes", 1)
    monkeypatch.setattr("boostr.ops.chunked_loss._MIN_ROWS", 3)
    x, weight, labels = torch.randn(8, 16), torch.randn(9000, 16) / 4, torch.randint(9000, (8,))
    assert_like_reference(ops.linear_cross_entropy, x, weight, labels, trains=True)


@given(st.integers(1, 12), st.integers(0, 5), st.sampled_from(["packed", "padded", "cached"]))
def test_attention_in_causal_runs(length, earlier, kind):
    ends = torch.arange(1, length + 1).expand(3, length)
    starts = torch.zeros_like(ends)
    if kind == "packed":
        opens = documents(3, length).diff(prepend=starts[:, :1]).bool()
        starts = torch.where(opens, ends - 1, 0).cummax(1).values
    elif kind == "padded":
        mask = padding(3, length)
        mask[0] = True
        ends = (mask.cumsum(1) + earlier) * mask
    else:
        ends = ends + earlier
    keys = length if kind == "packed" else length + 7
    inputs = torch.randn(3, 4, length, 8), *torch.randn(2, 3, 2, keys, 8)
    spans, seed = torch.stack([starts, ends], -1), torch.randn(3, 4, length, 8)

    def results(attend, device):
        leaves = [tensor.clone().to(device).requires_grad_() for tensor in inputs]
        out = attend(*leaves, spans.to(device))
        return [t.cpu() for t in (out, *torch.autograd.grad(out, leaves, seed.to(device)))]

    with no_function_modes():  # as it is while a step is recorded
        got = results(lambda *args: attend_in_runs(*args, 0.3, 0.0), DEVICE)
    want = results(
        lambda *args: ops.attention.reference(*args[:3], spans=args[3], scale=0.3), "cpu"
    )
    torch.testing.assert_close(got, want, atol=2e-5, rtol=2e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["float", "int4"])
@pytest.mark.parametrize("width", [2560, 4096])
def test_one_row_in_the_tiles_of_large_weights(width, format):
    pair = fused._weights(format, torch.bfloat16, (2064, 2064), width, False)
    x, gate, gain = normal(torch.bfloat16, 3, width)
    for options in {}, {"gain": gain}, {"gain": gain, "gate": gate}, {"gain": gain, "paired": True}:
        args, kwargs = card.on_card(((x, pair), options | {"dtype": x.dtype, "settled": True}))
        got, want = (f(*args, **kwargs) for f in (one_row.project, fused.project_row.reference))
        assert max(map(card.relative_error, got, want)) < 0.01


def test_an_integer_product_keeps_nan_and_any_magnitude():
    weight, layout = integer.random_weight(16, 64, 4, 32), {"shape": (16, 64), "group_size": 32}
    for factor in 0.0, 1e-25, 1e30, torch.nan:
        x = torch.randn(1, 64)
        x[0, :32] *= factor
        assert_like_reference(integer.int_linear, x, *weight, None, **layout)


def test_the_greedy_token_of_a_wide_row():
    logits = torch.randn(3, 40000)
    logits[0, [20000, 3616, 39999]], logits[1, 5], logits[2, -1] = 9, torch.nan, 9
    assert ops.sample_token(logits.to(DEVICE)).tolist() == [3616, -1, 39999]


def test_runs_are_found_again_when_the_spans_change():
    q, spans = card.on_card((torch.randn(1, 1, 2, 8), torch.tensor([[[0, 1], [0, 2]]])))
    attend_in_runs(q, q, q, spans, None, 0.0)
    spans[0, 1, 0] = 1  # each token now sees only itself
    torch.testing.assert_close(attend_in_runs(q, q, q, spans, None, 0.0), q)
