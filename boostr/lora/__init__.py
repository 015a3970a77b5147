"""Low-rank adapters: attaching them to a finished model, and merging them into it."""

from boostr.lora.surgery import add_lora, merge_lora

__all__ = ["add_lora", "merge_lora"]
