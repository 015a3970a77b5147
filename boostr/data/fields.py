"""The names and values in a row of users' data. A fault raises ValueError."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from boostr.data.json_faults import json_fault


def plain(name: object) -> str:
    """A column's name, whatever its letter case and whichever way its words are joined."""
    return str(name).strip().lower().replace(" ", "_").replace("-", "_")


def by_plain_name(row: Mapping[Any, Any]) -> dict[str, Any]:
    """Without the columns that are null, or NaN, which is how pandas writes that."""
    values: dict[str, Any] = {}
    for name, value in row.items():
        if plain(name) in values and plain(name):
            raise ValueError(f"two columns are named {plain(name)!r}, letter case aside")
        if value is not None and not (isinstance(value, float) and math.isnan(value)):
            values[plain(name)] = value.tolist() if hasattr(value, "tolist") else value
    return values


def parsed(text: str, what: str) -> Any:
    """The value of JSON text, which is None if the text is blank."""
    try:
        return json.loads(text.strip() or "null")
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{what} must be JSON ({json_fault(error)}): {text!r:.80}") from None


def structured(values: Mapping[str, Any], name: str) -> Any:
    """A column of lists or objects, which a table holds as JSON text."""
    value = values.get(name)
    return parsed(value, f"the row's {name}") if isinstance(value, str) else value


def refuse_whole_column(values: Mapping[str, Any], name: str) -> None:
    """As in a dict of lists, and in what pandas writes as JSON by default."""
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
    if isinstance(value, int | float) and value == value:  # a table library's NaN is no number
        return json.dumps(value)
    if not isinstance(value, str):
        raise ValueError(f"the row's {name} must be text, not {value!r:.80}")
    return value


def joined(values: Mapping[str, Any], names: Sequence[str]) -> str:
    texts = (text_of(values, name) for name in dict.fromkeys(names))
    return "\n\n".join(text for text in texts if text.strip())


def as_number(value: Any) -> float | None:
    """Of a number or a truth value, or of a cell that spells one."""
    try:
        return float({"true": 1, "false": 0}.get(plain(value), value))
    except (TypeError, ValueError, OverflowError):
        return None
