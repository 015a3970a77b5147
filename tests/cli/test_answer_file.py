import json
import re
from pathlib import Path

import jsonschema
import pytest

import boostr
import tiny
from boostr.cli import resumable_output

VERSE = tiny.ROOT / "weights/tiny-llama"
COMMAND = "generate", "--model", VERSE, "--device", "cpu", "--max-new-tokens", 6
FILES = "--input", "in.jsonl", "--output", "out.jsonl"
SAMPLING = "--temperature", 1.5, "--seed", 3, "--batch-size", 2
OUT = Path("out.jsonl")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def answer():
    model = boostr.load(VERSE)
    return lambda prompt, **options: boostr.generate(model, prompt, max_new_tokens=6, **options)


def write(*rows):
    Path("in.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def written():
    return [json.loads(line) for line in OUT.read_text("utf-8").splitlines()]


def test_rows_keep_their_order_and_their_fields(run, answer):
    rows = [
        {"id": 7, "prompt": "ROMEO:", "source": "unused", "more": {"a": [1.5, None]}},
        {"question": "Who?", "context": "A hall.", "answer": "日\u2028\x9b\ud800"},
        {"text": "JULIET:", "input_text": 1, "error": "mine"},
        "KING:",
        [70, 71],
    ]
    write(*rows)
    assert run(*COMMAND, *FILES, *SAMPLING, "--logprobs")[:2] == (0, "")
    rows[2:] = [
        {"input_input_text": "JULIET:", "input_text": 1, "input_error": "mine"},
        *({"prompt": row} for row in rows[3:]),
    ]
    prompts = "ROMEO:", "Who?\n\nA hall.", "JULIET:", "KING:", [70, 71]
    for number, (got, row, prompt) in enumerate(zip(written(), rows, prompts, strict=True)):
        want = answer(prompt, temperature=1.5, seed=3 + number, logprobs=True)
        logprobs = pytest.approx(want.logprobs, abs=0.05)  # the weights are bf16
        assert got == dict(
            row, text=want.text, finish_reason="length", tokens=want.tokens, logprobs=logprobs
        )


def test_a_row_that_cannot_run_gets_an_error_and_the_rest_go_on(run, answer):
    write({"prompt": "a"}, {"prompt": "x" * 9999}, {"id": 2}, {"input_ids": [9999]}, {"prompt": ""})
    with Path("in.jsonl").open("a") as file:
        file.write('{"prompt": "cut\n\n[{"role": "user", "content": "a"}]\n{"prompt": "b"}')
    causes = (
        None,
        "9999 tokens",
        "line 3.*prompt",
        "id 9999",
        "empty",
        "line 6.*JSON",
        "template",
        None,
    )
    for _ in range(2):  # the second run has nothing to do, and says the same
        code, _, err = run(*COMMAND, *FILES)
        assert code == 1 and "6 of 8 prompts failed" in err and "line 2" in err
        Path("in.jsonl").write_text(Path("in.jsonl").read_text().replace('"cut\n', '"mended"}\n'))
    for row, cause in zip(written(), causes, strict=True):
        if cause:
            assert (row["text"], row["finish_reason"]) == (None, "error")
            assert re.search(cause, row["error"])
        else:
            assert row == dict(
                prompt=row["prompt"], text=answer(row["prompt"]).text, finish_reason="length"
            )


def test_a_run_that_is_cut_anywhere_resumes_to_the_same_file(run, monkeypatch):
    write(*({"prompt": f"é{n}"} for n in range(7)))
    assert run(*COMMAND, *FILES, *SAMPLING)[0] == 0
    whole = OUT.read_bytes()
    first = whole.index(b"\n") + 1
    for cut in 0, 1, 13, first - 1, first, first + 30, len(whole) - 1, len(whole):
        OUT.write_bytes(whole[:cut])
        assert run(*COMMAND, *FILES, *SAMPLING)[0] == 0
        assert OUT.read_bytes() == whole

    def add(self, row, answer, add=resumable_output.AnswerWriter.add):
        assert len(written()) == self.count  # each row is on disk before the next
        if self.count == 3:
            raise KeyboardInterrupt
        add(self, row, answer)

    with monkeypatch.context() as patch:
        patch.setattr(resumable_output.AnswerWriter, "add", add)
        assert run(*COMMAND, *FILES, *SAMPLING, "--overwrite")[0] == 130
    code, _, err = run(*COMMAND, *FILES, *SAMPLING)
    assert (code, OUT.read_bytes()) == (0, whole)
    assert "has 3 answers" in err and "4 prompts" in err


def test_an_output_that_is_something_else_is_left_alone(run):
    def assert_refused(cause, *arguments):
        before = OUT.read_bytes()
        code, _, err = run(*COMMAND, *arguments)
        assert (code, OUT.read_bytes()) == (1, before) and cause in err

    write("a", "b")
    for other in b"my notes", b"my notes\n", b'{"prompt": "a", "text": "mine"}\n':
        OUT.write_bytes(other)
        assert_refused("--overwrite", *FILES)
    assert run(*COMMAND, *FILES, "--overwrite")[0] == 0
    assert_refused("--top-k as None", *FILES, "--top-k", 2)
    assert_refused("top_p must be", *FILES, "--overwrite", "--top-p", 2)
    assert_refused("is the input", "--input", OUT, "--output", OUT, "--overwrite")
    with resumable_output.opened(OUT, Path("in.jsonl")):
        assert_refused("another process", *FILES)
    write({"prompt": "a"})
    assert_refused("needs a prompt in one of ask", *FILES, "--overwrite", "--prompt-column", "ask")
    write("a")
    assert_refused("any row of the input", *FILES)
    write("a", "c")
    assert_refused("line 2 of the input", *FILES)
    write()
    assert_refused("no prompts", *FILES, "--overwrite")
    Path("in.jsonl").write_bytes(b'"a"\n"\xff"\n')
    assert_refused("line 2: this is not UTF-8", *FILES, "--overwrite")


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("in.txt", "a, b\r\n\r\nc", ()),
        ("in.csv", '\ufeffid;Prompt\n1;"a, b"\n2;c\n', ()),
        ("in.json", '[{"ask": "a, b", "prompt": "x"},\n {"ask": "c"}]', ("--prompt-column", "ask")),
    ],
)
def test_other_kinds_of_file_go_to_standard_output(run, answer, name, content, flags):
    Path(name).write_bytes(content.encode())
    code, out, _ = run(*COMMAND, "--input", name, *flags)
    assert code == 0
    assert [json.loads(line)["text"] for line in out.splitlines()] == [
        answer(p).text for p in ("a, b", "c")
    ]


