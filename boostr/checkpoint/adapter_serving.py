"""Load several LoRA adapters beside one base, and refuse those that cannot vary by row."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from boostr.checkpoint import adapter_loading
from boostr.checkpoint.adapter_loading import Adapter
from boostr.checkpoint.adapter_tokens import ROWS
from boostr.checkpoint.files import read_bytes
from boostr.checkpoint.gathering import plain_shares
from boostr.checkpoint.reading import read_checkpoint, read_generation_config
from boostr.checkpoint.shares import cut_to, loads_as_part
from boostr.checkpoint.source import open_source
from boostr.checkpoint.teamwork import team_of
from boostr.checkpoint.tensors import FLOATS, StoredTensor
from boostr.checkpoint.tokenizer import TOKENIZER_FILES, find_tokenizer
from boostr.data.end_tokens import listed_ends
from boostr.data.system import system_line, without_system
from boostr.errors import CheckpointError
from boostr.lora import rows, surgery
from boostr.lora.layers import Adapted, AdaptedLinear
from boostr.lora.stacks import AdaptedStack
from boostr.models import Decoder
from boostr.models.decoder import unwrapped
from boostr.models.generation_config import LABELS
from boostr.models.parallel import Share
from boostr.quant.weights import QuantizedWeight


class TextSettings(NamedTuple):
    """What an adapter changes outside the weights, and can change for its own requests alone."""

    system_line: str | None  # of its chat template, if it has one
    labels: list[str] | None  # None if it has no generation config

    @classmethod
    def read(cls, location: str | os.PathLike[str]) -> "TextSettings":
        source, line = open_source(location), None
        if path := source.find("chat_template.jinja"):  # Windows may have written it
            line = system_line(read_bytes(path).decode(errors="replace").replace("\r\n", "\n"))
        config = read_generation_config(source)
        return cls(line, None if config is None else config.get(LABELS) or [])


def with_adapters(
    model: Decoder, adapters: Mapping[str, str | os.PathLike[str]]
) -> rows.RowAdapted:
    """Return a model that shares this one's weights, and whose rows `select` among the adapters.

    Every rank of a split model must call this.

    Raises:
        CheckpointError: An adapter is corrupt, does not fit the model, or cannot vary by row.
        ValueError: A name is invalid, or the model has an adapter of its own.
    """
    model = unwrapped(model)
    if not isinstance(adapters, Mapping) or not all(isinstance(n, str) and n for n in adapters):
        raise ValueError(f"adapters must map names to folders, not {adapters!r:.100}")
    if surgery.has_adapter(model) or isinstance(model, rows.RowAdapted):
        raise ValueError("this model already has an adapter; give its base, or call merge_lora")
    layers, team = {}, team_of(model)
    team.same([*adapters], "the adapters' names")
    with team.all_or_none("adapters"):
        for name, location in adapters.items():
            try:
                adapter = adapter_loading.read_adapter(open_source(location))
                layers[name] = _layers_of(adapter, model)
            except (CheckpointError, OSError) as error:
                raise CheckpointError(f"cannot serve the adapter {name!r}: {error}") from error
        return rows.row_adapted(model, layers)


@torch.no_grad()
def _layers_of(adapter: Adapter, model: Decoder) -> dict[str, Adapted]:
    origin = model.metadata.origin
    if origin and origin.files and adapter.names_base(origin.files, origin.revision):
        adapter.check_base(read_checkpoint(origin.files), team_of(model))
    if adapter.config.modules_to_save:
        raise _not_by_row(f"replaces {', '.join(adapter.config.modules_to_save)} (modules_to_save)")
    if adapter.config.target_parameters:
        raise _not_by_row("adapts experts or routers (target_parameters)")
    if any(name.endswith(ROWS) for name in adapter.tensors):
        raise _not_by_row("trains or adds tokens (trainable_token_indices)")
    scratch = rows.sharing_weights(model)
    family = adapter_loading.peft_family(model, getattr(origin, "model_type", None))
    left = adapter_loading.own_tensors(scratch, family, adapter_loading.unprefixed(adapter))
    adapter_loading.adapt_layers(scratch, family, left, adapter)
    layers = surgery.adapted_layers(scratch)
    for path, layer in layers.items():
        # The head also runs outside a pass, on tokens whose rows are no longer known.
        if not isinstance(layer, AdaptedLinear) or path.split(".")[0] == "lm_head":
            raise _not_by_row(f"adapts {'experts' if isinstance(layer, AdaptedStack) else path}")
        if not (layer.lora_A.isfinite().all() and layer.lora_B.isfinite().all()):
            raise CheckpointError(f"its factors for {path} hold a NaN or an infinity")
    state = surgery.plain_state(model, merged=False) if left else {}
    weights = {family.checkpoint_name(name): weight for name, weight in state.items()}
    cuts = {family.checkpoint_name(name): share for name, share in plain_shares(model).items()}
    for name, stored in left.items():
        if (weight := weights.get(surgery.plain_name(name))) is None:
            raise stored.error(f"has no place in the model. {adapter_loading.CHECK_BASE}")
        if not _is_unchanged(stored, weight, cuts.get(surgery.plain_name(name))):
            raise _not_by_row(f"replaces or resizes {name}")
    if not layers:
        raise CheckpointError(f"{adapter.source.name} holds no LoRA tensors")
    _check_text_settings(adapter, model)
    return layers


def _check_text_settings(adapter: Adapter, model: Decoder) -> None:
    """`load` lets an adapter's tokenizer and end tokens override the base's. Here all share one."""
    ends = {*listed_ends(model.generation_config), *model.metadata.config_eos_ids}
    if own_ends := {*listed_ends(read_generation_config(adapter.source) or {})} - ends:
        raise _not_by_row(f"has end tokens that the model lacks, {sorted(own_ends)}")
    if model.metadata.load_tokenizer is None:
        return
    origin = model.metadata.origin
    base = [origin.files] if origin and origin.files and not origin.files.gguf else []
    has_files = any(adapter.source.find(name) for name in TOKENIZER_FILES if "." in name)
    if has_files and (load := find_tokenizer(adapter.source, *base)):
        theirs, ours = load(), model.tokenizer
        if not theirs.get_vocab().items() <= ours.get_vocab().items():
            raise _not_by_row("has a tokenizer with other tokens than the model's")
        if _bare(theirs.chat_template) not in (None, _bare(ours.chat_template)):
            raise _not_by_row("has another chat template than the model's")


def _bare(template: Any) -> Any:
    """Return a template, or a dict of them, without any default system prompt."""
    if isinstance(template, dict):
        return {name: without_system(source) for name, source in template.items()}
    return template and without_system(template)


def _is_unchanged(
    stored: StoredTensor, weight: Tensor | QuantizedWeight, share: Share | None
) -> bool:
    """peft may store a copy of the embedding, although training has not changed it."""
    if isinstance(weight, QuantizedWeight):
        return len(weight.shape) == 2 and loads_as_part([stored], weight, share)
    fits = stored.shape == (share or weight).shape and stored.dtype in FLOATS
    return fits and torch.equal(cut_to([stored], share)[0].read().to(weight), weight)


def _not_by_row(what: str) -> CheckpointError:
    return CheckpointError(
        f"it {what}, which cannot vary between the rows of a batch. Serve it alone, as the model"
    )
