"""Checks JSON schemas, rewrites them for llguidance, and validates values against them."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from pydantic_core import SchemaError, SchemaValidator, core_schema

MAX_PROPERTIES = 5000  # of one object, as in OpenAI's structured outputs
MAX_CHARACTERS = 1_000_000  # of a schema, a list of tools or a list of choices, as JSON
# Values are formatted as by json.dumps. A model that is free to add whitespace may never stop.
_FORMAT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_WRAPPERS = "json_schema", "schema", "function", "parameters", "input_schema"
_ANNOTATIONS = "title", "description", "default", "examples", "definitions"  # constrain nothing
_LITERALS = "const", "enum", "default", "examples"  # their values are data, not schemas
_LOOKAROUND = re.compile(r"\(\?<?[=!]")
_NOT_ONLY = re.compile(r"\^\(\?!\^?\[([^\]^\\]+)\]\*\$\)")  # ^(?!^[abc]*$): not only a, b and c


def schema_source(value: Any) -> Any:
    """Return the `json_schema` option as a dict or as JSON text, or raise ValueError."""
    if isinstance(value, dict | str):
        return value
    if hasattr(value, "model_json_schema"):
        return value.model_json_schema()
    raise ValueError("it should be a dict, JSON text or a pydantic model")


def require_libraries(purpose: str) -> None:
    try:
        import jsonschema  # noqa: F401
        import llguidance  # noqa: F401
    except ImportError as error:
        raise ImportError(f"{purpose} needs {error.name}, from boostr's json extra") from None


def check_size(name: str, text: str, limit: int = MAX_CHARACTERS) -> None:
    if len(text) > limit:
        raise ValueError(f"{name} has {len(text):,} characters, and the limit is {limit:,}")


def checked_schema(source: Any) -> Any:
    """Return the schema in the option `json_schema`, or raise ValueError."""
    try:
        text = source if isinstance(source, str) else json.dumps(source, allow_nan=False)
        schema = _unwrapped(json.loads(text))
        widest = _max_properties(schema)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"json_schema is not a JSON object: {error}") from None
    check_size("json_schema", text)
    if not isinstance(schema, dict | bool):
        raise ValueError(f"json_schema is not a JSON object: {schema!r:.80}")
    _refuse_example(schema)
    if widest > MAX_PROPERTIES:
        raise ValueError(
            f"json_schema has an object of {widest:,} properties, and the limit is "
            f"{MAX_PROPERTIES:,}"
        )
    return schema


def for_llguidance(schema: Any) -> dict[str, Any]:
    """Return a schema that llguidance can compile, with its options set to enforce all of it."""
    schema = _without_lookarounds(schema) if isinstance(schema, dict) else {"allOf": [schema]}
    own = given if isinstance(given := schema.get("x-guidance"), dict) else {}
    return {**schema, "x-guidance": _FORMAT | own | {"lenient": False, "coerce_one_of": False}}


def violation(schema: Any, value: Any) -> str | None:
    """Return how a value breaks a schema, if it does.

    llguidance misses a few cases: a repeated key counts twice towards `minProperties`, and a
    range narrower than 1 may take its exclusive bound.
    """
    import jsonschema
    from referencing import Registry

    # If jsonschema itself fails, as on an older draft's keywords, llguidance is trusted.
    with contextlib.suppress(Exception):
        kind = jsonschema.validators.validator_for(schema)
        linear = jsonschema.validators.extend(kind, {"pattern": _pattern_errors})
        listed = _with_listed_keys(schema, _keys_in(value))
        for found in linear(listed, registry=Registry()).iter_errors(value):
            if not _may_be_spurious(found):
                kind.check_schema(schema)
                return str(found.message)[:300]
    return None


def _pattern_errors(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[Exception]:
    import jsonschema

    with contextlib.suppress(SchemaError):  # it has a lookaround
        if isinstance(value, str) and not _matcher(pattern)(value):
            yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")


def _matcher(pattern: str) -> Callable[[str], bool]:
    """Match with pydantic's regexes, which take linear time. Python's can take exponential time."""
    return SchemaValidator(core_schema.str_schema(pattern=pattern)).isinstance_python


def _with_listed_keys(schema: Any, keys: set[str]) -> Any:
    """Replace each pattern in `patternProperties` by a list of the `keys` that it matches.

    Several of jsonschema's keywords give those patterns to Python's regexes.
    """
    if isinstance(schema, list):
        return [_with_listed_keys(item, keys) for item in schema]
    if not isinstance(schema, dict):
        return schema
    schema = {name: _with_listed_keys(item, keys) for name, item in schema.items()}
    if isinstance(patterns := schema.get("patternProperties"), dict):
        schema["patternProperties"] = {}
        for number, (pattern, inner) in enumerate(patterns.items()):
            matched = "|".join(["(?!)", *map(re.escape, filter(_matcher(pattern), keys))])
            schema["patternProperties"][rf"(?#{number})\A(?:{matched})\Z"] = inner
    return schema


def _keys_in(value: Any) -> set[str]:
    if isinstance(value, dict):
        return set(value).union(*map(_keys_in, value.values()))
    return set[str]().union(*map(_keys_in, value if isinstance(value, list) else ()))


def _unwrapped(schema: Any) -> Any:
    """Extract the schema from OpenAI's `response_format`, or from the definition of a tool."""
    if not isinstance(schema, dict) or "properties" in schema:
        return schema
    if schema.get("type") == "json_object":
        return {"type": "object"}
    inner = (schema[key] for key in _WRAPPERS if isinstance(schema.get(key), dict))
    return next(map(_unwrapped, inner), schema)


