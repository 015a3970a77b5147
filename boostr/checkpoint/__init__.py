"""Reading and writing checkpoints and adapters, in the layouts of transformers and peft."""

from boostr.checkpoint.loading import from_config, load
from boostr.checkpoint.saving import save, save_adapter

__all__ = ["from_config", "load", "save", "save_adapter"]
