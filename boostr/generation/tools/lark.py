"""Writes the grammar of calls that match their tools' schemas, in llguidance's Lark notation."""

import json
import re
from collections.abc import Mapping
from typing import Any

from boostr.generation.schema import for_llguidance
from boostr.generation.tools.syntax import ID, CallSyntax
from boostr.generation.tools.values import branches

_ANY_TEXT = "/(?s:.*)/"
_ANY_TYPE = [{"type": kind} for kind in ("string", "number", "boolean", "null", "array", "object")]
_WORDS = {"boolean": '"true" | "false" | "True" | "False"', "null": '"null" | "None"'}


class CallGrammar:
    """Collects rules. Each method returns an expression over them.

    `markers` has the id of each token that llguidance takes as a whole, and not as text.
    """

    def __init__(self, syntax: CallSyntax, markers: Mapping[str, int]) -> None:
        self._syntax, self._markers = syntax, markers
        fixed = "\0".join(map(str, vars(syntax).values()))
        used = sorted((text for text in markers if text in fixed), key=len, reverse=True)
        self._marker = re.compile(f"({'|'.join(map(re.escape, [*used, ID]))})")
        self._rules: dict[str, str] = {}
        self._root: Any = None  # the schema of the tool at hand
        self._named: dict[str, str] = {}  # the rule for each part of that schema

    def source(self, start: str) -> str:
        return "".join(
            f"{name}: {body}\n" for name, body in {"start": start, **self._rules}.items()
        )

    def calls(self, schemas: Mapping[str, Any], *, many: bool) -> str:
        """One call to any of these tools or, with `many`, one or more."""
        syntax = self._syntax
        call = self._rule(" | ".join(self._call(name, schema) for name, schema in schemas.items()))
        more = f"({self.fixed(syntax.separator or '')} {call})*" * many
        return f"{self.fixed(syntax.opening)} {call} {more} {self.fixed(syntax.closing)}"

    def fixed(self, text: str) -> str:
        """Text of the template's, with its markers as their own tokens."""
        parts = self._marker.split(text)
        parts[::2] = (part and literal(part) for part in parts[::2])
        parts[1::2] = (
            "/[A-Za-z0-9]{9}/" if part == ID else f"<[{self._markers[part]}]>"
            for part in parts[1::2]
        )
        return " ".join(filter(None, parts))

    def json(self, schema: Any) -> str:
        return self._rule(f"%json {json.dumps(for_llguidance(schema))}")

    def _call(self, name: str, schema: Any) -> str:
        syntax, self._root, self._named = self._syntax, schema, {}
        if syntax.style == "json":
            value = self.json(_closed(schema))
            return (
                f"{literal(name)} {self.fixed(syntax.first_key)} {value} {self.fixed(syntax.end)}"
            )
        frame = syntax.first_key, syntax.next_key, syntax.end, syntax.empty
        forms = (self._pairs(branch, *frame) for branch in branches(schema, schema))
        return f"{literal(name)} ({' | '.join(forms)})"

    def _pairs(self, schema: Mapping[str, Any], first: str, sep: str, end: str, empty: str) -> str:
        """An object's properties in a fixed order, without any that are optional and skipped."""
        required = schema.get("required", [])
        properties = dict.fromkeys(required, True) | schema.get("properties", {})
        keys = [*dict.fromkeys([*schema.get("properties", {}), *required])]
        rest, starts = self.fixed(end), [self.fixed(empty)]
        for key in reversed(sorted(keys, key=str.lower) if self._syntax.sorts_keys else keys):
            pair = self._rule(f"{literal(key)} {self._value(properties[key])}")
            starts = [f"{self.fixed(first)} {pair} {rest}", *starts * (key not in required)]
            rest = self._rule(f"({self.fixed(sep)} {pair}){'?' * (key not in required)} {rest}")
        return " | ".join(starts)

    def _value(self, schema: Any) -> str:
        """A value, with the text that the syntax puts around it."""
        syntax = self._syntax
        before, after = map(self.fixed, syntax.around_other)
        if syntax.style == "quoted":
            return f"{before} {self._quoted(schema)}"
        options = branches(schema, self._root)
        kinds = {option.get("type") for option in options}
        if syntax.style == "python" or not kinds & {"string", None}:
            is_free = all(option.keys().isdisjoint({"const"}) for option in options)
            if is_free and kinds <= _WORDS.keys():  # templates write these as Python does
                return f"{before} ({' | '.join(_WORDS[str(kind)] for kind in kinds)}) {after}"
            return f"{before} {self._part(schema)} {after}"
        # Bare text can spell the other types too, so one expression must cover them all.
        texts = " | ".join(map(_text, options))
        return f"{self.fixed(syntax.around_string[0])} {self._string(texts)}"

    def _quoted(self, schema: Any) -> str:
        """A literal in the style "quoted". A rule is named before it is written, for recursion."""
        if (key := json.dumps(schema)) not in self._named:
            name = self._named[key] = self._rule("")
            options = branches(schema, self._root)
            options = _ANY_TYPE if any(not o.get("type") for o in options) else options
            self._rules[name] = " | ".join(map(self._quoted_option, options))
        return self._named[key]

    def _quoted_option(self, schema: dict[str, Any]) -> str:
        if schema["type"] == "string":
            return f"{self.fixed(self._syntax.around_string[1])} {self._string(_text(schema))}"
        if "const" in schema or schema["type"] not in ("array", "object"):
            return self._part(schema)
        if schema["type"] == "object" and schema.get("properties"):
            return self._pairs(schema, "{", ",", "}", "{}")
        if schema["type"] == "object":
            if (values := schema.get("additionalProperties", True)) is False:
                return '"{}"'
            pair = rf'/[\w.-]+/ ":" {self._quoted(values)}'
            return f'"{{" ({pair} ("," {pair})*)? "}}"'
        if "prefixItems" in schema:
            return '"[" {} "]"'.format(' "," '.join(map(self._quoted, schema["prefixItems"])))
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if most == 0:
            return '"[]"'
        item, limit = self._quoted(schema.get("items", True)), "" if most is None else most - 1
        more = f'("," {item}){{{max(least - 1, 0)},{limit}}}' * (most != 1)
        return f'"[" ({item} {more}){"?" * (not least)} "]"'

    def _string(self, text: str) -> str:
        """A string without escapes, and its closing mark."""
        after = self._syntax.around_string[1]
        for mark in {after.strip(), *self._syntax.forbidden}:
            text = f"({text}) & ~({_ANY_TEXT} {literal(mark)} {_ANY_TEXT})"
        # The lexer is greedy, so a mark that is ordinary text must be part of the same lexeme.
        spelled = self._marker.split(after)[0]
        self._rules[name := f"T{len(self._rules)}"] = f"({text}) {spelled and literal(spelled)}"
        return f"{name} {self.fixed(after[len(spelled) :])}"

    def _part(self, schema: Any) -> str:
        """JSON for a part of the tool's schema, whose references must still find their targets."""
        if isinstance(schema, dict) and '"$ref"' in json.dumps(schema):
            schema = _rerooted(schema, "tool") | {"$defs": {"tool": _rerooted(self._root, "tool")}}
        return self.json(schema)

    def _rule(self, body: str) -> str:
        self._rules[name := f"r{len(self._rules)}"] = body
        return name


