"""The CUDA backend: Triton kernels.

Triton is imported only when an op meets a CUDA tensor, or this backend is asked for.
"""

import warnings


class KernelWarning(RuntimeWarning):
    """A kernel cannot be used here, and its op's reference runs instead."""


def attach() -> None:
    try:
        import triton  # noqa: F401
    except ImportError as error:
        message = f"the CUDA kernels need the triton package, so the references run ({error})"
        warnings.warn(message, KernelWarning, stacklevel=1)
        return
    from boostr.ops.cuda import kernels

    kernels.attach()
