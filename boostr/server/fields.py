"""Reads a request's fields, so that each is honoured, known to be harmless, or refused."""

import json
from collections.abc import Mapping
from typing import Any, NoReturn, Self

from boostr.generation.options import Options
from boostr.keywords import validated
from boostr.server.errors import ApiError


class Fields:
    """A JSON object whose fields are taken one by one. A null counts as absent."""

    def __init__(self, values: Any, path: str = "") -> None:
        if not isinstance(values, dict):
            raise ApiError(400, f"{path[:-1] or 'the body'} must be a JSON object")
        self._left = {name: value for name, value in values.items() if value is not None}
        self._path, self._parts = path, list[Fields]()

    @classmethod
    def parse(cls, body: bytes | bytearray) -> Self:
        def refuse(constant: str) -> NoReturn:
            raise ValueError(f"{constant} is not a number")

        try:
            return cls(json.loads(body, parse_constant=refuse))
        except ValueError as error:
            raise ApiError(400, f"the body is not valid JSON: {error}") from None

    def take(self, name: str, kind: Any, default: Any = None) -> Any:
        """Return a field, checked against the annotated type `kind`."""
        if name not in self._left:
            return default
        try:
            return validated(self._path + name, self._left.pop(name), kind)
        except ValueError as error:
            raise ApiError(400, str(error), param=self._path + name) from None

    def require(self, name: str, kind: Any) -> Any:
        if name not in self._left:
            raise self.error(name, "is required")
        return self.take(name, kind)

    def option(self, name: str, ours: str | None = None) -> Any:
        """Return a field that has the type of one of the engine's options."""
        return self.take(name, Options.__annotations__[ours or name])

    def part(self, name: str) -> "Fields":
        """Return an inner object, which is empty if absent. `finish` covers it too."""
        self._parts.append(part := Fields(self._left.pop(name, {}), f"{self._path}{name}."))
        return part

    def ignore(self, *names: str) -> None:
        """Accept fields that cannot change the answer."""
        for name in names:
            self._left.pop(name, None)

    def allow_only(self, neutral: Mapping[str, Any]) -> None:
        """Accept fields that are not implemented, but only at the value that does nothing."""
        for name, value in neutral.items():
            if self._left.pop(name, value) != value:
                raise self.error(name, f"is supported only as {json.dumps(value)}")

    def finish(self) -> None:
        """Refuse any field that is left, since it might have been meant to change the answer."""
        for name in self._left:
            raise self.error(name[:80], "is not supported; remove it")
        for part in self._parts:
            part.finish()

    def error(self, name: str, problem: str) -> ApiError:
        return ApiError(400, f"{self._path}{name} {problem}", param=self._path + name)
