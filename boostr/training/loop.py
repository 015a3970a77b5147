"""`finetune` and its training loop."""

import math
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

import numpy as np
import torch

from boostr.checkpoint.atomic import claimed
from boostr.checkpoint.savable import non_finite_parameter
from boostr.checkpoint.saving import output_folder
from boostr.checkpoint.source import Location, Source
from boostr.checkpoint.writing import find_original
from boostr.data.end_tokens import listed_ends
from boostr.data.sources import Data
from boostr.errors import CheckpointError, DataError
from boostr.interrupts import ending_as_on_ctrl_c, interrupt_deferred
from boostr.lora.surgery import adapted_layers
from boostr.models import Decoder
from boostr.models.decoder import unwrapped
from boostr.models.metadata import Origin
from boostr.progress import on_terminal
from boostr.quant.surgery import format_of
from boostr.runtime.devices import fastest_dtype
from boostr.training import packing, progress
from boostr.training.base import SAMPLED, base_settings, codes_in_int8
from boostr.training.communicators import Communicator, NoOpCommunicator, all_sum, joined
from boostr.training.data import Batches, Examples
from boostr.training.dpo import objective_for
from boostr.training.examples import Example
from boostr.training.fp8 import projecting_in_fp8
from boostr.training.optimizer import Optimizer, learning_rate
from boostr.training.options import DTYPES, Options, resolve
from boostr.training.output import Output
from boostr.training.state import RunInfo, State, restore_targets
from boostr.training.weights import Replicated, Weights

_DIVERGED = 3  # this many non-finite losses in a row are not worth saving
_MAX_SKIPPED = 30  # after this many overflows in a row, the loss scale cannot be the cause
_OFFSET = "offset from UTC in seconds"  # a key of a run's settings


@dataclass(frozen=True)
class Result:
    """The losses of a run, each a mean over labelled tokens, or over preference pairs."""

    losses: list[float]  # one for each optimiser step
    eval_losses: list[float]  # before the first step, every `eval_every` steps, and after the last
    eval_steps: list[int]  # the number of steps taken before each of those


def finetune(model: Decoder, data: Data, output: Location | None, **options: Any) -> Result:
    """Train the parameters that require gradients with AdamW, in place, and end in eval mode.

    Args:
        model: The model to train. Call `add_lora` first to train only an adapter.
        data: A file, a list of files, a DataFrame, a Dataset, or any iterable of rows.
        output: The folder for the adapter (or else the whole model), the metrics and the state to
            resume from. None writes nothing. Ctrl-C or an exception saves the last finished step.
        **options: The fields of `boostr.training.options.Options`, such as `epochs` and `lr`.

    Returns the `losses` of the steps, and the `eval_losses` with their `eval_steps`.

    Raises:
        TypeError, ValueError: An option is unknown or invalid, or there is nothing to train.
        DataError: A row is bad, or the data has nothing to learn.
        CheckpointError: The output cannot be written, or holds a run that cannot be resumed.
        FloatingPointError: Training diverged. The last good save is kept.
    """
    settings, model = resolve(options), unwrapped(model)
    trainable = [parameter.requires_grad for parameter in model.parameters()]
    if not any(trainable):
        raise ValueError("no parameter requires a gradient; call add_lora, or requires_grad_()")
    if (quant := format_of(model.layers)) and not adapted_layers(model) and all(trainable):
        raise ValueError(
            f"{quant} weights do not train; call add_lora, or freeze all but the float parameters "
            "to train"
        )
    if settings.resume and output is None:
        raise ValueError("resume needs the output folder of the earlier run")
    model.cache_pool.clear()
    with ending_as_on_ctrl_c(then_die=True), joined(model.device) as comm, ExitStack() as stack:
        if settings.shard and isinstance(comm, NoOpCommunicator):
            raise ValueError("shard needs several processes; start them with torchrun")
        if output is not None and comm.rank == 0:
            stack.enter_context(claimed(output_folder(output)))
        folder = None if output is None else Output(output, model, writes=comm.rank == 0)
        return _Trainer(model, data, folder, settings, comm).run()


