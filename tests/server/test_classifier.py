import boostr
import tiny
from serving import HELLO, serving


def test_a_tuned_classifier_is_served_with_its_system_prompt_and_labels():
    model, rows = tiny.talker(), [{"text": "Hi", "label": label} for label in ("ham", "spam")]
    boostr.finetune(model, rows, None, system="Sort it.")
    with serving(model) as served:
        chat = served.openai.chat.completions.create(model="tiny", messages=HELLO, temperature=1)
        assert chat.choices[0].message.content in ("ham", "spam")
        assert "[system]Sort it." in model.tokenizer.decode(served.prompts[-1])
        own = served.anthropic.messages.create(
            model="tiny", system="Mine.", messages=HELLO, max_tokens=20
        )
        assert own.content[0].text in ("ham", "spam") and own.stop_reason == "end_turn"
        assert "Sort it." not in model.tokenizer.decode(served.prompts[-1])
    prompt = "spam spam ham ham " * 4  # which n-gram speculation drafts from
    answers = {boostr.generate(model, prompt, speculate=way).text for way in (True, False)}
    assert len(answers) == 1 and answers < {"ham", "spam"}
