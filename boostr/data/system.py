"""Keeps a default system prompt in a chat template, where every program that runs it finds it.

The prompt is in one line of Jinja above the template, which adds a system message to any
conversation that does not start with one.
"""

import re

_START = (
    "{#- boostr: the default system prompt -#}"
    "{% if not messages or messages[0]['role'] not in ['system', 'developer'] %}"
    "{% set messages = [{'role': 'system', 'content': "
)
_END = "}] + messages %}{% endif %}\n"  # Jinja drops a line break that follows a tag
_LINE = re.compile(f"{re.escape(_START)}[^\n]*{re.escape(_END)}")
# llama.cpp reads no numeric escapes. It also recognises a model by the tags in its template, so the
# literal is split inside anything that could be one.
_ESCAPES = str.maketrans(
    {"\\": "\\\\", "'": "\\'", "\n": "\\n", "\r": "\\r", "<": "<' '", "[": "[' '"}
)


def with_system(source: str, text: str, *, as_parts: bool = False) -> str:
    """Return the template with `text` in place of any earlier default. Empty text removes that.

    `as_parts` is for templates that read a message's content only as a list of parts.
    """
    literal = f"'{text.translate(_ESCAPES)}'"
    content = f"[{{'type': 'text', 'text': {literal}}}]" if as_parts else literal
    return f"{_START}{content}{_END}" * bool(text) + without_system(source)


def without_system(source: str) -> str:
    return source.removeprefix(system_line(source))


def system_line(source: str) -> str:
    """Return the line that holds the template's default, or "" if it has none."""
    return found[0] if (found := _LINE.match(source)) else ""
