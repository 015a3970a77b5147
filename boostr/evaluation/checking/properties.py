"""What the engine relies on in a layer. Each property has a test, and advice for a failure."""

import inspect
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor, nn

from boostr.evaluation.checking.stand_ins import restoring, skip
from boostr.evaluation.checking.trial import PAD, Tokens, Trial, difference
from boostr.models import Cache

_ROOM = 48  # tokens in a row of a cache


class Property(NamedTuple):
    name: str
    test: Callable[[Trial], None]
    advice: str
    needs: Sequence["Property"] = ()  # where one of these fails, this one fails for that reason


def _read(
    trial: Trial, cache: Cache, rows: Sequence[Tokens], sizes: Sequence[int] = (1, 1)
) -> None:
    """Run rows of one length through a cache, in passes of these `sizes` and then the rest."""
    length = len(rows[0])
    for start, stop in itertools.pairwise([0, *itertools.accumulate(sizes), length]):
        if start < min(stop, length):
            trial.run([row[start:stop] for row in rows], cache)


def _started(trial: Trial, tokens: Tokens, room: int = _ROOM) -> Cache:
    trial.run([tokens], cache := trial.model.new_cache(1, room))
    return cache


def _repeatable(trial: Trial) -> None:
    trial.run([trial.medium])


def _causal(trial: Trial) -> None:
    half = len(trial.long) // 2
    trial.run([trial.long[:half] + trial.noise[half:]])


def _cached(trial: Trial) -> None:
    _read(trial, trial.model.new_cache(1, _ROOM), [trial.long], (9, 1, 1, 2, 17, 1, 1, 1, 1))
    _read(trial, trial.model.new_cache(1, len(trial.short)), [trial.short])


def _rows(trial: Trial) -> None:
    length = len(trial.short)
    trial.run([trial.noise[:length], trial.short, trial.short])
    _read(trial, trial.model.new_cache(2, _ROOM), [trial.long[:length], trial.short], (3, 1, 1))


def _restored(trial: Trial) -> None:
    first, rest = trial.medium[:6], trial.medium[6:]
    cache = _started(trial, first)
    snapshot, fork = cache.snapshot(), cache.fork()
    _read(trial, cache, [trial.noise[:4]], (1,))
    _read(trial, fork, [rest])
    cache.restore(snapshot)
    _read(trial, cache, [rest])
    cache.reset_row(0)
    _read(trial, cache, [trial.short], (3, 1))


def _grown(trial: Trial) -> None:
    _read(trial, _started(trial, trial.medium[:3], 3).with_capacity(_ROOM), [trial.medium[3:]])


def _uneven_rows(trial: Trial) -> None:
    cache = trial.model.new_cache(2, _ROOM)
    cache.copy_row(0, _started(trial, trial.medium[:6]))
    cache.copy_row(1, _started(trial, trial.short[:2]))
    rest = trial.medium[6:]
    _read(trial, cache, [rest, trial.short[2:][: len(rest)]])


def _trimmed(trial: Trial) -> None:
    for kept in 2, 7:  # within a small window, and past it
        cache = _started(trial, trial.medium[:kept])
        cache.mark()  # for the states that cannot trim; the others are trimmed as they claim
        trial.run([trial.noise[:3]], cache)
        cache.trim(0, kept)
        _read(trial, cache, [trial.medium[kept:]], (1,))


def _packed(trial: Trial) -> None:
    orders = (trial.medium, trial.short), (trial.short, trial.medium)
    positions = [[*range(len(first)), *range(len(second))] for first, second in orders]
    rows = [first + second for first, second in orders]
    trial.run(rows, position_ids=torch.tensor(positions, device=trial.model.device))


def _padded_rows(trial: Trial) -> list[Tokens]:
    short, pads = trial.short, [PAD] * 4
    return [pads + short, short + pads, short[:3] + pads + short[3:]]


def _padded(trial: Trial) -> None:
    trial.run(_padded_rows(trial))


def _padded_cache(trial: Trial) -> None:
    _read(trial, trial.model.new_cache(3, _ROOM), _padded_rows(trial), (3, 1, 1, 4, 1))


def _replayed(trial: Trial) -> None:
    model = trial.model
    for layer in model.modules():
        if getattr(layer, "replayable", False) and (name := _changed_variable(trial, layer)):
            trial.faults[layer] = f"a step changes the variable {name}, which a replay would not"
    if not (fault := _replay_fault(trial)):
        return
    # Hooks would change what is recorded, so find the block by leaving out the later ones.
    suspect: nn.Module = model
    with restoring(model):
        for block in reversed([*model.layers.children()]):
            skip(block)
            if not _replay_fault(trial):
                suspect = block
                break
    marked = (layer for layer in suspect.modules() if getattr(layer, "replayable", False))
    trial.faults.setdefault(next(marked, suspect), fault)


