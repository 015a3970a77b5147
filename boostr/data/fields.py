"""Reads the column names and values in a row of a user's data. A bad value raises ValueError."""

import json
from collections.abc import Iterable, Mapping, Sequence
from math import isnan
from typing import Any


def normal_name(name: object) -> str:
    """Return a name in lower case, with underscores between its words."""
    return str(name).strip().lower().replace(" ", "_").replace("-", "_")


def normalized_row(row: Mapping[Any, Any], ignored: Iterable[str]) -> dict[str, Any]:
    """Return the row under normal names, without `ignored` columns, nulls or pandas' NaNs."""
    values, dropped = dict[str, Any](), set(map(normal_name, ignored))
    for key, value in row.items():
        if (name := normal_name(key)) and name in values:
            raise ValueError(f"two columns are named {name!r}, apart from letter case")
        if not (name in dropped or value is None or (isinstance(value, float) and isnan(value))):
            values[name] = value.tolist() if hasattr(value, "tolist") else value
    return values


def json_error(error: Exception) -> str:
    """Return the JSON parser's message, with the text at which it stopped."""
    if not isinstance(error, json.JSONDecodeError):
        return str(error)
    found = error.doc[error.pos : error.pos + 30]
    return f"{error.msg.removesuffix(' at')} at {repr(found) if found else 'the end'}"


def parse_json(text: str, what: str) -> Any:
    """Parse JSON text. Blank text gives None."""
    try:
        return json.loads(text.strip() or "null")
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{what} must be JSON ({json_error(error)}): {text!r:.80}") from None


def json_column(values: Mapping[str, Any], name: str) -> Any:
    """Return a column's list or object, parsing it if it is JSON text, as it is in a CSV file."""
    value = values.get(name)
    return parse_json(value, f"the row's {name}") if isinstance(value, str) else value


def refuse_whole_column(values: Mapping[str, Any], name: str) -> None:
    """Raise if a value is a whole column, as in a dict of lists or in pandas' default JSON."""
    value = values[name]
    texts = isinstance(value, list) and value and isinstance(value[0], str) and value[0][:1] != "{"
    if texts or (isinstance(value, dict) and value and all(str(key).isdigit() for key in value)):
        raise ValueError(
            f"the row's {name} holds several values, {value!r:.80}. If they are messages, give "
            "each a role and content. If they are a whole column, give each row an object of its "
            'own, as pandas does with orient="records"'
        )


def text_of(values: Mapping[str, Any], name: str) -> str:
    value = values.get(name, "")
    if isinstance(value, int | float) and value == value:  # NaN is a missing value, not a number
        return json.dumps(value)
    if not isinstance(value, str):
        raise ValueError(f"the row's {name} must be text, not {value!r:.80}")
    return value


def joined_text(values: Mapping[str, Any], names: Sequence[str]) -> str:
    texts = (text_of(values, name) for name in dict.fromkeys(names))
    return "\n\n".join(text for text in texts if text.strip())


def as_number(value: Any) -> float | None:
    """Convert a number, a boolean or text that spells either. Anything else gives None."""
    try:
        return float({"true": 1, "false": 0}.get(normal_name(value), value))
    except (TypeError, ValueError, OverflowError):
        return None
