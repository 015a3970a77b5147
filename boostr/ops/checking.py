"""Compares kernels with their references, and builds the sample inputs to compare them on."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from boostr.ops import context
from boostr.ops.arguments import Args, Kwargs, map_tensors, tensors_in
from boostr.ops.registry import Kernel, Op, Sample, all_ops, load

T = TypeVar("T")
Call = tuple[Args, Kwargs]
DTYPES = (torch.float32, torch.bfloat16, torch.float16)

# Relative to a value's magnitude plus its tensor's RMS. For 16-bit floats this allows a few
# roundings, which a reference makes between its steps and a fused kernel does not.
TOLERANCE = {torch.float64: 1e-9, torch.float32: 2e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}


def normal(dtype: torch.dtype, *shape: int, scale: float = 1.0) -> Tensor:
    return (torch.randn(shape) * scale).to(dtype)


def sliced(dtype: torch.dtype, *shape: int, step: int = 1) -> Tensor:
    """Return normal values in a view of a wider tensor, whose other values are NaN."""
    wide = torch.full((*shape[:-1], shape[-1] * step + 3), torch.nan, dtype=dtype)
    return wide[..., 1 : 1 + shape[-1] * step : step].copy_(torch.randn(shape))


def documents(batch: int, length: int) -> Tensor:
    """Return a `seq_idx` with a document boundary at about every seventh token."""
    return (torch.rand(batch, length) < 0.15).cumsum(1)


def padding(batch: int, length: int) -> Tensor:
    """Return a mask with padding at random positions, and a last row that is all padding."""
    mask = torch.rand(batch, length) < 0.7
    mask[-1] = False
    return mask


def check(backend: str) -> None:
    """Compare each kernel of `backend` with its op's reference, on the op's samples.

    The outputs, the inputs after the call and, for differentiable kernels, the gradients must
    agree. A sample that a kernel does not take on the CPU is tried on the GPU, if there is one.

    Raises AssertionError if a kernel disagrees or applies to no sample, and ValueError if the
    backend has no kernels.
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
    call: Call,
    device: torch.device | None,
    differentiate: bool,
    where: str,
    min_tolerance: float = 0.0,
) -> None:
    """Raise AssertionError unless `run`, on `device`, does what the reference does."""
    with context.use_backend(context.REFERENCE):
        want = _expected(op, call, differentiate)
    got = _observe(run, moved(call, device), differentiate)
    if got.keys() != want.keys():
        raise AssertionError(f"{where}: expected {list(want)}, got {list(got)}")
    for name in want:
        assert_close(got[name].to(want[name].device), want[name], f"{where}, {name}", min_tolerance)


def moved(values: T, device: torch.device | str | None = None) -> T:
    """Copy each tensor in `values` to `device` with its whole storage, so it keeps its strides."""

    def copied(tensor: Tensor) -> Tensor:
        held = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        storage = held.to(device or held.device, copy=True).untyped_storage()
        place = tensor.storage_offset(), tensor.shape, tensor.stride()
        return tensor.new_empty(0, device=storage.device).set_(storage, *place)

    return cast(T, map_tensors(copied, values))


def explain(op: Op[..., Any], dtype: torch.dtype, device: torch.device) -> tuple[str, str]:
    """Return the backend that runs the op's first sample in inference, and the reason."""
    requested = context.requested_backend()
    load(requested or device.type)
    if all(kernel.backend == "cuda" != (requested or device.type) for kernel in op.kernels):
        return context.REFERENCE, "it has no kernel"
    with torch.random.fork_rng(devices=[]):
        call = next(sample_calls(op, dtype), None) or next(sample_calls(op, torch.float32), None)
    if call is None:
        return "unknown", "it has no samples to try"
    args, kwargs = map_tensors(lambda tensor: tensor.to(device), call)
    inputs = f"{str(dtype).removeprefix('torch.')} on {device.type}"
    if kernel := op.choose(args, kwargs, requested, needs_grad=False):
        trains = op.choose(args, kwargs, requested, needs_grad=True)
        unless = "" if trains else ", unless a gradient is needed"
        return kernel.backend, f"its kernel takes {inputs}{unless}"
    if requested:
        return context.REFERENCE, f"the {requested!r} backend was asked for"
    return context.REFERENCE, f"no kernel here takes {inputs}"


