"""What every family's config has."""

import copy
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self, dataclass_transform, get_type_hints

from boostr.errors import CheckpointError
from boostr.models.reader import Reader, is_readable

IMPLIED: Any = object()  # as a field's default: unless the key is there, `_read` works it out

# Sizes that cost time or memory before any weights are there to be compared with them.
LIMITS = {
    "num_hidden_layers": 2048,
    "head_dim": 65_536,
    "num_local_experts": 65_536,
    "n_routed_experts": 65_536,
    "chunk_size": 16_384,
    "mamba_chunk_size": 16_384,
}


@dataclass_transform(frozen_default=True, kw_only_default=True)
@dataclass(frozen=True, kw_only=True)
class Config:
    """A subclass is a frozen dataclass, whose fields are read from the keys of their names.

    That takes numbers, bools, strings, Literals of strings, tuples of one of those, and any of them
    with None. A default serves where the key is absent. An int must be positive unless that is 0.
    """

    model_type: str
    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    tie_word_embeddings: bool = False
    initializer_range: float = 0.02
    source: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    _default_pad: ClassVar[int | None] = None
    _aliases: ClassVar[tuple[tuple[str, str], ...]] = ()  # (key, field): another key, which wins
    peft_refuses: ClassVar[tuple[str, ...]] = ()  # leaf names, which LoRA leaves out by default
    transformers_ties: ClassVar[bool] = True  # else a tied head must be saved beside the embedding

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True)(cls)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Read the contents of a config.json. Raises CheckpointError for a value it cannot use."""
        keys = Reader(copy.deepcopy(dict(values)))
        fields = cls._read(keys)
        for name, most in LIMITS.items():
            if isinstance(size := fields.get(name), int) and size > most:
                raise CheckpointError(
                    f"the config's {name} is {size:,}; it must be at most {most:,}"
                )
        config = cls(source=keys.values, **fields)
        config._check(keys)
        return config

    @classmethod
    def _read(cls, keys: Reader) -> dict[str, Any]:
        aliased = {name: keys.values[key] for key, name in cls._aliases if keys.has(key)}
        fields, keys = {}, Reader({**keys.values, **aliased})
        for name, kind in key_types(cls).items():
            default = getattr(cls, name, None)
            if default is not IMPLIED or keys.has(name):
                fields[name] = keys.typed(name, kind, default)
        return fields

    def _check(self, keys: Reader) -> None:
        """Refuses values that do not fit together."""

    def _check_each_layer(self, keys: Reader, name: str) -> None:
        if (values := getattr(self, name)) is not None and len(values) < self.num_hidden_layers:
            raise keys.refuse(
                name, f"a list with an entry for each of {self.num_hidden_layers} layers"
            )

    def to_dict(self) -> dict[str, Any]:
        """The keys it was read from, with every field that has a value spelled out over them."""
        fields = {name: getattr(self, name) for name in key_types(type(self))}
        given = {key: value for key, value in fields.items() if value is not None}
        return copy.deepcopy({**self.source, **given})

    @property
    def context_length(self) -> int | None:
        """How many tokens the model is meant to read, or None if there is no limit."""
        return None

    @property
    def _padding_idx(self) -> int | None:
        """The embedding's row that look-ups give no gradient."""
        pad = self.source.get("pad_token_id", self._default_pad)
        return pad if type(pad) is int and -self.vocab_size <= pad < self.vocab_size else None

    @property
    def rope_switch_length(self) -> int | None:
        """A length past which `generate` reads the earlier tokens again."""
        return None

    @property
    def router_loss(self) -> tuple[float, bool]:
        """The weight of the routers' balancing loss, and whether a forward pass adds it."""
        weight = getattr(self, "router_aux_loss_coef", 0.0)
        return weight, getattr(self, "output_router_logits", False)


def key_types(config: type[Config]) -> dict[str, Any]:
    """Of the fields that are read from keys. Raises TypeError for one that would be passed over."""
    hints, found = get_type_hints(config, include_extras=True), {}
    for own in dataclasses.fields(config):
        if is_readable(hints[own.name]) and own.default_factory is dataclasses.MISSING:
            found[own.name] = hints[own.name]
        elif own.name != "source" and own.default is not IMPLIED:
            raise TypeError(
                f"cannot read {config.__name__}.{own.name} from a config.json. A field must be an "
                "int, float, bool, str, Literal of strings or tuple of one of those, with or "
                "without None, and have no default_factory"
            )
    return found
