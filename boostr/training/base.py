"""Describes a run's frozen weights, so that it is never resumed on another model."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

import torch
from torch import Tensor

from boostr.checkpoint import fingerprints
from boostr.models import Decoder
from boostr.quant import surgery, widening
from boostr.quant.weights import give_memory

SAMPLED = "base model's fingerprint"
Codes = Callable[[Decoder], Iterable[tuple[str, Tensor]]]


def base_settings(
    model: Decoder, checksum: bool, codes: Codes = surgery.named_codes
) -> dict[str, str | None]:
    def base() -> Iterator[tuple[str, Tensor]]:
        frozen = (item for item in model.named_parameters() if not item[1].requires_grad)
        return chain(frozen, codes(model))

    # The earliest saved states have only this sample of each weight, and no checksum.
    samples = (t.detach().flatten()[:: t.numel() // 61 + 1] for _, t in base())
    values = [sample.bfloat16().tolist() for sample in samples]
    whole = fingerprints.of_tensors(base(), torch.bfloat16) if checksum else None
    return {
        SAMPLED: hashlib.sha256(str(values).encode()).hexdigest()[:16],
        "base model's checksum": whole,
    }


def codes_in_int8(model: Decoder) -> Iterator[tuple[str, Tensor]]:
    """Yield the codes that the runs saved by 0.1.0 describe. It held K-quants in int8."""
    for path, layer in surgery.quantized_layers(model).items():
        weight = layer.weight
        if weight.scheme.format.isupper() and len(weight.shape) == 2:
            give_memory([weight := widening.widened(weight)], model.dtype, model.device)
            widening.widen_into(weight, layer.weight)
        yield f"{path}.weight.codes", weight.codes