def _without_lookarounds(schema: Any) -> Any:
    """Rewrite regex lookaheads, which llguidance lacks and pydantic writes for `Decimal`.

    The result allows no value that the original forbids. llguidance refuses any that remain.
    """
    if isinstance(schema, list):
        return [_without_lookarounds(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    schema = {k: v if k in _LITERALS else _without_lookarounds(v) for k, v in schema.items()}
    guard = _NOT_ONLY.match(pattern := _pattern(schema))
    if guard and "-" not in guard[1][1:-1]:  # a dash in the middle would make a range
        other = {"pattern": f"[^{guard[1].replace('-', '')}{'-' * ('-' in guard[1])}]"}
        schema["pattern"] = "^" + pattern[guard.end() :]
        schema["allOf"] = [*schema.get("allOf", ()), other]
    if isinstance(choices := schema.get("anyOf"), list):
        kept = [choice for choice in choices if not _LOOKAROUND.search(_pattern(choice))]
        if any(choice != {"type": "null"} for choice in kept):
            schema["anyOf"] = kept
    return schema


def _pattern(schema: Any) -> str:
    pattern = schema.get("pattern") if isinstance(schema, dict) else None
    return pattern if isinstance(pattern, str) else ""


def _refuse_example(schema: Any) -> None:
    """JSON Schema ignores unknown keys, so {"age": "integer"} would allow anything."""
    from jsonschema import Draft202012Validator

    keys = schema if isinstance(schema, dict) else {}
    unknown = [key for key in keys if key[:1] != "$" and key not in _ANNOTATIONS]
    if unknown and Draft202012Validator.VALIDATORS.keys().isdisjoint(keys):
        raise ValueError(
            f"json_schema has the key {unknown[0]!r:.40}, and no keyword of JSON Schema. Write it "
            'as {"type": "object", "properties": {...}}'
        )


def _max_properties(schema: Any) -> int:
    if isinstance(schema, list):
        return max(map(_max_properties, schema), default=0)
    if not isinstance(schema, dict):
        return 0
    own = len(names) if isinstance(names := schema.get("properties"), dict) else 0
    return max(own, _max_properties(list(schema.values())))


def _may_be_spurious(found: Any) -> bool:
    """Whether an error may be false: in Python 0.3 is no multiple of 0.1, and regexes differ."""
    return found.validator in ("multipleOf", "pattern") or any(map(_may_be_spurious, found.context))
