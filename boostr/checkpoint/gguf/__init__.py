"""GGUF, the format of llama.cpp. It needs an extra, so import it only where a file is met."""

from boostr.errors import CheckpointError

try:
    import gguf  # noqa: F401
except ImportError as error:
    raise CheckpointError(
        f"GGUF files need the gguf package: install it, or boostr's gguf extra ({error})"
    ) from error
