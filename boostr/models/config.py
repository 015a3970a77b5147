"""What every family's config has, and the reading of config.json's values."""

import copy
import dataclasses
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from boostr.errors import CheckpointError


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

    def size(self, key: str, default: int | None = None) -> int:
        value = self._get(key, default)
        if not _is_number(value) or not 1 <= value < 2**53 or value != int(value):
            raise self.refuse(key, "a positive integer")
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


@dataclass(frozen=True, kw_only=True)
class Config:
    """Fields have the names that transformers gives them."""

    model_type: str
    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    tie_word_embeddings: bool
    initializer_range: float
    source: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Read the contents of a config.json. Raises CheckpointError for a value it cannot use."""
        source = copy.deepcopy(dict(values))
        return cls(model_type=source["model_type"], source=source, **cls.read(Reader(source)))

    @classmethod
    def read(cls, keys: Reader) -> dict[str, Any]:
        """The family's fields."""
        raise NotImplementedError

    def to_dict(self) -> dict[str, Any]:
        """The keys it was read from, with every field spelled out over them."""
        fields = {f.name: getattr(self, f.name) for f in dataclasses.fields(self)}
        return copy.deepcopy({**fields.pop("source"), **fields})

    @property
    def context_length(self) -> int | None:
        """How many tokens the model is meant to read, or None if there is no limit."""
        return None


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _decode_float(value: object) -> Any:
    return math.inf if value == {"__float__": "Infinity"} else value
