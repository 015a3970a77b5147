"""Reads a file of prompts. A row that holds none comes with its fault, and the others go on."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from boostr.errors import DataError
from boostr.files import fields
from boostr.files.fields import Chat
from boostr.files.records import PlainText, read_records
from boostr.files.rows import Pair
from boostr.files.tables import Cells
from boostr.files.text import lines_of

_LISTS = ("messages", "conversations", "input_ids")
_PARTS = ("question", "instruction")  # which other columns may add to
_COLUMNS = ("prompt", *_LISTS, *_PARTS, "text")  # the first that a row has decides


@dataclass(frozen=True)
class PromptRow:
    line: int
    fields: dict[str, Any]  # all that the row holds
    prompt: Pair | Chat | list[int] | DataError


def read_prompts(path: Path, column: str | None = None) -> Iterator[PromptRow]:
    """From JSONL, JSON, a table, or plain text with a prompt on each line."""
    columns = (fields.plain(column),) if column else _COLUMNS
    records = read_records(
        path, lambda names: not set(columns).isdisjoint(map(fields.plain, names)), lenient=True
    )
    for line, record in records:
        if isinstance(record, DataError):
            yield PromptRow(line, {}, record)
        elif not isinstance(record, PlainText):
            yield _row(path, line, record, columns)
        elif column:
            raise DataError(f"{path} has no header that holds the column {column!r}")
        else:
            lines = enumerate((text.removesuffix("\n") for text in lines_of(record.pieces)), 1)
            yield from (_row(path, at, text, columns) for at, text in lines if text.strip())


def _row(path: Path, line: int, record: Any, columns: tuple[str, ...]) -> PromptRow:
    row = record if isinstance(record, dict) else {columns[0]: record}
    try:
        if not isinstance(record, dict | list | str):
            raise ValueError(f"a row must be an object, a string or a list, not {record!r:.80}")
        return PromptRow(line, row, _prompt(row, columns))
    except ValueError as error:
        return PromptRow(line, row, DataError(f"{path}, line {line}: {error}"))


def _prompt(row: Mapping[str, Any], columns: tuple[str, ...]) -> Pair | Chat | list[int]:
    values = fields.by_plain_name(row)
    if not (present := [name for name in columns if name in values]):
        raise ValueError(
            f"the row has values in {list(values)!r:.200}, and needs a prompt in one of "
            f"{', '.join(columns)}. Or name the column with --prompt-column"
        )
    name = present[0]
    fields.refuse_whole_column(values, name)
    if isinstance(row, Cells):
        values |= fields.decoded(values, ["history", *{name}.intersection(_LISTS)])
    if isinstance(value := values[name], list) and all(type(item) is int for item in value):
        return value
    if isinstance(value, list) or name in _LISTS:
        return fields.conversation(value, values)
    whole = name not in _PARTS or len(columns) == 1
    if not (text := fields.joined(values, [name] if whole else [name, *fields.BESIDE_PROMPT])):
        raise ValueError(f"the row's {name} is empty")
    if values.get("history") or values.get("tools"):
        return fields.conversation(fields.after_history(values, text), values)
    return Pair(text, "", fields.text_of(values, "system"))
