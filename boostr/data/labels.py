"""Reads the labels of a classifier's rows. A bad one raises ValueError."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import Any

_MOST_LABELS, _LONGEST = 1000, 100  # the latter in characters
_INVISIBLE = dict.fromkeys(map(ord, "\u00ad\u200b\u200e\u200f\u2060\ufeff"))  # left by pasting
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
    if not (text := _tidy(value or "")):
        raise ValueError(
            f"the row's {column} is empty; fill it, or remove the row. To train on the texts "
            f"alone, drop the column with ignore_columns=[{column!r}] (--ignore-columns {column})"
        )
    return text.lower() if text.lower() in ("true", "false") else text


def label_key(text: str) -> str:
    """Return what the spellings of one label have in common."""
    return _WHOLE.sub(r"\1", unicodedata.normalize("NFKD", _tidy(text)).casefold())


def _tidy(text: str) -> str:
    return " ".join(text.translate(_INVISIBLE).split())


def are_labels(distinct: Iterable[str], count: int) -> bool:
    """Return whether `count` answers with these distinct texts are choices among a few labels."""
    texts = list(distinct)
    is_short = all(len(text) <= _LONGEST and "\n" not in text for text in texts)
    return is_short and 2 <= len(texts) <= min(count // 2, _MOST_LABELS)


class LabelSet:
    """The labels of the rows so far. Each has the spelling in `known`, or else the one chosen."""

    def __init__(self, known: Iterable[str] = ()) -> None:
        self._known = {label_key(text): text for text in known}
        self._seen: dict[str, str] = {}
        self._commonest: dict[str, str] = {}
        self._counts = Counter[str]()  # of each kind of row
        self.respelled: dict[str, str] = {}

    def choose_spellings(self, texts: Iterable[str]) -> None:
        """Spell each label as most of `texts` do. Without this, its first spelling is used."""
        self._commonest = {label_key(text): text for text, _ in Counter(texts).most_common()[::-1]}

    def add(self, text: str) -> str:
        """Count a labelled row, and return its label's spelling."""
        self._count("labelled")
        key = label_key(text)
        chosen = self._known.get(key) or self._commonest.get(key, text)
        if (spelling := self._seen.setdefault(key, chosen)) != text:
            self.respelled[text] = spelling
        return spelling

    def add_other(self, answers: Iterable[str], *, is_text: bool) -> None:
        """Count a row that has no label. One whose `answers` are known labels leaves the list."""
        keys = set(map(label_key, answers)) if self._known else set()
        if not (keys and keys <= self._known.keys()):
            self._count("text" if is_text else "other")

    def spellings(self) -> list[str]:
        return [*(self._known | self._seen).values()]

    def learnt(self) -> list[str]:
        """Return all that a model should answer after these rows, or [] if it is no classifier."""
        return [] if self._obstacle() else sorted(self.spellings())

    def surprise(self) -> str | None:
        """Describe what these rows do to the model's labels, if a user might not expect it."""
        if (obstacle := self._obstacle()) and (self._known or self._seen):
            return f"the trained model is not held to a list of labels, since {obstacle}"
        if self._known and self._seen and self._known.keys().isdisjoint(self._seen):
            return (
                "none of the labels is one of the model's, so it now answers with the old and the "
                "new. For another task, start from the base model"
            )
        return None

    def _obstacle(self) -> str | None:
        labels = self.spellings()
        if self._counts.keys() - {"labelled"}:
            return "some rows do not have just a text and a label"
        if not are_labels(labels, 2 * len(labels)):
            return f"a classifier needs 2 to {_MOST_LABELS} labels of at most {_LONGEST} characters"
        return None

    def _count(self, kind: str) -> None:
        self._counts[kind] += 1
        if self._counts["labelled"] and self._counts["text"]:
            this, earlier = ("no", "one") if kind == "text" else ("a", "none")
            raise ValueError(
                f"the row has {this} label, but an earlier text has {earlier}; give every text a "
                "label, or remove those without"
            )
