"""Llama-style and Mamba2 language models in PyTorch, on fast kernels."""

from boostr import ops
from boostr.errors import CheckpointError, DataError

__all__ = ["CheckpointError", "DataError", "ops"]
