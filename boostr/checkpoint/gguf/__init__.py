"""GGUF, the format of llama.cpp. It needs an optional package, so import this one lazily."""

from boostr.errors import CheckpointError

try:
    import gguf  # noqa: F401
except ImportError as error:
    raise CheckpointError(
        f"GGUF files need the gguf package: install it, or boostr's gguf extra ({error})"
    ) from error
