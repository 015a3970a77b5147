"""Fits a run into the memory that is free, by splitting micro-batches and recomputing blocks.

Recomputation changes no bit of a result, so it is chosen for each pass. The split changes rounding
and dropout's masks, so it is chosen once, and a resumed run keeps it.
"""

import heapq
import importlib
import itertools
import math
import socket
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import cast

import torch
from torch import Tensor

from boostr.models import Decoder
from boostr.models.overrides import may_pack, users_code
from boostr.ops.arguments import wide_dtype
from boostr.runtime import memory
from boostr.runtime.memory import format_size
from boostr.training import packing
from boostr.training.data import Batches
from boostr.training.examples import Example
from boostr.training.footprint import Footprint, Shape, measure
from boostr.training.objectives import Batch
from boostr.training.options import DTYPES
from boostr.training.replicas import Replicas
from boostr.training.run import Run
from boostr.training.state import RunInfo, State

PASS_TOKENS = "tokens in a pass"  # a key of a run's settings

_MOST_TOKENS = 1 << 20
_MOST_CPU_TOKENS = 2048  # on a CPU, a larger pass is no faster
_LEAST_TOKENS = 512  # a smaller pass is slower, so it is the last resort
_USABLE = 0.9  # the share of the free memory to plan with, as the estimate is not exact
_RECOMPUTING = 0.85  # the share of that for a pass that recomputes, which fragments the heap more
# On a CPU, memory is shared with other programs. A pass takes at most this share of what the
# weights and the optimiser hold, or this many bytes if that is more.
_MODEST_SHARE, _MODEST_BYTES = 2 / 3, 0.95e9


def bytes_to_train(model: Decoder, dtype: torch.dtype, shards: int | None = None) -> int:
    """Return what `Weights` and `Optimizer` allocate on this rank, to compute in `dtype`.

    With `shards`, that includes the weights themselves, as a sharded run trains a copy.
    """
    size = 0
    for parameter in model.parameters():
        own, wide = parameter.dtype, wide_dtype(parameter)
        if shards:
            copies = [torch.float32 if parameter.requires_grad else dtype]
        else:
            copies = [*({dtype, wide} if parameter.requires_grad else {dtype}) - {own}]
        copies += [wide] * (3 * parameter.requires_grad)  # the gradient, and AdamW's two means
        size += parameter.numel() * sum(kind.itemsize for kind in copies)
    return size // (shards or 1)


def require_room_for_weights(run: Run) -> None:
    """Raise MemoryError on all ranks, unless `bytes_to_train` can fit on each."""
    model, comm, shard, dtype = run.model, run.comm, run.options.shard, DTYPES[run.info.precision]
    device = comm.device if shard else model.device
    size = bytes_to_train(model, dtype, comm.world_size if shard else None)
    size = max(comm.everyone.gather(size, "the size of the weights"))
    if size > (free := _free_memory(device, comm)):
        if all(parameter.requires_grad for parameter in model.parameters()):
            hint = "train an adapter instead (add_lora, or leave out --full)"
        else:
            hint = "train fewer weights, with a lower rank or fewer targets, or use a smaller model"
        raise MemoryError(
            f"training needs {format_size(size)} for its copies of the weights, their gradients "
            f"and AdamW's state, but {_has(device, free, comm)}; {hint}"
            + (", or pass shard=True" if comm.world_size > 1 and not shard else "")
        )


