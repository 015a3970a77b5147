"""Reads the labels of a classifier's rows. A bad one raises ValueError."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import Any

_MOST_LABELS, _LONGEST = 1000, 100  # the latter in characters
_HANDFUL = 40  # rows
_WHOLE = re.compile(r"^(-?\d+)\.0$")  # pandas turns integers into floats if one is missing


class ClassId(int):
    """The value of a Dataset's ClassLabel. Its `name` is empty for -1, which means no label."""

    name: str


def label_text(value: Any, column: str) -> str:
    """Return the text that the model is to answer with, without any stray white space."""
    if isinstance(value, ClassId):
        value = value.name
    elif isinstance(value, int | float):
        value = _WHOLE.sub(r"\1", json.dumps(value))
    if not isinstance(value, str | None):
        raise ValueError(
            f"the row's {column} is {value!r:.60}, which is not one label. To learn it as JSON, "
            f"name completion_column={column!r}. A label for each token needs input_ids and labels"
        )
    if not (text := " ".join((value or "").split())):
        raise ValueError(
            f"the row's {column} is empty; fill it, or remove the row. To train on the texts "
            f"alone, drop the column with ignore_columns=[{column!r}] (--ignore-columns {column})"
        )
    return text.lower() if text.lower() in ("true", "false") else text


def label_key(text: str) -> str:
    """Return what the spellings of one label have in common."""
    return _WHOLE.sub(r"\1", unicodedata.normalize("NFKD", " ".join(text.split())).casefold())


def are_labels(distinct: Iterable[str], count: int) -> bool:
    """Return whether `count` answers with these distinct texts are choices among a few labels."""
    texts = list(distinct)
    is_short = all(len(text) <= _LONGEST and "\n" not in text for text in texts)
    return is_short and 2 <= len(texts) <= min(count // 2, _MOST_LABELS)


class LabelSet:
    """The labels of the rows so far. Each has the spelling in `known`, or else its first one."""

    def __init__(self, known: Iterable[str] = ()) -> None:
        self._known = {label_key(text): text for text in known}
        self._seen: dict[str, str] = {}
        self._counts = Counter[str]()  # of each kind of row
        self.respelled: dict[str, str] = {}

    def add(self, text: str) -> str:
        """Count a labelled row, and return its label's spelling."""
        self._count("labelled")
        key = label_key(text)
        if (spelling := self._seen.setdefault(key, self._known.get(key, text))) != text:
            self.respelled[text] = spelling
        return spelling

    def add_other(self, *, is_text: bool) -> None:
        """Count a row that has no label."""
        self._count("text" if is_text else "other")

    def spellings(self) -> list[str]:
        return [*(self._known | self._seen).values()]

    def learnt(self) -> list[str]:
        """Return all that a model should answer after these rows, or [] if it is no classifier."""
        # A handful of rows may well have a label each.
        rows = max(self._counts["labelled"], _HANDFUL)
        is_same_task = not self._known.keys().isdisjoint(self._seen)
        labels = self.spellings() if is_same_task else [*self._seen.values()]
        fits = are_labels(labels, rows + 2 * len(self._known))
        return sorted(labels) if fits and self._counts.keys() == {"labelled"} else []

    def _count(self, kind: str) -> None:
        self._counts[kind] += 1
        if self._counts["labelled"] and self._counts["text"]:
            this, earlier = ("no", "one") if kind == "text" else ("a", "none")
            raise ValueError(
                f"the row has {this} label, but an earlier text has {earlier}; give every text a "
                "label, or remove those without"
            )
