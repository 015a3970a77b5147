"""`finetune`."""

import hashlib
import math
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import chain
from typing import Any

import numpy as np
import torch

from boostr.checkpoint.loading import Location
from boostr.checkpoint.saving import unwrapped
from boostr.errors import CheckpointError, DataError
from boostr.interrupts import interrupt_deferred
from boostr.lora.surgery import adapted_layers
from boostr.models import Decoder, spare
from boostr.models.layers import Router
from boostr.models.origin import Origin, samples_of
from boostr.ops import heap
from boostr.ops.precision import fastest_dtype
from boostr.quant.surgery import format_of, named_codes
from boostr.training import packing, progress
from boostr.training.communicators import Communicator, NoOpCommunicator, joined, summed
from boostr.training.data import Batches, Data, Examples
from boostr.training.examples import Example, stop_tokens
from boostr.training.fp8 import projecting_in_fp8
from boostr.training.optimizer import Optimizer, learning_rate
from boostr.training.options import PRECISIONS, Options, resolve
from boostr.training.output import Output
from boostr.training.state import Plan, State
from boostr.training.weights import Replicated, Weights

_ADAPTER_LR, _FULL_LR = 2e-4, 2e-5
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
    if (held := format_of(model.layers)) and not adapted_layers(model):
        warnings.warn(
            f"{held} weights do not train, so only the rest will; call add_lora", stacklevel=2
        )
    if settings.resume and output is None:
        raise ValueError("resume needs the output folder of the earlier run")
    spare.drop(model)
    with joined(model.device) as comm:
        return _Run(model, data, output, settings, comm).finish()


