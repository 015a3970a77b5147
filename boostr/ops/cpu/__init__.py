"""The CPU backend: native kernels, and the replay of decode steps."""

from boostr.ops import replay
from boostr.ops.cpu import kernels, recorder

replay.recorders["cpu"] = recorder.record

__all__ = ["kernels"]
