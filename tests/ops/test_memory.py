import gc

import torch

from boostr.ops.cpu import memory
from boostr.runtime.memory import allocate


def test_tensors_are_zero_aligned_and_own_their_storage():
    specs = [
        ((700, 301), torch.bfloat16),
        ((0, 3), torch.float32),
        ((), torch.int64),
        ((999,), torch.float32),
    ]
    for tensor, (shape, dtype) in zip(allocate(specs), specs, strict=True):
        assert (tensor.shape, tensor.dtype, tensor.count_nonzero()) == (shape, dtype, 0)
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
        assert tensor.data_ptr() % 64 == 0


def test_freeing_a_tensor_leaves_its_neighbours_and_its_views_whole():
    left, middle, right = (t.fill_(7) for t in allocate([((100_001,), torch.float32)] * 3))
    view = right[5:]
    del middle, right
    gc.collect()
    assert left.eq(7).all()
    assert view.eq(7).all()


def test_a_large_output_is_aligned_and_no_view():
    memory.begin_training()
    tensor = memory.activation((300, 1001), torch.bfloat16)
    assert tensor.shape == (300, 1001) and tensor.is_contiguous() and not tensor._is_view()
    assert tensor.data_ptr() % 64 == 0 and tensor.fill_(2).float().mean() == 2
