"""Fine-tuning, on one device or many."""

from boostr.training.api import finetune
from boostr.training.buckets import GradientBucketManager
from boostr.training.communicators import NoOpCommunicator, ProcessGroupCommunicator

__all__ = ["GradientBucketManager", "NoOpCommunicator", "ProcessGroupCommunicator", "finetune"]
