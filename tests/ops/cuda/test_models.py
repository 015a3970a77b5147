"""Whole models on the CUDA backend, against the references on the CPU."""

import copy

import pytest
import torch

import boostr
import card
import tiny
import tiny_configs
import zoo
from boostr import ops
from boostr.training import fp8
from card import DEVICE

WEIGHTS = tiny.ROOT / "weights"
NARROW = dict(num_hidden_layers=1, hidden_size=16, num_attention_heads=1, num_key_value_heads=1)


def inputs_of(kind):
    ids = tiny.ids(2, 9)
    if kind == "padded":
        return {"input_ids": ids, "attention_mask": torch.arange(9) >= torch.tensor([[0], [4]])}
    positions = torch.tensor([0, 1, 2, 3, 0, 1, 0, 1, 2])
    return {"input_ids": ids} | ({"position_ids": positions} if kind == "packed" else {})


def loss_and_gradients(model, inputs):
    loss = model.train()(**inputs, labels=inputs["input_ids"]).loss
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [tensor.detach().cpu() for tensor in (loss, *torch.autograd.grad(loss, trained))]


def assert_trains_alike(model, inputs, kernels=()):
    """Return the ops that ran on their references. Those in `kernels` must have run on Triton."""
    ours = card.copy_of(model)
    with ops.trace() as calls:
        got = loss_and_gradients(ours, card.on_card(inputs))
    assert [name for name in kernels if not calls[name, "cuda"]] == []
    with ops.use_backend("reference"):
        tiny.assert_matches(got, loss_and_gradients(model, inputs))
    return {name for name, backend in calls if backend != "cuda"}


@pytest.mark.parametrize("kind", ["plain", "padded", "packed"])
@pytest.mark.parametrize("family", ["llama", "mamba2"])
def test_logits_and_gradients_are_the_references(family, kind):
    model, inputs = tiny.model(family, num_hidden_layers=1 + (kind == "plain")), inputs_of(kind)
    with torch.no_grad():
        with ops.trace() as calls:
            got = card.copy_of(model)(**card.on_card(inputs)).logits.cpu()
        with ops.use_backend("reference"):
            tiny.assert_matches(got, model(**inputs).logits)
    assert {name for name, backend in calls if backend != "cuda"} == set()
    assert assert_trains_alike(model, inputs) <= {"attention", "write_cache"}


def test_scaled_rope_runs_past_the_unscaled_length(no_grad):
    rope = dict(rope_type="linear", factor=4.0, rope_theta=500.0)
    theirs = tiny.oracle("llama", **NARROW, max_position_embeddings=32, rope_parameters=rope)
    ids = tiny.ids(1, 100)
    got = card.copy_of(tiny.twin(theirs))(ids.to(DEVICE)).logits
    tiny.assert_matches(got.cpu(), theirs(ids).logits)


@pytest.mark.gpu
@card.every_dtype
def test_long_left_padding_stays_finite(dtype):
    model, ids = tiny.model("llama", **NARROW), tiny.ids(2, 33)
    inputs = {"input_ids": ids, "attention_mask": torch.arange(33) >= torch.tensor([[32], [0]])}
    ours, inputs = card.copy_of(model).to(dtype), card.on_card(inputs)
    out = ours(**inputs, labels=inputs["input_ids"])
    assert all(g.isfinite().all() for g in torch.autograd.grad(out.loss, [*ours.parameters()]))
    assert out.logits.isfinite().all()
    if dtype == torch.float32:
        with ops.use_backend("reference"):
            tiny.assert_matches(out.logits[:1, -1:].cpu(), model(ids[:1, -1:]).logits)
            tiny.assert_matches(out.logits[1:].cpu(), model(ids[1:]).logits)


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        ("qwen3_5_text", {"gated_delta_rule", "post_gated_rms_norm", "causal_conv1d"}),
        ("gpt_oss", {"attention", "clamped_swiglu"}),  # with sinks
        ("deepseek_v3", {"attention"}),  # over a latent
        ("lfm2", {"causal_conv1d"}),
    ],
)
def test_a_training_step_on_packed_documents_runs_on_kernels(name, kernels):
    model, inputs = zoo.model(name, **zoo.shallow(name)), inputs_of("packed")
    inputs["input_ids"] = inputs["input_ids"][:1]
    assert not assert_trains_alike(model, inputs, kernels) - ({"attention"} - kernels)


