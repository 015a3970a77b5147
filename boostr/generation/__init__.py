"""Generating text: one prompt, a stream, or a batch. Scoring choices."""

from boostr.generation.batch import generate_batch
from boostr.generation.completion import Completion
from boostr.generation.scoring import score
from boostr.generation.single import generate, stream

__all__ = ["Completion", "generate", "generate_batch", "score", "stream"]
