"""Attaches a kernel so that, if it fails on this card, its op's reference takes over."""

import contextvars
import functools
import inspect
import threading
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from boostr.ops import checking, context
from boostr.ops.arguments import Args, Kwargs, capturing, tensors_in
from boostr.ops.cuda import KernelWarning
from boostr.ops.cuda.launch import FLOATS, LaunchError, readable
from boostr.ops.gradients import Gradients, first_order
from boostr.ops.recipes import with_recipe
from boostr.ops.registry import Op, replayable_kernels

Function = Callable[..., Any]

# A trial is to catch a faulty compiler, and must pass where the caller has allowed TF32.
_TRIAL_TOLERANCE = 2e-2
_on_trial = contextvars.ContextVar("boostr.on_trial", default=False)


def always(*args: object, **kwargs: object) -> bool:
    return True


def filled(*args: object, **kwargs: object) -> bool:
    return all(tensor.numel() for tensor in tensors_in((args, kwargs)))


class Guarded:
    """A kernel that is tried on a sample before its first use in each dtype and on each device.

    `forward` takes the op's arguments. `backward` takes the outputs' gradients and the names of
    the arguments that need one, then the op's arguments, and gives gradients by name. Without it,
    a `differentiable` kernel sees to its own. `variant` tells apart the calls that take different
    code, and so need a trial each. A `cheap` result is made again where it would have to be kept.
    The keywords that are `copied` may be overwritten by the caller before the backward pass.
    """

    def __init__(
        self,
        op: Op[..., Any],
        forward: Function,
        backward: Function | None = None,
        *,
        when: Callable[..., bool] = always,
        sized: Callable[..., bool] = filled,
        variant: Callable[..., Hashable] = always,
        dtypes: tuple[torch.dtype, ...] = (),
        differentiable: bool = False,
        cheap: bool = False,
        copied: tuple[str, ...] = (),
    ) -> None:
        self.op, self.forward, self.backward = op, forward, backward
        self.names = tuple(inspect.signature(op.reference).parameters)
        self.differentiable = differentiable or backward is not None
        self.tried: set[Hashable] = set()
        self.failed: set[tuple[torch.device, torch.dtype]] = set()
        self._when, self._sized, self._variant = when, sized, variant
        self._dtypes, self._cheap, self._copied = dtypes, cheap, copied
        op.kernel("cuda", when=self.applies, differentiable=self.differentiable)(self)
        replayable_kernels.add(self)

    def takes(self, *args: Any, **kwargs: Any) -> bool:
        return self._sized(*args, **kwargs) and self._when(*args, **kwargs)

    def applies(self, *args: Any, **kwargs: Any) -> bool:
        tensors = tensors_in((args, kwargs))
        if not (readable(tensors, self._dtypes) and self.takes(*args, **kwargs)):
            return False
        setting = _setting(tensors, kwargs)
        trial = setting, self._variant(*args, **kwargs), self._trains(tensors)
        if trial not in self.tried and setting not in self.failed and not capturing(tensors[0]):
            fault = _fault_of(functools.partial(self._try, *trial))
            if isinstance(fault, torch.OutOfMemoryError):
                raise fault
            self.tried.add(trial)
            if fault is not None:
                self.give_way(setting, fault)
        return setting not in self.failed

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._run(args, kwargs)
        except LaunchError as error:
            self.give_way(_setting(tensors_in((args, kwargs)), kwargs), error)
        return self.op.reference(*args, **kwargs)

    def give_way(self, setting: tuple[torch.device, torch.dtype], cause: BaseException) -> None:
        if _on_trial.get():
            raise cause
        if setting not in self.failed:
            self.failed.add(setting)
            reason = " ".join(str(cause).split())[:500]
            warnings.warn(
                f"the CUDA kernel of {self.op.name} fails for {setting[1]} on {setting[0]}, so "
                f"slower code runs instead: {reason}",
                KernelWarning,
                stacklevel=2,
            )

    def _trains(self, tensors: list[Tensor]) -> bool:
        wanted = self.differentiable and torch.is_grad_enabled()
        return wanted and any(tensor.requires_grad for tensor in tensors)

    def _run(self, args: Args, kwargs: Kwargs) -> Any:
        if self.backward is None or not self._trains(tensors_in((args, kwargs))):
            return self.forward(*args, **kwargs)
        kwargs = kwargs | {n: kwargs[n].clone() for n in self._copied if kwargs[n] is not None}
        values = *args, *(kwargs[name] for name in self.names[len(args) :])
        out = _Differentiated.apply(self, len(args), *values)  # type: ignore[no-untyped-call]
        if self._cheap:
            tensors = tensors_in(args)  # they come first
            named = dict(zip(self.names[len(tensors) :], values[len(tensors) :], strict=True))
            with_recipe(out, functools.partial(self.forward, **named), *tensors)
        return out

    def _try(
        self, setting: tuple[torch.device, torch.dtype], variant: Hashable, trains: bool
    ) -> None:
        device, dtype = setting
        with _OwnGenerator():
            samples = list(checking.sample_calls(self.op, dtype))
        # The largest that fits, and of equals the one with the most options.
        samples.sort(key=lambda call: sum(tensor.numel() for tensor in tensors_in(call)))
        for call in reversed(samples):
            args, kwargs = checking.moved(call, device)
            if self.takes(*args, **kwargs) and self._variant(*args, **kwargs) == variant:
                break
        else:
            return
        _on_trial.set(True)
        # The caller may be autograd's own thread for the device, and that is waiting for this one.
        with torch.autograd.set_multithreading_enabled(False), context.use_backend("cuda"):
            checking.compare(self.op, self._run, call, device, trains, "a sample", _TRIAL_TOLERANCE)


