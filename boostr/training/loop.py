"""`finetune`, and its loop."""

import math
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from boostr.checkpoint.atomic import claimed
from boostr.checkpoint.loading import Location
from boostr.checkpoint.savable import non_finite_parameter
from boostr.checkpoint.saving import folder_at
from boostr.checkpoint.source import Source
from boostr.checkpoint.unread import carried
from boostr.data.end_tokens import listed_ends
from boostr.data.sources import Data
from boostr.errors import CheckpointError
from boostr.interrupts import ending_as_on_ctrl_c, interrupt_deferred
from boostr.lora.surgery import adapted_layers
from boostr.models import Decoder, spare
from boostr.models.decoder import unwrapped
from boostr.models.metadata import Origin
from boostr.quant.surgery import format_of
from boostr.training import packing, progress
from boostr.training.communicators import joined, summed
from boostr.training.examples import Example
from boostr.training.fp8 import projecting_in_fp8
from boostr.training.optimizer import Optimizer, learning_rate
from boostr.training.options import resolve
from boostr.training.run import Run
from boostr.training.state import State
from boostr.training.weights import Replicated, Weights

_DIVERGED = 3  # steps in a row
_MOST_SKIPPED = 30  # steps in a row; by then no loss scale can be the cause


@dataclass(frozen=True)
class Result:
    losses: list[float]  # for each optimiser step, the mean over its labelled tokens
    eval_losses: list[float]  # before the first step, every `eval_every` steps, and after the last
    eval_steps: list[int]  # how many steps came before each of those


def finetune(model: Decoder, data: Data, output: Location | None, **options: Any) -> Result:
    """Train the parameters that require gradients, in place, and end in eval mode.

    `data` is a file or an iterable of rows. `output` is a folder for the adapter if there is one,
    else for the whole model, or None to write nothing. docs/training.md lists the options.
    """
    settings, model = resolve(options), unwrapped(model)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError("no parameter requires a gradient; call add_lora, or requires_grad_()")
    is_chosen = not all(parameter.requires_grad for parameter in model.parameters())
    if (held := format_of(model.layers)) and not adapted_layers(model) and not is_chosen:
        raise ValueError(
            f"{held} weights do not train; call add_lora, or freeze all but the float parameters "
            "to train"
        )
    if settings.resume and output is None:
        raise ValueError("resume needs the output folder of the earlier run")
    spare.drop(model)
    with ending_as_on_ctrl_c(then_die=True), joined(model.device) as comm, ExitStack() as stack:
        if output is not None and comm.rank == 0:
            stack.enter_context(claimed(folder_at(output)))
        return _Loop(Run(model, data, output, settings, comm)).finish()


