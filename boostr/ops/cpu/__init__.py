"""The CPU backend: native kernels in `csrc`, and the Python that attaches them."""
