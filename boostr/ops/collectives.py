"""Sums and gathers over the ranks that share a model. Every rank gets the same bits.

A tensor is *replicated* if all ranks hold the same values, and then they all hold its whole
gradient too. `all_reduce` and `all_gather` return such a tensor, and `fan_out` takes one.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from boostr.errors import RankError
from boostr.ops.arguments import wide_dtype
from boostr.ops.registry import Op

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_SMALL = 1 << 18  # bytes; up to here, a collective's time is mostly latency


class Group:
    """The ranks along a mesh's dimension "tp", or along its only one."""

    __slots__ = ("mesh", "process_group", "rank", "size")  # so a recording does not look inside

    def __init__(self, mesh: "DeviceMesh") -> None:
        if mesh.ndim > 1 and "tp" not in (mesh.mesh_dim_names or ()):
            raise ValueError('a mesh with several dimensions must name one of them "tp"')
        self.mesh, self.process_group = mesh, mesh.get_group("tp" if mesh.ndim > 1 else None)
        self.rank: int = self.process_group.rank()
        self.size: int = self.process_group.size()

    def __repr__(self) -> str:
        return f"<rank {self.rank} of {self.size}>"

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a model that is split over ranks cannot be pickled; use boostr.save")


def all_reduce(x: Tensor, group: Group) -> Tensor:
    """Return the sum of the ranks' tensors. It is added up in fp32 or wider, and rounded once."""
    return _apply(_AllReduce, x, group)


def all_gather(x: Tensor, group: Group, sizes: Sequence[int]) -> Tensor:
    """Join the ranks' tensors along the last dimension, where they have these `sizes`."""
    return _apply(_AllGather, x, group, tuple(sizes))


def fan_out(x: Tensor, group: Group) -> Tensor:
    """Return a replicated x for each rank to use in its own way. Its gradients are summed."""
    return _apply(_FanOut, x, group) if _needs_grad(x) else x


def broadcast(x: Tensor, source: int, group: Group) -> None:
    """Fill a contiguous tensor of any dtype with the one that the group's rank `source` gives."""
    member = dist.get_global_rank(group.process_group, source)
    _communicate(lambda out, _, group: dist.broadcast(out, member, group), x, x, group)


def stacked(x: Tensor, group: Group) -> Tensor:
    """Return [ranks, *x.shape]: every rank's tensor, of any dtype. It has no gradient."""
    out = x.new_empty(group.size, *x.shape)
    # torch 2.13 has renamed it, and warns of the old name.
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    _communicate(gather, out, x.detach().contiguous(), group)
    return out


def _communicate(collective: Callable[..., object], out: Tensor, x: Tensor, group: Group) -> None:
    if x.is_meta or not x.numel():
        return
    target, source = (t.as_strided([t.numel()], [1]).view(torch.uint8) for t in (out, x))
    try:
        collective(target, source, group=group.process_group)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise RankError(
            f"rank {dist.get_rank()} has lost touch with the ranks that share its model: one of "
            f"them has died, or is not making the same calls ({cause})"
        ) from error


def _in_order(parts: Tensor) -> Tensor:
    """Sum [ranks, ...] so that no element's rounding depends on where it lies in the batch."""
    if not parts.is_cpu:
        return parts.sum(0)  # which accumulates in fp32
    total = parts[0].to(wide_dtype(parts))
    for part in parts[1:]:
        total = total + part
    return total.to(parts.dtype)


def sum_over_ranks(x: Tensor, group: Group) -> Tensor:
    """The backends' own all-reduce would round a 16-bit sum again at every rank."""
    if group.size == 2 or x.nbytes <= _SMALL:
        return _in_order(stacked(x, group))
    # Each rank sums one slice. That moves as many bytes as a ring's all-reduce.
    slices = F.pad(x.flatten(), (0, -x.numel() % group.size)).view(group.size, -1)
    _communicate(dist.all_to_all_single, received := torch.empty_like(slices), slices, group)
    total = stacked(_in_order(received), group).flatten()[: x.numel()].view(x.shape)
    return total.detach()  # autograd forbids changing a custom function's view in place


def join_over_ranks(x: Tensor, group: Group, sizes: tuple[int, ...]) -> Tensor:
    missing = max(sizes) - x.shape[-1]
    parts = stacked(F.pad(x, (0, missing)) if missing else x, group)
    return torch.cat([part[..., :size] for part, size in zip(parts, sizes, strict=True)], -1)


def _on_nccl(x: Tensor, group: Group, *_: object) -> bool:
    return x.is_cuda and "nccl" in dist.get_backend_config(group.process_group)


def _as_op(function: Callable[..., Tensor]) -> Op[..., Tensor]:
    """Make it one call of a recorded step. It is not in `all_ops`, whose samples need no ranks."""
    collective = Op(function, None)
    collective.kernel("cuda", when=lambda x, *_: x.is_cuda)(function)  # gloo needs the host
    collective.kernel("cuda", when=_on_nccl, replayable=True)(function)
    return collective


_sum, _join = _as_op(sum_over_ranks), _as_op(join_over_ranks)


def _needs_grad(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


def _apply(function: Any, x: Tensor, *args: object) -> Tensor:
    run = function.apply if _needs_grad(x) else function.forward
    if torch.compiler.is_compiling():
        run = torch.compiler.disable(run)
    return cast(Tensor, run(x, *args))


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, group: Group) -> Tensor:
        return _sum(x, group)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.group = inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return fan_out(grad, ctx.group), None


class _FanOut(_AllReduce):
    @staticmethod
    def forward(x: Tensor, group: Group) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return all_reduce(grad, ctx.group), None


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, group: Group, sizes: tuple[int, ...]) -> Tensor:
        return _join(x, group, sizes)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        _, ctx.group, ctx.sizes = inputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return fan_out(grad, ctx.group).split(ctx.sizes, -1)[ctx.group.rank], None, None
