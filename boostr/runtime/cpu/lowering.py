"""The torch ops that have a native form, and the calls that replace each in a recorded step.

torch has already run the op, so its result gives the shape, dtype and layout to write.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from boostr.ops.cpu.forward import linear_kernel_name
from boostr.ops.cpu.launch import readable

if TYPE_CHECKING:
    from boostr.runtime.cpu.recorder import NativeTape as Tape

Operand = Tensor | float


class Unsupported(Exception):
    """The native library cannot take these arguments."""


def lower(tape: Tape, func: Any, args: Any, kwargs: Any, out: Any) -> None:
    """Record native calls that do what `out = func(*args, **kwargs)` did, or raise Unsupported."""
    name = func.overloadpacket.__name__
    rule = _RULES.get(name.removesuffix("_"))
    if rule is None or not isinstance(out, Tensor) or "out" in kwargs:
        raise Unsupported
    first = len(tape.calls)
    rule(tape, out, *args, **kwargs)
    if not name.endswith("_"):
        tape.add_temporary(out)
        # The native cos, exp and products can differ from torch's in the last bit. With their
        # values in `out`, an answer does not depend on which of its steps was the recorded one.
        for call in tape.calls[first:]:
            tape.library.run(call)


def _emit(tape: Tape, kernel: str, *tensors: Tensor | None) -> None:
    out = tensors[0]
    if not readable(*tensors) or out is None or not out.is_floating_point():
        raise Unsupported
    tape.add_call(tape.library.encode(kernel, tensors, ()), tensors)


def _temporary(tape: Tape, like: Tensor, dtype: torch.dtype) -> Tensor:
    tensor = torch.empty(like.shape, dtype=dtype, device="cpu")
    tape.add_temporary(tensor)
    return tensor


def _map(tape: Tape, kernel: str, out: Tensor, a: Operand, b: Operand | None = None) -> None:
    out = out if out.dim() else out[None]

    def broadcast(value: Operand) -> Tensor:
        if not isinstance(value, Tensor):
            value = torch.tensor(float(value), dtype=torch.float32, device="cpu")
        return value if value.shape == out.shape else value.expand(out.shape)

    _emit(tape, kernel, out, broadcast(a), None if b is None else broadcast(b))


def _plain(kernel: str) -> Callable[..., None]:
    def rule(tape: Tape, out: Tensor, *operands: Operand, rounding_mode: str | None = None) -> None:
        if rounding_mode is not None:
            raise Unsupported
        _map(tape, kernel, out, *operands)

    return rule


def _sum(kernel: str, *, swapped: bool = False) -> Callable[..., None]:
    def rule(tape: Tape, out: Tensor, a: Operand, b: Operand, alpha: float = 1) -> None:
        a, b = (b, a) if swapped else (a, b)
        if alpha != 1:
            scaled = _temporary(tape, out, torch.float32)
            _map(tape, "mul", scaled, b, alpha)
            b = scaled
        _map(tape, kernel, out, a, b)

    return rule


def _clamp(
    tape: Tape, out: Tensor, x: Tensor, min: Operand | None = None, max: Operand | None = None
) -> None:
    for kernel, bound in ("max", min), ("min", max):
        if bound is not None:
            _map(tape, kernel, out, x, bound)
            x = out


def _gelu(tape: Tape, out: Tensor, x: Tensor, approximate: str = "none") -> None:
    if approximate != "tanh":
        raise Unsupported
    _map(tape, "geglu", out, x, 1)


def _product(tape: Tape, out: Tensor, x: Tensor, right: Tensor, bias: Tensor | None = None) -> None:
    weight = right.t()
    if weight.stride(1) != 1:  # a small one, like an adapter's, is transposed on every step
        if weight.numel() > 1 << 18:
            raise Unsupported
        weight = _temporary(tape, weight, weight.dtype)
        _map(tape, "cast", weight, right.t())
    _emit(tape, linear_kernel_name(x), out, x, weight, bias)


def _biased_product(
    tape: Tape,
    out: Tensor,
    bias: Tensor,
    x: Tensor,
    right: Tensor,
    beta: float = 1,
    alpha: float = 1,
) -> None:
    if beta != 1 or alpha != 1 or bias.shape != out.shape[1:]:
        raise Unsupported
    _product(tape, out, x, right, bias)


def _batched_product(tape: Tape, out: Tensor, x: Tensor, right: Tensor) -> None:
    for matrices in zip(out, x, right, strict=True):
        _product(tape, *matrices)


def _cat(tape: Tape, out: Tensor, parts: list[Tensor], dim: int = 0) -> None:
    parts = [part for part in parts if part.numel()]
    for place, part in zip(out.split([p.shape[dim] for p in parts], dim), parts, strict=True):
        _map(tape, "cast", place, part)


def _embedding(tape: Tape, out: Tensor, table: Tensor, ids: Tensor, *_: object) -> None:
    _emit(tape, "embedding", out, table, torch.atleast_2d(ids))


_RULES: dict[str, Callable[..., None]] = {
    **{name: _plain(name) for name in ("mul", "div", "pow", "exp", "log", "floor", "cos", "sin")},
    **{name: _plain(name) for name in ("sigmoid", "silu", "tanh")},
    "gelu": _gelu,
    "add": _sum("add"),
    "sub": _sum("sub"),
    "rsub": _sum("sub", swapped=True),
    "neg": lambda tape, out, x: _map(tape, "mul", out, x, -1),
    "reciprocal": lambda tape, out, x: _map(tape, "div", out, 1, x),
    "relu": lambda tape, out, x: _map(tape, "max", out, x, 0),
    "clamp": _clamp,
    "_to_copy": lambda tape, out, x, **_: _map(tape, "cast", out, x),
    "clone": lambda tape, out, x, **_: _map(tape, "cast", out, x),
    "copy": lambda tape, out, target, source, *_: _map(tape, "cast", out, source),
    "cat": _cat,
    "mm": _product,
    "bmm": _batched_product,
    "addmm": _biased_product,
    "embedding": _embedding,
}
