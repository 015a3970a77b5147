"""Typed access to the values of a config.json."""

import math
import reprlib
import types
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from boostr.errors import CheckpointError

Count = Annotated[int, "0 or more"]
Positive = Annotated[float, "above 0"]
Chance = Annotated[float, "below 1"]
_SCALARS = int, Count, float, Positive, Chance, bool, str
MAX_ITEMS = 65_536  # in a list that is read; they have an entry for each layer, or each frequency
_LEAST, _MOST = 2.0**-149, 2.0**128 - 2.0**104  # fp32's range, in which models compute


class Reader:
    """Typed access to a config's keys. A key that is absent or null takes the default, if any."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self.values = values
        self.prefix = prefix

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def refuse(self, key: str, expected: str) -> CheckpointError:
        found = f"is {shown(self.values[key])}" if key in self.values else "is missing"
        return CheckpointError(
            f"the config key '{self.prefix:.200}{key:.200}' {found}; it must be {expected}"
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
            if len(items) > MAX_ITEMS:
                raise self.refuse(key, f"a list of at most {MAX_ITEMS:,}")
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
        if not _is_number(value) or not 0 <= value < math.inf or (positive and not value):
            raise self.refuse(key, "a number above 0" if positive else "a number, 0 or more")
        if not _fits_fp32(value):
            raise self.refuse(key, "a number that fp32 can hold")
        return float(value)

    def numbers(
        self, key: str, count: int, default: tuple[float, ...] | None = None
    ) -> tuple[float, ...]:
        value = self._get(key, default)
        if isinstance(value, list | tuple) and len(value) == count:
            numbers = [_decode_float(item) for item in value]
            if all(_is_number(n) and (_fits_fp32(n) or n == math.inf) for n in numbers):
                return tuple(map(float, numbers))
        raise self.refuse(key, f"a list of {count} numbers, each 0 or more, that fp32 can hold")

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


@contextmanager
def reading(where: object) -> Iterator[None]:
    """Names the file in a refusal, which by itself names only the key."""
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(f"{where}: {error}") from None


def shown(value: object) -> str:
    """For a message, however large or deep it is."""
    short = reprlib.Repr()
    short.maxlevel, short.maxlist, short.maxdict, short.maxstring = 3, 12, 12, 200
    return short.repr(value)[:200]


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


def _fits_fp32(number: float) -> bool:
    return number == 0 or _LEAST <= number <= _MOST


def _decode_float(value: object) -> Any:
    """A limit past fp32's range, such as 1e308, is how some configs spell an infinite one."""
    is_vast = isinstance(value, float | int) and value > _MOST
    return math.inf if is_vast or value == {"__float__": "Infinity"} else value