def test_a_lone_row_of_ids_is_one_prompt(run, answer):
    write([70, 71, 72])
    assert run(*COMMAND, *FILES)[0] == 0
    assert [row["text"] for row in written()] == [answer([70, 71, 72]).text]


def test_a_rows_system_message_history_and_tools_reach_the_template(run):
    model = tiny.talker(template="{{ tools | tojson if tools }}" + tiny.TEMPLATE)
    boostr.save(model, "talker")
    tools = [{"name": "f"}]
    write(
        {"prompt": "q", "system": "s"},
        {"prompt": "q", "history": [["a", "b"]], "tools": tools},
        {"conversations": [{"from": "human", "value": "q"}]},
    )
    assert run(*COMMAND, *FILES, "--model", "talker", "--logprobs")[0] == 0
    earlier = [("system", "s")], [("user", "a"), ("assistant", "b")], []
    for row, turns in zip(written(), earlier, strict=True):
        messages = [{"role": role, "content": text} for role, text in (*turns, ("user", "q"))]
        options = dict(max_new_tokens=6, logprobs=True, template_args={"tools": row.get("tools")})
        want = boostr.generate(model, messages, **options)
        assert row["logprobs"] == pytest.approx(want.logprobs, abs=1e-4)


def test_a_schema_holds_one_answer_and_a_file_of_them(run):
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 2}
    Path("schema.json").write_text(json.dumps(schema), "utf-16")
    command = *COMMAND, "--json-schema", "schema.json", "--max-new-tokens", 20
    write("a", "b")
    assert run(*command, *FILES)[0] == 0
    for text in run(*command, "a")[1], *(row["text"] for row in written()):
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize("arguments", [(), ("a", "--input", "b"), ("a", "--output", "b")])
def test_a_prompt_and_the_flags_for_a_file_do_not_mix(run, arguments):
    code, _, err = run(*COMMAND, *arguments)
    assert code == 2 and "input" in err


def test_answers_from_two_models_never_share_a_file(run):
    boostr.save(model := boostr.load(VERSE), "model")
    write("a", "b")
    assert run(*COMMAND, *FILES, "--model", "model")[0] == 0
    write("a", "b", "c")
    model.norm.weight.data[3] += 1
    boostr.save(model, "model")
    code, _, err = run(*COMMAND, *FILES, "--model", "model")
    assert (code, len(written())) == (1, 2) and "the model has changed" in err