@pytest.mark.parametrize("name", zoo.FAMILIES[2:])
def test_each_other_family_trains_decodes_and_is_replayed(name):
    """On the CPU the references are held to transformers, at more depth and length."""
    model, ids = zoo.model(name, **zoo.shallow(name)), tiny.ids(1, tiny_configs.WINDOW + 2)
    assert assert_trains_alike(model, {"input_ids": ids}) <= {"attention"}
    ours = card.copy_of(model.eval())
    with torch.no_grad():
        cache = ours.new_cache(*ids.shape)
        parts = ids.to(DEVICE).split([tiny_configs.WINDOW, 1, 1], 1)
        with ops.trace() as calls:
            got = torch.cat([ours(part, cache=cache).logits for part in parts], 1)
        with ops.use_backend("reference"):
            tiny.assert_matches(got.cpu(), model(ids).logits)
    recurrent = "causal_conv1d", "gated_delta_rule", "gated_delta_step"
    assert [op for op in recurrent if calls[op, "reference"]] == []
    assert (cache.replay.steps, cache.replay.obstacle) == (1, None)


@pytest.mark.parametrize("quant", [None, *tiny.QUANTS])
def test_an_adapter_trains_with_recomputation(quant):
    model = tiny.hybrid() if quant is None else boostr.quantize(tiny.hybrid(), quant)
    tiny.randomise_adapter(boostr.add_lora(model, rank=4)).recompute = True
    composed = {"qlora_cross_entropy"} if quant in ("int8", "int4") else set()
    assert assert_trains_alike(model, {"input_ids": tiny.ids(1, 7)}) - {"attention"} == composed


def test_gradients_pass_through_a_cache():
    def gradients(model, ids):
        cache = model.new_cache(1, 9)
        total = sum(model(part, cache=cache).logits.square().mean() for part in ids.split(4, 1))
        return [grad.cpu() for grad in torch.autograd.grad(total, list(model.parameters()))]

    model, ids = tiny.hybrid(), tiny.ids(1, 8)
    got = gradients(card.copy_of(model), ids.to(DEVICE))
    with ops.use_backend("reference"):
        tiny.assert_matches(got, gradients(model, ids))


@pytest.mark.filterwarnings("ignore:.*emulation")
def test_fp8_products_train_as_their_emulation_does(monkeypatch):
    model, inputs = (
        tiny.model("llama", attention_bias=True, num_hidden_layers=1),
        inputs_of("plain"),
    )
    ours = card.copy_of(model)
    with fp8.projecting_in_fp8(model), ops.use_backend("reference"):
        want = loss_and_gradients(model, inputs)
    monkeypatch.setattr(fp8, "multiplies_fp8", lambda device: True)
    with fp8.projecting_in_fp8(ours), ops.trace() as calls:
        got = loss_and_gradients(ours, card.on_card(inputs))
    assert "fp8_matmul" in {name for name, _ in calls}
    # A value that rounds the other way moves by an eighth, and all that follows moves with it.
    assert card.relative_error(*(torch.cat([t.flatten() for t in ts]) for ts in (got, want))) < 0.2


