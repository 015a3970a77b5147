"""Holds kernels to their references."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.utils._pytree import keystr, tree_leaves_with_path, tree_map_only

from boostr.ops import context
from boostr.ops.arguments import Args, Kwargs, tensors_in
from boostr.ops.kernel import Kernel
from boostr.ops.registry import Op, all_ops, load
from boostr.ops.samples import Sample

T = TypeVar("T")
DTYPES = (torch.float32, torch.bfloat16, torch.float16)

# Relative to a value's size plus its tensor's RMS. For 16-bit floats this is a few roundings,
# which a reference makes between its steps and a fused kernel does not.
TOLERANCE = {torch.float64: 1e-9, torch.float32: 2e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}


def check(backend: str) -> None:
    """Compare each kernel of `backend` with its op's reference, on the op's samples.

    Outputs, inputs after the call and, for differentiable kernels, gradients must agree. Raises
    AssertionError if they do not, or if a kernel applies to no sample. A sample that a kernel does
    not take on the CPU is offered to it on the GPU, if there is one.
    """
    load(backend)
    kernels = [(op, k) for op in all_ops.values() for k in op.kernels if k.backend == backend]
    if not kernels:
        raise ValueError(f"no kernel is attached for the backend {backend!r}")
    for op, kernel in kernels:
        if not sum(check_kernel(op, kernel, dtype) for dtype in DTYPES):
            raise AssertionError(f"the {backend!r} kernel of {op.name} applies to no sample")


def check_kernel(op: Op[..., Any], kernel: Kernel, dtype: torch.dtype) -> int:
    """Check one kernel on the samples of one dtype, and return how many it applied to."""
    checked = 0
    devices = [None, torch.device("cuda")] if torch.cuda.is_available() else [None]
    with torch.random.fork_rng(devices=[]), context.use_backend(kernel.backend):
        torch.default_generator.manual_seed(0)
        for number, call in enumerate(sample_calls(op, dtype)):
            where = f"the {kernel.backend!r} kernel of {op.name}, on sample {number} in {dtype}"
            for device in devices:
                if kernel.applies(*moved(call, device) if device else call):
                    compare(op, kernel.run, call, device, kernel.differentiable, where)
                    checked += 1
                    break
    return checked


def compare(
    op: Op[..., Any],
    run: Callable[[Args, Kwargs], Any],
    call: tuple[Args, Kwargs],
    device: torch.device | None,
    differentiate: bool,
    where: str,
    least: float = 0.0,
) -> None:
    """Require of `run`, on a device, what the reference does. `least` is a floor for tolerances."""
    with context.use_backend(context.REFERENCE):
        want = _expected(op, *call, differentiate)
    got = _observe(run, *moved(call, device), differentiate)
    if got.keys() != want.keys():
        raise AssertionError(f"{where}: expected {list(want)}, got {list(got)}")
    for name in want:
        assert_close(got[name].to(want[name].device), want[name], f"{where}, {name}", least)


def moved(values: T, device: torch.device | str | None = None) -> T:
    """With a copy of each tensor on a device, in the same layout and with the same neighbours."""

    def copied(tensor: Tensor) -> Tensor:
        held = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        storage = held.to(device or held.device, copy=True).untyped_storage()
        place = tensor.storage_offset(), tensor.shape, tensor.stride()
        return tensor.new_empty(0, device=storage.device).set_(storage, *place)

    return cast(T, tree_map_only(Tensor, copied, values))


def explain(op: Op[..., Any], dtype: torch.dtype, device: torch.device) -> tuple[str, str]:
    """The backend that takes the op's first sample when no gradient is needed, and why."""
    requested = context.requested_backend()
    load(requested or device.type)
    if all(kernel.backend == "cuda" != (requested or device.type) for kernel in op.kernels):
        return context.REFERENCE, "it has no kernel"
    with torch.random.fork_rng(devices=[]):
        call = next(sample_calls(op, dtype), None) or next(sample_calls(op, torch.float32), None)
    if call is None:
        return "unknown", "it has no samples to try"
    args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(device), call)
    inputs = f"{str(dtype).removeprefix('torch.')} on {device.type}"
    if kernel := op.choose(args, kwargs, requested, needs_grad=False):
        trains = op.choose(args, kwargs, requested, needs_grad=True)
        unless = "" if trains else ", unless a gradient is needed"
        return kernel.backend, f"its kernel takes {inputs}{unless}"
    if requested:
        return context.REFERENCE, f"the {requested!r} backend was asked for"
    return context.REFERENCE, f"no kernel here takes {inputs}"


