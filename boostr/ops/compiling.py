"""Decides what torch.compile sees of a call to an op."""

from typing import TYPE_CHECKING, Any

from boostr.ops.arguments import Args, Kwargs

if TYPE_CHECKING:
    from boostr.ops.registry import Op


def traced_call(op: "Op[..., Any]", args: Args, kwargs: Kwargs) -> Any:
    """Stand in for `op(*args, **kwargs)` while torch.compile traces. Autocast has been applied."""
    return op.reference(*args, **kwargs)
