"""Writes a model's LoRA adapter, in peft's format."""

from pathlib import Path

from torch import Tensor

from boostr.checkpoint import adapter_experts, adapters
from boostr.checkpoint.adapter_config import ADAPTER_CONFIG, config_values
from boostr.checkpoint.bases import Base, carried_weights
from boostr.checkpoint.json_file import write_object
from boostr.checkpoint.safetensors_file import write_safetensors
from boostr.lora import surgery
from boostr.lora.layers import Adapted
from boostr.models import Decoder


def write_adapter(model: Decoder, folder: Path, base: Base) -> None:
    """Beside the factors go the base's own weights that are trainable, or came with the adapter."""
    family = adapters.their_family(model, base.origin.model_type or model.config.model_type)
    on_disk, layers = family.checkpoint_name, surgery.adapted_layers(model)
    dropout = max(layer.dropout for layer in layers.values())
    stacked: dict[str, Tensor] = {}
    parameters: dict[str, tuple[int, float]] = {}
    for _, _, stacks in adapter_experts.mixtures(model, family):
        adapted = [s for s in stacks if any(isinstance(m, Adapted) for m in s.layers.values())]
        for module, stack in adapter_experts.wrapped(adapted):
            *factors, rank, scale = adapter_experts.joined(stack)
            parameters[stack.path] = rank, scale
            stacked |= {f"{module}.lora_{n}.weight": t for n, t in zip("AB", factors, strict=True)}
            layers = {path: layer for path, layer in layers.items() if path not in stack.layers}

    tensors: dict[str, Tensor] = {}
    for path, layer in layers.items():
        names = adapters.factor_names(on_disk(path), layer.base_layer)
        tensors |= dict(zip(names, (layer.lora_A, layer.lora_B), strict=True))
    carried = carried_weights(model)
    tensors |= {on_disk(name): tensor for name, tensor in carried.items()}
    # peft writes other weights into the base's own, which would leave these two tied.
    parted = model.config.tie_word_embeddings and not surgery.is_tied(model)
    tables = [on_disk(path) for path in ("embed_tokens", "lm_head") if parted]
    whole = [path for path in tables if f"{path}.weight" in tensors]
    others = [on_disk(path) for path in surgery.adaptable_layers(model)]
    modules = {on_disk(path): (layer.rank, layer.scale) for path, layer in layers.items()}
    values = config_values(modules, parameters, others, whole, base.origin, dropout)
    write_object(folder / ADAPTER_CONFIG, values)

    notes = {
        adapters.BASE_QUANT: base.origin.quant,
        adapters.BASE_DTYPE: str(model.dtype).removeprefix("torch.") if carried else None,
        adapters.BASE_FINGERPRINT: base.fingerprint,
        adapters.BASE_STAMP: base.stamp,
        adapters.OWN_EXPERTS: "1" if stacked else None,
    }
    named = {family.adapter_name(name): tensor for name, tensor in tensors.items()} | stacked
    write_safetensors(
        folder / adapters.ADAPTER_WEIGHTS,
        {adapters.PREFIX + name: tensor for name, tensor in named.items()},
        **{key: note for key, note in notes.items() if note},
    )
