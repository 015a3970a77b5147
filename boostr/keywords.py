"""Refuses a keyword that a function which takes `**options` does not know."""

import difflib
from collections.abc import Collection, Iterable


def refuse_unknown(kind: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(name, known, 1)
            hint = f"did you mean {close[0]!r}?" if close else f"the options are {', '.join(known)}"
            raise TypeError(f"unknown {kind} option {name!r}; {hint}")
