"""The base class of every family's config."""

import copy
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self, dataclass_transform, get_type_hints

from boostr.models.reader import Reader, strict_type

DERIVED: Any = object()  # the default of a field that `_read` computes when its key is absent

# These sizes cost time or memory before there are any weights to compare them with.
LIMITS = {
    "num_hidden_layers": 2048,
    "head_dim": 65_536,
    "global_head_dim": 65_536,
    "num_experts": 65_536,
    "num_local_experts": 65_536,
    "n_routed_experts": 65_536,
    "chunk_size": 16_384,
    "mamba_chunk_size": 16_384,
}


@dataclass_transform(frozen_default=True, kw_only_default=True)
@dataclass(frozen=True, kw_only=True)
class Config:
    """A model's settings. Subclass it, and each field is read from the config.json key of its name.

    A field is an int (above 0, unless its default is 0), a float (0 or more), a bool, a str, a
    Literal of strings or a tuple of one of those, with or without None. Its default applies when
    the key is absent. `source` holds every key as it was given. Subclasses are frozen dataclasses.
    """

    model_type: str
    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    tie_word_embeddings: bool = False
    initializer_range: float = 0.02
    source: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    _default_pad: ClassVar[int | None] = None  # transformers' default for pad_token_id
    _aliases: ClassVar[tuple[tuple[str, str], ...]] = ()  # (other key, field); the other key wins
    peft_refuses: ClassVar[tuple[str, ...]] = ()  # projections that LoRA skips by default
    fp8_tables: ClassVar[bool] = True  # if not, FP8 gives the embedding and the head int8
    transformers_ties: ClassVar[bool] = True  # if not, a tied head is saved as a copy

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True)(cls)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Read the contents of a config.json. Raises CheckpointError for a value it cannot use."""
        keys = Reader(copy.deepcopy(dict(values)))
        fields = cls._read(keys)
        for name, most in LIMITS.items():
            if isinstance(size := fields.get(name), int):
                Reader(fields).require(size <= most, name, f"at most {most:,}")
        config = cls(source=keys.values, **fields)
        config._check(keys)
        return config

    @classmethod
    def _read(cls, keys: Reader) -> dict[str, Any]:
        """Return the values of the fields. Subclasses add the derived ones."""
        aliased = {name: keys.values[key] for key, name in cls._aliases if keys.has(key)}
        keys = Reader({**keys.values, **aliased})
        return {
            name: keys.get(name, kind, default)
            for name, kind in key_types(cls).items()
            if (default := getattr(cls, name, None)) is not DERIVED or keys.has(name)
        }

    def _check(self, keys: Reader) -> None:
        """Raise CheckpointError if values that are each valid do not fit together."""

    def _check_each_layer(self, keys: Reader, name: str) -> None:
        items, count = getattr(self, name), self.num_hidden_layers
        keys.require(items is None or len(items) >= count, name, f"a list for all {count} layers")

    def to_dict(self) -> dict[str, Any]:
        """Return the contents of a config.json: `source`, updated with the fields that are set."""
        fields = {name: getattr(self, name) for name in key_types(type(self))}
        given = {key: value for key, value in fields.items() if value is not None}
        return copy.deepcopy({**self.source, **given})

    def is_unused(self, name: str) -> bool:
        """Whether a model of these sizes does not run a stored tensor, which saving then copies."""
        return False

    @property
    def context_length(self) -> int | None:
        """The longest sequence that the model is meant for, or None if there is no limit."""
        return None

    @property
    def _padding_idx(self) -> int | None:
        """The embedding's `padding_idx`, a row that gets no gradient from lookups."""
        pad = self.source.get("pad_token_id", self._default_pad)
        return pad if type(pad) is int and -self.vocab_size <= pad < self.vocab_size else None

    @property
    def rope_switch_length(self) -> int | None:
        """The length at which RoPE changes, so that generation must prefill the sequence again."""
        return None

    @property
    def router_loss(self) -> tuple[float, bool]:
        """The weight of the load-balancing loss, and whether a forward pass adds it to its loss."""
        weight = getattr(self, "router_aux_loss_coef", 0.0)
        return weight, getattr(self, "output_router_logits", False)


def key_types(config: type[Config]) -> dict[str, Any]:
    """Return the type of each field that is read from a key. Raises TypeError if one cannot be."""
    hints, found = get_type_hints(config, include_extras=True), {}
    for own in dataclasses.fields(config):
        try:
            if own.default_factory is not dataclasses.MISSING:
                raise TypeError("a field cannot have a default_factory")
            strict_type(hints[own.name])
            found[own.name] = hints[own.name]
        except TypeError as error:
            if own.name != "source" and own.default is not DERIVED:
                raise TypeError(f"cannot read {config.__name__}.{own.name}: {error}") from None
    return found
