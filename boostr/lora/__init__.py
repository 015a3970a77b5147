"""Low-rank adapters and new tokens: attaching them to a finished model, and merging them in."""

from boostr.lora.surgery import add_lora, merge_lora
from boostr.lora.tokens import add_tokens

__all__ = ["add_lora", "add_tokens", "merge_lora"]
