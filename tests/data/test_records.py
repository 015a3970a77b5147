"""Users' files, as people and their programs save them. No model is needed to read one."""

import bz2
import gzip
import io
import json
import lzma
import os
import sys
import tracemalloc
import zipfile
from collections import deque
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from boostr import DataError
from boostr.cli.resumable_output import AnswerWriter
from boostr.data import records, text
from boostr.data.prompt_rows import PromptRow, read_prompts

PROMPTS = ["Why, then?", "Où; 2 | 3"]
ROWS = [{"prompt": prompt} for prompt in PROMPTS]
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)
BODY = '"Why, then?"\nOù; 2 | 3\n'


def saved(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


def prompts(path):
    rows = [row.prompt for row in read_prompts(path)]
    if faults := [row for row in rows if isinstance(row, DataError)]:
        raise faults[0]
    return [row.prompt for row in rows]


@pytest.mark.parametrize("piece", [5, text.PIECE])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("unquoted.csv", "prompt\nWhy, then?\nOù; 2 | 3"),
        ("unquoted.tsv", "prompt\nWhy, then?\nOù; 2 | 3"),
        ("hint.csv", "sep=,\nprompt\n" + BODY),
        ("hint.txt", "sep=:\nid:prompt\n1:Why, then?\n2:Où; 2 | 3"),
        ("comment.csv", "# Exported today\nprompt\n" + BODY),
        ("title.csv", "Made,today\n,\nprompt,id\n" + BODY.replace("\n", ",1\n")),
        ("title.txt", "Report\nprompt\tid\n" + BODY.replace("\n", "\t1\n")),
        ("spaces.txt", "prompt,source url\n" + BODY.replace("\n", ",a\n")),
        ("joined.csv", "".join(f"\ufeffprompt\r\n{line}\r\n" for line in BODY.splitlines())),
        ("joined.txt", "".join(f"\ufeff{prompt}\r\n" for prompt in PROMPTS)),
        ("unmarked.jsonl", JSONL.encode("utf-16-le")),
        ("commas.jsonl", JSONL.replace("\n", ",\n")),
        ("wrapped.json", json.dumps({"tags": ["a"], "data": ROWS, "count": 2})),
        ("wrapped.jsonl", json.dumps({"data": ROWS})),
    ],
    ids=lambda value: ascii(value)[:16],
)
def test_an_untidy_file_gives_the_same_rows(tmp_path, monkeypatch, name, content, piece):
    monkeypatch.setattr(text, "PIECE", piece)
    assert prompts(saved(tmp_path, name, content)) == PROMPTS


def test_a_row_is_not_taken_for_a_wrapper(tmp_path):
    row = {"sources": [{"text": "not the prompt"}], "prompt": "Hi"}
    assert prompts(saved(tmp_path, "a.json", json.dumps(row, indent=1) * 2)) == ["Hi"] * 2


def workbook():
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("xl/workbook.xml", "")
    return content.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", workbook(), "is a workbook"),
        ("a.xls", b"\xd0\xcf\x11\xe0\xa1\xb1", "is an Excel workbook"),
        ("a.jsonl", gzip.compress(b"{}", mtime=0), "is compressed"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-9], "ended before"),
        ("a.jsonl.bz2", bz2.compress(b"{}"), "is compressed"),
        ("a.jsonl.xz", lzma.compress(b"{}"), "is compressed"),
        ("a.txt", r"{\rtf1\ansi Hi}", "is rich text"),
        ("a.txt", "%PDF-1.7", "is a PDF"),
        ("a.csv", "prompt\nOù".encode("cp1252"), "line 2: .*byte 0xf9.*CSV UTF-8"),
        ("a.csv", "prompt\nПривет".encode("cp1251"), "line 2: .*byte 0xcf.*CSV UTF-8"),  # noqa: RUF001
        ("a.csv", "prompt\nHi\0\0", "line 2: .*NUL"),
        ("a.csv", "prompt\nHi".encode("utf-16")[:-1], "not valid UTF-16"),
        ("a.csv", "Report\nprompt\nHi", "If line 2 is one, remove the lines above"),
        ("a.csv", "\n" * 30 + "prompt\nHi", "no header"),
        ("a.csv", 'prompt\n"Hi", she said', "line 2: text follows a closing quote"),
        ("a.csv", "prompt,prompt\na,b", "line 1: two columns are named 'prompt'"),
        ("a.tsv", "prompt\nHi\t1", "line 2: the row has 2 cells, but the header 1"),
        ("a.csv", "messages\n[{'role': 'user'}]", "line 2: .*double quotes at \"'role'"),
        ("a.jsonl", f"```json\n{JSONL}```", "code fence"),
        ("a.jsonl", f"{JSONL}// more", "line 3: .*column 1: .*'// more'"),
        ("a.jsonl", "{\u201cprompt\u201d: 1}", "line 1: .*column 2: .* at '\u201cprompt"),
        ("a.jsonl", r'{"prompt": "C:\Users"}', r"line 1: .*column 15: Invalid \\escape"),
        ("a.jsonl", "<!DOCTYPE html>", "not valid JSON.*DOCTYPE html"),
        ("a.json", '[{"prompt": "a",\n  }]', "line (1: .*trailing comma|2: .*property name)"),
        ("a.json", '[{"prompt": "a\nb"}]', r"line 1: .*control character at '\\nb"),
        ("a.json", '[{"prompt": None}]', "column 13: Expecting value at 'None"),
        ("a.json", '{"prompt": {"0": "a", "1": "b"}}', "whole column.*orient"),
        ("a.json", json.dumps({"prompt": PROMPTS}), "whole column"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), "in 'train' and in 'test'"),
        ("a.json", json.dumps({"data": ROWS}) * 2, "more follows"),
        ("a.json", json.dumps({"data": ROWS})[:-1], "not valid JSON"),
    ],
    ids=lambda value: ascii(value)[:16] if isinstance(value, str) else "bytes",
)
def test_an_unreadable_file_is_refused_with_the_cause(tmp_path, name, content, cause):
    with pytest.raises(DataError, match=f"{name}.*{cause}"):
        prompts(saved(tmp_path, name, content))


