"""The reports of `boostr info`: the machine, the backend of each op, and a model's size."""

import os
import platform
from pathlib import Path
from typing import Any

import torch
from torch import nn

from boostr.models import Decoder
from boostr.models.state import State
from boostr.ops.checking import explain
from boostr.ops.registry import all_ops
from boostr.quant.surgery import bytes_by_type, format_of, quantized_weights
from boostr.quant.weights import QuantizedWeight
from boostr.runtime import host
from boostr.runtime.devices import cpu_kernel_report


def processor_name() -> str:
    for line in host.read(Path("/proc/cpuinfo")).splitlines():
        key, _, value = line.partition(":")
        if key.strip() == "model name":
            return value.strip()
    return platform.processor() or platform.machine()


def default_threads(root: Path = Path("/")) -> int:
    """Return the number of cores that the CPU affinity and a container's quota allow.

    Threads beyond a quota are throttled in turn, and every barrier then waits for one of them.
    """
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(min(torch.get_num_threads(), allowed or 1, *host.core_quotas(root)), 1)


def machine_report() -> dict[str, Any]:
    return {
        "processor": processor_name(),
        "threads": torch.get_num_threads(),
        **cpu_kernel_report(),
        "gpus": [torch.cuda.get_device_name(card) for card in range(torch.cuda.device_count())],
        "torch": str(torch.__version__),
    }


def ops_report(dtype: torch.dtype | None, device: torch.device) -> dict[str, dict[str, str]]:
    """Report which backend each op uses in inference, and why."""
    dtype = dtype or torch.bfloat16
    return {
        op.name: dict(zip(("backend", "reason"), explain(op, dtype, device), strict=True))
        for op in sorted(all_ops.values(), key=lambda op: op.name)
    }


def model_report(model: Decoder) -> dict[str, Any]:
    cache = model.new_cache(1, 2)
    with torch.no_grad():
        model(torch.zeros(1, 1, dtype=torch.int64, device=model.device), cache=cache)
    limit = model.config.context_length
    longest = limit and used_bytes(tuple(state.resized(1, limit) for state in cache.layers), limit)
    types = bytes_by_type(quantized_weights(model))
    for floats in model.parameters():
        types[str(floats.dtype).removeprefix("torch.")] += floats.nbytes
    return {
        "model_type": model.config.model_type,
        "layers": len(model.layers),
        "hidden_size": model.config.hidden_size,
        "vocab_size": model.config.vocab_size,
        "context_length": model.config.context_length,
        "parameters": sum(weight.shape.numel() for weight in _weights(model)),
        "dtype": str(model.dtype).removeprefix("torch."),
        "quant": format_of(model),
        "device": str(model.device),
        "weight_bytes": weight_bytes(model),
        "weight_bytes_by_type": dict(types.most_common()),
        "cache_bytes_per_token": used_bytes(cache.layers, 1) - used_bytes(cache.layers, 0),
        "cache_bytes_per_row": used_bytes(cache.layers, 0),
        "cache_bytes_at_context": longest,  # sliding windows cap the growth per token
        "replay_obstacle": cache.replay.obstacle,
    }


def weight_bytes(part: nn.Module) -> int:
    return sum(weight.nbytes for weight in _weights(part))


def _weights(part: nn.Module) -> list[nn.Parameter | QuantizedWeight]:
    return [*part.parameters(), *quantized_weights(part)]


def used_bytes(states: tuple[State, ...], length: int) -> int:
    return sum(tensor.nbytes for state in states for tensor in state.used(length).tensors())
