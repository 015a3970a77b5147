"""Joins the ranks' shares of a split model's tensors, one tensor at a time, to save them."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from boostr.checkpoint.teamwork import collective, require_leading, team_of
from boostr.checkpoint.tensors import LazyTensor, Writable, parts_of
from boostr.lora import surgery
from boostr.models import Decoder
from boostr.models.parallel import Share, group_of, shares
from boostr.ops.collectives import broadcast
from boostr.quant import parts
from boostr.quant.surgery import quantized_layers
from boostr.quant.weights import QuantizedWeight, give_memory

Weight = Tensor | QuantizedWeight
Convert = Callable[[str, Weight], Mapping[str, Writable]]
_CPU = torch.device("cpu")


class WholeState:
    """A model's `plain_state` as a whole model has it.

    Of a split model, `shells` has each weight without its values, and `get` gathers those. Only the
    rank that leads a save can use it.
    """

    def __init__(self, model: Decoder, *, merged: bool) -> None:
        require_leading(model)
        self._model, self._merged, self.is_split = model, merged, group_of(model) is not None
        self.shells = surgery.plain_state(model, merged=merged and not self.is_split)
        self._shares = plain_shares(model)
        self._last: tuple[str, Weight] | None = None
        adapted = {f"{path}.weight" for path in surgery.adapted_layers(model) if merged}
        for key, own in self.shells.items() if self.is_split else ():
            share = self._shares.get(key)
            if isinstance(own, Tensor) or key in adapted:
                shape = (share or own).shape
                self.shells[key] = torch.empty(shape, dtype=own.dtype, device="meta")
            elif share is not None:
                self.shells[key] = parts.whole_of(own, share)

    def get(self, key: str) -> Weight:
        if not self.is_split:
            return self.shells[key]
        if self._last is None or self._last[0] != key:
            self._last = None  # frees it before the next arrives
            self._last = key, whole(self._model, key, self._shares.get(key), merged=self._merged)
        return self._last[1]

    def converted(self, convert: Convert) -> dict[str, Writable]:
        """Return the tensors that `convert` makes of all weights, to be written in this order."""
        latest: dict[str, Mapping[str, Writable]] = {}

        def values(key: str, name: str) -> Iterable[Tensor]:
            if key not in latest:
                latest.clear()
                latest[key] = convert(key, self.get(key))
            return parts_of(latest[key][name])

        return {
            name: LazyTensor(tuple(t.shape), t.dtype, partial(values, key, name), is_gathered=True)
            if self.is_split
            else t
            for key, shell in self.shells.items()
            for name, t in convert(key, shell).items()
        }


def plain_shares(model: Decoder) -> dict[str, Share]:
    """Return the shares by their keys in `plain_state`, along with those of LoRA's factors."""
    return {surgery.plain_name(name): share for name, share in shares(model).items()}


def whole(model: Decoder, key: str, share: Share | None, *, merged: bool = False) -> Any:
    """Return a whole tensor or quantised weight to the rank that leads a save."""
    if share is None:
        return _own(model, key, merged)
    return _gather(model, key, (share.shape, share.dim, share.all_ranges, share.partial), merged)


def whole_codes(model: Decoder) -> Iterator[tuple[str, Tensor]]:
    """Yield `named_codes` as a whole model has them. Every rank of a split model must do this."""
    for path, weight in _whole_quantized(model):
        for name, codes in weight.named_buffers(path):
            if name.rpartition(".")[2].startswith("codes"):
                yield name, codes


def whole_state_dict(model: Decoder) -> Iterator[tuple[str, Tensor]]:
    """Yield the items of a whole model's `state_dict`. Every rank of a split model must do this."""
    cuts, quantized = shares(model), set()
    for path, weight in _whole_quantized(model):
        quantized.add(path)
        yield from weight.state_dict(prefix=f"{path}.").items()
    for name, tensor in model.state_dict().items():
        if name.rpartition(".")[0] not in quantized:
            yield name, cuts[name].gather(tensor) if name in cuts else tensor


def _whole_quantized(model: Decoder) -> Iterator[tuple[str, QuantizedWeight]]:
    cuts = shares(model)
    for path, layer in quantized_layers(model).items():
        share = cuts.get(name := f"{path}.weight")
        yield name, _gather_codes(layer.weight, share, keeps=True) if share else layer.weight


@torch.no_grad()
def _own(model: Decoder, key: str, merged: bool) -> Any:
    path, _, name = key.rpartition(".")
    layer: Any = model.get_submodule(path)
    if merged and name == "weight" and hasattr(layer, "base_layer"):
        return layer.merged_weight()
    return getattr(layer, name)


@collective
def _gather(model: Decoder, key: str, cut: tuple[Any, ...], merged: bool) -> Weight | None:
    team, group = team_of(model), group_of(model)
    assert group is not None
    shape, dim, all_ranges, is_partial = cut
    share = Share(shape, dim, all_ranges, group, is_partial)
    with team.all_or_none("save"):
        own = _own(model, key, merged)
    with team.together():
        if isinstance(own, QuantizedWeight):
            return _gather_codes(own, share, keeps=team.rank == 0)
        return share.gather_on_host(own)


def _gather_codes(own: QuantizedWeight, share: Share, *, keeps: bool) -> QuantizedWeight:
    """Return the whole weight on the CPU, or if this rank `keeps` nothing, without memory."""
    shell, group = parts.whole_of(own, share), share.group
    joined = copy.deepcopy(shell)
    if keeps:
        give_memory([joined], own.dtype, _CPU)
        for name, known in shell.named_buffers():
            if not known.is_meta:
                joined.get_buffer(name).copy_(known)
    for rank in range(group.size):
        cut = replace(parts.cut_of(shell, share), ranges=share.all_ranges[rank])
        part = own if rank == group.rank else cut.empty_part()
        if part is not own:
            give_memory([part], own.dtype, own.device)
        for piece in part.pieces():
            for tensor in piece.codes, piece.scale_bits:
                broadcast(tensor, rank, group)
        if keeps:
            cut.put(joined, part)
    return joined
