"""What a model carries from its checkpoint besides weights. No forward pass reads any of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from boostr.checkpoint.mtp import StoredMtp
    from boostr.checkpoint.source import Source


@dataclass(frozen=True, eq=False)
class Origin:
    """Where the weights were loaded from, which an adapter's config records as its base.

    The model may have changed since, and so may the files. Saving an adapter compares them.
    """

    name: str  # a hub name, or a folder's absolute path
    revision: str | None = None
    files: "Source | None" = None  # the local copy
    dtype: torch.dtype | None = None  # the dtype that the weights were loaded as
    quant: str | None = None  # the format that they were then quantised to
    model_type: str | None = None  # as in config.json, where it may be a multimodal model's


@dataclass(frozen=True, eq=False)
class Unread:
    """The parts of a checkpoint that are not loaded with the model, such as a vision tower."""

    places: "list[Source]"  # where they were loaded from, then each folder that they were saved to
    shapes: Mapping[str, tuple[int, ...]]  # by the tensors' names in the checkpoint


@dataclass(eq=False)
class Metadata:
    generation_config: dict[str, Any] = field(default_factory=dict)  # defaults for `generate`
    # The end tokens of config.json, if `generation_config` has none.
    config_eos_ids: list[int] = field(default_factory=list)
    load_tokenizer: Callable[[], Any] | None = None  # returns the same tokenizer every time
    origin: Origin | None = None
    unread: Unread | None = None
    mtp: "StoredMtp | None" = None  # the multi-token prediction head, which only speculation reads
    adapter_extras: set[str] = field(default_factory=set)  # base weights that an adapter replaced
    unapplied: str | None = None  # an adapter's tensor that changes a part that boostr does not run