class _Run:
    def __init__(
        self,
        model: Decoder,
        data: Data,
        output: Location | None,
        options: Options,
        comm: Communicator,
    ) -> None:
        """Makes every check that can be made before training. Nothing is changed yet."""
        if options.shard and isinstance(comm, NoOpCommunicator):
            raise ValueError("shard needs several processes; start them with torchrun")
        self.model, self.comm = model, comm
        self.is_adapter = bool(adapted_layers(model))
        self.output = None if output is None else Output(output, model, writes=comm.rank == 0)
        self.resumes = bool(self.output and self.output.claim(options.resume, options.overwrite))
        earlier = Plan.read(self.output.folder) if self.output and self.resumes else None
        started = (
            earlier.started if earlier else int(summed(comm, time.time() * (not comm.rank))[0])
        )
        self.options = options = _continuing(options, earlier) if earlier else options
        when = datetime.fromtimestamp(started)
        self.step_size = options.batch_size * options.grad_accum * comm.world_size
        self.examples = Examples(model, data, options, when=when)
        self.batches = Batches(self.examples, options, self.step_size)
        self.held_out = None
        if options.eval_data is not None:
            self.held_out = Examples(model, options.eval_data, options, "eval_data", when).all()
        self.fingerprint = self.batches.fingerprint()
        own = int(self.fingerprint or "0", 16) % 2**32 + self.batches.steps
        if summed(comm, own) != [own * comm.world_size]:
            raise DataError(
                "the ranks were given different data or steps; each takes its own share"
            )
        device = comm.device if options.shard else model.device
        self.dtype = PRECISIONS.get(options.precision or "") or fastest_dtype(device, model.dtype)
        precision = next(name for name, dtype in PRECISIONS.items() if dtype == self.dtype)
        self.plan = Plan(self.batches.steps, options.precision or precision, started)
        routers = (module for module in model.modules() if isinstance(module, Router))
        trains_routers = any(router.weight.requires_grad for router in routers)
        self.balancing = model.config._balancing[0] if trains_routers else 0.0
        default_lr = _ADAPTER_LR if self.is_adapter else _FULL_LR
        self.lr = default_lr if options.lr is None else options.lr
        shown = sys.stderr and sys.stderr.isatty() if options.progress is None else options.progress
        self.shows = shown and comm.rank == 0
        self.show: progress.Show = lambda metrics: None
        self.torn = False  # while only some weights are updated
        self.saved = self.skipped = 0  # the step of the latest save; steps skipped in a row

    def finish(self) -> Result:
        shapes = {name: parameter.shape for name, parameter in self.model.named_parameters()}
        settings = self._settings()
        with self._training() as weights, ExitStack() as stack:
            optimizer = Optimizer(weights, self.options, self.plan.precision)
            state = State(weights, optimizer, self.plan, settings)
            if self.output:
                if self.resumes:
                    state.read(self.output.folder, shapes)
                self.saved = len(state.losses)
                summed(self.comm, 0)  # no rank is still reading
                self.output.begin(state)
            if self.shows:
                self.show = stack.enter_context(progress.showing(self.saved, self.batches.steps))
            try:
                self._loop(state)
            except BaseException as error:
                spoilt = self.torn or isinstance(error, CheckpointError | FloatingPointError)
                if not spoilt and weights.is_whole and len(state.losses) > self.saved:
                    self._save(state)
                raise
        if self.output and not self.is_adapter:
            self.model._origin = Origin(
                str(self.output.folder), None, samples_of(self.model.state_dict().items())
            )
        summed(self.comm, 0)  # any rank may now open the output
        self.examples.report_cuts()
        if skipped := len(state.losses) - state.optimizer.updates:
            count = f"{skipped} of {len(state.losses)} steps"
            warnings.warn(f"{count} were skipped, their gradients not finite", stacklevel=3)
        if self.shows:
            progress.show_curve(state.losses)
        return Result(state.losses, list(state.eval_losses.values()), list(state.eval_losses))

    @contextmanager
    def _training(self) -> Iterator[Weights]:
        model, kind = self.model, Replicated
        if self.options.shard:
            from boostr.training.sharding import Sharded as kind  # type: ignore[assignment]
        with ExitStack() as undo:
            undo.callback(setattr, model, "recompute", model.recompute)
            undo.callback(model.eval)
            undo.callback(heap.end_training)
            if self.options.recompute is not None:
                model.recompute = self.options.recompute
            if self.plan.precision == "fp8":
                undo.enter_context(projecting_in_fp8(model))
            with interrupt_deferred():
                weights = kind(model.train(), self.dtype, self.comm)
                undo.callback(weights.close)
            yield weights

    def _loop(self, state: State) -> None:
        options, steps = self.options, self.batches.steps
        if not self.is_adapter:
            self.model._origin = None  # its weights are about to be like no file's
        self._evaluate(state)
        for batch in self.batches.after(min(len(state.losses), steps)):
            metrics = self._step(state, batch)
            self.show(metrics)
            metrics |= self._evaluate(state)
            if metrics["step"] % options.save_every == 0 or metrics["step"] == steps:
                self._save(state)
            if options.on_step:
                options.on_step(metrics)
        if self._evaluate(state, last=True) or len(state.losses) > self.saved:  # the data ran out
            self._save(state)
        self._stop_at_trained_ends()
        with state.weights.published():
            pass

    def _step(self, state: State, batch: list[Example]) -> dict[str, Any]:
        options, comm, weights, optimizer = self.options, self.comm, state.weights, state.optimizer
        start, done = time.perf_counter(), len(state.losses)
        if not weights.model.training:  # `on_step` may have generated
            weights.model.train()
        own = packing.own_batches(batch, options.batch_size, comm)
        counts = [(example.trained, len(example.ids)) for part in own for example in part]
        trained, tokens = summed(comm, *map(sum, zip((0, 0), *counts, strict=True)))
        # Ranks' gradients are averaged, so each token weighs the same wherever it falls.
        weight, total = optimizer.loss_scale * comm.world_size / trained, 0.0
        with _seeded(weights.device, options.seed, done, comm.rank), torch.enable_grad():
            for part in own:
                loss, aim = packing.summed_losses(
                    weights.model, part, weights.device, options.packing, self.balancing
                )
                weights.backward(aim * weight, last=part is own[-1])
                total += loss.item()
        grads, norm, found_inf = weights.gradients(options.max_grad_norm, optimizer.loss_scale)
        lr = learning_rate(self.lr, done, self.batches.steps, options.warmup_steps)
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
            if self.output:
                self.output.log(metrics)
        self.skipped = self.skipped + 1 if found_inf else 0
        if self.skipped == _MOST_SKIPPED:
            raise FloatingPointError(
                f"the gradients were not finite in {_MOST_SKIPPED} steps in a row; try a lower lr, "
                "or another precision"
            )
        return metrics

    def _evaluate(self, state: State, *, last: bool = False) -> dict[str, float]:
        """If it is due, and not yet done."""
        done, weights, options = len(state.losses), state.weights, self.options
        every = options.eval_every or self.batches.steps
        due = last or done % every == 0 or done == self.batches.steps
        if self.held_out is None or not due or done in state.eval_losses:
            return {}
        state.eval_losses[done] = loss = packing.held_out_loss(
            weights.model, self.held_out, weights.device, options.batch_size, self.comm
        )
        metrics = {"step": done, "eval_loss": loss}
        if self.output:
            self.output.log(metrics)
        self.show(metrics)
        return metrics

    def _save(self, state: State) -> None:
        if len(state.losses) >= _DIVERGED and not any(
            map(math.isfinite, state.losses[-_DIVERGED:])
        ):
            raise FloatingPointError(
                f"the loss was not finite in the last {_DIVERGED} steps, so they are not saved; "
                "try a lower lr, or another precision"
            )
        self._stop_at_trained_ends()
        if self.output:
            self.output.save(state)
        self.saved = len(state.losses)

    def _stop_at_trained_ends(self) -> None:
        """A base model's template may end a turn with a token at which generation would not."""
        known = stop_tokens(self.model)
        if new := sorted(self.examples.encoder.ends.difference(known)):
            self.model.generation_config["eos_token_id"] = known + new

    def _settings(self) -> dict[str, Any]:
        kept = "seed", "shuffle", "warmup_steps", "weight_decay", "max_grad_norm"
        layers = adapted_layers(self.model).values()
        shapes = {(a.rank, a.scale * a.rank, a.dropout) for a in layers}
        frozen = (item for item in self.model.named_parameters() if not item[1].requires_grad)
        held = chain(frozen, named_codes(self.model))
        values = [sample.bfloat16().tolist() for sample in samples_of(held).values()]
        return {
            "max_length": self.examples.encoder.max_length,
            "data fingerprint": self.fingerprint,
            "batch_size * grad_accum * ranks": self.step_size,
            "lr": self.lr,
            "precision": self.plan.precision,
            "adapter's rank, alpha and dropout": sorted(map(list, shapes)),
            "base model's fingerprint": hashlib.sha256(str(values).encode()).hexdigest()[:16],
            **{name: getattr(self.options, name) for name in kept},
        }


def _continuing(options: Options, earlier: Plan) -> Options:
    steps = options.steps or (None if options.epochs else earlier.steps)
    return replace(options, steps=steps, precision=options.precision or earlier.precision)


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
