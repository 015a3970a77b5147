"""Load and save checkpoints and adapters, in the layouts of transformers, peft and llama.cpp."""

from boostr.checkpoint.loading import from_config, load
from boostr.checkpoint.saving import save, save_adapter

__all__ = ["from_config", "load", "save", "save_adapter"]
