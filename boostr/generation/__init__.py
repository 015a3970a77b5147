"""Generating text for one prompt, a stream or a batch, and scoring choices, all on one engine."""

from boostr.generation.api import generate, score, stream
from boostr.generation.batch import generate_batch
from boostr.generation.engine import Engine
from boostr.generation.handle import Handle
from boostr.generation.results import Completion, Delta, ToolCall
from boostr.generation.worker import QueueFull

__all__ = [
    "Completion",
    "Delta",
    "Engine",
    "Handle",
    "QueueFull",
    "ToolCall",
    "generate",
    "generate_batch",
    "score",
    "stream",
]
