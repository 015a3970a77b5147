"""Runs a chat template in Jinja's sandbox, with the same results as transformers.

Importing transformers takes longer than reading a small model's weights, and a GGUF file needs it
for nothing else. Templates come with downloaded models, so they are not trusted.
"""

import dataclasses
import functools
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

_REASONING_KEYS = "reasoning_content", "thinking", "reasoning"
_time = ContextVar[datetime | None]("time", default=None)


@contextmanager
def at_time(when: datetime | None) -> Iterator[None]:
    """Have templates print this time, unless it is None, so that several processes render alike."""
    earlier = _time.set(when or _time.get())
    try:
        yield
    finally:
        _time.reset(earlier)


def now() -> datetime:
    return _time.get() or datetime.now()


def render(source: str, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
    if variables.get("continue_final_message"):  # rare, and intricate
        from transformers.utils.chat_template_utils import render_jinja_template

        variables = {"strftime_now": now().strftime, **variables}
        return str(render_jinja_template([messages], chat_template=source, **variables)[0][0])
    if not all(isinstance(document, dict) for document in variables.get("documents") or ()):
        raise TypeError("documents must be a list of dicts, each with a title and a text")
    given = {"tools": None, "documents": None, **variables, "messages": [*map(_aliased, messages)]}
    given.pop("continue_final_message", None)
    return _compiled(source).render(_plain(given))


def _aliased(message: dict[str, Any]) -> dict[str, Any]:
    """Offer a message's reasoning under both of the names that templates read."""
    for key in _REASONING_KEYS:
        if (thought := message.get(key)) is not None:
            return {"thinking": thought} | message | {"reasoning_content": thought}
    return message


def _plain(value: Any) -> Any:
    """Copy a value into JSON's types. The sandbox would let a template call an array's `tofile`."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    if isinstance(value, str | int | float):  # an enum, or another subclass
        return json.loads(json.dumps(value))
    if getattr(value, "shape", None) == ():  # a scalar of numpy's
        return _plain(value.item())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _plain({f.name: getattr(value, f.name) for f in dataclasses.fields(value)})
    if hasattr(value, "model_dump"):  # a pydantic model
        return _plain(value.model_dump())
    return f"<{type(value).__name__}>"


class _Generation(Extension):
    """Prints the body of `{% generation %}`, with which some templates mark the answers."""

    tags = {"generation"}  # noqa: RUF012  (Jinja declares it as a set)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _Namespace(Namespace):
    """Refuses private names, with which a template could imitate Python's own objects."""

    def __init__(self, /, *items: Any, **named: Any) -> None:
        super().__init__()
        for name, value in dict(*items, **named).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot have the attribute {name!r}")
        super().__setitem__(name, value)


def _dict(*items: Any, **named: Any) -> dict[Any, Any]:
    """Stands in for the class, whose unbound methods would change any dict in place."""
    return dict(*items, **named)


_dict.fromkeys = lambda *arguments: dict.fromkeys(*arguments)  # type: ignore[attr-defined]


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own filter, keep the order of the keys, and escape no HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@functools.lru_cache(maxsize=64)
def _compiled(source: str) -> Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(dict=_dict, namespace=_Namespace, raise_exception=_raise)
    sandbox.globals["strftime_now"] = lambda format: now().strftime(format)
    return sandbox.from_string(source)
