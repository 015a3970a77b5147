"""Splits an answer into its text and its tool calls, as it arrives."""

import re
from collections import deque
from collections.abc import Callable

from boostr.generation.tools.parsing import CallParser, Parsed
from boostr.generation.tools.syntax import ID

_LAST_MARK = re.compile(r"(<[^<>]*>|\S)\s*\Z")
# A call is parsed wherever it might end, but all attempts together read it at most this many
# times. So the time is linear, and a call full of false ends just comes out later.
_REREADS = 32


class CallReader:
    """Reads one character at a time, so the result does not depend on where the tokens end.

    A call is given once it is whole. If it never is, it stays text, and so does all that follows
    it, which might be the inside of one of its strings.
    """

    def __init__(self, parser: CallParser, allows: Callable[[Parsed], bool], *, many: bool) -> None:
        self.is_done = False  # whether it has the one call that is allowed
        self._parser, self._allows, self._many = parser, allows, many
        syntax = self._syntax = parser.syntax
        self._is_unmarked = not syntax.opening.strip()  # as in Llama, whose call is a whole answer
        brace = "{" * bool(syntax.object_keys)
        # Each maps the start of a call, without white space, to the text before its name.
        self._openings = {_squeezed(syntax.opening) + brace: syntax.opening}
        if self._is_unmarked and syntax.object_keys:
            self._openings = {f'{{"{key}"': "" for key in (*syntax.object_keys, "type")}
        self._sequels = self._openings.copy()
        if syntax.separator is not None:
            self._sequels[_squeezed(syntax.separator) + brace] = syntax.separator
        self._closing = _squeezed(syntax.closing)
        ends = [syntax.end or "}"] if syntax.style == "json" else [syntax.end, syntax.empty]
        self._ends = [[*found[1]] if (found := _LAST_MARK.search(end)) else ["}"] for end in ends]

        self._unread: deque[str] = deque()
        self._held: list[str] = []  # white space, and then a call or what may start one
        self._seen = ""  # outside a call, the same without white space
        self._lead: str | None = None  # inside a call, the text before its name
        self._parsed = 0  # characters read by all attempts at this call
        self._has_text = self._has_call = self._follows_call = self._is_listing = False
        self._out: list[str | Parsed] = []

    def add(self, text: str, *, last: bool = False) -> list[str | Parsed]:
        """Return the new text and calls, in order. `last` releases all that is held back."""
        self._unread += text
        while self._unread or (last and self._lead is not None and self._attempt()):
            if self.is_done:
                self._unread.clear()
            elif self._unread:
                self._read(self._unread.popleft())
        is_rest = self._follows_call and self._lead is None and self._closing.startswith(self._seen)
        if last and not is_rest:
            self._write("".join(self._held))
        out, self._out = self._out, []
        return out

    def _read(self, character: str) -> None:
        held = self._held
        held.append(character)
        if self._lead is not None:
            might_end = any(character == end[-1] and held[-len(end) :] == end for end in self._ends)
            if might_end and self._parsed <= _REREADS * len(held):
                self._attempt()
            return
        if character.isspace():
            return
        seen = self._seen = self._seen + character
        starts = self._sequels if self._is_listing else self._openings
        if self._is_unmarked and self._has_text:
            starts = {}
        if self._is_listing and seen == self._closing:
            self._held, self._seen, self._is_listing = [], "", False
        elif seen in starts:
            self._lead = starts[seen]
        elif not any(mark.startswith(seen) for mark in (*starts, self._closing * self._is_listing)):
            if "" in starts:  # only white space separates two calls
                self._lead = starts[""]
                return
            first = held.index(seen[0]) + 1  # a call may still start after this character
            self._unread.extendleft(reversed(held[first:]))
            self._write("".join(held[:first]))

    def _attempt(self) -> bool:
        assert self._lead is not None
        text = "".join(self._held)
        self._parsed += len(text)
        call = self._parser.parse(text, self._lead)
        if call is None or not self._allows(call):
            return False
        if self._has_text and not self._has_call:  # the template will put its own gap back
            self._write(text[: len(text) - len(text.lstrip())].removesuffix(self._syntax.gap))
        self._out.append(call)
        self._unread.extendleft(reversed(text[call.end :]))
        self._held, self._seen, self._lead, self._parsed = [], "", None, 0
        self._has_call = self._follows_call = self._is_listing = True
        self.is_done = not self._many
        return True

    def _write(self, text: str) -> None:
        if text := text.lstrip() if self._has_call and not self._has_text else text:
            is_more = self._out and isinstance(self._out[-1], str)
            self._out.append(f"{self._out.pop()}{text}" if is_more else text)
        self._held, self._seen, self._lead = [], "", None
        self._has_text, self._follows_call, self._is_listing = True, False, False


def _squeezed(text: str) -> str:
    """Return the text up to any id, without white space."""
    return "".join(text.partition(ID)[0].split())
