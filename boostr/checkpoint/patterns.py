"""Regular expressions from a file, which could otherwise take any time and memory."""

import math
import re
import time
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from boostr.errors import CheckpointError

MAX_LENGTH = 100_000  # characters, times the counts of its repeats, which compiling writes out
MAX_SECONDS = 10.0  # of processor time, for all of a file's patterns
_MOST_FOR_ONE = 1.0  # seconds
_PATH = re.compile(r"\w+(\.\w+)*")


@dataclass
class Budget:
    """The time that is left for the patterns under one key."""

    key: str
    spent: float = 0.0

    @contextmanager
    def spending(self, pattern: str) -> Iterator[None]:
        start = time.thread_time()
        try:
            yield
        except (TimeoutError, MemoryError):
            self.spent = math.inf
        self.spent += time.thread_time() - start
        if self.spent > MAX_SECONDS:
            raise CheckpointError(
                f"the patterns in {self.key} take too long to match, at {pattern!r:.100}; list the "
                "modules by name"
            )


class Pattern:
    """`form` is the expression that it stands in."""

    def __init__(self, text: str, budget: Budget, form: str = "{}") -> None:
        import regex  # type: ignore[import-untyped]  # unlike re, it can be given a time limit

        self._text, self._budget = text, budget
        if _written_out(text) > MAX_LENGTH:
            raise CheckpointError(f"{budget.key} has a pattern that is too large: {text!r:.100}")
        with budget.spending(text), warnings.catch_warnings(action="ignore"):
            try:
                re.compile(form.format(text))  # its writer's dialect, of which regex has more
                self._compiled = regex.compile(form.format(text), cache_pattern=False)
            except (re.error, regex.error, RecursionError, OverflowError, ValueError) as error:
                raise CheckpointError(
                    f"{budget.key} has the broken pattern {text!r:.100}: {error!s:.100}"
                ) from None

    def starts(self, name: str) -> bool:
        with self._budget.spending(self._text):
            found = self._compiled.match(name, timeout=_MOST_FOR_ONE)
        return found is not None


class Endings:
    """Patterns for the end of a module's path, as peft matches them.

    A file may have one for each of many thousand experts, so those that are plain paths are looked
    up, and not tried in turn.
    """

    def __init__(self, texts: Iterable[str], key: str) -> None:
        self._budget = Budget(key)
        self._paths: dict[str, int] = {}
        self._dots: dict[int, set[frozenset[int]]] = defaultdict(set)  # their places, by length
        self._others: dict[int, Pattern] = {}
        for number, text in enumerate(texts):
            if len(text) <= MAX_LENGTH and _PATH.fullmatch(text):
                self._paths.setdefault(text, number)
                self._dots[len(text)].add(frozenset(i for i, c in enumerate(text) if c == "."))
            else:
                self._others[number] = Pattern(text, self._budget, r"(.*\.)?({})\Z")

    def first(self, path: str) -> int | None:
        """The number of the first that matches."""
        found = [number for number, pattern in self._others.items() if pattern.starts(path)]
        with self._budget.spending(path):
            for end in path, *(path[i + 1 :] for i, c in enumerate(path) if c == "."):
                for dots in self._dots.get(len(end), ()):  # a dot stands for any character
                    text = "".join("." if i in dots else c for i, c in enumerate(end))
                    found += [self._paths[text]] if text in self._paths else []
        return min(found, default=None)


def _written_out(text: str) -> int:
    """A bound on its length, as if each counted repeat held all the others."""
    if re.search(r"\(\?[a-z]{0,8}x", text):  # in a verbose one, spaces can hide a count
        return MAX_LENGTH + 1
    length = len(text)
    for count in re.finditer(r"\{0*(\d{1,9})", text):
        if length > MAX_LENGTH:
            break
        length *= max(int(count[1]), 1)
    return length