def sample_calls(op: Op[..., Any], dtype: torch.dtype) -> Iterator[Call]:
    """Yield the op's samples in `dtype`. Samples that take no dtype count as fp32 ones."""
    source: Any = op.samples or ()
    if callable(source) and inspect.signature(source).parameters:
        source = source(dtype)
    elif dtype != torch.float32:
        return
    for sample in source() if callable(source) else source:
        if not isinstance(sample, Sample):
            sample = Sample(sample) if isinstance(sample, Tensor) else Sample(*sample)
        yield op.bind(sample.args, sample.kwargs)


def assert_close(got: Tensor, want: Tensor, where: str, floor: float = 0.0) -> None:
    tolerance = max(TOLERANCE[want.dtype], floor) if want.dtype in TOLERANCE else 0.0
    rms = float(want.double().nan_to_num(0, 0, 0).square().mean().sqrt()) if want.numel() else 0.0
    torch.testing.assert_close(
        got,
        want,
        rtol=tolerance,
        atol=tolerance * rms,
        equal_nan=True,
        msg=lambda message: f"{where}: {message}",
    )


def _expected(op: Op[..., Any], call: Call, differentiate: bool) -> dict[str, Tensor]:
    def reference(args: Args, kwargs: Kwargs) -> Any:
        return op.reference(*args, **kwargs)

    def gradients_in(dtype: torch.dtype) -> dict[str, Tensor]:
        widened = map_tensors(lambda t: t.to(dtype) if t.dtype in DTYPES else t, call)
        wide = _observe(reference, widened, True)
        return {name: wide[name].to(t.dtype) for name, t in want.items() if "gradient" in name}

    want = _observe(reference, call, differentiate)
    if not differentiate:
        return want
    # At the inputs' precision, a reference's own gradients can be off by more than is allowed.
    if any(t.dtype in DTYPES[1:] for t in tensors_in(call)):
        return want | gradients_in(torch.float32)
    try:
        return want | gradients_in(torch.float64)
    except (RuntimeError, TypeError, ValueError):  # a reference need not take fp64
        return want


def _observe(
    run: Callable[[Args, Kwargs], Any], call: Call, differentiate: bool
) -> dict[str, Tensor]:
    """Call `run` on copies of the inputs, and return its outputs, inputs and gradients by name."""
    args, kwargs = moved(call)
    inputs = tensors_in((*args, *kwargs.values()))
    floats = {i: t for i, t in enumerate(inputs) if differentiate and t.is_floating_point()}
    for tensor in floats.values():
        tensor.requires_grad_()
    with torch.set_grad_enabled(differentiate):
        seen = dict(_leaves("output", run(args, kwargs)))
        outputs = list(seen.values())
        seen |= {f"input {i} after the call": tensor for i, tensor in enumerate(inputs)}
        if roots := [tensor for tensor in outputs if tensor.requires_grad]:
            rng = torch.Generator().manual_seed(1)
            # Rounded to bf16, so that every dtype gets the same values.
            seeds = [torch.randn(t.shape, generator=rng).bfloat16().to(t) for t in roots]
            grads = torch.autograd.grad(roots, [*floats.values()], seeds, materialize_grads=True)
            seen |= {f"gradient of input {i}": g for i, g in zip(floats, grads, strict=True)}
    return {name: tensor.detach() for name, tensor in seen.items()}


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor or number inside `value`, under a name such as "output[0]"."""
    if isinstance(value, Mapping | list | tuple):
        for key in sorted(value, key=repr) if isinstance(value, Mapping) else range(len(value)):
            yield from _leaves(f"{name}[{key!r}]", value[key])
    elif value is not None:
        yield name, torch.as_tensor(value)
