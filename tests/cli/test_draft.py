import json

import pytest

import boostr
import tiny

FLAGS = "--model", "model", "--max-new-tokens", 30, "--ignore-eos"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    boostr.save(tiny.talker(pieces=["ab"]), tmp_path / "model")
    boostr.save(tiny.talker("mamba2", pieces=["ab"]), tmp_path / "small")
    boostr.save(tiny.talker(pieces=["cd"]), tmp_path / "other")
    (tmp_path / "prompts.txt").write_text("a b\nc d\n")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("command", ["generate a", "generate --input prompts.txt", "chat"])
def test_the_answers_are_the_same_and_a_wrong_draft_model_is_refused(run, command):
    def answer(*flags):
        return run(*command.split(), *FLAGS, *flags, stdin=b"a b\nc d\n")

    code, want, _ = answer("--no-speculate")
    assert code == 0 and want
    assert answer("--speculate")[:2] == answer("--draft", "small")[:2] == (0, want)
    code, _, err = answer("--draft", "other")
    assert code == 1 and "another tokenizer" in err


def test_the_summary_counts_the_guesses(run):
    _, out, err = run("generate", "a", *FLAGS, "--speculate", "--json")
    assert len(json.loads(out)["tokens"]) == 30 and "guesses accepted" in err


def test_a_draft_model_cannot_go_with_no_speculation(run):
    code, _, err = run("generate", "a", *FLAGS, "--draft", "small", "--no-speculate")
    assert code == 1 and "--draft cannot be used with --no-speculate" in err
