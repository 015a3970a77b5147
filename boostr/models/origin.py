"""Where a model's weights came from, which an adapter's config records as its base."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

_SAMPLE = 61  # values of each tensor, at most


@dataclass(frozen=True, eq=False)
class Origin:
    name: str  # on the hub, or a folder's absolute path
    revision: str | None = None
    # Values, since a fused optimiser changes weights without counting a version.
    samples: Mapping[str, Tensor] = field(default_factory=dict)
    quant: str | None = None  # the format that its weights were then rounded to
    model_type: str | None = None  # as its config.json has it, which may be a multimodal model's

    def holds(self, weights: Iterable[tuple[str, Tensor]]) -> bool:
        """Whether these look as they did when they were loaded, a cast aside."""
        return all(
            name in self.samples and torch.equal(self.samples[name].to(now.dtype), now)
            for name, now in samples_of(weights).items()
        )


def samples_of(weights: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    return {
        name: weight.detach().flatten()[:: weight.numel() // _SAMPLE + 1].to("cpu", copy=True)
        for name, weight in weights
        if not weight.is_meta
    }
