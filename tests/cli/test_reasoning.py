"""The commands keep reasoning apart from the answer, and refuse images."""

import json

import pytest

from boostr.cli import flags
from chat_formats import HARMONY


@pytest.fixture(autouse=True)
def _thinking_model(monkeypatch):
    def options(given):
        return usual(given) | HARMONY.saying(HARMONY.thought)

    usual = flags.generation_options
    monkeypatch.setattr(flags, "generation_options", options)
    monkeypatch.setattr(flags, "load_model", lambda _: HARMONY.model())


@pytest.mark.parametrize("command", [["generate", "Tide?"], ["chat"]])
def test_reasoning_goes_to_standard_error(run, command):
    code, out, err = run(*command, stdin=b"Tide?\n")
    assert (code, out) == (0, "High.\n") and "Moon" in err.splitlines()


def test_a_chat_says_when_it_is_cut_off(run):
    _, out, err = run("chat", "--max-new-tokens", 12, stdin=b"Tide?\n")
    assert out == "\n" and "Mo\n(cut at the length limit" in err


def test_json_has_the_reasoning(run, tmp_path):
    one = json.loads(run("generate", "Tide?", "--json")[1])
    assert (one["text"], one["reasoning"]) == ("High.", "Moon")
    rows = [{"prompt": "Tide?"}, {"prompt": "What is it?", "image": "a.png"}]
    (path := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    code, out, _ = run("generate", "--input", path)
    answered, refused = map(json.loads, out.splitlines())
    assert answered == rows[0] | {"text": "High.", "reasoning": "Moon", "finish_reason": "stop"}
    assert code == 1 and "'image' holds an image; boostr runs only" in refused["error"]
