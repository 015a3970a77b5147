"""How a layer states its split. Nothing changes until the whole plan is known to work."""

import copy
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from boostr.models.overrides import users_code
from boostr.models.parallel import cuts
from boostr.models.parallel.cuts import Cut
from boostr.models.parallel.shares import Share
from boostr.models.parallel.subclasses import give_subclass
from boostr.models.wrappers import is_builtin
from boostr.ops.arguments import wide_dtype
from boostr.ops.collectives import Group, all_gather, fan_out


class CannotSplit(Exception):
    """Raised in a `split_plan`, it leaves the layer whole on every rank."""


class Plan:
    """What a layer's `split_plan(plan)` fills in. Paths are relative to that layer.

    Each rank then computes a term of the layer's output from the whole input, and those are summed.
    A tensor that the plan does not name stays whole.
    """

    def __init__(self, layer: nn.Module, model: nn.Module, group: Group) -> None:
        self.model, self.group = model, group
        self.shares: dict[str, Share] = {}
        self.changes: list[Callable[[], object]] = []
        self.partners: list[nn.Module] = []
        self.heads: Cut | None = None  # of the attention weights, if the layer has any
        self._layer, self._prefix = layer, ""

    def divide(self, count: int, width: int = 1) -> Cut:
        """Divide `count` heads, each `width` channels wide, among the ranks."""
        return self._cut(count, cuts.divided(count, self.group.size, width))

    def divide_groups(self, heads: int, groups: int, width: int = 1) -> tuple[Cut, Cut]:
        """Divide heads, and the groups that they share. Too few groups are copied."""
        if heads % groups:
            raise CannotSplit
        own, shared = cuts.grouped(heads, groups, self.group.size, width)
        return self._cut(heads, own), self._cut(groups, shared)

    def outputs(self, cut: Cut, *paths: str) -> None:
        """Cut projections by their outputs (column-parallel), or depthwise convolutions."""
        for path in paths:
            is_conv = isinstance(layer := self._float_layer(path), nn.Conv1d)
            self.tensors(cut, f"{path}.weight", dim=0 if is_conv else -2)
            if layer.bias is not None:
                self.tensors(cut, f"{path}.bias", dim=-1)
            sizes = ("in_channels", "out_channels", "groups") if is_conv else ("out_features",)
            self._resize(layer, sizes, cut)

    def inputs(self, cut: Cut, path: str) -> None:
        """Cut a projection by its inputs (row-parallel). Only one rank adds its bias."""
        layer = self._float_layer(path)
        self.tensors(cut, f"{path}.weight", dim=-1)
        self._resize(layer, ("in_features",), cut)
        self.bias_once(path)

    def bias_once(self, path: str) -> None:
        """Let only one rank add the bias, if any, of a projection that gives terms of a sum."""
        if (bias := getattr(self._layer.get_submodule(path), "bias", None)) is not None:
            whole = ((range(len(bias)),),) * self.group.size
            share = Share(tuple(bias.shape), 0, whole, self.group, partial=True)
            self.shares[f"{self._prefix}{path}.bias"] = share

    def tensors(self, cut: Cut, *paths: str, dim: int = 0) -> None:
        """Cut parameters or buffers along a dimension."""
        for path in paths:
            owner, _, name = path.rpartition(".")
            shape = tuple(getattr(self._layer.get_submodule(owner), name).shape)
            if shape[dim] != cut.total:
                kind = type(self._layer).__name__
                raise ValueError(
                    f"the plan of a {kind} cuts {cut.total} channels, but its {path} has "
                    f"{shape[dim]} in dimension {dim}"
                )
            share = Share(shape, dim % len(shape), cut.all_ranges, self.group)
            self.shares[self._prefix + path] = share

    def norm(self, cut: Cut, path: str, groups: int = 1) -> None:
        """Cut an RMS norm whose channels are in `groups`. A group may span several ranks."""
        norm = self._layer.get_submodule(path)
        if any(len(ranges) > 1 for ranges in cut.all_ranges) or hasattr(norm, "bias"):
            raise CannotSplit
        self.tensors(cut, f"{path}.weight")
        width, spans = cut.total // groups, [ranges[0] for ranges in cut.all_ranges]
        in_one_group = all(span.start // width == span[-1] // width for span in spans)
        if not any(span.start % width or span.stop % width for span in spans):
            self._resize(norm, ("groups",), cut, width)
        elif in_one_group and _defines(norm, "_scaled") is _defines(norm, "forward"):
            self.changes.append(partial(_span_ranks, norm, cut, width, self.group))
        else:
            raise CannotSplit

    def include(self, *paths: str) -> None:
        """Follow the plans of these inner layers, whose outputs are then summed with this one's."""
        for path in paths:
            inner = copy.copy(self)
            inner._layer, inner._prefix = self._layer.get_submodule(path), f"{self._prefix}{path}."
            if not has_plan(layer := inner._layer):
                raise CannotSplit
            layer.split_plan(inner)  # type: ignore[operator]

    def together_with(self, *layers: nn.Module) -> None:
        """Stay whole unless these other layers are split too."""
        self.partners += layers

    def set(self, **attributes: object) -> None:
        """Give the layer these attributes, such as its new number of heads, once it is split."""
        self.changes += [partial(setattr, self._layer, *item) for item in attributes.items()]

    def _cut(self, total: int, parts: list[range]) -> Cut:
        if not all(parts):
            raise CannotSplit
        return Cut(total, tuple((part,) for part in parts), self.group.rank)

    def _float_layer(self, path: str) -> Any:
        layer = self._layer.get_submodule(path)
        is_plain = "weight" in layer._parameters
        if not is_plain or (isinstance(layer, nn.Conv1d) and layer.groups != layer.out_channels):
            raise CannotSplit
        return layer

    def _resize(self, layer: nn.Module, names: Iterable[str], cut: Cut, unit: int = 1) -> None:
        known = (name for name in names if hasattr(layer, name))
        self.changes += [partial(setattr, layer, name, cut.own // unit) for name in known]


def has_plan(layer: nn.Module) -> bool:
    """Whether the layer has a plan that was written with all of its code in mind."""
    if not hasattr(layer, "split_plan"):
        return False
    if not is_builtin(layer):
        return "split_plan" in vars(type(layer))
    # A hook on the layer itself sees whole tensors, but anything inside would see a part.
    is_hooked = any(m._forward_hooks or m._forward_pre_hooks for m in [*layer.modules()][1:])
    return not (is_hooked or users_code(layer) or "forward" in vars(layer))


def _defines(layer: nn.Module, method: str) -> type | None:
    return next((kind for kind in type(layer).__mro__ if method in vars(kind)), None)


class _Span:
    """Runs a norm whose group of `width` channels lies on several neighbouring ranks."""

    __slots__ = ("_factor", "_group", "_peers")

    def __init__(self, cut: Cut, width: int, group: Group) -> None:
        groups = [ranges[0].start // width for ranges in cut.all_ranges]
        first, count = groups.index(groups[cut.rank]), groups.count(groups[cut.rank])
        self._group, self._peers = group, slice(first, first + count)
        self._factor = 1 / (width * cut.all_ranges.count(cut.all_ranges[cut.rank]))

    def __call__(self, norm: Any, forward: object, x: Tensor, *gate: Tensor) -> Tensor:
        def normalized(values: Tensor) -> Tensor:
            own = (values * values).sum(-1, keepdim=True) * self._factor
            means = fan_out(all_gather(own, self._group, [1] * self._group.size), self._group)
            return values * torch.rsqrt(means[..., self._peers].sum(-1, keepdim=True) + norm.eps)

        out: Tensor = norm._scaled(normalized, *(t.to(wide_dtype(x)) for t in (x, *gate)))
        return out.to(x.dtype)


def _span_ranks(norm: nn.Module, cut: Cut, width: int, group: Group) -> None:
    give_subclass(norm, _Span(cut, width, group))
