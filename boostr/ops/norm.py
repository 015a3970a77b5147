"""Root-mean-square norms, and LayerNorm."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from boostr.ops.arguments import Dims, InvalidArgument, check_number, wide_dtype
from boostr.ops.checking import normal, sliced
from boostr.ops.registry import Sample, op


def _validate(x: Tensor, weight: Tensor, eps: float, *, offset: float = 0.0) -> Dims:
    dims = Dims()
    dims.floats("x", x, "*D")
    dims.floats("weight", weight, "D")
    check_number("eps", eps)
    check_number("offset", offset)
    return dims


def _validate_gated(
    x: Tensor, gate: Tensor, weight: Tensor, eps: float, *, groups: int = 1
) -> None:
    dims = _validate(x, weight, eps)
    dims.floats("gate", gate, "*D")
    if gate.shape != x.shape:
        raise InvalidArgument("gate", f"the shape of x, {list(x.shape)}", list(gate.shape))
    if not isinstance(groups, int) or groups < 1 or dims["D"] % groups:
        raise InvalidArgument("groups", f"a divisor of D={dims['D']}", groups)


def _validate_layer(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> None:
    _validate(x, weight, eps).floats("bias", bias, "D")


def _samples(dtype: torch.dtype) -> Iterator[Sample]:
    yield Sample(normal(dtype, 1), normal(dtype, 1), 1.0)  # a small eps would leave x no gradient
    for shape in (3, 7), (2, 1, 576), (2, 65, 131):
        yield Sample(normal(dtype, *shape), normal(dtype, shape[-1]), 1e-5)
    yield Sample(normal(dtype, 2, 40, scale=1000), normal(dtype, 40), 1e-6)  # squares overflow fp16
    yield Sample(sliced(dtype, 5, 3, 33).transpose(0, 1), sliced(dtype, 33, step=2), 0.1)
    yield Sample(torch.zeros(2, 9, dtype=dtype), normal(dtype, 9), 1e-6)
    yield Sample(normal(dtype, 3, 50), normal(dtype, 50), 1e-6, offset=1.0)


def _gated_samples(dtype: torch.dtype) -> Iterator[Sample]:
    for shape, groups in ((3, 7), 1), ((2, 1, 256), 2), ((2, 65, 135), 3):
        x, gate = normal(dtype, *shape), sliced(dtype, *shape)
        yield Sample(x, gate, normal(dtype, shape[-1]), 1e-5, groups=groups)


def _post_gated_samples(dtype: torch.dtype) -> Iterator[Sample]:
    return (Sample(*sample.args) for sample in _gated_samples(dtype))


def _layer_samples(dtype: torch.dtype) -> Iterator[Sample]:
    for shape in (3, 7), (2, 1, 768), (2, 65, 131):
        weight, bias = normal(dtype, shape[-1]), sliced(dtype, shape[-1], step=2)
        yield Sample(sliced(dtype, *shape) + 3, weight, bias, 1e-5)


def _unit_rms(wide: Tensor, eps: float) -> Tensor:
    return wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()


@op(samples=_samples, validate=_validate)
def rms_norm(x: Tensor, weight: Tensor, eps: float, *, offset: float = 0.0) -> Tensor:
    """Normalise the rows of x [..., D] to unit RMS, and multiply by `offset` + weight [D].

    `eps` is added to the mean square, and `offset` is added in fp32. Raises `InvalidArgument` for
    mismatched tensors.
    """
    unit = _unit_rms(x.to(wide_dtype(x)), eps)
    if offset:
        scaled = unit * (offset + weight.to(wide_dtype(weight)))
        return scaled.to(torch.promote_types(x.dtype, weight.dtype))
    return unit.to(x.dtype) * weight


@op(samples=_gated_samples, validate=_validate_gated)
def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor, eps: float, *, groups: int = 1
) -> Tensor:
    """Compute `rms_norm` of x * silu(gate), separately for `groups` equal groups of channels.

    Raises `InvalidArgument` for mismatched tensors, or if `groups` does not divide D.
    """
    dtype = wide_dtype(x)
    gated = (x.to(dtype) * F.silu(gate.to(dtype))).unflatten(-1, (groups, x.shape[-1] // groups))
    return _unit_rms(gated, eps).flatten(-2).to(x.dtype) * weight


@op(samples=_post_gated_samples, validate=_validate_gated)
def post_gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Return `rms_norm` of x, times silu(gate). Raises `InvalidArgument` for mismatched tensors."""
    dtype = wide_dtype(x)
    out = _unit_rms(x.to(dtype), eps) * weight * F.silu(gate.to(dtype))
    return out.to(torch.promote_types(x.dtype, weight.dtype))


@op(samples=_layer_samples, validate=_validate_layer)
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Give the rows of x [..., D] mean 0 and variance 1, multiply by weight [D], and add bias [D].

    Raises `InvalidArgument` for mismatched tensors.
    """
    wide = x.to(wide_dtype(x))
    out = _unit_rms(wide - wide.mean(-1, keepdim=True), eps) * weight + bias
    return out.to(torch.promote_types(x.dtype, weight.dtype))
