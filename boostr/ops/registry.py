"""Defines ops, and chooses a kernel for each call."""

import functools
import importlib
import inspect
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec, TypeVar, cast, overload

import torch
from torch import Tensor, nn

from boostr.ops import context
from boostr.ops.arguments import Args, Kwargs, tensors_in
from boostr.ops.compiling import graph_key, traced_call
from boostr.ops.context import REFERENCE
from boostr.ops.torch_internals import any_autocast_enabled, torch_is_intercepted

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])

all_ops: dict[str, "Op[..., Any]"] = {}
revision = 0  # counts attached kernels, since each one makes recorded steps out of date
# The built-in backends that have not been used yet, and the modules whose `attach()` adds them.
_unloaded = {"cpu": "boostr.ops.cpu.kernels", "cuda": "boostr.ops.cuda"}
_loading = threading.Lock()


class Sample:
    """The arguments of one call, for `check`. Without keywords, a plain tuple will also do."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.args = args
        self.kwargs = kwargs


SampleList = Iterable[Sample | tuple[Any, ...]]
Samples = SampleList | Callable[[], SampleList] | Callable[[torch.dtype], SampleList]


def _signature_of(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except ValueError:  # a builtin, such as torch.relu
        return inspect.signature(lambda *args: None)


class KeywordFilter:
    """Calls a kernel, predicate or validator with only the keyword arguments that it declares."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        parameters = _signature_of(function).parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        self.keywords = None if takes_any else frozenset(parameters)

    def __call__(self, args: Args, kwargs: Kwargs) -> Any:
        if kwargs and self.keywords is not None:
            kwargs = {name: value for name, value in kwargs.items() if name in self.keywords}
        return self.function(*args, **kwargs)


@dataclass(frozen=True)
class Kernel:
    backend: str
    run: KeywordFilter
    when: KeywordFilter | None
    differentiable: bool
    replayable: bool
    defaults: Kwargs  # of the op's keyword-only arguments

    def applies(self, args: Args, kwargs: Kwargs) -> bool:
        """Return False if the call sets a keyword that the kernel lacks, or if `when` says no."""
        if kwargs and self.run.keywords is not None:
            for name in kwargs.keys() - self.run.keywords:
                value, default = kwargs[name], self.defaults.get(name, inspect.Parameter.empty)
                if tensors_in((value,)) or value != default:
                    return False
        return self.when is None or bool(self.when(args, kwargs))


