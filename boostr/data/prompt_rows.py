"""Reads a file of prompts. A bad row carries its error, so that the other rows can still run."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from boostr.data import extras, fields, media
from boostr.data.fields import normal_name, normalized_row
from boostr.data.messages import is_messages_as_text
from boostr.data.records import PlainText, read_records
from boostr.data.rows import Chat, Pair
from boostr.data.tables import Cells
from boostr.data.text import lines_of
from boostr.errors import DataError

_CONVERSATIONS = "messages", "conversations", "conversation"
_LISTS = *_CONVERSATIONS, "input_ids"
# A row's prompt is in the first of these columns that it has.
_COLUMNS = *_CONVERSATIONS, "prompt", "input_ids", "question", "instruction", "text"


@dataclass(frozen=True)
class PromptRow:
    line: int
    fields: dict[str, Any]  # all that the row holds
    prompt: Pair | Chat | list[int] | DataError


def read_prompts(
    path: Path, column: str | None = None, ignored: Collection[str] = ()
) -> Iterator[PromptRow]:
    """Yield the rows of a data file, or the lines of plain text. `column` holds the prompts."""
    columns = (normal_name(column),) if column else _COLUMNS

    def read(line: int, record: Any) -> PromptRow:
        row = record if isinstance(record, dict) else {columns[0] if column else "prompt": record}
        try:
            if not isinstance(record, dict | list | str):
                raise ValueError(f"a row must be an object, a string or a list, not {record!r:.80}")
            prompt = _prompt(normalized_row(row, ignored), columns, isinstance(record, Cells))
            return PromptRow(line, row, prompt)
        except ValueError as error:
            return PromptRow(line, row, DataError(f"{path}, line {line}: {error}"))

    def is_row(names: Collection[str]) -> bool:
        return any(normal_name(name) in columns for name in names)

    for line, record in read_records(path, is_row, lenient=True):
        if isinstance(record, DataError):
            yield PromptRow(line, {}, record)
        elif not isinstance(record, PlainText):
            yield read(line, record)
        elif column:
            raise DataError(f"{path} has no header that holds the column {column!r}")
        else:
            lines = enumerate((text.removesuffix("\n") for text in lines_of(record.pieces)), 1)
            yield from (read(at, text) for at, text in lines if text.strip())


def _prompt(
    values: Mapping[str, Any], columns: tuple[str, ...], in_table: bool
) -> Pair | Chat | list[int]:
    media.refuse_columns(values, columns)
    if not (present := [name for name in columns if name in values]):
        raise ValueError(
            f"the row has values in {list(values)!r:.200}, and needs a prompt in one of "
            f"{', '.join(columns)}. Or name the column with --prompt-column"
        )
    name = next((name for name in present if values[name] not in ("", [])), present[0])
    fields.refuse_whole_column(values, name)
    is_list = name in _LISTS or (in_table and is_messages_as_text(values[name]))
    value = fields.json_column(values, name) if is_list else values[name]
    if isinstance(value, list) and all(type(item) is int for item in value):
        return value
    used = [name, *extras.TEMPLATE_INPUTS]
    used += extras.PROMPTS * (columns is not _COLUMNS)
    prompt: Pair | Chat
    if isinstance(value, list) or is_list:
        turns = extras.with_system(value, values)
        prompt = Chat(turns, 0, extras.template_args_of(values, turns))
    else:
        used += extras.HISTORY + extras.CONTEXT
        arguments = extras.template_args_of(values)
        if not (text := fields.joined_text(values, [name, *extras.CONTEXT])):
            raise ValueError(f"the row's {name} is empty")
        prompt = Pair(text, "", extras.system_of(values))
        if (history := extras.history_of(values)) or arguments:
            turns = [*history, {"role": "user", "content": text}]
            prompt = Chat(extras.with_system(turns, values), 0, arguments)
    messages = (prompt.as_chat() if isinstance(prompt, Pair) else prompt).messages
    extras.refuse_unused(values, extras.QUESTION_PARTS, used, messages)
    return prompt
