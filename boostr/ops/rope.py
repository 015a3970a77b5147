"""Rotary position embeddings. B batch, H heads, S sequence, D head width."""

from collections.abc import Iterator

import torch
from torch import Tensor

from boostr.ops.arguments import Dims, InvalidArgument, check_number, check_range
from boostr.ops.checking import normal, sliced
from boostr.ops.registry import Sample, op

CACHES = "cos_cache", "sin_cache"  # only their gradients depend on x


def _validate(
    x: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    attn_scale: float = 1.0,
    *,
    positions: Tensor | None,
) -> None:
    dims = Dims()
    dims.floats("x", x, "BHSD")
    if dims["D"] % 2:
        raise InvalidArgument("x", "an even head width D in [B, H, S, D]", list(x.shape))
    dims["F"] = dims["D"] // 2
    for arg, cache, letters in ("cos_cache", cos_cache, "TF"), ("sin_cache", sin_cache, "UF"):
        dims.floats(arg, cache, letters)
        if positions is None and cache.shape[0] < dims["S"]:
            raise InvalidArgument(arg, f"at least S={dims['S']} rows", list(cache.shape))
    check_number("attn_scale", attn_scale)
    dims.optional_integers("positions", positions, "BS")
    check_range("positions", positions, 0, min(dims["T"], dims["U"]) - 1)


def _samples(dtype: torch.dtype) -> Iterator[Sample]:
    for batch, heads, length, width in (1, 2, 4, 8), (2, 3, 1, 64), (2, 5, 37, 70), (1, 1, 3, 2):
        angles = normal(torch.float32, length + 5, width // 2, scale=3)
        x = sliced(dtype, batch, length, heads, width).transpose(1, 2)
        positions = torch.randint(length + 5, (batch, length))
        yield Sample(x, angles.cos(), angles.sin())
        yield Sample(x, angles.cos().to(dtype), angles.sin().to(dtype), positions=positions)
    yield Sample(sliced(dtype, 1, 1, 3, 2, step=2), angles.cos(), angles.sin())


def _yarn_samples(dtype: torch.dtype) -> Iterator[Sample]:
    for sample in _samples(dtype):
        yield Sample(*sample.args, 1.0826, **sample.kwargs)


def _rotate(
    u: Tensor, v: Tensor, cos_cache: Tensor, sin_cache: Tensor, positions: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Rotate the points (u, v), each [B, H, S, D/2]."""
    if positions is None:
        cos, sin = cos_cache[: u.shape[2]], sin_cache[: u.shape[2]]
    else:
        cos, sin = cos_cache[positions][:, None], sin_cache[positions][:, None]
    cos, sin = cos.to(u.dtype), sin.to(u.dtype)
    return u * cos - v * sin, v * cos + u * sin


@op(samples=_samples, validate=_validate)
def apply_rope(
    x: Tensor, cos_cache: Tensor, sin_cache: Tensor, *, positions: Tensor | None = None
) -> Tensor:
    """Rotate each pair of channels (j, j + D/2) of x [B, H, S, D] by its token's angle.

    The caches [at least S, D/2] hold the cosines and sines. Token s uses their row s, or row
    `positions[b, s]`. Raises `InvalidArgument` for mismatched tensors, an odd D, or a position
    outside the caches.
    """
    half = x.shape[-1] // 2
    return torch.cat(_rotate(x[..., :half], x[..., half:], cos_cache, sin_cache, positions), -1)


@op(samples=_samples, validate=_validate)
def apply_rope_interleaved(
    x: Tensor, cos_cache: Tensor, sin_cache: Tensor, *, positions: Tensor | None = None
) -> Tensor:
    """Like `apply_rope`, but the pairs of channels are (2j, 2j + 1)."""
    turned = _rotate(x[..., 0::2], x[..., 1::2], cos_cache, sin_cache, positions)
    return torch.stack(turned, -1).flatten(-2)


@op(samples=_yarn_samples, validate=_validate)
def apply_rope_yarn(
    x: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    attn_scale: float,
    *,
    positions: Tensor | None = None,
) -> Tensor:
    """Like `apply_rope`, but the result is multiplied by `attn_scale`."""
    return apply_rope.reference(x, cos_cache, sin_cache, positions=positions) * attn_scale


def cache_gradients(
    grad: Tensor, x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None, interleaved: bool
) -> dict[str, Tensor | None]:
    """Return the caches' gradients for a kernel. No model trains them, so the reference will do."""
    cos, sin = cos.detach().float().requires_grad_(), sin.detach().float().requires_grad_()
    rotate = (apply_rope_interleaved if interleaved else apply_rope).reference
    with torch.enable_grad():
        out = rotate(x.detach().float(), cos, sin, positions=positions)
    return dict(zip(CACHES, torch.autograd.grad(out, (cos, sin), grad), strict=True))
