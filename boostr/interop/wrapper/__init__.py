"""Wraps a boostr model in the interface that transformers, TRL and peft expect."""

from boostr.interop.wrapper.model import as_transformers

__all__ = ["as_transformers"]
