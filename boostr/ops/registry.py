"""Ops, and the choice of a kernel for each call."""

import functools
import inspect
import threading
import time
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar, overload

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from boostr.ops import context
from boostr.ops.arguments import Args, Kwargs, tensors_in
from boostr.ops.context import REFERENCE
from boostr.ops.kernel import Callee, Kernel, signature_of
from boostr.ops.samples import Samples

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])

all_ops: dict[str, "Op[..., Any]"] = {}
replayable_kernels: set[Callable[..., Any]] = set()  # those that report to a recording
# Attach a backend's kernels, each when the backend, or a device of that type, is first used.
loaders: dict[str, Callable[[], None]] = {}
revision = 0  # counts changes to the kernels, which outdate recorded steps
_loading = threading.Lock()


class Op(Generic[P, R]):
    """A reference function, which is also the specification, and the kernels that can stand in."""

    def __init__(
        self,
        reference: Callable[P, R],
        samples: Samples | None,
        validate: Callable[..., None] | None,
        autocast: bool,
    ) -> None:
        functools.update_wrapper(self, reference)
        self.name = reference.__name__
        self.reference = reference
        self.samples = samples
        self.kernels: list[Kernel] = []
        self._validate = None if validate is None else Callee(validate)
        self._autocast = autocast
        self._signature = inspect.signature(reference)
        parameters = self._signature.parameters.values()
        self._positional = sum(p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
        self._keywords = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}
        self._required = {n for n, v in self._keywords.items() if v is inspect.Parameter.empty}

    def __repr__(self) -> str:
        return f"<op {self.name}{self._signature}>"

    def __deepcopy__(self, memo: dict[int, object]) -> "Op[P, R]":
        return self  # like a function

    def __reduce__(self) -> str:
        return self.name

    def kernel(
        self,
        backend: str,
        *,
        when: Callable[..., object] | None = None,
        differentiable: bool = False,
    ) -> Callable[[F], F]:
        """Attach a kernel. Of those whose `when` holds for a call, the latest attached runs.

        A kernel is passed over when a gradient is needed and it is not `differentiable`, and when
        the caller sets a keyword-only argument that it does not declare.
        """
        if not isinstance(backend, str) or backend in ("", REFERENCE):
            raise ValueError(
                f"a kernel of {self.name} needs a backend name of its own: {backend!r}"
            )

        def attach(function: F) -> F:
            global revision
            run = Callee(function)
            taken = self._keywords.keys() if run.keywords is None else run.keywords
            passed = dict.fromkeys(self._keywords.keys() & taken)
            try:
                signature_of(function).bind(*[None] * self._positional, **passed)
            except TypeError as error:
                raise TypeError(f"the kernel cannot be called like {self!r}: {error}") from None
            predicate = None if when is None else Callee(when)
            self.kernels.append(Kernel(backend, run, predicate, differentiable, self._keywords))
            context.known_backends.add(backend)
            revision += 1
            return function

        return attach

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_compiling():
            return self._under_autocast(self._run_reference, args, kwargs)
        bound = self.bind(args, kwargs)
        recording = context.recording.get()
        if recording is None:
            return self._under_autocast(self._dispatch, *bound)
        return recording.run_op(self, *bound, lambda: self._under_autocast(self._dispatch, *bound))

    def _dispatch(self, args: Args, kwargs: Kwargs) -> R:
        """Check the arguments, and run the kernel that `choose` gives, or else the reference."""
        if self._validate is not None:
            self._validate(args, kwargs)
        tensors = tensors_in((*args, *kwargs.values()))
        needs_grad = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
        requested = context.requested_backend()
        recording = context.recording.get()
        kernel = None
        if _are_plain(tensors, own_modes=recording is not None):
            if loaders:
                load(requested or ("cuda" if tensors and tensors[0].is_cuda else None))
            kernel = self.choose(args, kwargs, requested, needs_grad)
        backend = REFERENCE if kernel is None else kernel.backend
        context.count(self.name, backend)
        if recording and (kernel is None or kernel.run.function not in replayable_kernels):
            recording.give_up(f"{self.name} runs on the {backend!r} backend")
        if kernel is None:
            return self.reference(*args, **kwargs)
        start = time.perf_counter()
        result: R = kernel.run(args, kwargs)
        if (profile := context.profiling.get()) is not None:
            profile[self.name] += time.perf_counter() - start
        if needs_grad:
            context.pin_backward(tensors_in((result,)), tensors, requested)
        return result

    def choose(
        self, args: Args, kwargs: Kwargs, requested: str | None, needs_grad: bool
    ) -> Kernel | None:
        """The latest attached that applies, of the `requested` backend if there is one."""
        for kernel in reversed(self.kernels):
            allowed = requested in (None, kernel.backend)
            if (
                allowed
                and (kernel.differentiable or not needs_grad)
                and kernel.applies(args, kwargs)
            ):
                return kernel
        return None

    def bind(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """Every argument with its default filled in, and positional unless it is keyword-only."""
        if len(args) == self._positional and self._required <= kwargs.keys():
            filled = self._keywords | kwargs
            if len(filled) == len(self._keywords):
                return args, filled
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.args, bound.kwargs

    def _under_autocast(self, run: Callable[[Args, Kwargs], R], args: Args, kwargs: Kwargs) -> R:
        if not torch._C._is_any_autocast_enabled():
            return run(args, kwargs)
        tensors = tensors_in((*args, *kwargs.values()))
        device = tensors[0].device.type if tensors else "meta"
        if device == "meta" or not torch.is_autocast_enabled(device):
            return run(args, kwargs)
        if self._autocast:
            dtype = torch.get_autocast_dtype(device)
            args = tuple(_narrowed(value, dtype) for value in args)
            kwargs = {name: _narrowed(value, dtype) for name, value in kwargs.items()}
        with torch.autocast(device, enabled=False):
            return run(args, kwargs)

    def _run_reference(self, args: Args, kwargs: Kwargs) -> R:
        return self.reference(*args, **kwargs)


@overload
def op(reference: Callable[P, R], /) -> Op[P, R]: ...
@overload
def op(
    *,
    samples: Samples | None = None,
    validate: Callable[..., None] | None = None,
    autocast: bool = False,
) -> Callable[[Callable[P, R]], Op[P, R]]: ...
def op(
    reference: Callable[P, R] | None = None,
    /,
    *,
    samples: Samples | None = None,
    validate: Callable[..., None] | None = None,
    autocast: bool = False,
) -> Op[P, R] | Callable[[Callable[P, R]], Op[P, R]]:
    """Make a PyTorch function an op that kernels can attach to.

    `samples` are the inputs on which `check` compares kernels with it. `validate` takes the op's
    arguments and raises if they are wrong. Under `torch.autocast`, an op with `autocast` gets its
    inputs in the autocast dtype; any other op gets them as they are.
    """

    def define(function: Callable[P, R]) -> Op[P, R]:
        defined = Op(function, samples, validate, autocast)
        all_ops[f"{function.__module__}.{function.__qualname__}"] = defined
        return defined

    return define if reference is None else define(reference)


def load(backend: str | None) -> None:
    """Have a backend's kernels attached, beneath those that were attached meanwhile."""
    if backend not in loaders:
        return
    with _loading:
        if backend in loaders:
            earlier = [(op, len(op.kernels)) for op in all_ops.values()]
            loaders[backend]()
            for op, count in earlier:
                op.kernels = op.kernels[count:] + op.kernels[:count]
            del loaders[backend]


def torch_is_intercepted(own_modes: int = 0) -> bool:
    """Whether a tracer or a transform needs to see torch ops, which a kernel would hide from it."""
    return (
        torch._C._len_torch_dispatch_stack() > own_modes
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
    )


def _are_plain(tensors: list[Tensor], own_modes: int) -> bool:
    for tensor in tensors:
        if type(tensor) is not Tensor and type(tensor) is not nn.Parameter:
            return False
    return not torch_is_intercepted(own_modes)


def _narrowed(value: Any, dtype: torch.dtype) -> Any:
    eligible = isinstance(value, Tensor) and value.is_floating_point()
    return value.to(dtype) if eligible and value.dtype != torch.float64 else value
