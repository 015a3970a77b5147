"""Reads Parquet, Arrow, pandas, polars and datasets tables into the rows that JSONL would give.

Arrow pads each object in a column with the other objects' keys, as nulls. These are removed, or
they would become arguments of tool calls that never had them.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from boostr.data.labels import ClassId
from boostr.errors import DataError

_BATCH = 256  # rows at a time


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def is_frame(data: object) -> bool:
    """Return whether this is a table with named columns. Iterating over one may not give rows."""
    return hasattr(type(data), "columns") or hasattr(type(data), "column_names")


def is_blank(row: Any) -> bool:
    """Return whether no cell is filled, as in the empty lines of a spreadsheet."""
    return isinstance(row, dict) and all(
        value is None or (isinstance(value, str) and not value.strip()) for value in row.values()
    )


def parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    try:
        from pyarrow import ArrowException, parquet
    except ImportError:
        raise ImportError(f"reading {path} needs pyarrow, from boostr's parquet extra") from None
    try:
        with parquet.ParquetFile(path) as file:
            for batch in file.iter_batches(_BATCH):
                yield from _with_class_names(_arrow_rows(batch), file.schema_arrow)
    except (ArrowException, OSError, ValueError) as error:
        raise DataError(f"cannot read {path} as Parquet: {error}") from None


def rows_of(data: Any) -> Iterator[Any]:
    """Return the rows of a table as dicts, or the items of any other iterable."""
    libraries = {kind.__module__.partition(".")[0] for kind in type(data).__mro__}
    if "pandas" in libraries and is_frame(data):
        if data.columns.has_duplicates:
            raise DataError(f"two columns are named {data.columns[data.columns.duplicated()][0]!r}")
        rows = data.astype(object).where(data.notna(), None).to_dict("records")
        return ({name: _from_pandas(value) for name, value in row.items()} for row in rows)
    if "pyarrow" in libraries and is_frame(data):
        return _with_class_names(_arrow_rows(data), data.schema)
    if "polars" in libraries and is_frame(data):
        return _arrow_rows(data.to_arrow())
    if "datasets" in libraries and getattr(data, "features", None):
        schema = data.features.arrow_schema
        # In the pandas, polars and arrow formats, each item is a table of one row.
        own = (r for item in data for r in (rows_of(item) if is_frame(item) else [item]))
        return _with_class_names((_from_arrow_row(r, schema, parse=False) for r in own), schema)
    return (row for row in data)


def _with_class_names(rows: Iterator[Any], schema: Any) -> Iterator[Any]:
    """Attach the names of each ClassLabel, which datasets keeps in the schema's metadata."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"].items()
        classes = {
            column: dict(enumerate(map(str, feature["names"])))
            for column, feature in features
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
    except (LookupError, TypeError, ValueError, AttributeError):
        classes = {}
    for row in rows:
        for column in classes.keys() & row if isinstance(row, dict) else ():
            number = row[column].tolist() if hasattr(row[column], "tolist") else row[column]
            if isinstance(number, int):
                row[column] = ClassId(number)
                row[column].name = classes[column].get(number, "")
        yield row


def _arrow_rows(table: Any) -> Iterator[dict[str, Any]]:
    for start in range(0, table.num_rows, _BATCH):
        for row in table.slice(start, _BATCH).to_pylist():
            yield _from_arrow_row(row, table.schema, parse=True)


def _from_arrow_row(row: Any, schema: Any, *, parse: bool) -> Any:
    if not isinstance(row, dict):
        return row
    kinds = dict(zip(schema.names, schema.types, strict=True))
    return {name: _from_arrow(value, kinds.get(name), parse) for name, value in row.items()}


def _from_arrow(value: Any, kind: Any, parse: bool) -> Any:
    """Convert a value of the Arrow type `kind`. With `parse`, JSON-typed text is parsed."""
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value) if parse and isinstance(value, str) else value
    if isinstance(value, list) and hasattr(kind, "item_type"):  # a map comes as its pairs
        return {key: _from_arrow(item, kind.item_type, parse) for key, item in value}
    if isinstance(value, list | np.ndarray) and hasattr(kind, "value_type"):
        is_nested = len(value) and not isinstance(value[0], int | float | np.number)
        return [_from_arrow(item, kind.value_type, parse) for item in value] if is_nested else value
    if isinstance(value, dict) and hasattr(kind, "fields"):
        kinds = {field.name: field.type for field in kind.fields}
        return {k: _from_arrow(v, kinds.get(k), parse) for k, v in value.items() if v is not None}
    return value


def _from_pandas(value: Any, from_arrow: bool = False) -> Any:
    """Convert a cell. Lists that pandas read from Arrow are arrays, with null padding inside."""
    if isinstance(value, np.ndarray):
        return [_from_pandas(x, True) for x in value] if value.dtype == object else value.tolist()
    if isinstance(value, dict):
        items = ((key, item) for key, item in value.items() if item is not None or not from_arrow)
        return {key: _from_pandas(item, from_arrow) for key, item in items}
    return value
