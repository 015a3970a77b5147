"""Holds one reply to a grammar, token by token."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from boostr.generation.grammar import Grammar, error_of
from boostr.generation.reply import Reply

_MAX_BLANKS = 4  # whitespace tokens between a reasoning block and the value


class Guide:
    """Tracks one reply's progress through its grammar, which applies only after any reasoning."""

    def __init__(self, grammar: Grammar, reply: Reply, prompt: Sequence[int]) -> None:
        self.grammar, self._matcher, self._reply = grammar, grammar.matcher(), reply
        self._vocabulary = grammar.vocabulary
        self._in_reasoning = reply.state == "reasoning"
        # The runs of marker tokens that may come next, and whether one of them must.
        self._runs = reply.form.openings(prompt) if reply.state == "undecided" else []
        if grammar.has_calls:  # Harmony reasons first, and the grammar writes the next header
            del self._runs[1:]
        self._is_forced = reply.form.is_harmony
        self._blanks = 0  # whitespace tokens still allowed before the value

    def token_mask(self) -> NDArray[np.bool_]:
        """Return a mask [V] that is True for the tokens that cannot come next."""
        if self._in_reasoning:
            barred = [*self._vocabulary.ends, *self._reply.form.barred_in_reasoning]
            return np.isin(np.arange(self._vocabulary.size), barred, kind="table")
        if self._runs and self._is_forced:
            mask = np.ones(self._vocabulary.size, np.bool_)
        else:
            bits = ~np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
            mask = np.unpackbits(bits, count=self._vocabulary.size, bitorder="little").view(
                np.bool_
            )
        mask[[run[0] for run in self._runs]] = False
        return mask & ~self._vocabulary.blanks if self._blanks else mask

    def add(self, token: int, text: str) -> bool:
        """Consume a token that added `text` to the answer. Return whether the value is complete."""
        tokens, followed = [token], [run[1:] for run in self._runs if run[0] == token]
        self._runs, self._is_forced = [*filter(None, followed)], True
        was_reasoning, self._in_reasoning = self._in_reasoning, self._reply.state == "reasoning"
        if followed or self._in_reasoning:
            return False
        if was_reasoning:
            self._runs = [*filter(None, [self._reply.form.after_reasoning(self.grammar.has_calls)])]
            self._blanks = 0 if self._runs else _MAX_BLANKS
            if not text:
                return False
            tokens = self._vocabulary.tokens.tokenize_str(text)  # it shares a token with the tag
        elif self._blanks and self._vocabulary.blanks[token]:
            self._blanks -= 1
            return False
        self._blanks = 0
        self._matcher.consume_tokens(tokens)
        return self._matcher.is_stopped()

    @property
    def error(self) -> ValueError | None:
        if not self._matcher.is_error():
            return None
        cause = error_of(self._matcher)
        return ValueError(f"the answer cannot go on within {self.grammar.name}: {cause}")
