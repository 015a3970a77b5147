"""Read experts that are stored as transformers holds them in memory, in two tensors for a layer.

E experts, N the experts' inner width. Qwen3.5's checkpoints have this form, while their FP8
releases, and whatever transformers saves, have a tensor for each projection of each expert.
"""

from dataclasses import replace

from boostr.checkpoint.tensors import FLOATS, Tensors
from boostr.models.config import LIMITS
from boostr.models.registry import WHOLE_STACKS, Family


def with_experts_apart(tensors: Tensors, family: Family) -> Tensors:
    """Replace whole stacks by views of their experts, unless the family itself stores stacks."""
    if any(name.endswith(WHOLE_STACKS) for name in family.names.values()):
        return tensors
    apart = Tensors()
    for name, stored in tensors.items():
        layer, found, leaf = name.rpartition(".experts.")
        projections = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
        is_stack = found and leaf in WHOLE_STACKS and len(stored.shape) == 3 and stored.numel
        if not is_stack or stored.dtype not in FLOATS or stored.shape[1] % len(projections):
            apart[name] = stored
            continue
        count, outputs, inputs = stored.shape
        if count > LIMITS["num_local_experts"]:
            raise stored.error(f"has {count:,} experts, which no model has")
        shape = count * len(projections), outputs // len(projections), inputs  # [2 * E, N, hidden]
        values = None if stored.values is None else stored.values.reshape(shape)
        for index, matrix in enumerate(replace(stored, shape=shape, values=values).unbind()):
            expert, projection = divmod(index, len(projections))
            apart[f"{layer}{found}{expert}.{projections[projection]}.weight"] = matrix
    return apart