class _Trainer:
    """One run. The constructor makes every check that is possible before training starts."""

    def __init__(
        self,
        model: Decoder,
        data: Data,
        output: Output | None,
        options: Options,
        comm: Communicator,
    ) -> None:
        self.model, self.output, self.comm = model, output, comm
        self.is_adapter = bool(adapted_layers(model))
        self.resumes = bool(output and output.check(options.resume, options.overwrite))
        if output and self.resumes:
            earlier = RunInfo.read(output.folder)
            restore_targets(model, output.folder)
            steps = options.steps or (None if options.epochs else earlier.steps)
            precision = options.precision or earlier.precision
            options, started = replace(options, steps=steps, precision=precision), earlier.started
            offset = earlier.settings.get(_OFFSET)
        else:
            started = int(all_sum(comm, 0 if comm.rank else time.time())[0])  # rank 0's clock
            offset = None
        if not (isinstance(offset, int) and abs(offset) < 86400):  # the earliest states have none
            offset = int(all_sum(comm, 0 if comm.rank else time.localtime(started).tm_gmtoff)[0])
        # A template writes the date of the time and place at which the run began.
        when = datetime.fromtimestamp(started + offset, UTC).replace(tzinfo=None)
        self.options = options

        self.examples = Examples(model, data, options, when=when, preferences=True)
        self.batches = Batches(self.examples, options, comm.world_size)
        self.held_out = None
        if options.eval_data is not None:
            held_out = Examples(model, options.eval_data, options, "eval_data", when, True)
            self.held_out = held_out.all()
        first = self.batches.first
        self.objective = objective_for(model, first, self.held_out or (), options, comm)
        self.steps = self.batches.steps
        checksum = int(self.batches.fingerprint or "0", 16) % 2**32 + self.steps
        if all_sum(comm, checksum) != [checksum * comm.world_size]:
            raise DataError(
                "the ranks were given different data or steps; give every rank all of the data, "
                "and each will take its own share"
            )

        fastest = fastest_dtype(comm.device if options.shard else model.device, model.dtype)
        name = options.precision or ("fp32" if fastest == torch.float32 else "bf16")
        default_lr = self.objective.adapter_lr if self.is_adapter else self.objective.full_lr
        self.lr = default_lr if options.lr is None else options.lr
        self.info = RunInfo(self.steps, name, started, self._settings(name) | {_OFFSET: offset})
        self.migrated: dict[str, Any] = {}
        if self.resumes and earlier.settings.get(SAMPLED) != self.info.settings[SAMPLED]:
            self.migrated = base_settings(model, True, codes_in_int8)
        self.show: progress.Show = lambda metrics: None
        self.mid_update = False  # True while only some of the weights have been updated
        self.saved_step = self.skipped_in_a_row = 0

    def _settings(self, precision: str) -> dict[str, Any]:
        """Return the settings that the losses depend on, which a resumed run must share."""
        kept = "seed", "shuffle", "warmup_steps", "weight_decay", "max_grad_norm"
        layers = adapted_layers(self.model).values()
        shapes = {(a.rank, a.scale * a.rank, a.dropout) for a in layers}
        return {
            "max_length": self.examples.encoder.max_length,
            "data fingerprint": self.batches.fingerprint,
            "batch_size * grad_accum * ranks": self.batches.size,
            "lr": self.lr,
            "precision": precision,
            "adapter's rank, alpha and dropout": sorted(map(list, shapes)),
            **base_settings(self.model, bool(self.output)),
            **self.objective.settings(),
            **{name: getattr(self.options, name) for name in kept},
        }

    def run(self) -> Result:
        model, output, options = self.model, self.output, self.options
        shown = on_terminal() if options.progress is None else options.progress
        shown = shown and self.comm.rank == 0
        if output:
            output.find_base()  # while the model still has its own dtypes
        with ExitStack() as stack:
            weights = self._prepare_model(stack)
            optimizer = Optimizer(weights, options.weight_decay, self.info.precision)
            state = State(weights, optimizer, self.info)
            if output:
                if self.resumes:
                    state.read(output.folder, self.migrated)
                self.saved_step = len(state.losses)
                all_sum(self.comm, 0)  # wait until no rank is still reading
                output.begin(state)
            if shown:
                self.show = stack.enter_context(progress.showing(self.saved_step, self.steps))
            try:
                self._train(state)
            except BaseException as error:
                unfit = self.mid_update or isinstance(error, CheckpointError | FloatingPointError)
                # A sharded save needs every rank, and the others may not have stopped.
                if not unfit and not options.shard and len(state.losses) > self.saved_step:
                    self._save(state)
                raise
        if output and not self.is_adapter:
            files = Source(str(output.folder), output.folder)
            outer_type = original.model_type if (original := find_original(model)) else None
            model.metadata.origin = Origin(
                files.address, None, files, model.dtype, None, outer_type
            )
        all_sum(self.comm, 0)  # from here on, any rank may open the output
        self.examples.report_cuts()
        if skipped := len(state.losses) - optimizer.updates:
            count = f"{skipped} of {len(state.losses)} steps"
            warnings.warn(f"{count} were skipped, as their gradients were not finite", stacklevel=3)
        if shown:
            progress.show_curve(state.losses)
        return Result(state.losses, list(state.eval_losses.values()), list(state.eval_losses))

    def _prepare_model(self, undo: ExitStack) -> Weights:
        """Put the model into training mode and precision, until `undo` is closed."""
        model, kind = self.model, Replicated
        if self.options.shard:
            from boostr.training.sharding import Sharded as kind  # type: ignore[assignment]
        undo.callback(setattr, model, "recompute", model.recompute)
        undo.callback(model.eval)
        if self.options.recompute is not None:
            model.recompute = self.options.recompute
        if self.info.precision == "fp8":
            undo.enter_context(projecting_in_fp8(model))
        with interrupt_deferred():
            weights = kind(model.train(), DTYPES[self.info.precision], self.comm)
            undo.callback(weights.close)
        return weights

    def _train(self, state: State) -> None:
        if not self.is_adapter:
            self.model.metadata.origin = None  # its weights will no longer match any file
        done = min(len(state.losses), self.steps)
        self.objective.begin(state, self.batches.ahead(done), self.held_out or ())
        self._evaluate(state)
        # A finished run is saved again, since another model may have been saved over it since.
        was_finished = len(state.losses) >= self.steps
        for batch in self.batches.after(done):
            metrics = self._step(state, batch)
            self.show(metrics)
            metrics |= self._evaluate(state)
            if metrics["step"] % self.options.save_every == 0 or metrics["step"] == self.steps:
                self._save(state)
            if self.options.on_step:
                self.options.on_step(metrics)
        ran_out = self._evaluate(state, last=True) or len(state.losses) > self.saved_step
        if ran_out or was_finished:
            self._save(state)
        self._add_end_tokens()
        with state.weights.published():  # a sharded run gathers its weights into the model
            pass

    def _step(self, state: State, batch: list[Example]) -> dict[str, Any]:
        options, comm, weights, optimizer = self.options, self.comm, state.weights, state.optimizer
        start, done = time.perf_counter(), len(state.losses)
        if not weights.model.training:  # `on_step` may have generated text
            weights.model.train()
        micro_batches = packing.own_batches(batch, options.batch_size, comm)
        objective, sums = self.objective, []
        objective.prepare(batch, micro_batches)
        tokens = sum(map(objective.tokens, batch))
        # The ranks' gradients are averaged, so this weighs each token the same on any rank.
        scale = optimizer.loss_scale * comm.world_size / sum(map(objective.count, batch))
        with _seeded(weights.device, options.seed, done, comm.rank), torch.enable_grad():
            for micro_batch in micro_batches:
                loss, own = objective.summed(weights.model, micro_batch, weights.device)
                weights.backward(loss * scale, last=micro_batch is micro_batches[-1])
                sums.append(own)
        grads, norm, found_inf = weights.gradients(options.max_grad_norm, optimizer.loss_scale)
        lr = learning_rate(self.lr, done, self.steps, options.warmup_steps)
        metrics: dict[str, Any] = dict(
            step=done + 1,
            **objective.means(sums, batch),
            lr=lr,
            grad_norm=None if found_inf else norm,
            loss_scale=optimizer.loss_scale,
            skipped=found_inf,
            tokens=tokens,
            trained_tokens=sum(example.trained for example in batch),
        )
        with interrupt_deferred():
            self.mid_update = True
            optimizer.step(grads, found_inf, lr)
            state.losses.append(metrics["loss"])
            self.mid_update = False
            metrics["tokens_per_second"] = tokens / (time.perf_counter() - start)
            if self.output:
                self.output.log(metrics)
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if found_inf else 0
        if self.skipped_in_a_row == _MAX_SKIPPED:
            raise FloatingPointError(
                f"the gradients were not finite in {_MAX_SKIPPED} steps in a row; try a lower lr, "
                "or another precision"
            )
        return metrics

    def _evaluate(self, state: State, *, last: bool = False) -> dict[str, float]:
        """Measure the held-out loss if it is due at this step and has not been measured yet."""
        done, weights = len(state.losses), state.weights
        due = last or done % (self.options.eval_every or self.steps) == 0 or done == self.steps
        if self.held_out is None or not due or done in state.eval_losses:
            return {}
        size = self.options.batch_size
        means = self.objective.held_out(weights.model, self.held_out, weights.device, size)
        state.eval_losses[done] = means["loss"]
        metrics = {"step": done, **{f"eval_{name}": mean for name, mean in means.items()}}
        if self.output:
            self.output.log(metrics)
        self.show(metrics)
        return metrics

    def _save(self, state: State) -> None:
        latest = state.losses[-_DIVERGED:]
        if len(latest) == _DIVERGED and not any(map(math.isfinite, latest)):
            raise FloatingPointError(
                f"the loss was not finite in the last {_DIVERGED} steps, so they are not saved; "
                "try a lower lr, or another precision"
            )
        self._add_end_tokens()
        tensors = state.tensors(keep=self.comm.rank == 0) if self.output else {}
        with state.weights.published():
            # The model's own dtypes may overflow where the fp32 master weights do not.
            if name := non_finite_parameter(self.model):
                raise FloatingPointError(
                    f"after step {len(state.losses)}, {name} is not finite in "
                    f"{self.model.dtype}, so it is not saved; try a lower lr, or another dtype"
                )
            if self.output:
                self.output.save(state, tensors)
        self.saved_step = len(state.losses)

    def _add_end_tokens(self) -> None:
        """Make generation stop at the tokens that ended the answers, which a base model may not."""
        known = listed_ends(self.model.generation_config)
        if new := sorted(self.examples.encoder.ends.difference(known)):
            self.model.generation_config["eos_token_id"] = known + new


@contextmanager
def _seeded(device: torch.device, *keys: int) -> Iterator[None]:
    """Seed torch's generators for dropout, and restore the caller's random state afterwards."""
    seed = int(np.random.SeedSequence(keys).generate_state(1)[0])
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng(devices=[device] if on_gpu else []):
        torch.default_generator.manual_seed(seed)
        if on_gpu:
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield
