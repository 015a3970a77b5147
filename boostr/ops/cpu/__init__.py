"""The CPU backend: native kernels, and the Python that attaches them."""

from boostr.ops.cpu import kernels

__all__ = ["kernels"]