class Plan:
    """How a run's steps are cut into passes, and how much of each pass is recomputed.

    All ranks must make it, once the optimiser has its memory. It adds its choice to the settings
    that `state` saves. Raises MemoryError on all ranks if one of the coming steps cannot fit.
    """

    def __init__(self, run: Run, state: State) -> None:
        weights, options, objective = state.weights, run.options, run.objective
        self._options, self._comm = options, run.comm
        self._model = model = cast(Decoder, weights.model)
        self._device, self._length = weights.device, objective.tokens
        self._packs = options.packing and may_pack(model)
        # Shares may be uneven, and all ranks must split and recompute alike.
        everyone, own = run.comm.everyone, self._measured()
        self._footprint = footprint = own.with_largest(everyone.gather(own, "the footprint"))
        weights.refresh()  # a sharded model stays gathered after a forward pass
        memory.end_training()  # so that the probes' memory counts as free

        masters = [*weights.masters.values()]
        # One weight's gradient, or one sharded block's, exists in several copies at a time.
        units = [[*block.parameters()] for block in model.layers if options.shard]
        units += [[parameter] for parameter in weights.trained.values()]
        self._gradients = _bytes(masters) + 6 * max(sum(p.numel() for p in u) for u in units)
        if state.best and not run.output and self._device.type == "cpu":
            self._gradients += _bytes(masters)  # at most, for the copy that keep_best holds
        self._gradients = max(everyone.gather(self._gradients, "the size of the gradients"))
        self._free = _free_memory(self._device, run.comm)
        self._modest = math.inf
        # A user's code might notice more passes, or a block that runs twice.
        if self._device.type == "cpu" and not users_code(model):
            held = _bytes([*model.parameters(), *model.buffers()]) + 3 * _bytes(masters)
            self._modest = max(_MODEST_BYTES, _MODEST_SHARE * held)
        self._modest = min(everyone.gather(self._modest, "the limit of a pass"))

        self._counts = range(footprint.blocks + 1)  # how many blocks a pass may recompute
        if model.recompute:
            self._counts = self._counts[-1:]
        elif options.recompute is False or footprint.is_stateful:
            self._counts = self._counts[:1]
        self._whole_for = None  # what keeps a micro-batch from being split at all
        if objective.aux_weight:
            self._whole_for = "the routers' load-balancing loss"
        elif state.info.precision == "fp8":
            self._whole_for = "FP8's scales"
        elif footprint.is_stateful:
            self._whole_for = "a layer's buffers"
        self._fixed_for = self._whole_for or ("dropout's masks" if footprint.is_random else None)

        coming = self._largest(run.batches, min(len(state.losses), run.steps))
        self.tokens = self._chosen_tokens()
        if run.output and run.resumes:
            self._keep(RunInfo.read(run.output.folder).settings.get(PASS_TOKENS), coming)
        for batch in coming:
            self.check(batch)
        passes = (one for batch in coming for own in self._passes_by_rank(batch) for one in own)
        if any(map(self.recomputed, passes)):
            importlib.import_module("torch._dynamo")  # checkpointing would, and it takes 150 MB
            self._free = _free_memory(self._device, run.comm)
            for batch in coming:
                self.check(batch)
        state.info.settings[PASS_TOKENS] = self.tokens

    @property
    def _room(self) -> float:
        return _USABLE * self._free - self._gradients

    def passes(self, batch: Batch) -> list[list[Example]]:
        """Return the examples of each pass that this rank makes for a step's `batch`."""
        each = self._passes_by_rank(batch)
        own = each[self._comm.rank]
        # All ranks make the same number, since a sharded model gathers its weights in each.
        return own + [[] for _ in range(max(map(len, each)) - len(own))]

    def check(self, batch: Batch) -> None:
        """Raise MemoryError if any rank's part of `batch` cannot fit."""
        if (examples := self._too_large(batch)) is None:
            return
        shape = self._shape(examples)
        peaks, tokens = self._footprint.peaks(shape), shape.rows * shape.width
        what = "one example" if len(examples) == 1 else f"{len(examples)} examples"
        hints = ["lower max_length", "use a smaller or a quantised model"]
        if len(examples) > 1:
            hints.insert(0, "lower batch_size and raise grad_accum")
        if self._gradients + peaks[-1] <= self._free:
            hints.insert(0, "pass recompute=True")
        how = "even with recomputation" if self._counts[-1] else "without recomputation"
        message = (
            f"a pass over {what} of {tokens:,} tokens needs about "
            f"{format_size(self._least(examples))} {how}, but beside the weights and AdamW's "
            f"state, {_has(self._device, self._free, self._comm)}; {', or '.join(hints)}"
        )
        if len(examples) > 1 and self._fixed_for:
            message += f". The pass is not split further, as that would change {self._fixed_for}"
        raise MemoryError(message)

    @contextmanager
    def recomputing(self, examples: Batch) -> Iterator[None]:
        """Make the forward pass over `examples` recompute as few blocks as will do."""
        self._model._recomputed_blocks = self.recomputed(examples)
        try:
            yield
        finally:
            del self._model._recomputed_blocks

    def peak(self, examples: Batch) -> int:
        """Return the bytes that a pass is expected to add to the weights and AdamW's state."""
        peaks = self._footprint.peaks(self._shape(examples))
        return int(self._gradients + peaks[self.recomputed(examples)])

    def _measured(self) -> Footprint:
        model, device, packs = self._model, self._device, self._packs
        loss = partial(packing.summed_losses, model, device=device, packing=packs)
        try:
            return measure(model, device, loss, packs)
        except Exception as error:
            if not users_code(model):
                raise
            # Their layer may need its hook, or real data. Any other error comes again in a step.
            warnings.warn(
                f"cannot estimate the run's memory, as a trial pass raised {error!r:.200}",
                stacklevel=2,
            )
            return Footprint.unknown(len(model.layers), device)

    def _largest(self, batches: Batches, done: int) -> list[Batch]:
        """Return the coming steps with the longest examples, and those with the most tokens."""

        def by(total: Callable[[Iterable[int]], int]) -> list[list[Example]]:
            # Two epochs' steps have every example. A stream has no epochs, and is not read here.
            coming = itertools.islice(batches.ahead(done), 2 * batches.per_epoch)
            return heapq.nlargest(8, coming, key=lambda batch: total(map(self._length, batch)))

        return [*by(max), *by(sum)]

    def recomputed(self, examples: Batch) -> int:
        """Return how many of the first blocks a pass over `examples` recomputes."""
        peaks = self._footprint.peaks(self._shape(examples))
        limit = min(self._room, self._modest)
        limit = max(limit if peaks[0] <= limit else _RECOMPUTING * limit, peaks[self._counts[-1]])
        return next(count for count in self._counts if peaks[count] <= limit)

    def _least(self, examples: Batch) -> int:
        peaks = self._footprint.peaks(self._shape(examples))
        return int(self._gradients + peaks[self._counts[-1]])

    def _too_large(self, batch: Batch) -> Batch | None:
        """Return the largest pass of any rank, if that cannot fit."""
        passes = [one for own in self._passes_by_rank(batch) for one in own]
        largest = max(passes, key=self._size)
        return largest if self._least(largest) > self._free else None

    def _chosen_tokens(self) -> int | None:
        """Return the most tokens that several examples may have in one pass, or None for any."""
        if self._whole_for:
            return None

        def peak(tokens: int, recomputed: int) -> float:
            width = tokens if self._packs else min(tokens, self._options.max_length or 1024)
            shape = Shape(tokens // width, width, self._packs)
            return float(self._footprint.peaks(shape)[recomputed])

        tokens = _MOST_TOKENS if self._modest == math.inf else _MOST_CPU_TOKENS
        while tokens > _LEAST_TOKENS and peak(tokens, 0) > self._modest:
            tokens //= 2
        if not self._fixed_for:  # otherwise the losses would depend on the free memory
            while tokens > _LEAST_TOKENS and peak(tokens, self._counts[0]) > self._room:
                tokens //= 2
            while tokens > 1 and peak(tokens, self._counts[-1]) > self._room:
                tokens //= 2
        return None if tokens == _MOST_TOKENS else tokens

    def _keep(self, saved: object, coming: Sequence[Batch]) -> None:
        """Split as the run that is resumed did, unless that no longer fits."""
        chosen, self.tokens = self.tokens, saved if isinstance(saved, int) and saved > 0 else None
        if self._fixed_for or not any(map(self._too_large, coming)):
            return
        self.tokens = chosen
        if not any(map(self._too_large, coming)):
            warnings.warn(
                "less memory is free than when this run began, so it continues in smaller passes; "
                "its losses may differ in their rounding from those of an unbroken run",
                stacklevel=2,
            )

    def _passes_by_rank(self, batch: Batch) -> list[list[list[Example]]]:
        size, ranks = self._options.batch_size, self._comm.world_size
        each: list[list[list[Example]]] = [[] for _ in range(ranks)]
        for index, start in enumerate(range(0, len(batch), size)):
            each[index % ranks] += self._split([*batch[start : start + size]])
        return each

    def _split(self, examples: list[Example]) -> list[list[Example]]:
        """Share a micro-batch among few passes of similar sizes. An example is never cut."""
        if self.tokens is None or self._size(examples) <= self.tokens:
            return [examples]
        count = min(math.ceil(sum(map(self._length, examples)) / self.tokens), len(examples))
        parts: list[list[Example]] = [[] for _ in range(count)]
        for example in sorted(examples, key=self._length, reverse=True):
            part = min(parts, key=self._size)
            if part and self._size([*part, example]) > self.tokens:
                parts.append(part := [])
            part.append(example)
        return parts

    def _shape(self, examples: Batch) -> Shape:
        lengths = [*map(self._length, examples)]
        if self._packs:
            return Shape(1, sum(lengths), len(lengths) > 1)
        return Shape(len(lengths), max(lengths, default=0))

    def _size(self, examples: Batch) -> int:
        rows, width, _ = self._shape(examples)
        return rows * width


def _bytes(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.numel() * tensor.itemsize for tensor in tensors)


def _free_memory(device: torch.device, comm: Replicas) -> float:
    """Return the least memory that any rank can count on. Ranks on one device share it equally."""
    comm.everyone.gather(None, "allocating")  # wait until the others have allocated as much
    free, name = memory.free_memory(device), socket.gethostname()
    if device.type == "cuda":
        name = str(torch.cuda.get_device_properties(device).uuid)
    found = comm.everyone.gather((name, math.inf if free is None else free), "the free memory")
    places = [place for place, _ in found]
    return min(free / places.count(place) for place, free in found)


def _has(device: torch.device, free: float, comm: Replicas) -> str:
    """Every rank says the same, so it leaves out the number of a card."""
    if comm.everyone.size > 1:
        return f"{device.type} has {format_size(int(free))} free for each rank"
    return f"{device} has {format_size(int(free))} free"
