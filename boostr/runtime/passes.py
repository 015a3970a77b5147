"""The objects that belong to one forward pass, which a replay must make anew for users' code."""

from collections.abc import Mapping
from typing import Any


class Handover:
    """Tensors that a layer leaves for later layers of the same pass, by name.

    It is not a dict, since FSDP2 gives each block its own copy of the dicts in its arguments.
    """

    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        self.values = dict(values or {})


class PerPass:
    """The base of a dataclass that describes a pass. Layers change only its last two fields."""

    _shared: dict[object, Any]  # results that any layer could compute again from the other fields
    _handover: Handover
