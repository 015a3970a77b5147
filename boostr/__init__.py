"""Llama-style, Mamba2 and hybrid language models in PyTorch, on fast kernels."""

import importlib
from typing import TYPE_CHECKING

from boostr.errors import CheckpointError, DataError, RankError

__all__ = [
    "CheckpointError",
    "DataError",
    "Engine",
    "RankError",
    "add_lora",
    "add_tokens",
    "as_transformers",
    "check",
    "evaluate",
    "family",
    "finetune",
    "from_config",
    "generate",
    "generate_batch",
    "load",
    "merge_lora",
    "ops",
    "perplexity",
    "quantize",
    "save",
    "save_adapter",
    "score",
    "stream",
]

# Names are imported on first use, so that the command line is in control, and can answer --help or
# Ctrl-C, before the second or two that torch takes to import.
if TYPE_CHECKING:
    from boostr import ops
    from boostr.checkpoint import from_config, load, save, save_adapter
    from boostr.evaluation.checking import check
    from boostr.evaluation.fidelity import perplexity
    from boostr.evaluation.held_out import evaluate
    from boostr.generation import Engine, generate, generate_batch, score, stream
    from boostr.interop.wrapper import as_transformers
    from boostr.lora import add_lora, add_tokens, merge_lora
    from boostr.models.registry import family
    from boostr.quant import quantize
    from boostr.training import finetune
else:
    _HOMES = {
        **dict.fromkeys(("from_config", "load", "save", "save_adapter"), "checkpoint"),
        **dict.fromkeys(("Engine", "generate", "generate_batch", "score", "stream"), "generation"),
        **dict.fromkeys(("add_lora", "add_tokens", "merge_lora"), "lora"),
        "as_transformers": "interop.wrapper",
        "check": "evaluation.checking",
        "evaluate": "evaluation.held_out",
        "family": "models.registry",
        "finetune": "training",
        "perplexity": "evaluation.fidelity",
        "quantize": "quant",
    }

    def __getattr__(name: str) -> object:
        if name in ("ops", "models", "training"):
            return importlib.import_module(f"boostr.{name}")
        if name in _HOMES:
            return getattr(importlib.import_module(f"boostr.{_HOMES[name]}"), name)
        raise AttributeError(f"module 'boostr' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
