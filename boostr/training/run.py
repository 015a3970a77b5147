"""All that is decided, and checked, before a run's first step."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import torch

from boostr.data.sources import Data
from boostr.errors import CheckpointError, DataError
from boostr.lora.surgery import adapted_layers, trains_adapter
from boostr.models import Decoder
from boostr.runtime.devices import fastest_dtype
from boostr.training.base import SAMPLED, base_settings, codes_in_int8
from boostr.training.data import Batches, Examples, fingerprint
from boostr.training.dpo import objective_for
from boostr.training.examples import Example
from boostr.training.holdout import held_out_from
from boostr.training.options import Options
from boostr.training.output import Output
from boostr.training.replicas import Replicas
from boostr.training.state import RunInfo, restore_targets

# Keys of a run's settings.
_OFFSET, _HELD_OUT = "offset from UTC in seconds", "held-out data's fingerprint"


class Run:
    """A run's data, length and settings. The constructor makes every check that it can."""

    def __init__(
        self,
        model: Decoder,
        data: Data,
        output: Output | None,
        options: Options,
        comm: Replicas,
        undo_system: ExitStack,
    ) -> None:
        self.undo_system = undo_system  # restores the chat template if nothing is learnt
        self.model, self.output, self.comm = model, output, comm
        everyone = comm.everyone
        self.is_spread = options.shard or comm.is_split  # then a save needs every rank
        self.is_adapter = trains_adapter(model)
        with everyone.all_or_none("checking the output"):
            self.resumes = bool(output and output.check(options.resume, options.overwrite))
        if len({*everyone.gather(self.resumes, "finding the run to resume")}) > 1:
            raise CheckpointError(
                "only some of the ranks find the run to resume; give them all the same output, "
                "on a file system that they share"
            )
        if output and self.resumes:
            earlier = RunInfo.read(output.folder)
            restore_targets(model, output.folder)
            options, started = _inheriting(options, earlier), earlier.started
            offset = earlier.settings.get(_OFFSET)
        else:
            started = everyone.broadcast(int(time.time()), "the start")
            offset = None
        if not (isinstance(offset, int) and abs(offset) < 86400):  # the earliest states have none
            offset = everyone.broadcast(time.localtime(started).tm_gmtoff, "the time zone")
        # A template writes the date of the time and place at which the run began.
        when = datetime.fromtimestamp(started + offset, UTC).replace(tzinfo=None)
        self.options = options

        self.examples = Examples(model, data, options, when=when, preferences=True)
        self.held_out, rest = held_out_from(model, self.examples, options, when)
        self.batches = Batches(self.examples, options, comm.world_size, rest)
        if output:
            output.hold_out(self.held_out.jsonl, [data, options.eval_data])
        first = self.batches.first
        self.objective = objective_for(model, first, self.held_out.examples, options, comm)
        self.steps = self.batches.steps
        self.eval_every = self._eval_every()
        self._require_same_data((self.batches.fingerprint, self.steps))
        if comm.is_split:
            self._require_same_data(fingerprint(self.held_out.examples))

        fastest = fastest_dtype(comm.device if options.shard else model.device, model.dtype)
        name = options.precision or ("fp32" if fastest == torch.float32 else "bf16")
        default_lr = self.objective.adapter_lr if self.is_adapter else self.objective.full_lr
        self.lr = default_lr if options.lr is None else options.lr
        self.info = RunInfo(self.steps, name, started, self._settings(name) | {_OFFSET: offset})
        # The other values that the earlier run's settings may have.
        self.also_allowed: dict[str, Any] = {}
        if self.resumes:
            if earlier.settings.get(SAMPLED) != self.info.settings[SAMPLED] and not comm.is_split:
                self.also_allowed |= base_settings(model, codes_in_int8)
            self.also_allowed["keep_best"] = not options.keep_best
            if not (options.keep_best or options.patience):  # which compare old and new losses
                self.also_allowed[_HELD_OUT] = earlier.settings.get(_HELD_OUT)

    def batches_after(self, done: int) -> Iterator[list[Example]]:
        """Yield the remaining steps. A split model's ranks compare a stream as they read it."""
        batches = self.batches.after(done)
        if self.batches.fingerprint is not None or not self.comm.is_split:
            yield from batches
            return
        while True:
            with self.comm.everyone.all_or_none("reading a step"):
                batch = next(batches, None)
            self._require_same_data(batch and fingerprint(batch))
            if batch is None:
                return
            yield batch

    def _require_same_data(self, summary: object) -> None:
        if len({*self.comm.everyone.gather(summary, "the data")}) > 1:
            raise DataError(
                "the ranks were given different data or steps; give every rank all of the data, "
                "and each will take its own share"
            )

    def _eval_every(self) -> int:
        """To find the best step, evaluate ten times, or after each epoch if that is more often."""
        options = self.options
        if options.eval_every or not (options.keep_best or options.patience):
            return options.eval_every or self.steps
        return min(math.ceil(self.steps / 10), max(self.batches.per_epoch or self.steps, 10))

    def _settings(self, precision: str) -> dict[str, Any]:
        """Return the settings that the losses depend on, which a resumed run must share."""
        kept = "shuffle", "schedule", "warmup_steps", "weight_decay", "max_grad_norm"
        layers = adapted_layers(self.model).values()
        shapes = {(a.rank, a.scale * a.rank, a.dropout) for a in layers}
        held_out = self.held_out.examples
        return {
            "max_length": self.examples.encoder.max_length,
            "eval_fraction": self.options.eval_fraction,
            "system prompt": self.options.system,
            "seed": self.options.seed,
            "data fingerprint": self.batches.fingerprint,
            "batch_size * grad_accum * ranks": self.batches.size,
            "lr": self.lr,
            "precision": precision,
            "adapter's rank, alpha and dropout": sorted(map(list, shapes)),
            **(base_settings(self.model) if self.output else {}),
            **self.objective.settings(),
            **{name: getattr(self.options, name) for name in kept},
            "keep_best": bool(self.options.keep_best),
            **({_HELD_OUT: fingerprint(held_out)} if held_out else {}),
        }


def _inheriting(options: Options, earlier: RunInfo) -> Options:
    """Fill in what a resumed run takes from the earlier one, unless it is given."""
    # Going on without keep_best would replace the best weights with the last ones.
    was_kept = earlier.settings.get("keep_best") is True
    keep_best = was_kept if options.keep_best is None else options.keep_best
    if keep_best and options.eval_data is None and not options.eval_fraction:
        raise CheckpointError(
            "the run to resume keeps its best step, so give its eval_data or eval_fraction again, "
            "or else keep_best=False (--no-keep-best)"
        )
    steps = options.steps or (None if options.epochs else earlier.steps)
    precision = options.precision or earlier.precision
    return replace(options, steps=steps, precision=precision, keep_best=keep_best)
