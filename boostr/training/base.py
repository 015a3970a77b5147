"""Describes a run's frozen weights, so that it is never resumed on another model."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

import torch
from torch import Tensor

from boostr.checkpoint import fingerprints
from boostr.checkpoint.gathering import whole_codes
from boostr.models import Decoder
from boostr.models.parallel import shares
from boostr.quant import surgery, widening
from boostr.quant.weights import give_memory

SAMPLED = "base model's fingerprint"
Codes = Callable[[Decoder], Iterable[tuple[str, Tensor]]]


def base_settings(model: Decoder, codes: Codes = whole_codes) -> dict[str, str]:
    """Describe whole tensors, however the model is split. All of its ranks must call this."""
    parts, samples = shares(model), []
    frozen = (
        (name, parts[name].gather(tensor) if name in parts else tensor)
        for name, tensor in model.named_parameters()
        if not tensor.requires_grad
    )

    def sampled() -> Iterator[tuple[str, Tensor]]:
        """The earliest saved states have only this sample of each weight, and no checksum."""
        for name, tensor in chain(frozen, codes(model)):
            sample = tensor.detach().flatten()[:: tensor.numel() // 61 + 1]
            samples.append(sample.bfloat16().tolist())
            yield name, tensor

    checksum = fingerprints.of_tensors(sampled(), torch.bfloat16)
    return {
        SAMPLED: hashlib.sha256(str(samples).encode()).hexdigest()[:16],
        "base model's checksum": checksum,
    }


def codes_in_int8(model: Decoder) -> Iterator[tuple[str, Tensor]]:
    """Yield the codes that the runs saved by 0.1.0 describe. It held K-quants in int8."""
    for path, layer in surgery.quantized_layers(model).items():
        weight = layer.weight
        if weight.scheme.format.isupper() and len(weight.shape) == 2:
            give_memory([weight := widening.widened(weight)], model.dtype, model.device)
            widening.widen_into(weight, layer.weight)
        yield f"{path}.weight.codes", weight.codes
