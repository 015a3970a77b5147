"""Read a GGUF file's config and list its tensors, in the same form as a folder's."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import torch

from boostr.checkpoint.gguf import layout
from boostr.checkpoint.gguf.config import read_config, read_sampling
from boostr.checkpoint.gguf.header import read_header
from boostr.checkpoint.gguf.tensors import Blocks, stored_tensor
from boostr.checkpoint.gguf.tokenizer_reading import Vocabulary, lazy_tokenizer
from boostr.checkpoint.reading import Checkpoint, generation_keys
from boostr.checkpoint.source import Source
from boostr.checkpoint.tensors import StoredTensor
from boostr.checkpoint.tokenizer import LazyTokenizer
from boostr.errors import CheckpointError
from boostr.models.config import Config
from boostr.models.generation_config import check_types
from boostr.models.reader import reading
from boostr.models.registry import find_family
from boostr.quant.blocks import SCHEMES


def read_gguf(source: Source) -> Checkpoint:
    metadata, entries = read_header(source)
    with reading(source.name):
        values, vocabulary = read_config(metadata, entries), Vocabulary(metadata)
        if (count := len(vocabulary.tokens)) not in (0, values["vocab_size"]):
            raise CheckpointError(f"it lists {count} tokens for a model of {values['vocab_size']}")
        values |= vocabulary.config_ids()
        config = find_family(values["model_type"]).config.from_dict(values)
        check_types(generation := generation_keys(config) | read_sampling(metadata))
    if "rope_parameters" in values:
        entries.pop(layout.ROPE_DIVISORS, None)
    tensors = {name: stored_tensor(entry, config) for name, entry in entries.items()}
    dtype = str(_dtype(tensors.values(), config)).removeprefix("torch.")
    return Checkpoint(
        source,
        replace(config, source={**config.source, "dtype": dtype}),
        layout.family_of(config),
        tensors,
        generation,
        tokenizer=lazy_tokenizer(metadata, source.name),
        warning=_conversion_warning(tensors.values(), source.name),
    )


def read_gguf_tokenizer(source: Source) -> LazyTokenizer | None:
    return lazy_tokenizer(read_header(source)[0], source.name)


def _dtype(tensors: Iterable[StoredTensor], config: Config) -> torch.dtype:
    """Return the dtype of the float matrices or, without any, bf16 if it holds the rest exactly."""
    floats = [stored for stored in tensors if not isinstance(stored, Blocks)]
    sizes: Counter[torch.dtype] = Counter()
    for stored in floats:
        if len(stored.shape) > 1 and not layout.reshaped(stored.name, config):
            sizes[stored.dtype] += stored.numel
    if sizes:
        return sizes.most_common(1)[0][0]
    for stored in floats:
        values = stored.read().float()
        margin = 1e-6 if stored.name.endswith(layout.DECAY) else 0  # it went through exp and log
        if not values.bfloat16().float().allclose(values, rtol=0, atol=margin):
            return torch.float32
    return torch.bfloat16


def _conversion_warning(tensors: Iterable[StoredTensor], where: str) -> str | None:
    others = [t for t in tensors if isinstance(t, Blocks) and t.type.name not in SCHEMES]
    if not others:
        return None
    listed = ", ".join(
        f"{count} {kind.name}"
        for kind, count in Counter(stored.type for stored in others).most_common()
    )
    before, after = sum(t.tensors[0].numel for t in others), sum(t.numel for t in others) * 34 / 32
    return (
        f"{where}: tensors are converted to int8: {listed}. They take {after / 1e6:,.1f} MB, "
        f"against {before / 1e6:,.1f} in the file"
    )