class Op(Generic[P, R]):
    """A reference function, which is also the specification, and the kernels attached to it."""

    def __init__(
        self,
        reference: Callable[P, R],
        samples: Samples | None,
        validate: Callable[..., object] | None = None,
        autocast: bool = False,
    ) -> None:
        functools.update_wrapper(self, reference)
        self.name = reference.__name__
        self.graph_key = graph_key(self)
        self.reference = reference
        self.samples = samples
        self.kernels: list[Kernel] = []
        self._validate = None if validate is None else KeywordFilter(validate)
        self._autocast = autocast
        self._signature = inspect.signature(reference)
        parameters = self._signature.parameters.values()
        self.positional = sum(p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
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
        replayable: bool = False,
    ) -> Callable[[F], F]:
        """Return a decorator that attaches a kernel to this op under the name `backend`.

        Of the kernels whose predicate `when` holds for a call, the one attached last runs. A kernel
        is skipped when the call uses a keyword that it does not take, or needs a gradient and the
        kernel is not `differentiable`. Only boostr's own kernels are `replayable`: they report
        their work to a recording.

        Raises ValueError if `backend` is empty or "reference", and TypeError if the kernel cannot
        take the op's arguments.
        """
        if not isinstance(backend, str) or backend in ("", REFERENCE):
            raise ValueError(f"{backend!r} cannot be the backend name of a kernel of {self.name}")

        def attach(function: F) -> F:
            global revision
            run = KeywordFilter(function)
            taken = self._keywords.keys() if run.keywords is None else run.keywords
            passed = dict.fromkeys(self._keywords.keys() & taken)
            try:
                _signature_of(function).bind(*[None] * self.positional, **passed)
            except TypeError as error:
                raise TypeError(f"the kernel cannot be called like {self!r}: {error}") from None
            predicate = None if when is None else KeywordFilter(when)
            kernel = Kernel(backend, run, predicate, differentiable, replayable, self._keywords)
            self.kernels.append(kernel)
            context.known_backends.add(backend)
            revision += 1
            return function

        return attach

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_compiling():
            return self._under_autocast(lambda a, k: traced_call(self, a, k), args, kwargs)
        bound = self.bind(args, kwargs)
        if (listener := context.recording.get()) is None:
            return self._under_autocast(self._dispatch, *bound)
        return cast(R, listener.run_op(self, *bound))

    def _dispatch(self, args: Args, kwargs: Kwargs) -> R:
        tensors = tensors_in((*args, *kwargs.values()))
        needs_grad = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
        kernel = self.kernel_for(args, kwargs, tensors, needs_grad)
        result = self.run(kernel, args, kwargs)
        if needs_grad and kernel is not None:
            context.pin_backward(tensors_in((result,)), tensors, context.requested_backend())
        return result

    def kernel_for(
        self, args: Args, kwargs: Kwargs, tensors: list[Tensor], needs_grad: bool
    ) -> Kernel | None:
        """Check the arguments, whose `tensors` are given. Return None for the reference."""
        if self._validate is not None:
            self._validate(args, kwargs)
        requested = context.requested_backend()
        if not _are_plain(tensors, own_modes=context.recording.get() is not None):
            return None
        load(requested or ("cuda" if tensors and tensors[0].is_cuda else "cpu"))
        return self.choose(args, kwargs, requested, needs_grad)

    def run(self, kernel: Kernel | None, args: Args, kwargs: Kwargs) -> R:
        """Run what `kernel_for` gave, and report it to any trace or profile."""
        context.count(self.name, REFERENCE if kernel is None else kernel.backend)
        if kernel is None:
            return self.reference(*args, **kwargs)
        start = time.perf_counter()
        result: R = kernel.run(args, kwargs)
        if (profile := context.profiling.get()) is not None:
            profile[self.name] += time.perf_counter() - start
        return result

    def choose(
        self, args: Args, kwargs: Kwargs, requested: str | None, needs_grad: bool
    ) -> Kernel | None:
        """Return the last attached kernel that applies, from the `requested` backend if any."""
        for kernel in reversed(self.kernels):
            usable = kernel.differentiable or not needs_grad
            if usable and requested in (None, kernel.backend) and kernel.applies(args, kwargs):
                return kernel
        return None

    def bind(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """Fill in the defaults, and pass by position all arguments that are not keyword-only."""
        if len(args) == self.positional and self._required <= kwargs.keys():
            filled = self._keywords | kwargs
            if len(filled) == len(self._keywords):
                return args, filled
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.args, bound.kwargs

    def _under_autocast(self, run: Callable[[Args, Kwargs], R], args: Args, kwargs: Kwargs) -> R:
        if not any_autocast_enabled():
            return run(args, kwargs)
        tensors = tensors_in((*args, *kwargs.values()))
        device = tensors[0].device.type if tensors else "meta"
        if device == "meta" or not torch.is_autocast_enabled(device):
            return run(args, kwargs)
        if self._autocast:
            dtype = torch.get_autocast_dtype(device)
            args = tuple(_autocast_input(value, dtype) for value in args)
            kwargs = {name: _autocast_input(value, dtype) for name, value in kwargs.items()}
        with torch.autocast(device, enabled=False):
            return run(args, kwargs)


@overload
def op(reference: Callable[P, R], /) -> Op[P, R]: ...
@overload
def op(
    *,
    samples: Samples | None = None,
    validate: Callable[..., object] | None = None,
    autocast: bool = False,
) -> Callable[[Callable[P, R]], Op[P, R]]: ...
def op(
    reference: Callable[P, R] | None = None,
    /,
    *,
    samples: Samples | None = None,
    validate: Callable[..., object] | None = None,
    autocast: bool = False,
) -> Op[P, R] | Callable[[Callable[P, R]], Op[P, R]]:
    """Turn the PyTorch function `reference` into an op that kernels can attach to.

    Use it as `@op` or `@op(...)`. `samples` are the inputs on which `check` compares kernels with
    the reference: `Sample`s or tuples, or a function that yields them and may take a dtype.
    `validate` takes the op's arguments and raises if they are wrong. Under `torch.autocast`, inputs
    are cast to the autocast dtype only if `autocast` is True.
    """

    def define(function: Callable[P, R]) -> Op[P, R]:
        defined = Op(function, samples, validate, autocast)
        all_ops[f"{function.__module__}.{function.__qualname__}"] = defined
        return defined

    return define if reference is None else define(reference)


def load(backend: str) -> None:
    """Attach a built-in backend's kernels, once. Kernels that users attached earlier still win."""
    if backend not in _unloaded:
        return
    with _loading:
        if backend in _unloaded:
            earlier = [(op, len(op.kernels)) for op in all_ops.values()]
            importlib.import_module(_unloaded[backend]).attach()
            for op, count in earlier:
                op.kernels = op.kernels[count:] + op.kernels[:count]
            del _unloaded[backend]


def _are_plain(tensors: list[Tensor], own_modes: int) -> bool:
    for tensor in tensors:
        if type(tensor) is not Tensor and type(tensor) is not nn.Parameter:
            return False
    return not torch_is_intercepted(own_modes)


def _autocast_input(value: Any, dtype: torch.dtype) -> Any:
    eligible = isinstance(value, Tensor) and value.is_floating_point()
    return value.to(dtype) if eligible and value.dtype != torch.float64 else value
