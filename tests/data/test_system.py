"""A default system prompt, kept in the chat template."""

import pytest
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st

import boostr
import templates
import tiny
from boostr.data.template import ChatTemplate
from boostr.training.options import resolve
from boostr.training.system import system_prompt

USER = {"role": "user", "content": "Tide?"}
ROWS = [{"prompt": "Tide?", "completion": "High."}, {"prompt": "Wind?", "completion": "Low."}]
AWKWARD = 'Say "{{ x }}" {% raw %} #} it\'s\\n\r\n é😀 </s> <think> [INST] developer\\'


def system(text):
    return {"role": "system", "content": text}


def prompt_of(model, prompt="Tide?"):
    return boostr.generate(model, prompt, max_new_tokens=0).prompt_tokens


@pytest.mark.parametrize("name", templates.NAMES)
def test_the_default_acts_as_a_system_message_in_every_template(name):
    model = templates.model(name)
    plain = ChatTemplate(model.tokenizer, {})
    try:
        wanted = [plain.prompt_ids([system(text), USER]) for text in (AWKWARD, "Mine.")]
    except ValueError:
        with pytest.raises(ValueError, match="no place for a system message"):
            boostr.evaluate(model, ROWS, system="Be brief.")
        return
    with system_prompt(model, resolve({"system": AWKWARD})):
        template = ChatTemplate(model.tokenizer, {})
        assert [template.prompt_ids(c) for c in ([USER], [system("Mine."), USER])] == wanted
        assert template.dialect is plain.dialect


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.text(min_size=1) | st.text("'\"\\{}%#<[\n\r ", min_size=1))
@example(AWKWARD)
def test_transformers_renders_any_text_as_it_is(text):
    model = templates.model("tiny", tiny.TEMPLATE)
    wanted = model.tokenizer.apply_chat_template([system(text), USER], tokenize=False)
    with system_prompt(model, resolve({"system": "Replaced."})):
        with system_prompt(model, resolve({"system": text})):
            assert model.tokenizer.apply_chat_template([USER], tokenize=False) == wanted
        with system_prompt(model, resolve({"system": ""})):
            assert model.tokenizer.chat_template == tiny.TEMPLATE


@pytest.mark.filterwarnings("ignore:.*SentencePiece")
def test_training_uses_it_and_every_saved_form_keeps_it(tmp_path):
    boostr.save(tiny.talker(), tmp_path / "base")
    base = boostr.load(tmp_path / "base")
    wanted = prompt_of(base, [system(AWKWARD), USER])
    model = boostr.add_lora(boostr.load(tmp_path / "base"))
    loss = boostr.evaluate(base, [row | {"system": AWKWARD} for row in ROWS], accuracy=False).loss
    result = boostr.finetune(model, ROWS, tmp_path / "out", system=AWKWARD, precision="fp32")
    assert result.losses == pytest.approx([loss])
    boostr.save(model, tmp_path / "merged")
    boostr.save(model, tmp_path / "model.gguf")
    for name in "out", "merged", "model.gguf":
        assert prompt_of(boostr.load(tmp_path / name)) == wanted
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert theirs.apply_chat_template([USER], add_generation_prompt=True)["input_ids"] == wanted
    with boostr.Engine(base, adapters={"mine": tmp_path / "out"}) as engine:
        assert engine.generate("Tide?", adapter="mine", max_new_tokens=1).prompt_tokens == wanted
        assert engine.generate("Tide?", max_new_tokens=1).prompt_tokens == prompt_of(base)


def test_a_resumed_run_needs_the_same_prompt_and_a_refusal_changes_nothing(tmp_path):
    boostr.finetune(tiny.talker(), ROWS, tmp_path, system="One.", steps=1)
    model = tiny.talker()
    with pytest.raises(boostr.CheckpointError, match="system prompt was One"):
        boostr.finetune(model, ROWS, tmp_path, system="Two.", steps=2, resume=True)
    assert model.tokenizer.chat_template == tiny.TEMPLATE
    result = boostr.finetune(model, ROWS, tmp_path, system="One.", steps=2, resume=True)
    assert len(result.losses) == 2


@pytest.mark.parametrize(
    ("template", "options", "cause"),
    [
        (None, {}, "has none"),
        (tiny.TEMPLATE, {"chat": False}, "chat=False"),
        (tiny.TEMPLATE, {"template_args": {"chat_template": tiny.TEMPLATE}}, "template_args"),
        (tiny.TEMPLATE.replace("in messages", "in messages if m.role != 'system'"), {}, "no place"),
    ],
)
def test_a_prompt_that_the_model_would_not_see_is_refused(template, options, cause):
    with pytest.raises(ValueError, match=cause):
        boostr.finetune(tiny.talker(template=template), ROWS, None, system="Be brief.", **options)
