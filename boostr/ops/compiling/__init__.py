"""Keeps the ops' kernels under torch.compile.

A call that a kernel takes becomes a `torch.library` op, which the compiler treats as opaque and
which calls the boostr op when the graph runs. Any other call is traced through its reference.

    tracing.py    what Dynamo sees, and the choice between the two
    probing.py    runs a reference on fake tensors, to learn what a call returns and writes
    library.py    defines a `torch.library` op from that
    backward.py   keeps a kernel's own backward pass between the two compiled graphs
    ranges.py     checks indices while a graph runs
    internals.py  the private torch APIs that these need

They import torch's compiler, which takes over a second, so they are loaded only when it traces.
"""

import itertools
import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from boostr.ops.arguments import Args, Kwargs, check_range

if TYPE_CHECKING:
    from boostr.ops.registry import Op

ops_by_key: "weakref.WeakValueDictionary[str, Op[..., Any]]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


def graph_key(op: "Op[..., Any]") -> str:
    """Return a new string that stands for `op` in a graph, which cannot hold the op itself."""
    key = f"{op.name}#{next(_numbers)}"
    ops_by_key[key] = op
    return key


def checked_indices(arg: str, indices: Tensor, low: int, high: int) -> Tensor:
    """Return indices that must be from `low` to `high`, which a compiled graph checks as it runs.

    It waits for a GPU, and raises InvalidArgument.
    """
    if not torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting():
        check_range(arg, indices, low, high, wait=True)
        return indices
    from boostr.ops.compiling import ranges

    checked: Tensor = ranges.in_range(arg, indices, low, high)
    return checked


def traced_call(op: "Op[..., Any]", args: Args, kwargs: Kwargs) -> Any:
    """Stand in for `op(*args, **kwargs)` while torch.compile traces. Autocast has been applied."""
    if not torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting():
        return op.reference(*args, **kwargs)  # an exported program must run without boostr
    from boostr.ops.compiling import tracing

    return tracing.call(op, args, kwargs)
