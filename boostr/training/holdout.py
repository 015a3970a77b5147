"""Splits data into the rows to train on and the rows to hold out."""

import dataclasses
import hashlib
import itertools
import json
import warnings
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from boostr.data.encoding import shared_length
from boostr.data.labels import ClassId, LabelSet
from boostr.data.messages import is_messages_as_text
from boostr.data.rows import Chat, Ids, Labelled, Pair, Preference, Row
from boostr.data.tables import Cells
from boostr.errors import DataError
from boostr.labels import IGNORED_LABEL
from boostr.models import Decoder
from boostr.training.data import PREVIEWS, Examples
from boostr.training.examples import Example
from boostr.training.options import Options


@dataclass(frozen=True)
class HeldOut:
    examples: list[Example]
    previews: list[tuple[Row, Example]]  # a few rows, each with its first example
    jsonl: bytes | None = None  # the rows of a split, with the columns that they came with


def held_out_from(
    model: Decoder, training: Examples, options: Options, when: datetime | None = None
) -> tuple[HeldOut, list[Example] | None]:
    """Return a run's held-out examples and, if `training` has been read, those to train on."""
    if options.eval_fraction:
        return _split(training, options)
    if options.eval_data is None:
        return HeldOut([], []), None
    given = Examples(model, options.eval_data, options, "eval_data", when, preferences=True)
    # The training rows come first, since they decide how each label is spelled.
    rest = None if training.may_be_endless and options.steps is not None else training.all()
    given.labels = LabelSet(training.labels.spellings())
    return HeldOut(given.all(), given.previews), rest


def _split(examples: Examples, options: Options) -> tuple[HeldOut, list[Example]]:
    """Hold out `eval_fraction` of the rows. Rows that have the same prompt stay together.

    The choice depends on the prompts and the seed, and not on the order of the rows or the model.
    """
    if examples.may_be_endless and options.steps is not None:
        raise DataError(
            "eval_fraction must read all the rows, but with steps an iterable that has no length "
            "is streamed; pass list(data), or give eval_data instead"
        )
    keys, lines, encoded = [], [], []
    spared: dict[str, bytes] = {}  # each label's highest key, which stays in training
    for given, row, own in examples.rows(whole_texts=True):  # one pass, as it may be a pipe
        keys.append(hashlib.sha256(json.dumps([options.seed, _prompt(row)]).encode()).digest())
        lines.append(_as_line(given, row))
        encoded.append(own)
        if isinstance(row, Labelled):
            spared[row.answer] = max(spared.get(row.answer, b""), keys[-1])
    if not keys:
        raise examples.nothing_to_learn()
    examples.report_cuts()
    if len(set(keys)) == 1:
        cause = "is a single row" if len(keys) == 1 else "has the same prompt in every row"
        raise DataError(
            f"{examples.name} {cause}, so eval_fraction cannot split it; add other rows, or give "
            "eval_data (--eval-data) instead"
        )
    if set(keys) == set(spared.values()):
        warnings.warn("each label has one text, so a held-out label is never learnt", stacklevel=2)
        spared.clear()
    chosen = held_out_keys(keys, options.eval_fraction, set(spared.values()))
    held = [at for at, key in enumerate(keys) if key in chosen]
    shown = sorted(held, key=keys.__getitem__)[:PREVIEWS]  # the file may be sorted by its answers
    # Reading these few again takes less memory than keeping every row.
    rows = ((options.columns.read(json.loads(lines[at])), encoded[at][0]) for at in shown)
    held_out = HeldOut(
        [example for at in held for example in encoded[at]],
        [(row, example) for row, example in rows if row is not None],
        b"".join(lines[at] for at in held),
    )
    rest = (own for key, own in zip(keys, encoded, strict=True) if key not in chosen)
    return held_out, list(itertools.chain.from_iterable(rest))


def held_out_keys(
    keys: Sequence[bytes], fraction: float, spared: Collection[bytes] = ()
) -> set[bytes]:
    """Choose the lowest keys whose rows fit in `fraction`. There is at least one, and never all."""
    sizes, chosen = Counter(key for key in keys if key not in spared), set()
    room = min(round(fraction * len(keys)), len(keys) - 1)
    for key in sorted(sizes):
        if sizes[key] <= room:
            chosen.add(key)
            room -= sizes[key]
    return chosen or {min(sorted(sizes), key=sizes.__getitem__)}


def _prompt(row: Row) -> Any:
    """Return all that comes before a row's first answer, without letter case and spacing."""
    if isinstance(row, Preference):
        with suppress(ValueError):  # with chat=False, dialogues need not be valid conversations
            row = row.as_chat()
        one, other = row.chosen, row.rejected
        if isinstance(one, str) and isinstance(other, str):
            return _prompt(one[: shared_length(one, other)])
        return _prompt(one)
    if isinstance(row, Ids):
        start = next(at for at, label in enumerate(row.labels) if at and label != IGNORED_LABEL)
        return [*map(int, row.ids[:start] if start > 1 else row.ids)]
    row = row.as_chat() if isinstance(row, Pair) else row
    if isinstance(row, Chat):
        texts = [message.get("content") for message in row.messages[: row.learnt_turns()[0]]]
    else:
        texts = [row]
    return [" ".join(str(text).casefold().split()) for text in texts]


def _as_line(given: Any, row: Row) -> bytes:
    """Return a line of JSON that is read as `row` again."""
    if isinstance(given, Cells) and not isinstance(row, str):  # a cell holds messages as text
        given = {name: _parsed(cell) for name, cell in given.items()}
    elif isinstance(given, Mapping):
        given = {str(name): value for name, value in given.items()}
        # JSON has no place for the names of classes, so a label is written as its name.
        answer = row.messages[-1]["content"] if isinstance(row, Chat) else None
        for name, value in given.items():
            if isinstance(value, ClassId) and (isinstance(row, Labelled) or value.name == answer):
                given[name] = value.name
    line = json.dumps(given, ensure_ascii=False, skipkeys=True, default=_plain)
    return line.encode(errors="backslashreplace") + b"\n"


def _parsed(cell: str) -> Any:
    try:
        return json.loads(cell) if is_messages_as_text(cell) else cell
    except (ValueError, RecursionError):  # in a column that is not used
        return cell


def _plain(value: Any) -> Any:
    """Convert what JSON has no type for: arrays, an API client's messages, dates and so on."""
    for method in "tolist", "model_dump":
        if hasattr(value, method):
            return getattr(value, method)()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    return dict(value) if isinstance(value, Mapping) else str(value)
