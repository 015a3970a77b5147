"""Attaches a kernel so that its op's reference takes over if it fails on this GPU."""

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
from boostr.ops.autograd import Differentiable
from boostr.ops.cuda import KernelWarning
from boostr.ops.cuda.launch import FLOATS, LaunchError, readable
from boostr.ops.registry import Op

Function = Callable[..., Any]
Setting = tuple[torch.device, torch.dtype]

# A self-test only has to catch a faulty compiler, and must pass when the caller has allowed TF32.
_TOLERANCE = 2e-2
_in_self_test = contextvars.ContextVar("boostr.in_self_test", default=False)


def always(*args: object, **kwargs: object) -> bool:
    return True


def nonempty(*args: object, **kwargs: object) -> bool:
    return all(tensor.numel() for tensor in tensors_in((args, kwargs)))


class Guarded:
    """A kernel that is tested on a sample before its first use with each dtype and device.

    `forward`, `backward` and the `autograd` options are those of `Differentiable`. A kernel with no
    `backward` is `differentiable` if it handles autograd itself. It takes the calls for which
    `sized` and `when` hold, with tensors of the usual dtypes or of `dtypes`. Calls for which
    `variant` differs run different code, so each variant is tested.
    """

    def __init__(
        self,
        op: Op[..., Any],
        forward: Function,
        backward: Function | None = None,
        *,
        when: Callable[..., bool] = always,
        sized: Callable[..., bool] = nonempty,
        variant: Callable[..., Hashable] = always,
        dtypes: tuple[torch.dtype, ...] = (),
        differentiable: bool = False,
        **autograd: Any,
    ) -> None:
        self.op = op
        self.differentiable = differentiable = differentiable or backward is not None
        self.tested: set[Hashable] = set()
        self.failed: set[Setting] = set()
        self._forward, self._trained = forward, None
        if backward is not None:
            backward = functools.partial(self._backward, backward)
            self._trained = Differentiable(op, forward, backward, **autograd)
        self._when, self._sized, self._variant, self._dtypes = when, sized, variant, dtypes
        op.kernel("cuda", when=self.applies, differentiable=differentiable, replayable=True)(self)

    def takes(self, *args: Any, **kwargs: Any) -> bool:
        return self._sized(*args, **kwargs) and self._when(*args, **kwargs)

    def applies(self, *args: Any, **kwargs: Any) -> bool:
        tensors = tensors_in((args, kwargs))
        if not (readable(tensors, self._dtypes) and self.takes(*args, **kwargs)):
            return False
        setting = _setting(tensors, kwargs)
        test = setting, self._variant(*args, **kwargs), self._trains(tensors)
        if test not in self.tested and setting not in self.failed and not capturing(tensors[0]):
            error = _error_of(functools.partial(self._self_test, *test))
            if isinstance(error, torch.OutOfMemoryError):
                raise error
            self.tested.add(test)
            if error is not None:
                self.fall_back(setting, error)
        return setting not in self.failed

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._run(args, kwargs)
        except LaunchError as error:
            self.fall_back(_setting(tensors_in((args, kwargs)), kwargs), error)
        return self.op.reference(*args, **kwargs)

    def fall_back(self, setting: Setting, cause: BaseException) -> None:
        if _in_self_test.get():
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
        if self._trained is not None and self._trains(tensors_in((args, kwargs))):
            return self._trained(*args, **kwargs)
        return self._forward(*args, **kwargs)

    def _backward(self, backward: Function, *values: Any, **kwargs: Any) -> Any:
        try:
            return backward(*values, **kwargs)
        except LaunchError as error:
            (*grads, needs), args = values[: -self.op.positional], values[-self.op.positional :]
            self.fall_back(_setting(tensors_in((args, kwargs)), {}), error)
        named = inspect.signature(self.op.reference).bind(*args, **kwargs).arguments
        leaves = {name: named[name].detach().requires_grad_() for name in needs}
        with torch.enable_grad():
            outputs = tensors_in([self.op.reference(**named | leaves)])
            terms = [(out.float() * grad).sum() for out, grad in zip(outputs, grads, strict=True)]
            total = torch.stack(terms).sum()
        found = torch.autograd.grad(total, [*leaves.values()], materialize_grads=True)
        return dict(zip(needs, found, strict=True))

    def _self_test(self, setting: Setting, variant: Hashable, trains: bool) -> None:
        device, dtype = setting
        with _OwnGenerator():
            samples = list(checking.sample_calls(self.op, dtype))
        # Use the largest sample that the kernel takes. Among equals, the last has the most options.
        samples.sort(key=lambda call: sum(tensor.numel() for tensor in tensors_in(call)))
        for call in reversed(samples):
            args, kwargs = checking.moved(call, device)
            if self.takes(*args, **kwargs) and self._variant(*args, **kwargs) == variant:
                break
        else:
            return
        _in_self_test.set(True)
        # The caller may be autograd's thread for this device, which is blocked until the test ends.
        with torch.autograd.set_multithreading_enabled(False), context.use_backend("cuda"):
            checking.compare(self.op, self._run, call, device, trains, "a sample", _TOLERANCE)


def _error_of(test: Callable[[], None]) -> Exception | None:
    """Return what `test` raises, on a new thread without the caller's modes, hooks or traces."""
    errors: list[Exception] = []

    def run() -> None:
        try:
            contextvars.Context().run(test)
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    return errors.pop() if errors else None


class _OwnGenerator(TorchFunctionMode):
    """Draws samples without torch's global generator, which other threads may be using."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        draws = func in (torch.rand, torch.randn, torch.randint)
        return func(*args, **(kwargs or {}), **({"generator": self._generator} if draws else {}))


def _setting(tensors: list[Tensor], kwargs: Kwargs) -> Setting:
    floats = (tensor.dtype for tensor in tensors if tensor.dtype in FLOATS)
    return tensors[0].device, kwargs.get("dtype") or next(floats, torch.float32)
