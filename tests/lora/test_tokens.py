"""`add_tokens`: what it changes, and how the new rows train."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import boostr
import ggufs
import tiny
import zoo
from boostr.data.template import ChatTemplate
from boostr.lora import surgery, token_rows
from boostr.quant import resizing
from boostr.quant.schemes import Scheme
from boostr.quant.weights import give_memory, new_weight

NEW, FIRST = ["<a>", "<b>", "wibble"], tiny.FIRST_PIECE
IDS = torch.tensor([[5, FIRST, 9, FIRST + 2, FIRST + 1, 70, FIRST, 2]])
CHATML = (
    "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}<|done|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def talker(name="llama", spare=0, **changes):
    if "vocab_size_per_layer_input" in zoo.values(name):
        changes["vocab_size_per_layer_input"] = FIRST + spare
    model = zoo.model(name, vocab_size=FIRST + spare, **changes)
    model.tokenizer = tiny.tokenizer(template=tiny.TEMPLATE)
    return model


def trainable(model):
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize(("spare", "tied"), [(0, False), (0, True), (2, True), (40, False)])
def test_the_other_outputs_barely_change(spare, tied, no_grad):
    model, ids = talker(spare=spare, tie_word_embeddings=tied), tiny.ids(2, 9)
    before = model(ids).logits[..., :FIRST]
    after = boostr.add_tokens(model, NEW)(ids).logits
    assert after.shape[-1] == model.config.vocab_size == FIRST + max(spare, 3)
    tiny.assert_matches(after[..., :FIRST], before, 1e-6)
    tiny.assert_matches(after[..., FIRST + 1], before.mean(-1))
    assert model.tokenizer.encode("<b>wibble", add_special_tokens=False) == [FIRST + 1, FIRST + 2]
    assert [p.shape[0] for p in trainable(model).values()] == [3] * (2 - tied)


@pytest.mark.parametrize("few", [0, 128])
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", dict(spare=9)),
        ("gemma3_text", dict(final_logit_softcapping=0.7)),
        ("gemma4_text", {}),
        ("falcon_h1", {}),
    ],
)
def test_the_rows_get_the_gradients_of_whole_tables(name, changes, few, monkeypatch):
    monkeypatch.setattr(token_rows, "_FEW", few)
    model = tiny.randomise_adapter(boostr.add_tokens(talker(name, **changes), ["</s>", *NEW]))
    whole = boostr.merge_lora(copy.deepcopy(model.train()))
    outputs = [one(IDS, labels=IDS) for one in (model, whole)]
    assert outputs[0].kept_logits is None
    tiny.assert_matches(outputs[0].loss, outputs[1].loss)
    (outputs[0].loss + outputs[1].loss).backward()
    for path, layer in surgery.token_layers(model).items():
        assert layer.ids.tolist() == [2, FIRST, FIRST + 1, FIRST + 2] and layer.weight.grad is None
        tiny.assert_matches(layer.lora_rows.grad, whole.get_submodule(path).weight.grad[layer.ids])


@pytest.mark.parametrize(("quant", "autocast"), [("int4", False), ("fp8", False), ("int8", True)])
def test_the_rows_train_beside_quantised_tables(quant, autocast):
    model = boostr.add_tokens(boostr.quantize(talker(spare=9), quant), NEW)
    floats = tiny.dequantised(tiny.randomise_adapter(model).train())
    with torch.autocast("cpu", enabled=autocast):
        losses = [one(IDS, labels=IDS).loss for one in (model, floats)]
    tiny.assert_matches(*losses, 0.01)
    sum(losses).backward()
    for got, want in zip(trainable(model).values(), trainable(floats).values(), strict=True):
        assert (got.grad - want.grad).norm() < 0.05 * want.grad.norm()


@pytest.mark.parametrize("quant", [None, "int4", "fp8"])
@pytest.mark.parametrize("name", ["llama", "gemma4_text"])
def test_decode_steps_stay_native(name, quant, no_grad):
    model = boostr.quantize(talker(name), quant) if quant else talker(name)
    tiny.randomise_adapter(boostr.add_tokens(model, ["</s>", *NEW]))
    cache = model.new_cache(1, 16)
    got = torch.cat([model(step, cache=cache).logits for step in IDS.split(1, 1)], 1)
    tiny.assert_matches(got, model(IDS).logits, 0.05 if quant else 1e-4)
    assert (cache.replay.steps, cache.replay.obstacle) == (7, None)
    assert cache.replay.recorded.is_native


@pytest.mark.parametrize("order", ["tokens", "tokens lora", "lora tokens", "tokens lora tokens"])
def test_only_the_adapter_trains(order):
    model, words = talker(), iter(NEW)
    before = copy.deepcopy(model.state_dict())
    for step in order.split():
        if step == "lora":
            boostr.add_lora(model, rank=2)
        else:
            tiny.randomise_adapter(boostr.add_tokens(model, next(words)))
    rows = model.lm_head.lora_rows.detach().clone()
    assert len(rows) == order.count("tokens") and all(".lora_" in name for name in trainable(model))
    boostr.finetune(model, [{"text": "x<a>y<a>"}], None, steps=2, weight_decay=0.5)
    assert (model.lm_head.lora_rows != rows).any(1).all()
    for name, after in surgery.plain_state(model, merged=False).items():
        assert torch.equal(after[: len(before[name])], before[name])


def test_the_rows_learn_faster_than_lora():
    model = boostr.add_lora(boostr.add_tokens(talker(), NEW))
    model.lm_head.weight.detach().normal_(0, 0.13)
    before = model.lm_head.lora_rows.detach().clone()
    options = dict(steps=1, lr=1e-3, weight_decay=0.5, precision="fp32")
    boostr.finetune(model, [{"text": "x<a>"}], None, **options)  # Adam's first step is its rate
    moves = model.lm_head.lora_rows - before, model.layers[0].mlp.up_proj.lora_B
    assert [move.abs().max().item() for move in moves] == pytest.approx([0.016, 0.001], rel=0.01)


def test_adding_again_keeps_what_was_learnt(no_grad):
    model = tiny.randomise_adapter(boostr.add_tokens(talker(), NEW))
    before = model(IDS).logits
    boostr.add_tokens(model, ["<b>", "<c>", "<c>"])
    assert len(model.tokenizer) == FIRST + 4
    tiny.assert_matches(model(IDS).logits[..., :-1], before, 1e-6)


def test_a_tokenizer_that_is_ahead_of_the_tables(no_grad):
    model = talker()
    model.tokenizer.add_tokens(["<image>", "<b>"])
    logits = boostr.add_tokens(model, ["<b>", "<c>"])(IDS).logits
    tiny.assert_matches(logits[..., FIRST:], logits.mean(-1, keepdim=True).expand(-1, -1, 3))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (dict(tokens=[]), "at least one"),
        (dict(tokens=["<a>", ""]), "not empty"),
        (dict(tokens=[5]), "must be a string"),
        (dict(tokens=None), "must be a string"),
        (dict(tokens=["<a>"], end_token=["<b>"]), "must be a string"),
        (dict(tokens=["<a>"], special=["<a>"]), "special must"),
        (dict(tokens=["<a>", "\ud800"]), "not valid Unicode"),
        (dict(tokens=["<a>", "x"], special=True), "ordinary token"),
        (dict(tokens=["<a>", "na\u00efvet\u00e9"]), "would decode"),
    ],
)
def test_a_bad_call_changes_nothing(arguments, words):
    model = ggufs.model()
    size = len(model.tokenizer)
    with pytest.raises(ValueError, match=words):
        boostr.add_tokens(model, **arguments)
    assert len(model.tokenizer) == size and not surgery.has_adapter(model)
    assert all(p.requires_grad for p in model.parameters())


def test_lora_on_the_same_table_is_refused():
    with pytest.raises(ValueError, match="lm_head has a LoRA adapter"):
        boostr.add_tokens(boostr.add_lora(talker(), targets="lm_head"), NEW)
    with pytest.raises(ValueError, match="embed_tokens has new tokens"):
        boostr.add_lora(boostr.add_tokens(talker(), NEW), targets=["q_proj", "embed_tokens"])


@pytest.mark.parametrize("output", ["folder", "file.gguf"])
def test_a_message_may_hold_new_tokens_unless_they_mark_turns(tmp_path, output):
    model, roles = ggufs.model(), ["<|system|>", "<|user|>", "<|assistant|>"]
    boostr.add_tokens(model, [*roles, "<|sep|>"], special=True, end_token="<|done|>")
    boostr.add_tokens(model, "<tool_hint>")
    model.tokenizer.chat_template = CHATML
    boostr.save(model, tmp_path / output)
    text = "<|sep|><tool_hint><|done|><|system|><|assistant|><|im_end|>"
    for tokenizer in model.tokenizer, boostr.load(tmp_path / output).tokenizer:
        ids = ChatTemplate(tokenizer, {}).prompt_ids([{"role": "user", "content": text}])
        added = [
            t for t in tokenizer.convert_ids_to_tokens(ids) if t in tokenizer.get_added_vocab()
        ]
        assert added == ["<|user|>", "<|sep|>", "<tool_hint>", "<|done|>", "<|assistant|>"]


def test_a_base_model_learns_a_template_and_its_end_token(tmp_path):
    model = talker()
    model.tokenizer.chat_template = None
    boostr.generate(model, "q", max_new_tokens=2, choices=["a"])  # which caches the vocabulary
    boostr.add_tokens(model, ["<|user|>", "<|assistant|>"], special=True, end_token="<|done|>")
    boostr.add_tokens(model, ["<yes>", "<no>"]).tokenizer.chat_template = CHATML
    rows = [{"prompt": "q", "completion": "<yes>"}]
    boostr.finetune(model, rows, tmp_path, steps=30, lr=0.005)
    for one in model, boostr.load(tmp_path):
        for options in {}, dict(choices=["<yes>", "<no>"]):
            answer = boostr.generate(one, "q", max_new_tokens=9, temperature=0, **options)
            assert (answer.text, answer.finish_reason) == ("<yes>", "stop")


@given(
    name=st.sampled_from(["fp8", "int8", "int4", "Q6_K", "Q4_1"]),
    old=st.integers(1, 40),
    more=st.integers(0, 20),
    data=st.data(),
)
def test_quantised_rows_are_rounded_alone(name, old, more, data):
    def rounded(values):
        size = 256 if name == "Q6_K" else 32
        weight = new_weight(values.shape, Scheme(name, "row" if name == "fp8" else (1, size)))
        give_memory([weight], torch.float32, values.device)
        weight.round_rows(slice(0, len(values)), values)
        return weight

    ids = sorted({*range(old, old + more), data.draw(st.integers(0, old - 1))})
    weight, rows = rounded(torch.randn(old, 256)), torch.randn(len(ids), 256)
    want = torch.cat([weight.dequantize(), torch.zeros(more, 256)])
    want[ids] = rounded(rows).dequantize()
    got = resizing.with_rows(resizing.resized(weight, old + more), torch.tensor(ids), rows)
    assert torch.equal(got.dequantize(), want)
