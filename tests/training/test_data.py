import csv
import io
import json
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import boostr
import tiny
from boostr.data import encoding
from boostr.training.data import Examples
from boostr.training.options import resolve

PAIRS = [("Why, then?", 'She said "no";\nthen left.'), ("日本語\u2028x", "Yes"), ("2 + 2", "4")]
ROWS = [{"prompt": asked, "completion": answer} for asked, answer in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
USER, ANSWER = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}


@pytest.fixture(scope="module")
def talker():
    return tiny.talker()


def read(model, data, **options):
    return Examples(model, data, resolve(options)).all()


def shown(model, data, **options):
    """Each example's text, and that of its labelled tokens."""
    decode = model.tokenizer.decode
    return [(decode(e.ids), decode(e.ids[e.labels >= 0])) for e in read(model, data, **options)]


def table(delimiter=",", header=("prompt", "completion"), pairs=PAIRS):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *pairs])
    return text.getvalue()


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [USER, ANSWER]},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}, ANSWER]},
        {"prompt": "Hi", "completion": "Yo", "messages": None},
        {"prompt": [USER], "completion": [ANSWER]},
        {" Question": "Hi", "ANSWER": "Yo", "id": 7},
        {"instruction": "Hi", "input": "", "output": "Yo", "text": "### Task: Hi ### Reply: Yo"},
    ],
)
def test_each_form_of_row_is_recognised(talker, row):
    assert shown(talker, [row]) == [("<s> [user]Hi</s> [assistant]Yo</s>", "Yo</s>")]


def test_other_columns_can_be_named(talker):
    row = {"a": "Hi", "answer": "Yo", "log": [USER, ANSWER]}
    want = shown(talker, [[USER, ANSWER]])
    assert (
        shown(talker, [row], prompt_column="A")
        == want
        == shown(talker, [row], messages_column="log")
    )
    assert shown(talker, [row], text_column="a") == [("<s> Hi</s>",) * 2]


def test_an_input_follows_its_instruction(talker):
    [(text, _)] = shown(talker, [dict(instruction="Add", input="1 2", output=3, system="Be brief")])
    assert text == "<s> [system]Be brief</s> [user]Add\n\n1 2</s> [assistant]3</s>"


@pytest.mark.parametrize("chat", [None, False])
@given(st.text(min_size=1).filter(str.strip), st.text(min_size=1).filter(str.strip))
def test_the_prompt_is_generations_and_the_answer_ends_once(talker, chat, asked, answer):
    [example] = read(
        talker, [{"prompt": asked + "</s>" * (chat is None), "completion": answer}], chat=chat
    )
    prompt = boostr.generate(talker, asked + "</s>" * (chat is None), chat=chat, max_new_tokens=0)
    assert example.ids[example.labels < 0].tolist() == prompt.prompt_tokens
    learnt = example.ids[len(prompt.prompt_tokens) :].tolist()
    assert (learnt.count(2), learnt[-1], example.ids.tolist().count(1)) == (1, 2, 1)


def test_every_answer_of_a_conversation_is_learnt(talker):
    later = {"role": "assistant", "content": "Bye"}
    [(_, learnt)] = shown(talker, [[USER, ANSWER, USER, later, USER]])
    assert learnt == "Yo</s>Bye</s>"
    [(_, learnt)] = shown(talker, [[USER, ANSWER | {"weight": 0}, USER, later]])
    assert learnt == "Bye</s>"


def test_a_template_that_rewrites_earlier_turns_gives_an_example_for_each():
    content = "{{ m.content if loop.last or m.role == 'user' else '...' }}"
    model = tiny.talker(template=tiny.TEMPLATE.replace("{{ m.content }}", content))
    first, second = shown(model, [[USER, ANSWER, USER, ANSWER]])
    assert first[1] == second[1] == "Yo</s>" and "[assistant]...</s>" in second[0]


def test_an_answer_follows_the_opening_that_generation_gives_it(talker):
    [(text, learnt)] = shown(talker, [[USER, ANSWER]], template_args={"opening": "Well:"})
    assert text.endswith("[assistant]Well:Yo</s>") and learnt == "Yo</s>"


def test_a_template_without_an_end_token_gets_one():
    model = tiny.talker(template=tiny.TEMPLATE.replace("{{ eos_token }}", ""))
    assert shown(model, [[USER, ANSWER]])[0][1] == "Yo</s>"


