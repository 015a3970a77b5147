"""The training loop: when to step, evaluate, save and stop."""

import math
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch

from boostr.errors import CheckpointError, RankError
from boostr.interrupts import interrupt_deferred
from boostr.lora.tokens import rate_factors
from boostr.progress import on_terminal
from boostr.quant.surgery import quantized_layers
from boostr.runtime import ranks
from boostr.training import progress, saving
from boostr.training.best import BestWeights, best_step, evaluations_since_best
from boostr.training.examples import Example
from boostr.training.fitting import Plan, require_room_for_weights
from boostr.training.fp8 import projecting_in_fp8
from boostr.training.optimizer import Optimizer
from boostr.training.options import DTYPES
from boostr.training.run import Run
from boostr.training.schedules import learning_rate
from boostr.training.state import State
from boostr.training.weights import Replicated, Weights

_MAX_SKIPPED = 30  # after this many overflows in a row, the loss scale cannot be the cause


@dataclass(frozen=True)
class Result:
    """The losses of a run, each a mean over labelled tokens, or over preference pairs."""

    losses: list[float]  # one for each optimiser step
    eval_losses: list[float]  # before the first step, every `eval_every` steps, and after the last
    eval_steps: list[int]  # the number of steps taken before each of those
    best_step: int | None = None  # the one of `eval_steps` with the lowest loss
    kept_step: int = 0  # the step whose weights the model and the output have
    stop_reason: Literal["finished", "patience", "data"] = "finished"  # "data": a stream ran out


def train(run: Run) -> Result:
    """Take the run's remaining steps, and leave the trained weights in its model."""
    output, options, everyone = run.output, run.options, run.comm.everyone
    shown = on_terminal() if options.progress is None else options.progress
    shown = shown and everyone.rank == 0
    run.model.cache_pool.clear()
    if output:
        output.find_base()  # while the model still has its own dtypes
    with ExitStack() as stack:
        best = None
        if options.keep_best:
            best = BestWeights(run.model, output.scratch_file(everyone.rank) if output else None)
            stack.callback(best.close)
            stack.callback(best.restore)  # however the run ends, once the model is handed back
        factors = rate_factors(run.model)
        weights = _prepare_model(run, stack)
        optimizer = Optimizer(weights, options.weight_decay, run.info.precision, factors)
        state = State(weights, optimizer, run.info, best)
        if output and run.resumes:
            state.read(output.folder, run.also_allowed)
        plan = Plan(run, state)
        run.objective.passes = plan.passes
        if output:
            everyone.gather(None, "resuming")  # wait until no rank is still reading
            stack.callback(output.close)
            with everyone.all_or_none("starting the output"):
                output.begin(state, "tensorboard" in options.report_to)
        loop = _Loop(run, state, plan)
        if shown:
            loop.show = stack.enter_context(progress.showing(len(state.losses), run.steps))
        result = loop.to_the_end()
    saving.adopt_output(run)
    everyone.gather(None, "finishing")  # from here on, any rank may open the output
    run.examples.report_cuts()
    if surprise := run.examples.labels.surprise():
        warnings.warn(surprise, stacklevel=3)
    if skipped := len(state.losses) - optimizer.updates:
        count = f"{skipped} of {len(state.losses)} steps"
        warnings.warn(f"{count} were skipped, as their gradients were not finite", stacklevel=3)
    if best and result.kept_step == 0:
        message = "no step lowered the held-out loss, so keep_best kept the untrained weights"
        warnings.warn(f"{message}; try a lower lr, or a lower eval_every", stacklevel=3)
    if shown:
        progress.show_curve(state.losses)
    return result


def _prepare_model(run: Run, undo: ExitStack) -> Weights:
    """Put the model into training mode and precision, until `undo` is closed."""
    model, kind = run.model, Replicated
    if run.options.shard:
        from boostr.training.sharding import Sharded as kind  # type: ignore[assignment]
    require_room_for_weights(run)
    undo.callback(setattr, model, "recompute", model.recompute)
    undo.callback(model.eval)
    if run.options.recompute is not None:
        model.recompute = run.options.recompute
    if not run.options.int8_gradients:  # before a sharded run copies the model
        for layer in quantized_layers(model).values():
            undo.callback(setattr, layer, "int8_gradients", layer.int8_gradients)
            layer.int8_gradients = False
    if run.info.precision == "fp8":
        undo.enter_context(projecting_in_fp8(model))
    with interrupt_deferred():
        weights = kind(model.train(), DTYPES[run.info.precision], run.comm)
        undo.callback(weights.close)
    return weights


