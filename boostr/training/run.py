"""What a run of `finetune` settles before its first step: its data, length, precision and rate."""

import hashlib
import time
from dataclasses import replace
from datetime import datetime
from typing import Any

import torch

from boostr.checkpoint import fingerprints
from boostr.checkpoint.loading import Location
from boostr.data.sources import Data
from boostr.errors import DataError
from boostr.lora.surgery import adapted_layers
from boostr.models import Decoder
from boostr.models.layers import Router
from boostr.progress import on_terminal
from boostr.quant.surgery import named_codes
from boostr.runtime.devices import fastest_dtype
from boostr.training.communicators import Communicator, NoOpCommunicator, summed
from boostr.training.data import Batches, Examples
from boostr.training.options import PRECISIONS, Options
from boostr.training.output import Output
from boostr.training.state import Plan, restore_targets

_ADAPTER_LR, _FULL_LR = 2e-4, 2e-5


class Run:
    """Making one makes every check that can be made before training, and changes nothing."""

    def __init__(
        self,
        model: Decoder,
        data: Data,
        output: Location | None,
        options: Options,
        comm: Communicator,
    ) -> None:
        if options.shard and isinstance(comm, NoOpCommunicator):
            raise ValueError("shard needs several processes; start them with torchrun")
        self.model, self.comm = model, comm
        self.is_adapter = bool(adapted_layers(model))
        self.output = None if output is None else Output(output, model, writes=comm.rank == 0)
        self.resumes = bool(self.output and self.output.check(options.resume, options.overwrite))
        earlier = Plan.read(self.output.folder) if self.output and self.resumes else None
        if earlier and self.output:
            restore_targets(model, self.output.folder)
        started = earlier.started if earlier else _shared_time(comm)
        self.options = options = _continuing(options, earlier) if earlier else options

        when = datetime.fromtimestamp(started)
        self.step_size = options.batch_size * options.grad_accum * comm.world_size
        self.examples = Examples(model, data, options, when=when)
        self.batches = Batches(self.examples, options, self.step_size)
        self.held_out = None
        if options.eval_data is not None:
            self.held_out = Examples(model, options.eval_data, options, "eval_data", when).all()
        self.fingerprint = self.batches.fingerprint()
        _require_same(comm, int(self.fingerprint or "0", 16) % 2**32 + self.batches.steps)

        device = comm.device if options.shard else model.device
        self.dtype = PRECISIONS.get(options.precision or "") or fastest_dtype(device, model.dtype)
        precision = next(name for name, dtype in PRECISIONS.items() if dtype == self.dtype)
        self.plan = Plan(self.batches.steps, options.precision or precision, started)
        routers = (module for module in model.modules() if isinstance(module, Router))
        trains_routers = any(router.weight.requires_grad for router in routers)
        self.balancing = model.config.router_loss[0] if trains_routers else 0.0
        default_lr = _ADAPTER_LR if self.is_adapter else _FULL_LR
        self.lr = default_lr if options.lr is None else options.lr
        shown = on_terminal() if options.progress is None else options.progress
        self.shows = shown and comm.rank == 0

    def settings(self) -> dict[str, Any]:
        """Those on which the losses depend, and which a resumed run must therefore share."""
        kept = "seed", "shuffle", "warmup_steps", "weight_decay", "max_grad_norm"
        layers = adapted_layers(self.model).values()
        shapes = {(a.rank, a.scale * a.rank, a.dropout) for a in layers}
        frozen = (item for item in self.model.named_parameters() if not item[1].requires_grad)
        held = [*frozen, *named_codes(self.model)]
        # Version 1 of the state may have only this sample of each weight, and not the checksum.
        samples = (t.detach().flatten()[:: t.numel() // 61 + 1] for _, t in held)
        values = [sample.bfloat16().tolist() for sample in samples]
        return {
            "max_length": self.examples.encoder.max_length,
            "data fingerprint": self.fingerprint,
            "batch_size * grad_accum * ranks": self.step_size,
            "lr": self.lr,
            "precision": self.plan.precision,
            "adapter's rank, alpha and dropout": sorted(map(list, shapes)),
            "base model's fingerprint": hashlib.sha256(str(values).encode()).hexdigest()[:16],
            "base model's checksum": self.output and fingerprints.of_tensors(held, torch.bfloat16),
            **{name: getattr(self.options, name) for name in kept},
        }


def _continuing(options: Options, earlier: Plan) -> Options:
    steps = options.steps or (None if options.epochs else earlier.steps)
    return replace(options, steps=steps, precision=options.precision or earlier.precision)


def _shared_time(comm: Communicator) -> int:
    """The first rank's, in Unix seconds."""
    return int(summed(comm, 0 if comm.rank else time.time())[0])


def _require_same(comm: Communicator, mark: int) -> None:
    if summed(comm, mark) != [mark * comm.world_size]:
        raise DataError("the ranks were given different data or steps; each takes its own share")