def test_a_folder_is_refused(tmp_path):
    with pytest.raises(DataError, match="is a folder"):
        prompts(tmp_path)


@pytest.mark.skipif(sys.platform == "win32", reason="a pipe has no path")
def test_a_pipes_format_is_detected_and_plain_text_gets_a_warning():
    def piped(content):
        reading, writing = os.pipe()
        with open(reading):
            with open(writing, "wb") as file:
                file.write(content.encode("utf-16"))
            return prompts(Path(f"/dev/fd/{reading}"))

    assert piped(JSONL) == piped("prompt,id\n" + BODY.replace("\n", ",1\n")) == PROMPTS
    with pytest.warns(UserWarning, match="read as plain text"):
        assert piped("\n".join(PROMPTS)) == PROMPTS


values = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=6,
)


@given(st.lists(values), st.sampled_from([None, 1]), st.booleans())
def test_json_may_be_cut_anywhere_as_it_is_read(monkeypatch, items, indent, wrapped):
    def read(content):
        return list(records._JsonReader("a.json", iter(content)).rows(lambda names: "row" in names))

    monkeypatch.setattr(records, "_READ_AHEAD", 1)
    parts = [json.dumps(item, indent=indent) for item in [{"row": 1}, *items]]
    array = "[\n" + ",\n".join(parts) + "\n]"
    lines = [2 + sum(part.count("\n") + 1 for part in parts[:n]) for n in range(len(parts))]
    assert read(f'{{"data": {array}}}' if wrapped else array) == [
        *zip(lines, json.loads(array), strict=True)
    ]
    with pytest.raises(json.JSONDecodeError) as fault:
        json.loads(broken := array[:-2] + ", [1, ?]]")
    with pytest.raises(DataError, match=f"line {fault.value.lineno}:.*column {fault.value.colno}:"):
        read(broken)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "wrapped.json", "a.csv", "a.txt"])
def test_a_file_is_never_held_whole(tmp_path, name):
    rows = [{"prompt": "word " * 2000}] * 600
    content = {
        "a.jsonl": "\n".join(map(json.dumps, rows)),
        "a.json": json.dumps(rows),
        "wrapped.json": json.dumps({"data": rows}),
    }.get(name, "prompt\n" + "\n".join(row["prompt"] for row in rows))
    path = saved(tmp_path, name, content)
    tracemalloc.start()
    try:
        [(count, _)] = deque(enumerate(read_prompts(path), 1), maxlen=1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == 600 + (name == "a.txt") and peak < len(content) / 2


def test_a_row_that_parses_but_is_too_deep_to_write_is_named():
    deep = []
    for _ in range(100_000):
        deep = [deep]
    with pytest.raises(DataError, match="line 7 of the input is nested too deeply"):
        AnswerWriter(io.BytesIO(), ["text"]).add(PromptRow(7, {"prompt": deep}, [1]), {})