def _replay_fault(trial: Trial) -> str | None:
    def steps(*, op_by_op: bool) -> Iterator[Tensor]:
        model, ids = trial.model, trial.ids_of([trial.medium, trial.long[: len(trial.medium)]])
        cache = model.new_cache(2, _ROOM)
        for part in ids[:, :3], *ids[:, 3:].split(1, 1):
            out = model(part, cache=cache, output_hidden_states=op_by_op)
            yield torch.cat([out.last_hidden_state[:, -1], out.logits[:, -1]], 1)

    got, want = (torch.stack([*steps(op_by_op=way)]).nan_to_num(0, 0, 0) for way in (False, True))
    return difference(got, want)


def _changed_variable(trial: Trial, layer: nn.Module) -> str | None:
    """Return the name of a global or enclosing variable of `forward` that a decode step changes."""

    def variables() -> dict[str, object]:
        with suppress(TypeError, ValueError):  # it is not a Python function, or a cell is empty
            found = inspect.getclosurevars(layer.forward)
            named = {**found.globals, **found.nonlocals}.items()
            sizes = {k: len(v) for k, v in named if isinstance(v, list | dict | set | deque)}
            return sizes | {k: repr(v) for k, v in named if isinstance(v, int | float | str)}
        return {}

    if not variables():
        return None
    cache = trial.model.new_cache(1, _ROOM)
    trial.run([trial.short[:1]], cache)  # which may fill a table once and for all
    before = variables()
    trial.run([trial.short[1:2]], cache)
    return next((name for name, value in variables().items() if value != before.get(name)), None)


RUNS = Property(
    "a whole sequence runs",
    Trial.learn,
    "Without a cache, `state` is None, and so may be `step.mask` and `step.seq_idx`.",
)
_REPEATABLE = Property(
    "the same input gives the same output",
    _repeatable,
    "Keep what it remembers in its `State`, not in the module, and draw random numbers only in "
    "training mode.",
)
_CAUSAL = Property(
    "causality",
    _causal,
    "A token's output may depend only on itself and on earlier tokens.",
    [_REPEATABLE],
)
_CACHED = Property(
    "cached equals whole",
    _cached,
    "A pass may bring any part of a sequence. Keep what it needs of earlier tokens in the `State` "
    "from `new_state`, and take positions from `step.positions`. A wrapper must pass `step` and "
    "`state` on, to one call of the layer inside it.",
    [_REPEATABLE, _CAUSAL],
)
_ROWS = Property(
    "rows are independent",
    _rows,
    "Do not reduce over the batch, or use one row's values for all of them.",
    [*_CACHED.needs, _CACHED],
)
_RESTORED = Property(
    "snapshot, restore, fork and reset agree",
    _restored,
    "Hold all of its state in tensor fields of its `State`, with the batch first and zeros for an "
    "empty row. If they grow with the sequence, define `resized` and `used`.",
    _ROWS.needs,
)
_PADDED = Property(
    "padding changes nothing",
    _padded,
    "Treat the tokens where `step.mask` is false as absent.",
    _CACHED.needs,
)
PROPERTIES = (
    _REPEATABLE,
    _CAUSAL,
    _CACHED,
    _ROWS,
    _RESTORED,
    Property(
        "a cache can grow",
        _grown,
        "`State.resized` must give the shapes of `new_state`, and `used` all that was written.",
        [*_ROWS.needs, _RESTORED],
    ),
    Property(
        "rows of a cache can differ in length",
        _uneven_rows,
        "Take each row's own position from `step.positions`.",
        [*_ROWS.needs, _ROWS, _RESTORED],
    ),
    Property(
        "trimming undoes tokens",
        _trimmed,
        "`State.trim` must leave a row as it was at that length, or `can_trim` must be false.",
        [*_ROWS.needs, _RESTORED],
    ),
    Property(
        "packed equals alone",
        _packed,
        "Start afresh wherever `step.seq_idx` changes.",
        _CACHED.needs,
    ),
    _PADDED,
    Property(
        "padding changes nothing in a cache",
        _padded_cache,
        "Where `step.mask` is false, leave the row's state as it is.",
        [*_ROWS.needs, _ROWS, _PADDED],
    ),
    Property(
        "replayed steps equal the others",
        _replayed,
        "The Python of a layer with `replayable = True` runs only once. Remove that attribute, or "
        "keep all that changes between steps in the tensors of its `State`.",
        _ROWS.needs,
    ),
)
