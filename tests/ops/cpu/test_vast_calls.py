"""Calls whose sizes or addresses would overflow the library's own arithmetic.

They are only planned, so no address is followed. The sanitizers' build shows any overflow.
"""

import struct

import pytest

from boostr.ops.cpu import isa
from boostr.ops.cpu.library import NativeCalls


def planned(kernel, shapes, address=4096, scalars=0):
    """Of fp32 tensors that all lie in one row."""
    library = isa.chosen().library
    words = [library._numbers[kernel], len(shapes), scalars]
    for shape in shapes:
        words += [len(shape), 0, address, *shape, *[0] * (len(shape) - 1), 1] if shape else [0]
    words += [0] * scalars
    return NativeCalls(library, struct.pack(f"{len(words)}q", *words), [])


def test_data_that_would_wrap_around_is_refused():
    with pytest.raises(ValueError, match="past the last address"):
        planned("add", [(2, 8)] * 3, address=-8)


def test_working_memory_that_no_machine_has_is_refused():
    with pytest.raises(ValueError, match="too much working memory"):
        planned("linear_few", [(1, 1), (1, 2**44), (1, 2**44), None])


def test_a_call_whose_cost_overflows_can_still_be_scheduled():
    assert planned("attention_tiled", [(1, 1, 2**30, 2**14)] * 4 + [None], scalars=1).barriers == 0
