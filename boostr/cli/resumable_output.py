"""The JSONL output of `generate --input`: written row by row, so that a later run can resume it."""

import contextlib
import json
import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import filelock

from boostr.data.prompt_rows import PromptRow
from boostr.errors import DataError

# Valid in JSON as they are, but some readers end a line at them, and terminals obey the others.
_ESCAPED = {code: f"\\u{code:04x}" for code in (*range(0x7F, 0xA0), 0x2028, 0x2029)}
FINGERPRINT = "fingerprint"  # the setting that holds the model's checksum
_HINT = "Choose another output, or pass --overwrite to start again"


class AnswerWriter:
    """Writes a line for each input row: the row's own fields, then the answer's fields `names`."""

    def __init__(self, file: BinaryIO, names: Collection[str]) -> None:
        self._file, self._names = file, names
        self.count = self.failures = 0
        self.first_error: str | None = None

    def add(self, row: PromptRow, answer: Mapping[str, Any]) -> None:
        self._file.write(self._line(row, answer) + b"\n")
        self._file.flush()
        self._count(answer)

    def resume(self, rows: Iterator[PromptRow]) -> PromptRow | None:
        """Consume the rows that the file already answers.

        Return the row whose line was cut off, if any, and remove that partial line.
        """
        whole = 0  # bytes
        self._file.seek(0)
        for line in self._file:
            row, finished = next(rows, None), line.endswith(b"\n")
            if row is None or not self._answers(row, line, finished):
                raise DataError(
                    f"{self._file.name}, line {self.count + 1}: this does not answer "
                    + (f"line {row.line} of the input" if row else "any row of the input")
                    + f". {_HINT}"
                )
            if not finished:
                self._file.truncate(whole)
                return row
            whole += len(line)
            self._count(json.loads(line))
        return None

    def _answers(self, row: PromptRow, line: bytes, finished: bool) -> bool:
        name = next(iter(self._names))
        start = self._line(row, {name: 0})[: -len("0}")]
        if not finished:
            return line[: len(start)] == start[: len(line)]
        unread = _encoded({name: None})[:-1]  # an unreadable row, which may have been fixed since
        try:
            return line.startswith((start, unread)) and "finish_reason" in json.loads(line)
        except (ValueError, RecursionError):
            return False

    def _line(self, row: PromptRow, answer: Mapping[str, Any]) -> bytes:
        try:
            return _encoded({**self._own_fields(row), **answer})
        except RecursionError:
            raise DataError(f"line {row.line} of the input is nested too deeply") from None

    def _own_fields(self, row: PromptRow) -> dict[str, Any]:
        """Return the row's fields, with `input_` before any name that the answer also uses."""
        kept = {}
        for name, value in row.fields.items():
            if name in self._names:
                while (name := f"input_{name}") in row.fields:
                    pass
            kept[name] = value
        return kept

    def _count(self, answer: Mapping[str, Any]) -> None:
        self.count += 1
        if answer["finish_reason"] == "error":
            self.failures += 1
            self.first_error = self.first_error or f"line {self.count}: {answer.get('error')}"


@contextlib.contextmanager
def opened(path: Path, source: Path) -> Iterator[BinaryIO]:
    """Open and lock the output for appending. If this creates it and it stays empty, remove it."""
    if (existed := path.exists()) and source.exists() and path.samefile(source):
        raise DataError(f"{path} is the input; choose another output")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("wb") if existed and not path.is_file() else path.open("a+b")
    except OSError as error:
        raise DataError(f"cannot write {path}: {error.strerror}") from error
    with file:
        with contextlib.suppress(OSError):  # some network file systems have no locks
            if path.is_file() and not filelock.lock_descriptor(file.fileno(), blocking=False):
                raise DataError(f"another process is writing {path}; wait, or use another output")
        try:
            yield file
        finally:
            if not existed and not os.fstat(file.fileno()).st_size:
                path.unlink(missing_ok=True)


def check_settings(path: Path, settings: Mapping[str, Any]) -> None:
    """Raise DataError if the output was started with other settings than these."""
    try:
        before = dict(json.loads(_settings_file(path).read_bytes()))
    except (OSError, TypeError, ValueError):
        return
    for name in filter(before.__contains__, settings):
        if before[name] != (now := json.loads(json.dumps(settings[name]))):
            if name == FINGERPRINT:
                raise DataError(f"the model has changed since {path} was started. {_HINT}")
            raise DataError(
                f"{path} was started with --{name.replace('_', '-')} as {before[name]!r:.200}, and "
                f"it is now {now!r:.200}. {_HINT}"
            )


def record_settings(path: Path, settings: Mapping[str, Any]) -> None:
    try:
        _settings_file(path).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
    except OSError as error:  # without it, a resumed run could mix two models' answers
        raise DataError(f"cannot write {_settings_file(path)}: {error.strerror}") from error


def _settings_file(path: Path) -> Path:
    path = path.resolve()  # /dev/stdout may lead to a file
    return path.with_name(f".{path.name}.settings")


def _encoded(value: Mapping[str, Any]) -> bytes:
    """Return JSON in UTF-8. A lone surrogate is escaped, and a date or decimal becomes text."""
    text = json.dumps(value, ensure_ascii=False, default=str).translate(_ESCAPED)
    return text.encode(errors="backslashreplace")
