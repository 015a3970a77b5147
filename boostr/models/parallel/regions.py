"""Runs a split mixer, MLP or mixture: each rank computes a term, and an all-reduce sums them.

Inside, a rank's gradients come only from its own heads. So the gradient of whatever it shares with
other ranks is summed on the way out: the input, whole tensors, and the copied rows of cut ones.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from boostr.models.parallel.draws import own_draws
from boostr.models.parallel.plan import Plan
from boostr.models.parallel.shares import Share
from boostr.models.step import Step
from boostr.ops.arguments import wide_dtype
from boostr.ops.collectives import all_gather, all_reduce, fan_out


class SplitLayer:
    """What a split layer keeps of its plan."""

    __slots__ = ("_is_even", "group", "heads", "planned")  # so a recording does not look inside

    def __init__(self, plan: Plan) -> None:
        self.group, self.heads, self.planned = plan.group, plan.heads, plan.shares
        self._is_even = all(len({*share.lengths}) == 1 for share in plan.shares.values())

    def __deepcopy__(self, memo: dict[int, object]) -> "SplitLayer":
        return self

    def shares(self, layer: nn.Module) -> dict[str, Share]:
        """Return the shares by their present paths. A projection may have been wrapped since."""
        found = {}
        for planned, share in self.planned.items():
            path, _, name = planned.rpartition(".")
            for inner, module in layer.get_submodule(path).named_modules(prefix=path):
                prefix = f"{inner}." if inner else ""
                if name in (*module._parameters, *module._buffers, *module._modules):
                    found[prefix + name] = share
                    break
                if name == "weight" and hasattr(type(module), "factor_shares"):
                    factors = module.factor_shares(share)
                    found |= {prefix + factor: part for factor, part in factors.items()}
        return found

    def __call__(
        self, layer: nn.Module, forward: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        with ExitStack() as stack:
            step = next((v for v in (*args, *kwargs.values()) if isinstance(v, Step)), None)
            if step is not None and (
                layer.training or torch.is_grad_enabled() or step._looks_inside
            ):
                stack.enter_context(self._inside(step))
            if torch.is_grad_enabled():
                stack.enter_context(self._summing_gradients(layer))
            if layer.training and not self._is_even:  # wider ranks would draw more numbers
                stack.enter_context(own_draws(x.device, 0))
            term = forward(fan_out(x, self.group), *args, **kwargs)
        return all_reduce(term, self.group)

    def own_draws(self, device: torch.device) -> AbstractContextManager[None]:
        """Return a block in which each rank draws other numbers, as its heads' dropout should."""
        return own_draws(device, 1 + self.group.rank)

    def all_heads(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return the attention weights of all heads, and this rank's [B, H, S, T] among those."""
        if self.heads is None or self.heads.own != weights.shape[1]:
            raise ValueError("output_attentions needs the layer's split_plan to set plan.heads")
        whole = all_gather(weights.movedim(1, -1), self.group, self.heads.sizes).movedim(-1, 1)
        return whole, fan_out(whole, self.group).split(self.heads.sizes, 1)[self.group.rank]

    @contextmanager
    def _inside(self, step: Step) -> Iterator[None]:
        def note_route(route: tuple[Tensor, Tensor]) -> None:
            """Every rank computes the whole balancing loss, and the sum must count it once."""
            (logits, experts), still = route, route[0].detach()
            assert note is not None
            note((still + (logits - still) / self.group.size, experts))

        note, step._split = step._note_route, self
        if note is not None and torch.is_grad_enabled():
            step._note_route = note_route
        try:
            yield
        finally:
            step._note_route, step._split = note, None

    @contextmanager
    def _summing_gradients(self, layer: nn.Module) -> Iterator[None]:
        """Swap the parameters for the call, as `torch.func.functional_call` does.

        A hook on a parameter would be lost to FSDP, and would also sum a penalty's gradient.
        """
        named = layer.named_parameters(remove_duplicate=False)  # experts' adapters share a factor
        trained = [(path, tensor) for path, tensor in named if tensor.requires_grad]
        shares = self.shares(layer) if trained else {}
        places, tensors, parts = [], [], []
        for path, tensor in trained:
            if (share := shares.get(path)) is None or share.partial or share.overlaps:
                owner, _, name = path.rpartition(".")
                if share is None:
                    self._check_whole(layer, path)
                places.append((layer.get_submodule(owner)._parameters, name))
                tensors.append(tensor)
                parts.append(share)
        try:
            stand_ins = _SummedGradients.apply(self.group, parts, *tensors) if tensors else ()  # type: ignore[no-untyped-call]
            for (table, name), stand_in in zip(places, stand_ins, strict=True):
                table[name] = stand_in
            yield
        finally:
            for (table, name), tensor in zip(places, tensors, strict=True):
                table[name] = tensor

    def _check_whole(self, layer: nn.Module, path: str) -> None:
        owner = path.rpartition(".")[0]
        for cut in (name[: -len(".weight")] for name in self.planned if name.endswith(".weight")):
            is_inside = path.startswith(f"{cut}.")
            if is_inside and not hasattr(type(layer.get_submodule(owner)), "factor_shares"):
                raise TypeError(
                    f"{path} was added to a projection that is split over ranks, and it is not "
                    "known whether they all hold the same tensor. Use boostr.add_lora, or wrap "
                    "the whole mixer or MLP instead"
                )


class _SummedGradients(torch.autograd.Function):
    """Returns its tensors, and completes all of their gradients with one all-reduce."""

    @staticmethod
    def forward(ctx: Any, group: Any, shares: Sequence[Share | None], *tensors: Tensor) -> Any:
        ctx.group, ctx.shares = group, shares
        return tuple(tensor.view_as(tensor) for tensor in tensors)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Any:
        terms = [*map(_term, grads, ctx.shares)]
        flat = torch.cat([term.flatten().to(wide_dtype(term)) for term in terms])
        sums = all_reduce(flat, ctx.group).split([term.numel() for term in terms])
        totals = (total.view(t.shape).to(t.dtype) for total, t in zip(sums, terms, strict=True))
        return None, None, *map(_completed, grads, totals, ctx.shares)


def _term(grad: Tensor, share: Share | None) -> Tensor:
    """Return what this rank adds to the sum: of a cut tensor, only the copied rows."""
    if share is None:
        return grad
    if share.partial:
        return grad.new_empty(0)
    own, places, count = share.copied
    rows = grad.movedim(share.dim, 0)
    return rows.new_zeros(count, *rows.shape[1:]).index_put_((places,), rows[own])


def _completed(grad: Tensor, total: Tensor, share: Share | None) -> Tensor:
    if share is None:
        return total.clone()  # a view would keep all the sums alive
    if share.partial:  # the other ranks' zeros must stay zeros
        return torch.zeros_like(grad) if share.group.rank else grad
    own, places, _ = share.copied
    return grad.movedim(share.dim, 0).index_put((own,), total[places]).movedim(0, share.dim)
