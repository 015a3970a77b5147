"""Empty tensors. The default device is meta, and the default dtype the one being compiled."""

import torch


def floats(*shape):
    return torch.empty(shape)


def wide(*shape):
    return torch.empty(shape, dtype=torch.float32)


def integers(*shape):
    return torch.empty(shape, dtype=torch.int64)
