"""Rewrites the look-aheads in a schema's patterns, which llguidance's regular expressions lack.

The result allows no value that the original forbids. pydantic writes such patterns for `Decimal`.
"""

import re
from typing import Any

_LOOKAROUND = re.compile(r"\(\?<?[=!]")
_NOT_ONLY = re.compile(
    r"\^\(\?!\^?\[([^\]^\\]+)\]\*\$\)"
)  # ^(?!^[abc]*$): not just these characters
_LITERALS = "const", "enum", "default", "examples"


def without_lookarounds(schema: Any) -> Any:
    """Any that cannot be rewritten is left for llguidance to refuse."""
    if isinstance(schema, list):
        return [without_lookarounds(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    schema = {k: v if k in _LITERALS else without_lookarounds(v) for k, v in schema.items()}
    if isinstance(pattern := schema.get("pattern"), str) and (guard := _NOT_ONLY.match(pattern)):
        other = {"pattern": f"[^{guard[1].replace('-', '')}{'-' * ('-' in guard[1])}]"}
        if "-" not in guard[1][1:-1]:  # which would be a range
            schema |= {
                "pattern": "^" + pattern[guard.end() :],
                "allOf": [*schema.get("allOf", ()), other],
            }
    if isinstance(choices := schema.get("anyOf"), list):
        kept = [choice for choice in choices if not _looks_around(choice)]
        if any(choice != {"type": "null"} for choice in kept):
            schema["anyOf"] = kept
    return schema


def _looks_around(schema: Any) -> bool:
    pattern = schema.get("pattern") if isinstance(schema, dict) else None
    return isinstance(pattern, str) and bool(_LOOKAROUND.search(pattern))
