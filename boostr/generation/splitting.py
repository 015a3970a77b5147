"""Splits what a model writes into its reasoning and its answer, as the text arrives."""

import re
from collections.abc import Callable, Sequence
from typing import Literal

from boostr.data.reasoning import Tags

HARMONY = START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"

# Precedes each of Harmony's calls, whose spelling an answer could imitate. No decoded text has it.
CALL_MARK = "\udfff"

State = Literal["undecided", "reasoning", "answer"]


class Splitter:
    """Takes everything for the answer. A subclass names markers, and changes state at each."""

    def __init__(self) -> None:
        self.state: State = "answer"
        self.has_reasoned = False
        self._held = self._thought = self._answer = ""

    def add(self, piece: str) -> tuple[str, str]:
        """Return the new reasoning and the new answer. What may start a marker is held back."""
        text = self._held + piece
        while text:
            markers = self._markers()
            if plain := _before_marker(text, markers):
                self._write(plain)
                text = text[len(plain) :]
            elif marker := next(filter(text.startswith, markers), None):
                self._pass(marker)
                text = text[len(marker) :]
            else:
                break
        self._held = text
        return self._taken()

    def flush(self, *, cut: bool) -> tuple[str, str]:
        """Return what is held back. If the reply was `cut` off, half a marker is dropped."""
        held, self._held = self._held, ""
        if held and not (cut and len(held) > 1):
            self._write(held)
        self._close()
        return self._taken()

    def _taken(self) -> tuple[str, str]:
        taken, self._thought, self._answer = (self._thought, self._answer), "", ""
        return taken

    def _begin_reasoning(self) -> None:
        self._thought += "\n\n" * self.has_reasoned
        self.state, self.has_reasoned = "reasoning", True

    def _markers(self) -> Sequence[str]:
        return ()

    def _pass(self, marker: str) -> None:
        raise NotImplementedError

    def _write(self, text: str) -> None:
        if self.state == "reasoning":
            self._thought += text
        else:
            self._answer += text

    def _close(self) -> None:
        """Write out whatever still waits for a marker."""


class TagSplitter(Splitter):
    """For reasoning between two tags, such as <think> and </think>.

    An answer may quote the tags, so a block can open only before it, unless `opens_anywhere`.
    """

    def __init__(self, tags: Tags, *, opened: bool, opens_anywhere: bool) -> None:
        super().__init__()
        self.state, self.has_reasoned = "reasoning" if opened else "undecided", opened
        (self._opening, self._closing), self._opens_anywhere = tags, opens_anywhere
        self._blank = ""  # white space, which is part of the answer only if there is no block

    def _markers(self) -> Sequence[str]:
        if self.state == "answer":
            return [self._opening] * self._opens_anywhere
        return [self._closing, *[self._opening] * (self.state == "undecided")]

    def _pass(self, marker: str) -> None:
        if marker == self._opening:
            self._begin_reasoning()
        else:
            self.state, self.has_reasoned = "undecided", True

    def _write(self, text: str) -> None:
        if self.state != "undecided":
            super()._write(text)
        elif text.isspace():
            self._blank += text
        else:
            self.state = "answer"
            self._answer += text.lstrip() if self.has_reasoned else self._blank + text

    def _close(self) -> None:
        if self.state == "undecided" and not self.has_reasoned:
            self._answer += self._blank


class HarmonySplitter(Splitter):
    """For gpt-oss, whose reply is a series of messages, each with a header that names a channel.

    The analysis channel is reasoning. The final and commentary channels are for the user. A message
    with a recipient is a tool call, and joins the answer as `to=RECIPIENT ARGUMENTS`, after a
    `CALL_MARK`.
    """

    def __init__(self, spell: Callable[[str], str], begun: str) -> None:
        """`spell` gives a marker's form in the text. `begun` is the prompt's last message."""
        super().__init__()
        self._names = {spell(marker): marker for marker in HARMONY}
        self._header, self._has_answered = "", False
        self.add(begun)
        self._given_header = self._header
        self._has_answered, self.has_reasoned = False, self.state == "reasoning"
        self._is_bare = True  # whether the model has written no marker

    def _markers(self) -> Sequence[str]:
        return [*self._names]

    def _pass(self, marker: str) -> None:
        self._is_bare, name = False, self._names[marker]
        if name != MESSAGE:
            goes_on = name == CHANNEL and self.state == "undecided"
            self.state, self._header = "undecided", f"{self._header} " * goes_on
        elif self.state == "undecided":
            recipient = re.search(r"\bto=(?!assistant\b|user\b)[\w.:/-]+", self._header)
            if not recipient and re.search(r"\banalysis\b", self._header):
                return self._begin_reasoning()
            self._answer += "\n\n" * self._has_answered
            self._answer += f"{CALL_MARK}{recipient[0]} " if recipient else ""
            self.state, self._has_answered = "answer", True

    def _write(self, text: str) -> None:
        if self.state == "undecided":
            self._header += text
        else:
            super()._write(text)

    def _close(self) -> None:
        """A model that ignores the format writes its answer where the header should be."""
        text = self._header.removeprefix(self._given_header)
        if self.state == "undecided" and self._is_bare and not " to=".startswith(text[:4]):
            self._answer += text


def _before_marker(text: str, markers: Sequence[str]) -> str:
    """Return the text up to the first marker, or up to a part of one at its end."""
    starts = (
        at
        for at in range(len(text) if markers else 0)
        if any(marker.startswith(text[at : at + len(marker)]) for marker in markers)
    )
    return text[: next(starts, len(text))]
