"""Estimates the memory of a training pass from what two short passes save for the backward pass.

Measuring needs no formula for each family, and covers users' layers, adapters and every backend.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from boostr.checkpoint.adapter_saving import users_buffers
from boostr.models import Decoder
from boostr.models.parallel import group_of
from boostr.models.parallel.draws import agree_on_draws
from boostr.models.wrappers import is_builtin
from boostr.ops.context import untraced
from boostr.ops.torch_internals import GLOBAL_HOOKS
from boostr.runtime.foreign import is_foreign
from boostr.training.examples import Example

# The probes take the two longest that the model can read. No layer is likely to be this wide, so
# a tensor with two such dimensions holds a value for each pair of tokens.
_LENGTHS = 2, 3, 11, 23, 59, 109
_LOGITS_BYTES = {"cpu": 64 << 20, "cuda": 256 << 20}  # the chunk that the loss kernel holds
_SLACK = 1.1  # for the holes that the allocator leaves between tensors

Bytes = NDArray[np.float64]


class Shape(NamedTuple):
    """The input of a pass."""

    rows: int
    width: int  # tokens in a row
    is_packed: bool = False  # whether a row holds several examples


@dataclass(frozen=True)
class Footprint:
    """The memory of a forward and a backward pass.

    An array has bytes for each block, and then for three more items: a block's input, everything
    outside the blocks, and the largest single tensor.
    """

    fixed: Bytes
    per_token: Bytes
    per_pair: tuple[Bytes, Bytes]  # of tokens in a row: of one example, and of a packed row
    vocabulary: int
    device: torch.device
    is_random: bool  # whether a pass draws random numbers, as dropout does
    is_stateful: bool  # whether a pass changes a buffer, as BatchNorm does

    @classmethod
    def unknown(cls, blocks: int, device: torch.device) -> "Footprint":
        """Return a footprint with which every pass runs as it is given."""
        zeros = np.zeros(blocks + 3)
        return cls(zeros, zeros, (zeros, zeros), 0, device, is_random=True, is_stateful=True)

    def with_largest(self, others: Sequence["Footprint"]) -> "Footprint":
        """Return a footprint that covers all `others`, which are those of one model's ranks."""
        alone, packed = np.max([other.per_pair for other in others], 0)
        return replace(
            self,
            fixed=np.max([other.fixed for other in others], 0),
            per_token=np.max([other.per_token for other in others], 0),
            per_pair=(alone, packed),
            is_random=any(other.is_random for other in others),
            is_stateful=any(other.is_stateful for other in others),
        )

    @property
    def blocks(self) -> int:
        return len(self.fixed) - 3

    def peaks(self, shape: Shape) -> Bytes:
        """Return a pass's peak for each number of recomputed first blocks, from none to all."""
        tokens = shape.rows * shape.width
        per_token = self.per_token + shape.width * self.per_pair[shape.is_packed]
        sizes = np.maximum(self.fixed + tokens * per_token, 0)
        blocks, (hidden, outside, largest) = sizes[:-3], sizes[-3:]
        inputs = np.cumsum([0, *np.minimum(blocks, hidden)])  # all that a recomputed block keeps
        kept = blocks.sum() - np.cumsum([0, *blocks])
        # By the time that the first blocks run again, the others' tensors have been freed.
        again = np.maximum.accumulate([0, *blocks])
        # The gradients that flow through one block, or through logits that are held whole.
        flowing = max(blocks.max(initial=0), 2 * largest, 16 * hidden)
        logits = min(4 * tokens * self.vocabulary, _LOGITS_BYTES.get(self.device.type, 0))
        held: Bytes = inputs + np.maximum(kept, again) + outside + flowing
        return _SLACK * held + logits


def measure(
    model: Decoder, device: torch.device, loss: Callable[[list[Example]], object], packs: bool
) -> Footprint:
    """Measure the forward pass `loss(examples)`, and leave no trace of it in the model."""
    context = model.config.context_length or _LENGTHS[-1]
    short, long = [n for n in _LENGTHS if n <= max(context, 3)][-2:]
    ids = np.arange(long, dtype=np.int32) % model.num_embeddings
    probes = [ids[:short]], np.array_split(ids, 2) if packs else [ids]
    on_gpu = [device] if device.type == "cuda" else []
    with (
        torch.random.fork_rng(on_gpu),
        torch.enable_grad(),
        untraced(),  # `ops.trace` counts only the real steps
        _restored(model) as has_changed,
    ):
        if group := group_of(model):  # a pass would do so, which must not look like a draw
            agree_on_draws(group, device)
        before = _random_state(device)
        model.recompute = False
        _mute_users_hooks(model)
        (first, first_pairs), (second, second_pairs) = (
            _saved(model, loss, [Example(row, row) for row in rows]) for rows in probes
        )
        is_random, is_stateful = not torch.equal(before, _random_state(device)), has_changed()
    # A scan's chunk can hold all of the short probe, and then only seems to grow with the square.
    per_pair = np.minimum(first_pairs / short**2, second_pairs / long**2), second_pairs / long**2
    first += first_pairs - short**2 * per_pair[0]
    per_token = np.maximum((second - first) / (long - short), 0)
    fixed = second - long * per_token
    fixed[-1], per_token[-1] = 0, second[-1] / long
    return Footprint(
        fixed, per_token, per_pair, model.num_embeddings, device, is_random, is_stateful
    )


