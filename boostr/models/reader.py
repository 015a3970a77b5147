"""Typed access to the values of a config.json."""

import math
import types
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from boostr.errors import CheckpointError

Count = Annotated[int, "0 or more"]
Positive = Annotated[float, "above 0"]
Chance = Annotated[float, "below 1"]
_SCALARS = int, Count, float, Positive, Chance, bool, str


class Reader:
    """Typed access to a config's keys. A key that is absent or null takes the default, if any."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self.values = values
        self.prefix = prefix

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def refuse(self, key: str, expected: str) -> CheckpointError:
        found = f"is {self.values[key]!r:.200}" if key in self.values else "is missing"
        return CheckpointError(
            f"the config key '{self.prefix}{key}' {found}; it must be {expected}"
        )

    def typed(self, key: str, kind: Any, default: Any) -> Any:
        """As a field of this type. Where that allows None, null means None and not the default."""
        parts, origin = get_args(kind), get_origin(kind)
        if origin in (Union, types.UnionType):
            [inner] = set(parts) - {type(None)}
            return (
                None if self.values.get(key, default) is None else self.typed(key, inner, default)
            )
        if origin is tuple and parts == (float,) * len(parts):
            return self.numbers(key, len(parts), default)
        if origin is tuple:
            items = self._get(key, default)
            if not isinstance(items, list | tuple) or (
                ... not in parts and len(items) != len(parts)
            ):
                raise self.refuse(key, "a list" if ... in parts else f"a list of {len(parts)}")
            each = Reader({f"{key}[{i}]": item for i, item in enumerate(items)}, self.prefix)
            return tuple(each.typed(name, parts[0], None) for name in each.values)
        if origin is Literal:
            return self.choice(key, default, parts)
        if kind in (int, Count):
            return self.size(key, default, least=int(kind is int and default != 0))
        if kind is str:
            if not isinstance(text := self._get(key, default), str):
                raise self.refuse(key, "a string")
            return text
        if kind is bool:
            return self.flag(key, default)
        number = self.number(key, default, positive=kind == Positive)
        if kind == Chance and number >= 1:
            raise self.refuse(key, "below 1")
        return number

    def inside(self, key: str) -> "Reader":
        if not isinstance(values := self.values.get(key), dict):
            raise self.refuse(key, "an object")
        return Reader(values, f"{self.prefix}{key}.")

    def size(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        value = self._get(key, default)
        if not _is_number(value) or not least <= value < 2**53 or value != int(value):
            raise self.refuse(key, "a positive integer" if least else "an integer, 0 or more")
        return int(value)

    def number(self, key: str, default: float | None = None, *, positive: bool = False) -> float:
        value = self._get(key, default)
        if not _is_number(value) or not 0 <= value < 1e300 or (positive and not value):
            raise self.refuse(key, "a number above 0" if positive else "a number, 0 or more")
        return float(value)

    def numbers(
        self, key: str, count: int, default: tuple[float, ...] | None = None
    ) -> tuple[float, ...]:
        value = self._get(key, default)
        if isinstance(value, list | tuple) and len(value) == count:
            numbers = [_decode_float(item) for item in value]
            if all(_is_number(number) and number >= 0 for number in numbers):
                return tuple(map(float, numbers))
        raise self.refuse(key, f"a list of {count} numbers, each 0 or more")

    def flag(self, key: str, default: bool) -> bool:
        value = self._get(key, default)
        if value not in (True, False):
            raise self.refuse(key, "true or false")
        return bool(value)

    def choice(self, key: str, default: str, choices: Collection[str]) -> str:
        value = self._get(key, default)
        if not isinstance(value, str) or value not in choices:
            raise self.refuse(key, f"one that boostr implements: {', '.join(choices)}")
        return value

    def _get(self, key: str, default: Any) -> Any:
        return self.values[key] if self.has(key) else default


def is_readable(kind: Any) -> bool:
    """Whether `Reader.typed` knows the type."""
    if get_origin(kind) in (tuple, Union, types.UnionType):
        parts = [part for part in get_args(kind) if part not in (..., type(None))]
        return len(set(parts)) == 1 and is_readable(parts[0])
    if get_origin(kind) is Literal:
        return all(isinstance(choice, str) for choice in get_args(kind))
    return kind in _SCALARS


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _decode_float(value: object) -> Any:
    return math.inf if value == {"__float__": "Infinity"} else value
