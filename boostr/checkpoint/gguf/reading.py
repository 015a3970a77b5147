"""What a GGUF file holds, in the terms of a checkpoint's folder."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import torch

from boostr.checkpoint.contents import Contents, generation_keys
from boostr.checkpoint.gguf import decoding, layout
from boostr.checkpoint.gguf.blocks import BY_BITS
from boostr.checkpoint.gguf.config import read_config
from boostr.checkpoint.gguf.header import read_header
from boostr.checkpoint.gguf.tensors import WIDENED, Blocks, stored_tensors
from boostr.checkpoint.gguf.tokenizer_reading import Vocabulary, deferred_tokenizer
from boostr.checkpoint.source import Source
from boostr.checkpoint.stored import Stored
from boostr.checkpoint.tokenizer import DeferredTokenizer
from boostr.errors import CheckpointError
from boostr.models.config import Config
from boostr.models.generation_config import check_types
from boostr.models.reader import reading
from boostr.models.registry import find_family


def read_gguf(source: Source) -> Contents:
    metadata, entries = read_header(source)
    with reading(source.name):
        values, vocabulary = read_config(metadata, entries), Vocabulary(metadata)
        if len(vocabulary.tokens) not in (0, values["vocab_size"]):
            raise CheckpointError(
                f"it lists {len(vocabulary.tokens)} tokens for a model of {values['vocab_size']}"
            )
        values |= decoding.read_token_ids(vocabulary)
        config = find_family(values["model_type"]).config.from_dict(values)
        check_types(generation := generation_keys(config) | decoding.read_sampling(metadata))
    if "rope_parameters" in values:
        entries.pop(layout.ROPE_DIVISORS, None)
    tensors = {stored.name: stored for stored in stored_tensors(entries, config)}
    dtype = str(_dtype(tensors.values(), config)).removeprefix("torch.")
    return Contents(
        replace(config, source={**config.source, "dtype": dtype}),
        layout.family_of(config),
        tensors.copy,
        generation,
        tokenizer=deferred_tokenizer(metadata, source.name),
        notice=_conversions(tensors.values(), source.name),
    )


def read_gguf_tokenizer(source: Source) -> DeferredTokenizer | None:
    return deferred_tokenizer(read_header(source)[0], source.name)


def _dtype(tensors: Iterable[Stored], config: Config) -> torch.dtype:
    """That of the float matrices. Without any, bf16 if that loses nothing of the other tensors."""
    floats = [stored for stored in tensors if not isinstance(stored, Blocks)]
    sizes: Counter[torch.dtype] = Counter()
    for stored in floats:
        if len(stored.shape) > 1 and not layout.reshaped(stored.name, config):
            sizes[stored.dtype] += stored.count
    if sizes:
        return sizes.most_common(1)[0][0]
    for stored in floats:
        values = stored.read().float()
        margin = 1e-6 if stored.name.endswith(layout.DECAY) else 0  # it went through exp and log
        if not values.bfloat16().float().allclose(values, rtol=0, atol=margin):
            return torch.float32
    return torch.bfloat16


def _conversions(tensors: Iterable[Stored], where: str) -> str | None:
    others = [t for t in tensors if isinstance(t, Blocks) and t.type not in BY_BITS.values()]
    if not others:
        return None
    counts = Counter(stored.type for stored in others)
    listed = ", ".join(
        f"{count} {kind.name} ({'exactly' if kind in WIDENED else 'rounded'})"
        for kind, count in counts.most_common()
    )
    before, after = sum(t.raw.count for t in others), sum(t.count for t in others) * 34 / 32
    return (
        f"{where}: tensors are converted to int8: {listed}. They take {after / 1e6:,.1f} MB, "
        f"against {before / 1e6:,.1f} in the file; Q4_0 and Q8_0 load as they are"
    )