class _Loop:
    """Steps, evaluations and saves, in their order."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.show: progress.Show = lambda metrics: None
        self.torn = False  # while only some weights are updated
        self.saved = self.skipped = 0  # the step of the latest save; steps skipped in a row

    def finish(self) -> Result:
        run = self.run
        shapes = {name: parameter.shape for name, parameter in run.model.named_parameters()}
        settings = run.settings()
        if run.output:
            run.output.find_base()  # while the model still has its own dtypes
        with self._training() as weights, ExitStack() as stack:
            optimizer = Optimizer(weights, run.options, run.plan.precision)
            state = State(weights, optimizer, run.plan, settings)
            if run.output:
                if run.resumes:
                    state.read(run.output.folder, shapes)
                self.saved = len(state.losses)
                summed(run.comm, 0)  # no rank is still reading
                run.output.begin(state)
            if run.shows:
                self.show = stack.enter_context(progress.showing(self.saved, run.batches.steps))
            try:
                self._train(state)
            except BaseException as error:
                spoilt = self.torn or isinstance(error, CheckpointError | FloatingPointError)
                if not spoilt and weights.is_whole and len(state.losses) > self.saved:
                    self._save(state)
                raise
        if run.output and not run.is_adapter:
            files = Source(str(run.output.folder), run.output.folder)
            outer_type = carried(run.model, None).outer_type
            run.model.metadata.origin = Origin(
                files.address, None, files, run.model.dtype, None, outer_type
            )
        summed(run.comm, 0)  # any rank may now open the output
        run.examples.report_cuts()
        if skipped := len(state.losses) - state.optimizer.updates:
            count = f"{skipped} of {len(state.losses)} steps"
            warnings.warn(f"{count} were skipped, their gradients not finite", stacklevel=3)
        if run.shows:
            progress.show_curve(state.losses)
        return Result(state.losses, list(state.eval_losses.values()), list(state.eval_losses))

    @contextmanager
    def _training(self) -> Iterator[Weights]:
        run, model, kind = self.run, self.run.model, Replicated
        if run.options.shard:
            from boostr.training.sharding import Sharded as kind  # type: ignore[assignment]
        with ExitStack() as undo:
            undo.callback(setattr, model, "recompute", model.recompute)
            undo.callback(model.eval)
            if run.options.recompute is not None:
                model.recompute = run.options.recompute
            if run.plan.precision == "fp8":
                undo.enter_context(projecting_in_fp8(model))
            with interrupt_deferred():
                weights = kind(model.train(), run.dtype, run.comm)
                undo.callback(weights.close)
            yield weights

    def _train(self, state: State) -> None:
        run, options, steps = self.run, self.run.options, self.run.batches.steps
        if not run.is_adapter:
            run.model.metadata.origin = None  # its weights are about to be like no file's
        self._evaluate(state)
        # With no step left it is saved again, since another model may have been saved there since.
        is_over = len(state.losses) >= steps
        for batch in run.batches.after(min(len(state.losses), steps)):
            metrics = self._step(state, batch)
            self.show(metrics)
            metrics |= self._evaluate(state)
            if metrics["step"] % options.save_every == 0 or metrics["step"] == steps:
                self._save(state)
            if options.on_step:
                options.on_step(metrics)
        ran_out = self._evaluate(state, last=True) or len(state.losses) > self.saved
        if ran_out or is_over:
            self._save(state)
        self._stop_at_trained_ends()
        with state.weights.published():  # a sharded run gathers its weights into the model
            pass

    def _step(self, state: State, batch: list[Example]) -> dict[str, Any]:
        run, weights, optimizer = self.run, state.weights, state.optimizer
        options, comm = run.options, run.comm
        start, done = time.perf_counter(), len(state.losses)
        if not weights.model.training:  # `on_step` may have generated
            weights.model.train()
        own = packing.own_batches(batch, options.batch_size, comm)
        examples = [example for part in own for example in part]
        counts = sum(e.trained for e in examples), sum(len(e.ids) for e in examples)
        trained, tokens = summed(comm, *counts)
        # Ranks' gradients are averaged, so each token weighs the same wherever it falls.
        weight, total = optimizer.loss_scale * comm.world_size / trained, 0.0
        with _seeded(weights.device, options.seed, done, comm.rank), torch.enable_grad():
            for part in own:
                loss, aim = packing.summed_losses(
                    weights.model, part, weights.device, options.packing, run.balancing
                )
                weights.backward(aim * weight, last=part is own[-1])
                total += loss.item()
        grads, norm, found_inf = weights.gradients(options.max_grad_norm, optimizer.loss_scale)
        lr = learning_rate(run.lr, done, run.batches.steps, options.warmup_steps)
        metrics: dict[str, Any] = dict(
            step=done + 1,
            loss=summed(comm, total)[0] / trained,
            lr=lr,
            grad_norm=None if found_inf else norm,
            loss_scale=optimizer.loss_scale,
            skipped=found_inf,
            tokens=int(tokens),
            trained_tokens=int(trained),
        )
        with interrupt_deferred():
            self.torn = True
            optimizer.step(grads, found_inf, lr)
            state.losses.append(metrics["loss"])
            self.torn = False
            metrics["tokens_per_second"] = tokens / (time.perf_counter() - start)
            if run.output:
                run.output.log(metrics)
        self.skipped = self.skipped + 1 if found_inf else 0
        if self.skipped == _MOST_SKIPPED:
            raise FloatingPointError(
                f"the gradients were not finite in {_MOST_SKIPPED} steps in a row; try a lower lr, "
                "or another precision"
            )
        return metrics

    def _evaluate(self, state: State, *, last: bool = False) -> dict[str, float]:
        """If it is due, and not yet done."""
        run, done, weights = self.run, len(state.losses), state.weights
        every = run.options.eval_every or run.batches.steps
        due = last or done % every == 0 or done == run.batches.steps
        if run.held_out is None or not due or done in state.eval_losses:
            return {}
        state.eval_losses[done] = loss = packing.held_out_loss(
            weights.model, run.held_out, weights.device, run.options.batch_size, run.comm
        )
        metrics = {"step": done, "eval_loss": loss}
        if run.output:
            run.output.log(metrics)
        self.show(metrics)
        return metrics

    def _save(self, state: State) -> None:
        latest = state.losses[-_DIVERGED:]
        if len(latest) == _DIVERGED and not any(map(math.isfinite, latest)):
            raise FloatingPointError(
                f"the loss was not finite in the last {_DIVERGED} steps, so they are not saved; "
                "try a lower lr, or another precision"
            )
        self._stop_at_trained_ends()
        output = self.run.output
        tensors = state.tensors(keep=self.run.comm.rank == 0) if output else {}
        with state.weights.published():
            # In the model's own dtypes, which may overflow where the fp32 masters do not.
            if name := non_finite_parameter(self.run.model):
                raise FloatingPointError(
                    f"after step {len(state.losses)}, {name} is not finite in "
                    f"{self.run.model.dtype}, so it is not saved; try a lower lr, or another dtype"
                )
            if output:
                output.save(state, tensors)
        self.saved = len(state.losses)

    def _stop_at_trained_ends(self) -> None:
        """A base model's template may end a turn with a token at which generation would not."""
        known = listed_ends(self.run.model.generation_config)
        if new := sorted(self.run.examples.encoder.ends.difference(known)):
            self.run.model.generation_config["eos_token_id"] = known + new


@contextmanager
def _seeded(device: torch.device, *keys: int) -> Iterator[None]:
    """For dropout. The caller's random state is left as it was."""
    seed = int(np.random.SeedSequence(keys).generate_state(1)[0])
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng(devices=[device] if on_gpu else []):
        torch.default_generator.manual_seed(seed)
        if on_gpu:
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield
