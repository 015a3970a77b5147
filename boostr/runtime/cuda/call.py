"""An op or torch op of a recorded segment, with the tensors that pass through it."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from boostr.ops.arguments import Args, Kwargs, tensors_in
from boostr.runtime.tape import storage_id


@dataclass(eq=False)
class Call:
    target: Any  # an Op, an Op's reference, or a torch op
    args: Args
    kwargs: Kwargs
    results: list[Tensor]  # only new tensors, not arguments that were changed in place
    writes: set[int] = field(default_factory=set)  # the storages that are changed in place

    def __post_init__(self) -> None:
        self.inputs = tensors_in((self.args, self.kwargs))
        self.reads, self.makes = (
            list(map(storage_id, self.inputs)),
            list(map(storage_id, self.results)),
        )
