"""Reading and writing checkpoints, in the layout that transformers uses."""

from boostr.checkpoint.loading import from_config, load
from boostr.checkpoint.saving import save

__all__ = ["from_config", "load", "save"]