@pytest.mark.gpu
@pytest.mark.parametrize("quant", [None, *tiny.QUANTS])
@pytest.mark.parametrize("name", ["tiny-llama", "tiny-mamba2"])
def test_a_checkpoint_loads_generates_and_saves(name, quant, tmp_path):
    model = boostr.load(WEIGHTS / name, device="cuda", dtype="float32", quant=quant)
    prompts = ["ROMEO:", "To be, or", "A"]
    options = {"max_new_tokens": 20, "logprobs": True, "repetition_penalty": 1.1}
    got = [boostr.generate(model, prompt, **options) for prompt in prompts]
    batched = list(boostr.generate_batch(model, prompts, **options))
    boostr.save(model, tmp_path)
    with ops.use_backend("reference"):
        theirs = boostr.load(tmp_path, dtype="float32")
        want = [boostr.generate(theirs, prompt, **options) for prompt in prompts]
    for ours, theirs in zip(got + batched, want * 2, strict=True):
        assert ours.tokens == theirs.tokens
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["tiny-llama", "tiny-mamba2"])
def test_calibration_beats_rounding(name):
    model = boostr.load(WEIGHTS / name, device="cuda", dtype="float32")
    options = {"temperature": 1, "max_new_tokens": 120, "ignore_eos": True, "seed": 0}
    texts = [done.text for done in boostr.generate_batch(model, ["A"] * 32, **options)]
    ids = torch.tensor([model.tokenizer.encode(texts.pop())], device=DEVICE)
    with torch.no_grad():
        rounded, calibrated = (
            card.relative_error(
                boostr.quantize(copy.deepcopy(model), "int4", calibration=given)(ids).logits,
                model(ids).logits,
            )
            for given in (None, texts)
        )
    assert calibrated < rounded
    assert 1 < boostr.perplexity(model, " ".join(texts), window=64) < model.config.vocab_size


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16", "fp8"])
@pytest.mark.parametrize("adapter", [False, True])
def test_finetune_follows_the_cpu(adapter, precision, tmp_path):
    model = boostr.add_lora(tiny.hybrid()) if adapter else tiny.hybrid()
    ours, rows, options = card.copy_of(model), tiny.rows(9, 30, 17), {"steps": 6, "lr": 3e-3}
    got = boostr.finetune(ours, rows, None, precision=precision, **options).losses
    with ops.use_backend("reference"):
        want = boostr.finetune(model, rows, None, precision="fp32", **options).losses
    assert got[-1] < got[0]
    assert got == pytest.approx(want, rel={"fp32": 1e-3, "fp8": 5e-2}.get(precision, 1e-2))


@pytest.mark.gpu
def test_a_run_resumes_and_its_adapter_opens(tmp_path):
    def run(steps, **options):
        model = boostr.add_lora(boostr.load(WEIGHTS / "tiny-llama", device="cuda"))
        return boostr.finetune(model, tiny.rows(9, 30), tmp_path, steps=steps, **options).losses

    first = run(2)
    assert run(4, resume=True)[:2] == first
    tuned = boostr.load(tmp_path, device="cuda", dtype="float32")
    before = boostr.generate(tuned, "A", max_new_tokens=9)
    assert boostr.generate(boostr.merge_lora(tuned), "A", max_new_tokens=9) == before


@pytest.mark.gpu
def test_a_step_under_autocast(model):
    model, inputs = card.copy_of(model), card.on_card(inputs_of("plain"))
    want = loss_and_gradients(model, inputs)
    with torch.autocast("cuda", torch.bfloat16):
        got = loss_and_gradients(model, inputs)
    assert (
        card.relative_error(*(torch.cat([t.flatten() for t in ts[1:]]) for ts in (got, want))) < 0.1
    )


@pytest.mark.parametrize(
    ("name", "quant"),
    [
        *((name, quant) for name in tiny.CONFIGS for quant in ("int4", "fp8")),
        *((name, None) for name in ("llama", "mamba2", "gemma3_text", "falcon_h1", "nemotron_h")),
        ("mixtral", "int4"),
    ],
)
def test_all_tensors_stay_on_the_models_device(name, quant):
    """On the meta device, meeting a CPU tensor is an error, as it is on a GPU."""
    if name in tiny.CONFIGS:
        model = boostr.load(WEIGHTS / f"tiny-{name}", device="meta", quant=quant)
    else:
        model = boostr.from_config(zoo.values(name), device="meta")
        model = boostr.quantize(model, quant) if quant else model
    boostr.add_lora(model)
    ids = torch.ones(2, 5, dtype=torch.int64, device="meta")
    with torch.no_grad():
        cache = model.new_cache(2, 9)
        model(ids, ids, cache=cache)
        assert model(ids[:, :1], cache=cache.fork()).logits.is_meta
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    model.train()(ids, position_ids=ids, labels=ids).loss.backward()
    torch.optim.AdamW(trained).step()
    held = [*model.parameters(), *model.buffers(), *(t for s in cache.layers for t in s.tensors())]
    assert all(tensor.is_meta for tensor in (*held, *(parameter.grad for parameter in trained)))
