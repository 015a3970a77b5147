"""Each feature gives on a card what it gives on the CPU. Their own tests all run on the CPU."""

import copy
import json
import sys
import warnings

import pytest
import torch

import boostr
import card
import tiny
import zoo
from boostr import ops
from card import DEVICE

pytestmark = pytest.mark.gpu
PROMPTS = ["To be, or not", "To be, or else", "A"]
SHORT = dict(max_new_tokens=8, ignore_eos=True, logprobs=True)
TEXTS = [{"text": prompt * 3} for prompt in (*PROMPTS, "Whether 'tis nobler")]


def assert_alike(feature, model=None, tolerance=1e-3):
    """`feature` maps a model to numbers, in any lists. The last card is used, to be no default."""
    model, found = (tiny.talker() if model is None else model).eval(), []
    last = torch.device("cuda", torch.cuda.device_count() - 1)
    for device, backend in (last, "cuda"), ("cpu", "reference"):
        torch.manual_seed(0)
        with ops.use_backend(backend):
            found.append(feature(copy.deepcopy(model).to(device)))
    torch.testing.assert_close(*found, atol=tolerance, rtol=tolerance, check_device=False)


def scored(answers):
    return [(done.tokens, done.logprobs) for done in answers]


def with_adapter(model, **options):
    return tiny.randomise_adapter(boostr.add_lora(model, rank=4, **options))


@pytest.mark.parametrize(
    "options",
    [
        dict(temperature=0.8, top_k=20, top_p=0.9, min_p=0.01, seed=1, repetition_penalty=1.3),
        dict(logit_bias={70: 5}, presence_penalty=1, frequency_penalty=1, top_logprobs=3),
        dict(logits_processor=lambda ids, scores: scores.scatter(1, ids, -torch.inf)),
        dict(prompt_logprobs=True),
        dict(speculate=True, logit_bias={70: 50}),
        dict(regex=r"\d{4}", temperature=1, seed=1, ignore_eos=False),
        dict(choices=["Yes", "No"], ignore_eos=False),
        dict(json_schema={"type": "boolean"}, ignore_eos=False),
    ],
    ids=lambda options: next(iter(options)),
)
@pytest.mark.parametrize("family", ["llama", "mamba2"])
def test_options_of_generation(family, options):
    def answers(model):
        model.generation_config["suppress_tokens"] = [5]
        alone = boostr.generate(model, PROMPTS[0], **SHORT | options)
        return scored([alone, *boostr.generate_batch(model, PROMPTS, **SHORT | options)])

    if "ignore_eos" in options:  # the constraints
        for library in "llguidance", "jsonschema":
            pytest.importorskip(library)
    assert_alike(answers, tiny.talker(family))


@pytest.mark.parametrize("family", ["llama", "mamba2"])
def test_conversations_scores_and_perplexity(family):
    def results(model):
        cache = model.new_cache(1, 200)
        turns = [boostr.generate(model, prompt, cache=cache, **SHORT) for prompt in PROMPTS]
        scores = boostr.score(model, PROMPTS[0], ["Yes", "Yes, or no", "No"])
        fit = boostr.perplexity(model, TEXTS[0]["text"], window=16), boostr.evaluate(model, TEXTS)
        return scored(turns), scores, fit[0], fit[1].loss

    assert_alike(results, tiny.talker(family))


@pytest.mark.parametrize("family", ["llama", "mamba2"])
def test_an_engine_with_prefixes_and_an_adapter(family, tmp_path):
    def results(model):
        with boostr.Engine(model, max_rows=4, adapters={"one": tmp_path}) as engine:
            asked = [(prompt * 9, name) for prompt in PROMPTS for name in (None, "one")] * 2
            handles = [engine.submit(prompt, adapter=name, **SHORT) for prompt, name in asked]
            answers = [handle.results()[0] for handle in handles]
            return scored(answers), engine.score(PROMPTS[0] * 9, ["Yes", "No"], adapter="one")

    boostr.save_adapter(with_adapter(tiny.talker(family)), tmp_path)
    assert_alike(results, tiny.talker(family))


def test_a_server_answers_from_graphs_and_survives_a_bad_id():
    serving = pytest.importorskip("serving", reason="needs the server's libraries and clients")

    def results(model):
        body = {"prompt": PROMPTS[0], "max_tokens": 8, "temperature": 0, "logprobs": 1}
        with serving.serving(model) as served:
            assert served.ask("/v1/completions", body | {"prompt": [1, 999]})[0] == 400
            [choice] = served.ask("/v1/completions", body)[1]["choices"]
            replay = served.service.engine._worker._runner.cache.replay
            assert replay.steps or model.device.type == "cpu"
        return choice["logprobs"]["token_logprobs"]

    assert_alike(results)


@pytest.mark.parametrize("name", ["mistral", "mamba2", "qwen3_5_text", "deepseek_v3", "lfm2"])
@torch.no_grad()
def test_operations_on_a_cache(name):
    def results(model):
        ids, cache = tiny.ids(2, 12).to(model.device), model.new_cache(2, 20)
        model(ids, torch.arange(12) >= torch.tensor([[0], [4]]), cache=cache)
        cache.mark(0)
        snapshot = cache.snapshot(1)
        model(ids[:, :1], cache=cache)
        cache.trim(0, 12)
        cache.restore(snapshot, 1)
        cache.reorder_rows([1, 0])
        out = model(ids[:, :2], cache=cache.select([1, 1]), output_attentions=name != "mamba2")
        return out.logits, out.attentions or [], cache.known_ids(0)

    assert_alike(results, zoo.model(name))


