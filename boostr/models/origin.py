"""Where a model's weights came from, which an adapter's config records as its base."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from boostr.files.source import Source


@dataclass(frozen=True, eq=False)
class Origin:
    """The model may have changed since, and so may the files. `checkpoint.bases` compares them."""

    name: str  # on the hub, or a folder's absolute path
    revision: str | None = None
    files: Source | None = None  # on this machine
    dtype: torch.dtype | None = None  # that its weights were read as
    quant: str | None = None  # the format that they were then rounded to
    model_type: str | None = None  # as its config.json has it, which may be a multimodal model's


@dataclass(frozen=True, eq=False)
class Unread:
    """The parts of a checkpoint that boostr does not run, such as a vision tower."""

    places: list[Source]  # where they were read, and then each folder that they were saved to
    shapes: Mapping[str, tuple[int, ...]]  # of the tensors, by their names there
    outer_config: Mapping[str, Any] | None  # a multimodal model's, around the language model's
