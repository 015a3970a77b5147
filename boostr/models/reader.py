"""Reads the keys of a config.json by type. pydantic validates them, and errors name the key."""

import functools
import math
import re
import reprlib
import types
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import AfterValidator, BeforeValidator, Field, StrictStr, TypeAdapter, ValidationError

from boostr.errors import CheckpointError

MAX_ITEMS = 65_536  # in a list, which has an entry for each layer or for each RoPE frequency
_FP32_MIN, _FP32_MAX = 2.0**-149, 2.0**128 - 2.0**104


def _check_fp32(number: float) -> float:
    if number and not _FP32_MIN <= number <= _FP32_MAX:
        raise ValueError("it must be a number that fp32 can hold")
    return number


def _read_bound(value: Any) -> Any:
    """Read a number that may be infinite, which configs also spell as 1e308 or as an object."""
    is_huge = isinstance(value, int | float) and value > _FP32_MAX
    if is_huge or value == {"__float__": "Infinity"}:
        return math.inf
    return _adapter(float).validate_python(value)


# Validation is strict, so "48" is not a number. Published configs do write 48.0, and 1 for true.
_AS_INT = BeforeValidator(lambda v: int(v) if isinstance(v, float) and v.is_integer() else v)
_AS_BOOL = BeforeValidator(lambda v: bool(v) if v in (0, 1) else v)
Count = Annotated[int, Field(strict=True, ge=0, lt=2**53), _AS_INT]
Positive = Annotated[float, Field(strict=True, gt=0), AfterValidator(_check_fp32)]
Probability = Annotated[float, Field(strict=True, ge=0, lt=1), AfterValidator(_check_fp32)]
_SCALARS: dict[Any, Any] = {
    int: Annotated[int, Field(strict=True, gt=0, lt=2**53), _AS_INT],
    float: Annotated[float, Field(strict=True, ge=0), AfterValidator(_check_fp32)],
    bool: Annotated[bool, Field(strict=True), _AS_BOOL],
    str: StrictStr,
    **{kind: kind for kind in (Count, Positive, Probability)},
}


def strict_type(kind: Any) -> Any:
    """Return the pydantic type that validates a field's annotation. Raises TypeError if none."""
    origin, args = get_origin(kind), get_args(kind)
    inner = set(args) - {..., type(None)}
    if origin in (Union, types.UnionType) and len(inner) == 1:
        return strict_type(*inner) | None
    if origin is tuple and len(inner) == 1:
        item, least, most = strict_type(*inner), 0, MAX_ITEMS
        if ... not in args:  # a fixed number of floats is often a range, with no upper bound
            item = Annotated[float, BeforeValidator(_read_bound)] if float in inner else item
            least = most = len(args)
        return Annotated[tuple[item, ...], Field(min_length=least, max_length=most)]  # type: ignore[valid-type]
    if origin is Literal and all(isinstance(arg, str) for arg in args):
        return kind
    if kind in _SCALARS:
        return _SCALARS[kind]
    raise TypeError(
        "a field must be an int, float, bool, str, Literal of strings or tuple of one of those, "
        "with or without None"
    )


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(strict_type(kind))


class Reader:
    """The keys of a JSON object. In errors, `prefix` comes before each key's name."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self.values, self.prefix = values, prefix

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get(self, key: str, kind: Any, default: Any = None) -> Any:
        """Validate a key as a `kind`. A null takes the default too, unless `kind` allows None."""
        value = self.values.get(key, default)
        if value is None and type(None) not in get_args(kind):
            value = default
        try:
            return _adapter(Count if kind is int and default == 0 else kind).validate_python(value)
        except ValidationError as error:
            first = error.errors()[0]
        name = key + "".join(f"[{index}]" for index in first["loc"])
        advice = re.sub(r"^\w+ should", "it must", first["msg"].removeprefix("Value error, "))
        advice = advice.replace(" after validation", "").replace("valid tuple", "list")
        found = {name: first["input"]} if key in self.values else {}
        raise Reader(found, self.prefix)._error(name, advice)

    def inside(self, key: str) -> "Reader":
        """Return a reader of the object under a key."""
        self.require(isinstance(self.values.get(key), dict), key, "an object")
        return Reader(self.values[key], f"{self.prefix}{key}.")

    def require(self, condition: object, key: str, expected: str) -> None:
        """Unless `condition` holds, raise a CheckpointError that says what the key must be."""
        if not condition:
            raise self._error(key, f"it must be {expected}")

    def support(self, condition: object, key: str, what: str) -> None:
        """Like `require`, for a key that describes the weights, so that editing it cannot help."""
        if not condition:
            hint = "Use a version of the model in floats or in GGUF"
            raise self._error(key, f"boostr does not support {what}. {hint}")

    def _error(self, key: str, advice: str) -> CheckpointError:
        found = reprlib.repr(self.values[key])[:200] if key in self.values else "missing"
        return CheckpointError(f"the config key '{self.prefix + key:.300}' is {found}; {advice}")


@contextmanager
def reading(where: object) -> Iterator[None]:
    """Put the file's name in front of any CheckpointError, which by itself names only the key."""
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(f"{where}: {error}") from None