def _saved(
    model: Decoder, loss: Callable[[list[Example]], object], examples: list[Example]
) -> tuple[Bytes, Bytes]:
    """Return the bytes that a pass saves: in other tensors, and in those over pairs of tokens."""
    tokens, blocks = sum(len(example.ids) for example in examples), len(model.layers)
    hidden, outside, largest = range(blocks, blocks + 3)
    sizes, place, entered = np.zeros((2, blocks + 3)), outside, 0
    weights = {_address(tensor) for tensor in chain(model.parameters(), model.buffers())}
    saved: dict[int, tuple[Tensor, int]] = {}  # holding a tensor keeps its address from reuse

    def note(tensor: Tensor) -> None:
        if (address := _address(tensor)) not in weights:
            saved.setdefault(address, (tensor.detach(), place))

    def enter(_: nn.Module, args: tuple[Any, ...]) -> None:
        nonlocal place, entered
        place, entered = min(entered, blocks - 1), entered + 1
        sizes[0, hidden] = args[0].nbytes

    def leave(*_: object) -> None:
        nonlocal place
        place = outside

    with ExitStack() as stack, torch.autograd.graph.saved_tensors_hooks(note, lambda none: none):
        for block in set(model.layers):
            stack.enter_context(block.register_forward_pre_hook(enter))
            stack.enter_context(block.register_forward_hook(leave))
        loss(examples)
    for tensor, place in saved.values():
        size = tensor.untyped_storage().nbytes() if _is_plain(tensor) else 0
        # A sink adds one key.
        is_pairs = tokens in tensor.shape and sum(n - tokens in (0, 1) for n in tensor.shape) > 1
        sizes[int(is_pairs), place] += size
        if tokens in tensor.shape:
            sizes[int(is_pairs), largest] = max(sizes[int(is_pairs), largest], size)
    saved.clear()  # a graph that outlives the pass would keep them through `note`
    return sizes[0], sizes[1]


def _is_plain(tensor: Tensor) -> bool:
    """Return whether a tensor has a storage, which a sparse or a sharded one has not."""
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if _is_plain(tensor) else 0


def _random_state(device: torch.device) -> Tensor:
    on_gpu = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return torch.cat([torch.get_rng_state(), *on_gpu])


def _hook_tables(model: nn.Module) -> list[dict[int, Any]]:
    own = ((module._forward_pre_hooks, module._forward_hooks) for module in model.modules())
    return [table for table in chain(GLOBAL_HOOKS, *own) if table]


def _mute_users_hooks(model: nn.Module) -> None:
    """Swap each for a hook that does nothing, since a layer with no hook may take a shortcut."""
    for table in _hook_tables(model):
        table.update({key: _ignore for key, hook in table.items() if is_foreign(hook)})


def _ignore(*_: object) -> None:
    pass


@contextmanager
def _restored(model: Decoder) -> Iterator[Callable[[], bool]]:
    """Undo changes to hooks, to `recompute`, and to the attributes and buffers of users' layers.

    Yields a function that returns whether one of their persistent buffers has changed so far.
    """
    layers = [module for module in model.modules() if not is_builtin(module)]
    attributes = [value for layer in layers for value in vars(layer).values()]
    containers = [value for value in attributes if isinstance(value, list | dict | set)]
    containers += *map(vars, layers), *_hook_tables(model)
    contents = [(container, copy.copy(container)) for container in containers]
    attributes += (buffer for layer in layers for buffer in layer.buffers(recurse=False))
    values = {value: value.detach().clone() for value in attributes if isinstance(value, Tensor)}
    before = {name: values[buffer] for name, buffer in users_buffers(model).items()}

    def has_changed() -> bool:
        now = users_buffers(model)
        return now.keys() != before.keys() or not all(now[k].equal(before[k]) for k in now)

    recompute = model.recompute
    try:
        yield has_changed
    finally:
        model.recompute = recompute
        for container, content in contents:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(content)
        for tensor, value in values.items():
            if not torch.equal(tensor, value):
                tensor.data.copy_(value)
