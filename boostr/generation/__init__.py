"""Generating text for one prompt, a stream or a batch, and scoring choices, all on one engine."""

from boostr.generation.api import generate, score, stream
from boostr.generation.batch import generate_batch
from boostr.generation.request import Completion

__all__ = ["Completion", "generate", "generate_batch", "score", "stream"]
