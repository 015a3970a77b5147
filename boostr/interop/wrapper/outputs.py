"""What the wrapper returns. In training, logits are formed only if someone reads them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import MoeCausalLMOutputWithPast

from boostr.models import Decoder

_SAMPLE = 61  # values of each of the head's parameters, at most


class LaterLogits:
    """Takes their place among an output's items, from which accelerate and DDP rebuild it."""

    def __init__(self, decoder: Decoder, hidden: Tensor) -> None:
        self._decoder, self._hidden = decoder, hidden
        self._logits: Tensor | None = None
        self._head, self._sample = decoder.lm_head, self._sampled()
        kind = hidden.device.type
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    def __repr__(self) -> str:
        return "<formed when read as .logits>"

    def formed(self) -> Tensor:
        if self._logits is None:
            now = self._sampled()
            same = self._head is self._decoder.lm_head and len(now) == len(self._sample)
            if not same or not all(map(_identical, now, self._sample)):
                raise RuntimeError(
                    "in training the logits are formed when they are first read, and the head has "
                    "changed since this pass; read them sooner, or pass keep_logits=True"
                )
            with torch.autocast(*self._autocast), torch.enable_grad():
                logits = self._decoder.compute_logits(self._hidden)
                self._logits = logits.float() if self._autocast[2] else logits  # as accelerate does
        return self._logits

    def _sampled(self) -> list[Tensor]:
        """Values, since a fused optimiser changes weights without counting a version."""
        trained = (p.detach() for p in self._decoder.lm_head.parameters() if p.requires_grad)
        return [p.flatten()[:: p.numel() // _SAMPLE + 1].clone() for p in trained]


def _identical(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and torch.allclose(a, b.to(a), 0, 0, equal_nan=True)


def _formed(value: Any) -> Any:
    return value.formed() if isinstance(value, LaterLogits) else value


@dataclass
class TrainingOutput(MoeCausalLMOutputWithPast):
    def __getattribute__(self, name: str) -> Any:
        return _formed(super().__getattribute__(name))

    def __getitem__(self, key: Any) -> Any:
        if type(key) is int:  # transformers would read every item
            return _formed(tuple(self.values())[key])
        return _formed(super().__getitem__(key))  # type: ignore[no-untyped-call]

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401