ROWS = {
    "padded": (TEXTS, dict(packing=False, grad_accum=2, batch_size=2, recompute=True)),
    "held out": (TEXTS, dict(eval_data=TEXTS[:2], eval_every=1, keep_best=True)),
    "labels": ([{"text": p, "label": "ab"[n % 2]} for n, p in enumerate(PROMPTS)], {}),
    "preferences": ([{"prompt": p, "chosen": "Yes", "rejected": "No!"} for p in PROMPTS], {}),
}


@pytest.mark.parametrize("adapter", [False, True])
@pytest.mark.parametrize("kind", ROWS)
def test_kinds_of_training(kind, adapter, tmp_path):
    def results(model):
        (rows, options), out = ROWS[kind], tmp_path / model.device.type
        losses = boostr.finetune(model, rows, out, steps=3, precision="fp32", **options).losses
        return losses, boostr.evaluate(model, rows).loss

    assert_alike(results, with_adapter(tiny.talker()) if adapter else None, 5e-3)


@pytest.mark.parametrize("quant", [None, "int4"])
def test_adapters_on_experts_train_and_merge(quant):
    def results(model):
        options = dict(steps=2, precision="fp32", int8_gradients=False)
        losses = boostr.finetune(model, tiny.rows(9, 30), None, **options).losses
        return losses, boostr.merge_lora(model)(tiny.ids(1, 5).to(model.device)).logits.detach()

    model = boostr.quantize(zoo.model("mixtral"), quant) if quant else zoo.model("mixtral")
    assert_alike(results, with_adapter(model, experts=True), 1e-2)


@pytest.mark.parametrize("quant", [None, "int8"])
def test_new_tokens_and_dropout_train_and_are_saved(quant, tmp_path):
    boostr.save(tiny.talker(), tmp_path / "base")
    model = boostr.load(tmp_path / "base", device=DEVICE, dtype="float32", quant=quant)
    boostr.add_tokens(model, ["<refund>"])
    rows = [{"prompt": "A", "completion": "<refund>"}]
    boostr.add_lora(model, dropout=0.1)
    losses = boostr.finetune(model, rows, tmp_path / "out", steps=6, lr=1e-2).losses
    opened = boostr.load(tmp_path / "out", device=DEVICE, dtype="float32")
    got, want = (boostr.score(one.eval(), "A", ["<refund>"]) for one in (opened, model))
    assert losses[-1] < losses[0] and got == pytest.approx(want, abs=1e-3)


@pytest.mark.parametrize("calibration", [None, [row["text"] for row in TEXTS]], ids=bool)
@pytest.mark.parametrize(
    ("quant", "file"), [("int4", "out"), ("fp8", "out"), ("int8", "a.gguf"), ("Q4_K_M", "a.gguf")]
)
@torch.no_grad()
def test_a_model_is_quantised_saved_and_opened(quant, file, calibration, tmp_path):
    if calibration and quant == "fp8":
        pytest.skip("fp8 is only rounded")
    model = tiny.talker(hidden_size=256, intermediate_size=256, num_hidden_layers=1).to(DEVICE)
    ids = tiny.ids(1, 9)
    floats = model(ids.to(DEVICE)).logits
    want = boostr.quantize(model, quant, calibration=calibration)(ids.to(DEVICE)).logits
    assert card.relative_error(want, floats) < 0.5
    boostr.save(model, tmp_path / file)
    for device, backend in (DEVICE, "cuda"), ("cpu", "reference"):
        with ops.use_backend(backend):
            opened = boostr.load(tmp_path / file, device=device, dtype="float32")
            assert card.relative_error(opened(ids.to(device)).logits, want) < 1e-2


@pytest.mark.parametrize("options", [{}, dict(num_beams=2)], ids=bool)
def test_transformers_generates_through_the_wrapper(options):
    def results(model):
        ids = tiny.ids(2, 5)[[0, 0, 1]].to(model.device)
        settings = dict(max_new_tokens=6, pad_token_id=0, eos_token_id=None, **options)
        return boostr.as_transformers(model).generate(ids, **settings)

    assert_alike(results)


def test_rollouts_are_sampled_on_the_card():
    wrapper, ids = boostr.as_transformers(card.copy_of(tiny.talker())), tiny.ids(1, 5).to(DEVICE)
    settings = dict(max_new_tokens=6, pad_token_id=0, eos_token_id=None, top_k=1)
    got = wrapper.generate(ids.repeat(4, 1), do_sample=True, **settings)
    assert torch.equal(got, wrapper.generate(ids, do_sample=False, **settings).repeat(4, 1))


@pytest.mark.parametrize("family", ["llama", "mamba2"])
def test_the_library_passes_its_own_check(family):
    boostr.check(card.copy_of(tiny.model(family)))


@pytest.mark.parametrize(
    "command",
    [
        "quantize --model {model} --quant int4 --output {out} --calibration {data}",
        "generate ROMEO: --model {model} --max-new-tokens 5",
        "finetune --model {model} --data {data} --output {out} --steps 2",
        "eval --model {model} --data {data}",
    ],
    ids=lambda command: command.split()[0],
)
def test_a_command_runs_on_the_card(command, tmp_path, monkeypatch):
    from boostr import cli

    (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, TEXTS)))
    paths = dict(model=tiny.ROOT / "weights/tiny-llama", data=data, out=tmp_path / "out")
    words = [word.format(**paths) for word in command.split()]
    monkeypatch.setattr(sys, "argv", ["boostr", *words])
    with warnings.catch_warnings(), ops.trace() as calls, pytest.raises(SystemExit) as ended:
        cli.main()
    assert not ended.value.code and "cuda" in {backend for _, backend in calls}
