"""A boostr model as transformers, TRL and peft expect one."""

from boostr.interop.wrapper.model import as_transformers

__all__ = ["as_transformers"]