@given(st.text("ab \n", min_size=1, max_size=200).filter(str.strip), st.integers(2, 40))
def test_long_text_is_chunked_and_every_token_learnt_once(talker, monkeypatch, text, limit):
    monkeypatch.setattr(encoding, "_PIECE", 10)
    monkeypatch.setattr(encoding, "_MARGIN", 4)
    chunks = read(talker, [{"text": text}], max_length=limit)
    learnt = [token for chunk in chunks for token in chunk.labels[1:].tolist()]
    assert [1, *learnt] == [*talker.tokenizer.encode(text), 2]
    assert max(len(chunk.ids) for chunk in chunks) <= limit


def test_ids_are_used_as_they_are_and_need_no_tokenizer():
    row = {"input_ids": [0, 5, 6, 7], "labels": [0, 5, -100, 7], "attention_mask": [0, 1, 1, 1]}
    [example] = read(tiny.model("llama"), [row])
    assert (example.ids.tolist(), example.labels.tolist()) == ([5, 6, 7], [5, -100, 7])


def test_labels_take_a_bit_each_unless_they_differ_from_the_ids():
    ids = [5, 6] * 256
    for labels, most in ([-100, 6] * 256, 1000), ([-100, 7] * 256, 5000):
        [example] = read(tiny.model("llama"), [dict(input_ids=ids, labels=labels)])
        assert example.labels.tolist() == labels and example.labels.dtype == np.int32
        assert len(pickle.dumps(example)) < example.ids.nbytes + most


def test_rows_that_the_limit_cuts_are_counted(talker):
    rows = [{"prompt": "a" * n, "completion": "b" * m} for n, m in [(1, 1), (40, 1), (1, 40)]]
    with pytest.warns(
        UserWarning, match="max_length=16, 1 of 3 rows cut short and 1 of 3 rows dropped"
    ):
        assert [len(e.ids) for e in read(talker, rows, max_length=16, chat=False)] == [5, 16]
    with pytest.raises(boostr.DataError, match="max_length=16 leaves no answer"):
        read(talker, rows[1:2], max_length=16)


FILES = {
    "a.jsonl": JSONL,
    "blank.jsonl": "\n" + JSONL.replace("}\n", "}\n \n").rstrip(),
    "lines.json": JSONL,
    "notepad.txt": JSONL,
    "array.json": json.dumps(ROWS, indent=1),
    "array.jsonl": json.dumps(ROWS),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=1),
    "a.csv": table(),
    "semicolons.CSV": "sep=;\n" + table(";", ("Prompt ", "COMPLETION")),
    "pipes.csv": table("|"),
    "titled.csv": "My examples,\n,\n" + table() + ",\n\n",
    "wide.csv": table(header=("prompt", "completion", ""), pairs=[(*p, "") for p in PAIRS]),
    "a.tsv": table("\t"),
    "excel.txt": table("\t"),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("codec", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")]
)
def test_a_file_gives_its_rows_however_it_was_saved(talker, tmp_path, name, codec, newline):
    (tmp_path / name).write_text(FILES[name], codec, newline=newline)
    assert shown(talker, tmp_path / name) == shown(talker, ROWS)


def test_plain_text_and_lists_in_cells(talker, tmp_path):
    (tmp_path / "a.txt").write_bytes(b"\xef\xbb\xbftext\r\n\r\n[Exit]")
    assert shown(talker, tmp_path / "a.txt") == shown(talker, ["text\n\n[Exit]"])
    (tmp_path / "a.csv").write_text(
        table(header=["messages"], pairs=[[json.dumps([USER, ANSWER])]])
    )
    assert shown(talker, tmp_path / "a.csv") == shown(talker, [[USER, ANSWER]])


@pytest.mark.parametrize(
    "text",
    [
        "My story\nIt was plain\ntext,thing\na,b",
        "text, and more\na, b",
        "| Question | Answer |\n|a|b|",
    ],
)
def test_prose_is_not_taken_for_a_table(talker, tmp_path, text):
    (tmp_path / "a.md").write_text(text)
    assert shown(talker, tmp_path / "a.md") == shown(talker, [text])
    with pytest.raises(boostr.DataError, match="columns were named"):
        read(talker, tmp_path / "a.md", prompt_column="source")
    with pytest.warns(UserWarning, match="read as plain text"):
        read(talker, (tmp_path / "a.md").rename(tmp_path / "a.yaml"))


def test_lines_may_be_lists(talker, tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps([USER, ANSWER]) + "\n[5, 6]\n")
    assert shown(talker, tmp_path / "a.jsonl") == shown(talker, [[USER, ANSWER], [5, 6]])


