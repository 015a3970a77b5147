"""`boostr.check`: tests a model's layers against what the engine relies on."""

from boostr.evaluation.checking.report import check

__all__ = ["check"]