def _fault_of(trial: Callable[[], None]) -> Exception | None:
    """It runs on a thread of its own, which has none of the caller's modes, hooks or traces."""
    faults: list[Exception] = []

    def run() -> None:
        try:
            contextvars.Context().run(trial)
        except Exception as fault:
            faults.append(fault)

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    return faults.pop() if faults else None


class _OwnGenerator(TorchFunctionMode):
    """Samples are drawn without torch's global generator, which other threads may be using."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        draws = func in (torch.rand, torch.randn, torch.randint)
        return func(*args, **(kwargs or {}), **({"generator": self._generator} if draws else {}))


def _setting(tensors: list[Tensor], kwargs: Kwargs) -> tuple[torch.device, torch.dtype]:
    floats = (tensor.dtype for tensor in tensors if tensor.dtype in FLOATS)
    return tensors[0].device, kwargs.get("dtype") or next(floats, torch.float32)


class _Differentiated(torch.autograd.Function):
    """Keeps the inputs and nothing else."""

    @staticmethod
    def forward(ctx: Any, kernel: Guarded, positional: int, *values: Any) -> Any:
        ctx.kernel, ctx.positional = kernel, positional
        ctx.others = [None if isinstance(value, Tensor) else value for value in values]
        ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in values))
        return kernel.forward(*values[:positional], **_keywords(ctx, values))

    @staticmethod
    @first_order
    def backward(ctx: Any, *grads: Tensor) -> Gradients:
        kernel, pairs = ctx.kernel, zip(ctx.saved_tensors, ctx.others, strict=True)
        values = [other if tensor is None else tensor for tensor, other in pairs]
        needs = [n for n, need in zip(kernel.names, ctx.needs_input_grad[2:], strict=True) if need]
        try:
            found = kernel.backward(
                *grads, needs, *values[: ctx.positional], **_keywords(ctx, values)
            )
        except LaunchError as error:
            kernel.give_way(_setting(tensors_in(values), {}), error)
            found = _by_reference(kernel, grads, needs, values)
        return None, None, *(found[name] if name in needs else None for name in kernel.names)


def _keywords(ctx: Any, values: Any) -> Kwargs:
    return dict(zip(ctx.kernel.names[ctx.positional :], values[ctx.positional :], strict=True))


def _by_reference(
    kernel: Guarded, grads: tuple[Tensor, ...], needs: list[str], values: list[Any]
) -> dict[str, Tensor]:
    named = dict(zip(kernel.names, values, strict=True))
    leaves = {name: named[name].detach().requires_grad_() for name in needs}
    with torch.enable_grad():
        outputs = tensors_in([kernel.op.reference(**named | leaves)])
        total = torch.stack([(o.float() * g).sum() for o, g in zip(outputs, grads, strict=True)])
        found = torch.autograd.grad(total.sum(), [*leaves.values()], materialize_grads=True)
    return dict(zip(needs, found, strict=True))
