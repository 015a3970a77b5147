"""Fine-tuning, on one device or many."""

from boostr.training.buckets import GradientBucketManager
from boostr.training.communicators import NoOpCommunicator, ProcessGroupCommunicator
from boostr.training.loop import finetune

__all__ = ["GradientBucketManager", "NoOpCommunicator", "ProcessGroupCommunicator", "finetune"]
