"""Guesses that a text will go on as it did the last time that its latest tokens occurred."""

from collections.abc import Iterable
from itertools import islice

_ORDERS = 4, 2, 1  # the lengths of the n-grams that are indexed, the longest first
LONGEST_MATCH = 32  # a longer match predicts no better, and stopping here bounds a token's work


class NGrams:
    """An index of a growing sequence. Each token takes constant time and memory.

    `match` is the number of last tokens that also occur earlier, or 0 if there is no guess.
    """

    def __init__(self, tokens: Iterable[int]) -> None:
        self._tokens = known = [*tokens]
        # From an n-gram's hash to the position after its latest occurrence. A collision does no
        # harm, since the tokens themselves are compared.
        self._ends: dict[int, int] = {}
        for order in _ORDERS:
            grams = zip(*(islice(known, at, len(known) - 1) for at in range(order)), strict=False)
            self._ends.update(zip(map(hash, grams), range(order, len(known)), strict=True))
        self._source = self.match = 0  # the guess is the token at `_source`
        self._search()

    def add(self, token: int) -> bool:
        """Append a token, and return whether it was the guess."""
        tokens = self._tokens
        is_right = self.match > 0 and tokens[self._source] == token
        tokens.append(token)
        self._source += 1
        self.match = min(self.match + 1, LONGEST_MATCH) if is_right else 0
        self._search()
        return is_right

    def guess(self, count: int) -> list[int]:
        """Return the next `count` tokens, or none. A copy that reaches the end repeats itself."""
        copied = self._tokens[self._source : self._source + count] if self.match else []
        return (copied * count)[:count]

    def _search(self) -> None:
        """Index the n-grams that end the sequence, and move to any longer match among them."""
        tokens, ends, length = self._tokens, self._ends, len(self._tokens)
        for order in _ORDERS:
            if order > length:
                continue
            key = hash(tuple(tokens[-order:]))
            end, ends[key] = ends.get(key, 0), length
            if end and self.match < LONGEST_MATCH and order >= min(self.match, _ORDERS[0]):
                match, most = 0, min(end, LONGEST_MATCH)
                while match < most and tokens[end - 1 - match] == tokens[-1 - match]:
                    match += 1
                if match > self.match:
                    self._source, self.match = end, match
