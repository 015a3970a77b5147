"""Sizes and situations that only a card has. The largest test needs 40 GB."""

import pytest
import torch

import boostr
import card
import tiny
from boostr import ops
from boostr.models.inputs import vouched
from boostr.ops import integer
from boostr.ops.checking import assert_close, sample_calls
from boostr.ops.cuda import launch, loss
from card import DEVICE

pytestmark = pytest.mark.gpu


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def test_offsets_may_exceed_32_bits():
    if torch.cuda.mem_get_info()[1] < 40e9:
        pytest.skip("the card is too small")
    x, weight = randn(65600, 32768), randn(32768)

    def last_rows(function, x):
        out = function(x := x.detach().requires_grad_())
        return out[-64:].clone(), torch.autograd.grad(out, x, x.detach())[0][-64:].clone()

    for function in lambda x: ops.swiglu(x, x), lambda x: ops.rms_norm(x, weight, 1e-5):
        torch.testing.assert_close(last_rows(function, x), last_rows(function, x[-64:].clone()))

    strided = x.view(-1)[: 32800 * 65536].view(1, 32800, 65536)  # which passes 2 ** 31
    inputs = [strided[..., i * 64 : i * 64 + 64].unflatten(-1, (2, 32)) for i in range(3)]
    inputs.insert(1, strided[..., 200:202])
    a = -torch.rand(2, device=DEVICE)
    got, want = (
        ops.ssd_scan(x, dt, a, b, c) for x, dt, b, c in (inputs, [t.contiguous() for t in inputs])
    )
    for pair in zip(got, want, strict=True):
        assert_close(*pair, "the scan")

    labels, alone = torch.randint(32768, (65600,), device=DEVICE), x[-64:].clone()
    losses = loss.row_losses(x, labels, True)[-64:], loss.row_losses(alone, labels[-64:], True)
    torch.testing.assert_close((losses[0], x[-64:]), (losses[1], alone))
    del x, strided, inputs
    torch.cuda.empty_cache()


def test_batch_times_heads_may_exceed_a_grid_dimension():
    x, dt, b = randn(2050, 4, 32, 16), randn(2050, 4, 32), randn(2050, 4, 32, 16)
    a = -torch.rand(32, device=DEVICE)
    for function in (
        lambda x, dt, b: ops.ssd_scan(x, dt, a, b, b)[0],
        lambda x, dt, b: ops.attention(*(t.transpose(1, 2) for t in (x, b, b))),
        lambda x, dt, b: ops.attention(*(t.transpose(1, 2) for t in (x[:, :1], b, b))),
    ):
        halves = [function(*half) for half in zip(*(t.chunk(2) for t in (x, dt, b)), strict=True)]
        torch.testing.assert_close(function(x, dt, b), torch.cat(halves))


def test_a_scaled_fp16_loss_keeps_its_gradients():
    x, weight = randn(4096, 256, dtype=torch.float16), randn(32000, 256, dtype=torch.float16) / 16
    labels = torch.randint(32000, (4096,), device=DEVICE)

    def gradients(function, *leaves):
        leaves = [leaf.detach().requires_grad_() for leaf in leaves]
        return torch.autograd.grad(function(*leaves, labels) / 4096 * 1024, leaves)

    got = gradients(ops.linear_cross_entropy, x, weight)
    want = gradients(ops.linear_cross_entropy.reference, x.float(), weight.float())
    assert max(map(card.relative_error, got, want)) < 0.01


@card.every_dtype
def test_attention_of_many_queries_is_what_the_cpu_gives(dtype):
    for args, kwargs in sample_calls(ops.attention, dtype):
        want = ops.attention(*(tensor.float() for tensor in args), **kwargs)
        args, kwargs = card.on_card((args, kwargs))
        assert_close(ops.attention(*args, **kwargs).cpu(), want.to(dtype), "attention")


@pytest.mark.parametrize("kind", ["packed", "padded", "cached"])
def test_flash_attention_takes_the_runs(kind):
    ends = torch.arange(1, 201).expand(2, 200)
    starts, ends = {
        "packed": ((ends - 1) // 70 * 70, ends),
        "padded": (ends * 0, (ends - torch.tensor([[0], [30]])).clamp(min=0)),
        "cached": (ends * 0, ends + 45),
    }[kind]
    spans, keys = torch.stack([starts, ends], -1), 300 if kind == "cached" else 200
    inputs = randn(2, 8, 200, 64), randn(2, 2, keys, 64), randn(2, 2, keys, 64)

    def results(device, dtype):
        leaves = [tensor.detach().to(device, dtype).requires_grad_() for tensor in inputs]
        out = ops.attention(*leaves, spans=spans.to(device))
        return out, *torch.autograd.grad(out, leaves, leaves[0].detach())

    got, want = results(DEVICE, torch.bfloat16), results("cpu", torch.float32)
    assert max(map(card.relative_error, got, want)) < 0.01


def test_a_bad_index_gives_nan_and_touches_nothing():
    bad, x = torch.tensor([[10**9]], device=DEVICE), randn(1, 1, 1, 8)
    assert ops.apply_rope(x, randn(2, 4), randn(2, 4), positions=bad).isnan().all()
    assert ops.linear_cross_entropy(x[0], randn(5, 8), bad).isnan()
    assert not ops.write_cache(x.new_zeros(1, 1, 3, 8), x, bad).any()
    table, layout = card.on_card(integer.random_weight(5, 8, 8, 32)), {"shape": (5, 8)}
    assert integer.int_embedding(bad, *table, **layout, group_size=32, dtype=x.dtype).isnan().all()
    with pytest.raises(ops.InvalidArgument, match="input_ids"):
        card.copy_of(tiny.model("llama"))(bad.expand(1, 2))


def test_a_launch_goes_to_the_current_stream():
    x, weight, stream = torch.zeros(4, 64, device=DEVICE), randn(64).float(), torch.cuda.Stream()
    want = ops.rms_norm(x + 1, weight, 1e-5)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        got = ops.rms_norm(x.add_(1), weight, 1e-5)
    stream.synchronize()
    assert torch.equal(got, want)


def test_a_replayed_step_never_waits_for_the_host(model, no_grad):
    model = card.copy_of(model)
    cache, ids = model.new_cache(1, 9), vouched(tiny.ids(1, 1).to(DEVICE), tiny.VOCAB)
    model(ids, cache=cache)
    torch.cuda.set_sync_debug_mode("error")
    try:
        model(ids, cache=cache)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert cache.replay.steps == 1


def test_a_model_on_the_cpu_never_calls_triton(monkeypatch):
    monkeypatch.setattr(launch.triton.JITFunction, "run", None)
    with ops.trace() as calls:
        boostr.generate(tiny.model("mamba2"), [1, 2], max_new_tokens=3)
    assert calls and "cuda" not in {backend for _, backend in calls}


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_model_on_a_gpu_other_than_the_current_one(model):
    answers = [boostr.generate(model.to(f"cuda:{i}"), [1, 2], max_new_tokens=5) for i in (0, 1)]
    assert answers[0] == answers[1]
    loaded = (boostr.load(tiny.ROOT / "weights/tiny-llama", device=f"cuda:{i}") for i in (0, 1))
    logits = [one(torch.arange(9, device=one.device)[None]).logits.cpu() for one in loaded]
    assert torch.cuda.current_device() == 0 and torch.equal(*logits)
