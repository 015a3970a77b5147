"""Iterates over whatever a caller gives as data: files, a table in memory, or any iterable."""

import io
import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from pathlib import Path
from typing import Any

from boostr.data import frames
from boostr.data.columns import Columns
from boostr.data.records import has_data_suffix, read_records

Data = str | os.PathLike[str] | Iterable[Any]


def check_data(data: Any, name: str) -> None:
    """Raise TypeError if iterating over `data` would not give rows, as with a dict."""
    if isinstance(data, Mapping):
        raise TypeError(
            f"{name} must be a file or an iterable of rows, not a {type(data).__name__} with the "
            f"keys {list(data)!r:.80}. Choose a split, as in data['train'], or make a DataFrame of "
            "columns"
        )
    if isinstance(data, io.IOBase) and has_data_suffix(str(getattr(data, "name", "")), text=False):
        raise TypeError(f"{name} is an open file, whose lines are not rows; give its path")
    is_iterable = isinstance(data, Iterable) or hasattr(data, "__getitem__")
    if isinstance(data, bytes) or not (is_iterable or isinstance(data, os.PathLike)):
        raise TypeError(f"{name} must be a file or an iterable of rows, not {data!r:.80}")


def may_be_endless(data: Any) -> bool:
    try:
        return not (isinstance(data, os.PathLike) or (isinstance(data, Sized) and len(data) >= 0))
    except TypeError:  # a DataLoader over a stream has a `__len__` that raises
        return True


def placed_rows(data: Data, columns: Columns, name: str) -> Iterator[tuple[str, Any]]:
    """Yield (location, raw row) pairs. A location has the file's path, or else `name`."""
    if isinstance(data, str | os.PathLike):
        path = Path(os.path.expanduser(data))
        unit = "row" if frames.is_parquet(path) else "line"
        for number, row in read_records(path, columns.is_header):
            yield f"{data}, {unit} {number}", row
        return
    are_files = isinstance(data, list | tuple | set) and all(map(_names_a_file, data))
    rows = sorted(data, key=str) if are_files and isinstance(data, set) else frames.rows_of(data)
    for number, row in enumerate(rows, 1):
        if are_files or isinstance(row, os.PathLike):
            yield from placed_rows(row, columns, name)
        elif number == 1 and _names_a_file(row) and os.path.isfile(row):
            # Any text may look like a path, so it is not opened unless all the others do.
            raise TypeError(f"{name} starts with the file name {row!r}; give a list of files alone")
        elif not (frames.is_frame(data) and frames.is_blank(row)):
            yield f"{name}, row {number}", row


def _names_a_file(item: Any) -> bool:
    if isinstance(item, str) and len(item) < 4096 and "://" not in item and has_data_suffix(item):
        return len(item.split()) == 1 or os.path.isfile(os.path.expanduser(item))
    return isinstance(item, os.PathLike)
