"""Read a GGUF file's config and list its tensors, in the same form as a folder's."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from boostr.checkpoint.building import build_on_meta
from boostr.checkpoint.gguf import layout
from boostr.checkpoint.gguf.arranging import Wanted, arrange
from boostr.checkpoint.gguf.config import read_config, read_sampling
from boostr.checkpoint.gguf.header import Entry, read_header, size_of
from boostr.checkpoint.gguf.tensors import Widened
from boostr.checkpoint.gguf.tokenizer_reading import Vocabulary, lazy_tokenizer
from boostr.checkpoint.matching import HEAD
from boostr.checkpoint.reading import Checkpoint, ListedMtp, generation_keys
from boostr.checkpoint.source import Source
from boostr.checkpoint.tensors import StoredTensor
from boostr.checkpoint.tokenizer import LazyTokenizer
from boostr.errors import CheckpointError
from boostr.models import Decoder
from boostr.models.config import Config
from boostr.models.generation_config import check_types
from boostr.models.mtp import MTP
from boostr.models.reader import reading
from boostr.models.registry import Renamed, find_family

Arranged = list[tuple[Wanted, StoredTensor]]
_MTP_COPIES = ".nextn.embed_tokens.weight", ".nextn.shared_head_head.weight"  # of the model's own


def read_gguf(source: Source) -> Checkpoint:
    metadata, listed = read_header(source)
    with reading(source.name):
        vocabulary = Vocabulary(metadata)
        config, architecture, entries = read_config(metadata, listed, vocabulary.config_ids())
        if (count := len(vocabulary.tokens)) not in (0, config.vocab_size):
            raise CheckpointError(f"it lists {count} tokens for a model of {config.vocab_size}")
        check_types(generation := generation_keys(config) | read_sampling(metadata))
        model = build_on_meta(config)
    arranged = arrange(model, partial(layout.forms_of, architecture), entries, source.name)
    dtype = str(_dtype(model, arranged, entries)).removeprefix("torch.")
    model.config = replace(config, source={**config.source, "dtype": dtype})
    return replace(
        _checkpoint(source, model, arranged),
        generation_config=generation,
        tokenizer=lazy_tokenizer(metadata, source.name),
        warning=_widening_warning(arranged, entries, source.name),
        mtp=_list_mtp(source, config, architecture.name, listed),
    )


def _checkpoint(source: Source, model: Decoder, arranged: Arranged) -> Checkpoint:
    """Name each tensor by its first part in the file."""
    names = {HEAD: layout.HEAD} | {wanted.key: wanted.form.names[0] for wanted, _ in arranged}
    family = Renamed(**vars(find_family(model.config.model_type)), by_key=names)
    tensors = {names[wanted.key]: stored for wanted, stored in arranged}
    return Checkpoint(source, model.config, family, tensors, {}, built=model)


def _list_mtp(
    source: Source, config: Config, architecture: str, entries: dict[str, Entry]
) -> ListedMtp | None:
    """List the block that follows the model's last."""
    block = config.num_hidden_layers
    own = {
        name: entry
        for name, entry in entries.items()
        if name.startswith(f"blk.{block}.") and not name.endswith(_MTP_COPIES)
    }
    if not own or config.model_type not in MTP:
        return None
    files = tuple({entry.path: None for entry in own.values()})
    return ListedMtp(files, partial(_arrange_mtp, source, architecture, block, own))


def _arrange_mtp(
    source: Source, architecture: str, block: int, entries: dict[str, Entry], head: Decoder
) -> Checkpoint:
    model_type = head.config.model_type
    found = next(form for form in find_family(model_type).gguf if form.name == architecture)
    forms_of = partial(layout.mtp_forms_of, found, MTP[model_type], block)
    return _checkpoint(source, head, arrange(head, forms_of, entries, source.name))


def read_gguf_tokenizer(source: Source) -> LazyTokenizer | None:
    return lazy_tokenizer(read_header(source)[0], source.name)


def _entries_of(stored: StoredTensor, entries: dict[str, Entry]) -> Iterator[Entry]:
    return (entries[part.name] for part in stored.parts())


def _dtype(model: Decoder, arranged: Arranged, entries: dict[str, Entry]) -> torch.dtype:
    """Return the dtype of the float matrices, or bf16 if the file was made from a bf16 model.

    The second matters for quantised files, and for F16 ones: such a model may overflow in fp16.
    """
    kept = {p for m in model.modules() if hasattr(m, "keeps_fp32") for p in m.parameters(False)}
    floats = [
        (wanted, stored)
        for wanted, stored in arranged
        if isinstance(wanted.tensor, nn.Parameter) and wanted.tensor not in kept
        if all(entry.type in layout.FLOATS for entry in _entries_of(stored, entries))
    ]
    sizes: Counter[torch.dtype] = Counter()
    for wanted, stored in floats:
        sizes[stored.dtype] += stored.numel * wanted.is_matrix
    usual = max(+sizes, key=sizes.__getitem__, default=torch.float32)
    total = sum(stored.numel for wanted, stored in arranged if wanted.is_matrix)
    if usual == torch.bfloat16 or sizes[torch.float32] > total / 10:  # not just a few small gates
        return usual
    for wanted, stored in floats:
        part = stored.parts()[0]
        values = part.read() if part.values is not None else _start(part)
        margin = 1e-6 if wanted.form.rule.change else 0  # for that function's rounding
        if not values.bfloat16().float().allclose(values.float(), rtol=0, atol=margin):
            return usual
    return torch.bfloat16


def _start(stored: StoredTensor) -> torch.Tensor:
    """Read enough of a tensor to tell which dtype it came from."""
    return stored.reshaped(min(stored.numel, 1 << 14)).read()


def _widening_warning(arranged: Arranged, entries: dict[str, Entry], where: str) -> str | None:
    if not (widened := [stored for _, stored in arranged if isinstance(stored, Widened)]):
        return None
    sources = {entry for stored in widened for entry in _entries_of(stored, entries)}
    kinds = Counter(sorted(entry.type.name for entry in sources))
    listed = ", ".join(f"{count} {name}" for name, count in kinds.most_common())
    before = sum(size_of(entry.shape, entry.type) for entry in sources)
    after = sum(stored.numel for stored in widened) * 34 / 32
    return (
        f"{where}: tensors are converted to int8, with rounding: {listed}. They take "
        f"{after / 1e6:,.1f} MB, against {before / 1e6:,.1f} in the file"
    )
