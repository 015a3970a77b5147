"""Whether the files that a model came from still hold its weights, so an adapter can name them."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from boostr.checkpoint import fingerprints, quantized
from boostr.checkpoint.contents import read_contents
from boostr.checkpoint.matching import EMBEDDING, HEAD, paired
from boostr.checkpoint.stored import Stored
from boostr.errors import CheckpointError
from boostr.lora.surgery import State, is_tied, plain_name, plain_state
from boostr.models import Decoder
from boostr.models.metadata import Origin
from boostr.quant.weights import QuantizedWeight


@dataclass(frozen=True)
class Base:
    """What an adapter's files say of the model that it goes on."""

    origin: Origin
    fingerprint: str | None = None  # of its tensors; None for one that is kept inside the adapter
    stamp: str | None = None


def base_of(model: Decoder) -> Base | None:
    """None if any value that an adapter would not carry differs from that in the files."""
    replaced = {plain_name(name) for name in carried_weights(model)}
    if EMBEDDING in replaced and is_tied(model) and model.config.tie_word_embeddings:
        replaced.add(HEAD)
    return stored_base(model, plain_state(model, merged=False), replaced)


def carried_weights(model: Decoder) -> dict[str, Tensor]:
    """Those of the base that go with an adapter: any that may change, or that came with it."""
    named = (*model.named_parameters(), *model.named_buffers())
    chosen = (
        item for item in named if item[1].requires_grad or item[0] in model.metadata.adapter_extras
    )
    return {name: tensor for name, tensor in chosen if ".lora_" not in name} | users_buffers(model)


def users_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The persistent buffers of layers that are not boostr's. Training may change them."""
    return {
        f"{path}.{name}": buffer
        for path, module in model.named_modules()
        if not type(module).__module__.startswith("boostr.")
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }


@torch.no_grad()
def stored_base(model: Decoder, weights: State, replaced: Collection[str] = ()) -> Base | None:
    """The model's origin, if loading that gives these `weights`, apart from the `replaced` ones."""
    if (
        (origin := model.metadata.origin) is None
        or origin.files is None
        or model.device.type == "meta"
    ):
        return None
    try:
        contents = read_contents(origin.files)
        tensors = contents.list_tensors()
        skeleton, stored = paired(contents.config, contents.family, dict(tensors), origin.name)
        free = {key: getattr(model.config, key) for key in ("vocab_size", "tie_word_embeddings")}
        if dataclasses.replace(skeleton.config, **free) != model.config:
            return None
        for name, shell in skeleton.state_dict(keep_vars=True).items():
            if name not in replaced and not _loads_as(stored[shell], weights.get(name), origin):
                return None
        return Base(origin, fingerprints.of_files(tensors), fingerprints.stamp(tensors))
    except (CheckpointError, OSError):  # they were deleted, or replaced by something else
        return None


def _loads_as(parts: list[Stored], held: Tensor | QuantizedWeight | None, origin: Origin) -> bool:
    """`parts` are a tensor, or each of a stack's matrices."""
    if held is None or held.shape.numel() != sum(part.count for part in parts):
        return False
    if isinstance(held, QuantizedWeight):
        is_rounded_again = origin.quant or isinstance(parts[0], quantized.Coded)
        pairs = zip(parts, held.matrices(), strict=True)
        return bool(is_rounded_again) and all(quantized.gives(*pair) for pair in pairs)
    if isinstance(parts[0], quantized.Coded):
        return False
    for part, ours in zip(parts, held.reshape(len(parts), -1), strict=True):
        part.read_into(theirs := torch.empty(len(ours), dtype=part.dtype, device="cpu"))
        # A cast is no change: the adapter may be put on the base in any dtype.
        casts = (theirs.to(dtype).to(ours.dtype) for dtype in (ours.dtype, origin.dtype) if dtype)
        if not any(torch.equal(ours.cpu(), cast) for cast in casts):
            return False
    return True