class _Loop:
    def __init__(self, run: Run, state: State, plan: Plan) -> None:
        self.run, self.state, self.plan = run, state, plan
        self.show: progress.Show = lambda metrics: None
        self.mid_update = False  # True while only some of the weights have been updated
        self.between_steps = False  # True while this rank is in none of a step's collectives
        self.held_signals = ExitStack()
        self.saved_step, self.skipped_in_a_row = len(state.losses), 0

    def to_the_end(self) -> Result:
        state = self.state
        with self.held_signals:
            try:
                with self.run.comm.everyone.together():
                    self._train()
            except BaseException as error:
                self._save_after(error)
                raise
        is_short = len(state.losses) < self.run.steps
        return Result(
            state.losses,
            list(state.eval_losses.values()),
            list(state.eval_losses),
            best_step(state.eval_losses),
            state.kept_step,
            ("patience" if self._out_of_patience() else "data") if is_short else "finished",
        )

    def _train(self) -> None:
        run, state, options = self.run, self.state, self.run.options
        if not run.is_adapter:
            run.model.metadata.origin = None  # its weights will no longer match any file
        resumed_at = len(state.losses)
        done = min(resumed_at, run.steps)
        run.objective.begin(state, run.batches.ahead(done), run.held_out.examples)
        self._evaluate(now=state.best is not None and state.best.step is None)
        self._pause()
        for batch in () if self._out_of_patience() else run.batches_after(done):
            self.plan.check(batch)
            self.between_steps = False
            metrics = self._step(batch)
            self.show(metrics)
            metrics |= self._evaluate()
            step, stops = len(state.losses), self._out_of_patience()
            # A new best is saved at once, so that the output has it however the run ends.
            is_best = state.best is not None and state.best.step == step
            if step % options.save_every == 0 or step == run.steps or stops or is_best:
                self._save()
            self.between_steps = True
            if options.on_step:
                options.on_step(metrics)
            self._pause()
            if stops:
                break
        self.between_steps = False
        ran_out = self._evaluate(now=True) or len(state.losses) > self.saved_step
        # A finished run is saved again, since another model may have been saved over it since.
        if ran_out or len(state.losses) == resumed_at:
            self._save()
        saving.adopt_answers(run)
        with state.weights.published():  # a sharded run gathers its weights into the model
            pass

    def _step(self, batch: list[Example]) -> dict[str, Any]:
        run, state = self.run, self.state
        options, comm, weights, optimizer = run.options, run.comm, state.weights, state.optimizer
        start, done = time.perf_counter(), len(state.losses)
        if not weights.model.training:  # `on_step` may have generated text
            weights.model.train()
        micro_batches = self.plan.passes(batch)
        objective, sums = run.objective, []
        objective.prepare(batch, micro_batches)
        tokens = sum(map(objective.tokens, batch))
        # The ranks' gradients are averaged, so this weighs each token the same on any rank.
        scale = optimizer.loss_scale * comm.world_size / sum(map(objective.count, batch))
        with _seeded(weights.device, options.seed, done, comm.rank), torch.enable_grad():
            for micro_batch in micro_batches:
                with self.plan.recomputing(micro_batch):
                    loss, own = objective.summed(weights.model, micro_batch, weights.device)
                weights.backward(loss * scale, last=micro_batch is micro_batches[-1])
                sums.append(own)
        grads, norm, found_inf = weights.gradients(options.max_grad_norm, optimizer.loss_scale)
        lr = learning_rate(options.schedule, run.lr, done, run.steps, options.warmup_steps)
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
            if run.output:
                run.output.log(metrics)
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if found_inf else 0
        if self.skipped_in_a_row == _MAX_SKIPPED:
            raise FloatingPointError(
                f"the gradients were not finite in {_MAX_SKIPPED} steps in a row; try a lower lr, "
                "or another precision"
            )
        return metrics

    def _evaluate(self, *, now: bool = False) -> dict[str, float]:
        """Measure the held-out loss if it is due at this step and has not been measured yet."""
        run, state, weights = self.run, self.state, self.state.weights
        done, examples = len(state.losses), run.held_out.examples
        if not examples or not (now or done % run.eval_every == 0 or done == run.steps):
            return {}
        if done in state.eval_losses:
            self._keep_if_best()
            return {}
        means = run.objective.held_out(weights.model, examples, weights.device)
        metrics = {"step": done, **{f"eval_{name}": mean for name, mean in means.items()}}
        with interrupt_deferred():
            state.eval_losses[done] = means["loss"]
            if run.output:
                run.output.log(metrics)
            self._keep_if_best()
        self.show(metrics)
        return metrics

    def _keep_if_best(self) -> None:
        best, losses, done = self.state.best, self.state.eval_losses, len(self.state.losses)
        if best and losses[done] < (math.inf if best.step is None else losses[best.step]):
            with self.state.weights.published():
                best.keep(done)

    def _out_of_patience(self) -> bool:
        patience = self.run.options.patience or math.inf
        return evaluations_since_best(self.state.eval_losses) >= patience

    def _pause(self) -> None:
        """If a save needs every rank, let a signal to any of them stop all, here and only here."""
        if self.run.is_spread:
            with self.run.comm.everyone.all_or_none("ending a step"):
                self.held_signals.close()
                self.held_signals.enter_context(interrupt_deferred())

    def _save_after(self, error: BaseException) -> None:
        """Save the last finished step, if that is still possible."""
        unfit = self.mid_update or isinstance(error, CheckpointError | FloatingPointError)
        is_due = not unfit and len(self.state.losses) > self.saved_step
        everyone = self.run.comm.everyone
        with suppress(RankError):  # the others have died, or have not raised this error
            if self.run.is_spread:
                if all(everyone.gather(is_due and self.between_steps, "stopping")):
                    self._save()
                return
            try:
                if is_due:
                    with ranks.exit_deferred():
                        self._save()
            finally:
                everyone.gather(None, "stopping")  # a launcher ends all ranks once one has exited

    def _save(self) -> None:
        saving.save(self.run, self.state)
        self.saved_step = len(self.state.losses)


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
