"""Finds the plans of a model's layers, and carries them out."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

from torch import Tensor, nn

from boostr.models.parallel.plan import CannotSplit, Plan, has_plan
from boostr.models.parallel.regions import SplitLayer
from boostr.models.parallel.shares import Share
from boostr.models.parallel.subclasses import give_subclass
from boostr.models.parallel.vocabulary import SplitEmbedding, SplitHead, SplitTable
from boostr.models.wrappers import is_builtin
from boostr.ops.collectives import Group

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

    from boostr.models.decoder import Decoder

M = TypeVar("M", bound=nn.Module)
_Place = tuple[nn.Module, str]  # a module, and its name for a tensor
_TABLES: dict[str, type[SplitTable]] = {
    "embed_tokens": SplitEmbedding,
    "embed_tokens_per_layer": SplitEmbedding,
    "lm_head": SplitHead,
}


def split(model: "Decoder", mesh: "DeviceMesh") -> None:
    """Keep only this rank's share of a float model, in place. It may be on the meta device.

    `mesh` has one dimension, or one named "tp". Its ranks must hold the same model, and from
    then on make the same calls. A layer with no plan, or too few heads, stays whole.
    Raises ValueError for a model that is already split, quantised or adapted.
    """
    if group_of(model) is not None:
        raise ValueError("the model is already split over ranks")
    for path, module in model.named_modules():
        if "weight" in module._modules or "base_layer" in module._modules:
            raise ValueError(f"{path} is quantised or has an adapter; split the model before that")
    if (group := Group(mesh)).size == 1:
        return
    plans = dict(_plans(model, model, group))
    tables = {table: _TABLES[name] for name, table in model.named_children() if name in _TABLES}
    for table in tables:
        is_plain = is_builtin(table) and "forward" not in vars(table)
        if is_plain and isinstance(table, nn.Embedding | nn.Linear):
            with suppress(CannotSplit):
                plans[table] = _by_vocabulary(table, model, group)
    taken: dict[Tensor, Tensor] = {}  # so that tied tensors stay tied
    for layer, plan in _keeping_ties(model, plans).items():
        for (owner, name), share in _places(layer, plan).items():
            if (whole := getattr(owner, name)) not in taken:
                taken[whole] = _taken(whole, share)
            setattr(owner, name, taken[whole])
        for change in plan.changes:
            change()
        if layer in tables:
            tables[layer](plan).attach(layer)
        else:
            give_subclass(layer, SplitLayer(plan))
    model._group = group
    model.register_state_dict_post_hook(_mark_as_share)  # type: ignore[no-untyped-call]
    model.cache_pool.clear()


def _mark_as_share(model: nn.Module, state: object, prefix: str, metadata: dict[str, Any]) -> None:
    """Make `torch.save(model.state_dict())` raise, since its file would pass for the whole model.

    The metadata is pickled along with the tensors, and a group refuses that.
    """
    metadata["group"] = group_of(model)


def group_of(model: nn.Module) -> Group | None:
    """Return the ranks that share the model, or None if it is not split."""
    return getattr(model, "_group", None)


def shares(model: nn.Module) -> dict[str, Share]:
    """Return the share of each tensor that has one, by its name. All others are whole.

    A quantised layer's "weight" stands for its float matrix.
    """
    found: dict[str, Share] = {}
    for path, layer in model.named_modules(remove_duplicate=False):
        if isinstance(record := vars(layer).get("_split"), SplitLayer):
            found |= {f"{path}.{name}".lstrip("."): s for name, s in record.shares(layer).items()}
    return found


def carry_split(old: nn.Module, new: M) -> M:
    """Return `new`, made ready to replace `old`. That matters for a split embedding or head."""
    if isinstance(record := vars(old).get("_split"), SplitTable) and "_split" not in vars(new):
        record.attach(new)
    return new


def _plans(layer: Any, model: nn.Module, group: Group) -> Iterator[tuple[nn.Module, Plan]]:
    """A user's layer is not searched, since it may read the weights of the layers inside it."""
    if has_plan(layer):
        with suppress(CannotSplit):
            layer.split_plan(plan := Plan(layer, model, group))
            if plan.shares:
                yield layer, plan
    elif getattr(layer, "splits_inside", layer is model or isinstance(layer, nn.ModuleList)):
        for inner in layer.children():
            yield from _plans(inner, model, group)


def _by_vocabulary(table: Any, model: nn.Module, group: Group) -> Plan:
    plan = Plan(table, model, group)
    plan.tensors(plan.divide(len(table.weight)), *dict(table.named_parameters()))
    return plan


def _places(layer: nn.Module, plan: Plan) -> dict[_Place, Share]:
    paths = ((path.rpartition("."), share) for path, share in plan.shares.items())
    return {(layer.get_submodule(owner), name): share for (owner, _, name), share in paths}


def _keeping_ties(model: nn.Module, plans: dict[nn.Module, Plan]) -> dict[nn.Module, Plan]:
    """Drop each plan that lacks a partner, or cuts a tensor that another layer cuts otherwise."""
    places = {layer: _places(layer, plan) for layer, plan in plans.items()}
    planned = {place: share for found in places.values() for place, share in found.items()}
    uses: dict[Tensor, set[Share | None]] = defaultdict(set)
    for module in model.modules():
        for name, tensor in module.named_parameters(recurse=False):
            uses[tensor].add(planned.get((module, name)))
    kept = {
        layer: plan
        for layer, plan in plans.items()
        if all(partner in plans for partner in plan.partners)
        and all(len(uses[getattr(*place)]) <= 1 for place in places[layer])
    }
    return kept if len(kept) == len(plans) else _keeping_ties(model, kept)


def _taken(whole: Tensor, share: Share) -> Tensor:
    # On the meta device, `torch.cat` would import torch's compiler.
    own = whole.new_empty(share.local_shape) if whole.is_meta else share.take(whole.detach())
    return nn.Parameter(own, whole.requires_grad) if isinstance(whole, nn.Parameter) else own