def test_no_column_of_a_known_form_is_lost(talker):
    row = {"question": "Q", "context": "C", "answer": "A", "history": [["Hi", "Yo"]]}
    [(text, learnt)] = shown(talker, [row])
    assert text.endswith("[user]Q\n\nC</s> [assistant]A</s>") and learnt == "Yo</s>A</s>"
    [(text, _)] = shown(talker, [{"question": "Q", "context": "C"}], completion_column="context")
    assert text.count("C") == 1
    [example] = read(talker, [{"input_ids": [5, 6, 7], "completion_mask": [0, 0, 1]}])
    assert example.labels.tolist() == [-100, -100, 7]


def test_a_template_that_opens_a_thought(talker):
    def last(answer):
        rows = [{"prompt": "Hi", "completion": answer}]
        [(text, learnt)] = shown(talker, rows, template_args={"opening": "<think>\n"})
        return text.count("<think>"), learnt

    assert last("<think>\nHm</think>Yo") == (1, "Hm</think>Yo</s>")
    assert last("s") == (1, "\n</think>\n\ns</s>")  # which the end token spells too
    with pytest.raises(boostr.DataError, match="never closes it"):
        last("<think>Hm")


def test_the_locale_plays_no_part(tmp_path):
    (tmp_path / "a.jsonl").write_text("\n" + JSONL, "utf-8-sig", newline="\r\n")
    code = (
        "import boostr.data.records as r; print(ascii([*r.read_records(r.Path('a.jsonl'), bool)]))"
    )
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    out = subprocess.check_output(
        [sys.executable, "-c", code], cwd=tmp_path, env=os.environ | locale
    )
    assert out.decode().strip() == ascii(list(enumerate(ROWS, 2)))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL + '\n{"prompt": "x", \n', "line 5: this is not valid JSON"),
        (
            "a.jsonl",
            JSONL + '{"prompt": "x"}',
            r"line 4: .*columns \['prompt'\].*question and answer",
        ),
        ("a.jsonl", '{"prompt": "x", "completion": null}', "line 1: .*completion is null"),
        ("a.jsonl", '{"prompt": "x", "completion": " "}', "line 1: .*completion is empty"),
        ("a.jsonl", '{"text": ["x"]}', "text holds several values.*whole column"),
        ("a.jsonl", '{"text": {"a": "x"}}', "text must be text"),
        ("a.jsonl", '{"text": "\\ud800"}', "line 1: .*not valid Unicode"),
        ("a.jsonl", '{"text": "a", "Text": "b"}', "two columns"),
        ("a.jsonl", '{"input_ids": [1, 999]}', "999 lies outside"),
        ("a.jsonl", '{"input_ids": [1, 2.5]}', "list of integers"),
        ("a.jsonl", '{"input_ids": [1, 2], "labels": [1]}', "2 input_ids, but 1"),
        ("a.jsonl", '{"input_ids": [1]}', "nothing to learn"),
        ("a.jsonl", json.dumps({"messages": [USER]}), "no answer"),
        ("a.jsonl", json.dumps({"messages": [{"role": "bob", "content": ""}]}), "role"),
        ("a.jsonl", "\n\n", "holds no examples"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "caf\xe9"}', "line 2: this is not UTF-8"),
        ("a.json", '[\n{"text": "a"},\n3]', "line 3: a row must be an object"),
        ("a.json", '[\n{"text": "a"},\n', "never closed"),
        ("a.json", "[" * 100_000, "not valid JSON"),
        ("a.csv", table() + "a,b,c\n", "line 6: the row has 3 cells, but the header 2"),
        ("a.csv", table() + 'a,"b\nc,d\n', "line 6: unexpected end"),
        ("a.csv", "phrase,label\nwhat,that\nhi,text\na,b\n", "no header"),
        ("a.jsonl", '{"prompt": "x", "completion": null, "text": "y"}', "completion is null"),
        ("a.csv", "x,y\n1,2\n", "no header"),
        ("a.parquet", b"PAR1\x15\0\x15", "cannot read .* as Parquet"),
        ("a.txt", "version https://git-lfs.github.com/spec/v1\n", "LFS pointer"),
        ("a.txt", None, "cannot read"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_file_names_its_line_and_the_cause(talker, tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(boostr.DataError, match=message) as error:
        boostr.finetune(talker, tmp_path / name, tmp_path / "out")
    assert name in str(error.value) and not (tmp_path / "out").exists()


@pytest.mark.hub
def test_smollm2s_template(smol):
    [(text, learnt)] = shown(smol, [[USER, ANSWER, USER, {"role": "assistant", "content": "\n A"}]])
    assert learnt == "Yo<|im_end|>\n A<|im_end|>" and text.startswith("<|im_start|>system")