def answer_or_call(answer: Any, schemas: Mapping[str, Any], keys: tuple[str, str]) -> Any:
    """Return one schema for an answer or a call, where a call is just a JSON object with `keys`.

    The lexer could not tell two separate grammars apart, since they start alike.
    """
    parts = {"answer": answer} | {f"tool{n}": _closed(s) for n, s in enumerate(schemas.values())}
    options: list[Any] = [{"$ref": "#/$defs/answer"}]
    for number, name in enumerate(schemas):
        properties = {keys[0]: {"const": name}, keys[1]: {"$ref": f"#/$defs/tool{number}"}}
        options.append(_closed({"properties": properties, "required": keys}))
    return {"anyOf": options, "$defs": {n: _rerooted(part, n) for n, part in parts.items()}}


def _text(schema: Mapping[str, Any]) -> str:
    """A regular expression for the bare text of one alternative."""
    if "const" in schema:
        value = schema["const"]
        return literal(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
    if schema.get("type") not in ("string", None):
        numbers = {"integer": "/-?(0|[1-9][0-9]*)/", "number": r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?/"}
        others = {"array": r"/\[(?s:.*)\]/", "object": r"/\{(?s:.*)\}/"}
        return f"({(_WORDS | numbers | others)[schema['type']]})"
    from llguidance import regex_to_lark

    least, most = (int(schema[key]) if key in schema else "" for key in ("minLength", "maxLength"))
    text = f"/(?s:.){{{least or 0},{most}}}/"
    if (pattern := schema.get("pattern")) is None:
        return text
    start, end = pattern.startswith("^"), pattern.endswith("$") and not pattern.endswith(r"\$")
    inner = regex_to_lark(pattern[start : len(pattern) - end], "dw")
    return f"({text} & /{'(?s:.*)' * (not start)}(?:{inner}){'(?s:.*)' * (not end)}/)"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _closed(schema: Any) -> Any:
    """Allow only the listed arguments, unless the schema says otherwise. Models invent others."""
    is_plain = schema.keys().isdisjoint({"$ref", "allOf", "anyOf", "oneOf"})
    if (
        is_plain
        and "properties" in schema
        and {*schema.get("required", ())} <= {*schema["properties"]}
    ):
        schema = {"additionalProperties": False} | schema
    return schema | {"type": "object"}


def _rerooted(schema: Any, name: str) -> Any:
    """Point a schema's references into the definition `name`, where its root will be."""
    if isinstance(schema, list):
        return [_rerooted(item, name) for item in schema]
    if not isinstance(schema, dict):
        return schema
    schema = {key: _rerooted(value, name) for key, value in schema.items()}
    if isinstance(target := schema.get("$ref"), str) and target.startswith("#"):
        schema["$ref"] = f"#/$defs/{name}{target[1:]}"
    return schema
