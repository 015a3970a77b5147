"""Says why text is not JSON, where the parser only says what it expected."""

import json

_HABITS = {
    ("```",): "a Markdown code fence",
    ("//", "/*", "#"): "a comment",
    ("'",): "single quotes, as Python prints them",
    ("True", "False", "None", "nan"): "Python's spelling of true, false or null",
    ("\u201c", "\u201d", "\u201e"): "curly quotes",
    ("\xa0",): "a no-break space",
    ("<",): "HTML or XML",
}


def json_fault(error: Exception) -> str:
    """Without the place. `error` is whatever the parser raised."""
    if not isinstance(error, json.JSONDecodeError):
        return "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
    text, at = error.doc, error.pos
    if error.msg.startswith("Invalid \\"):
        return "a backslash in a string must be doubled"
    if error.msg.startswith("Invalid control"):
        return "a string is not closed, or has a line break or tab that must be \\n or \\t"
    after_comma = text[max(at - 200, 0) : at].rstrip().endswith(",")
    if "trailing comma" in error.msg or (after_comma and text.startswith(("}", "]"), at)):
        return "a comma follows the last item"
    found = (habit for starts, habit in _HABITS.items() if text.startswith(starts, at))
    return f"it has {habit}" if (habit := next(found, None)) else error.msg