def sample_calls(op: Op[..., Any], dtype: torch.dtype) -> Iterator[tuple[Args, Kwargs]]:
    """The op's samples in `dtype`. Samples that take no dtype are given once, with fp32's."""
    source: Any = op.samples or ()
    if callable(source) and inspect.signature(source).parameters:
        source = source(dtype)
    elif dtype != torch.float32:
        return
    for sample in source() if callable(source) else source:
        if not isinstance(sample, Sample):
            sample = Sample(sample) if isinstance(sample, Tensor) else Sample(*sample)
        yield op.bind(sample.args, sample.kwargs)


def assert_close(got: Tensor, want: Tensor, where: str, least: float = 0.0) -> None:
    tolerance = max(TOLERANCE[want.dtype], least) if want.dtype in TOLERANCE else 0.0
    rms = float(want.double().nan_to_num(0, 0, 0).square().mean().sqrt()) if want.numel() else 0.0
    torch.testing.assert_close(
        got,
        want,
        rtol=tolerance,
        atol=tolerance * rms,
        equal_nan=True,
        msg=lambda message: f"{where}: {message}",
    )


def _expected(
    op: Op[..., Any], args: Args, kwargs: Kwargs, differentiate: bool
) -> dict[str, Tensor]:
    def reference(args: Args, kwargs: Kwargs) -> Any:
        return op.reference(*args, **kwargs)

    def gradients_in(dtype: torch.dtype) -> dict[str, Tensor]:
        wide_args, wide_kwargs = tree_map_only(
            Tensor, lambda t: t.to(dtype) if t.dtype in DTYPES else t, (args, kwargs)
        )
        wide = _observe(reference, wide_args, wide_kwargs, True)
        return {name: wide[name].to(t.dtype) for name, t in want.items() if "gradient" in name}

    want = _observe(reference, args, kwargs, differentiate)
    if not differentiate:
        return want
    # At the inputs' precision, a reference's own gradients can be off by more than is allowed.
    if any(t.dtype in DTYPES[1:] for t in tensors_in((*args, *kwargs.values()))):
        return want | gradients_in(torch.float32)
    try:
        return want | gradients_in(torch.float64)
    except (RuntimeError, TypeError, ValueError):  # a reference need not take fp64
        return want


def _observe(
    run: Callable[[Args, Kwargs], Any], args: Args, kwargs: Kwargs, differentiate: bool
) -> dict[str, Tensor]:
    """All that a call does, by name, when it is made on copies of the inputs."""
    args, kwargs = moved((args, kwargs))
    inputs = tensors_in((*args, *kwargs.values()))
    floats = {i: t for i, t in enumerate(inputs) if differentiate and t.is_floating_point()}
    for tensor in floats.values():
        tensor.requires_grad_()
    with torch.set_grad_enabled(differentiate):
        result = run(args, kwargs)
        leaves = {f"output{keystr(path)}": leaf for path, leaf in tree_leaves_with_path(result)}
        seen = {
            name: torch.as_tensor(leaf) for name, leaf in sorted(leaves.items()) if leaf is not None
        }
        outputs = list(seen.values())
        seen |= {f"input {i} after the call": tensor for i, tensor in enumerate(inputs)}
        if roots := [tensor for tensor in outputs if tensor.requires_grad]:
            rng = torch.Generator().manual_seed(1)
            # Values that every dtype holds.
            seeds = [torch.randn(t.shape, generator=rng).bfloat16().to(t) for t in roots]
            grads = torch.autograd.grad(roots, [*floats.values()], seeds, materialize_grads=True)
            seen |= {f"gradient of input {i}": g for i, g in zip(floats, grads, strict=True)}
    return {name: tensor.detach() for name, tensor in seen.items()}
