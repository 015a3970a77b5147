"""peft's adapter_config.json."""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from boostr.checkpoint.bounded import MAX_NAME
from boostr.checkpoint.patterns import Endings
from boostr.models.metadata import Origin
from boostr.models.reader import Count, Reader

ADAPTER_CONFIG = "adapter_config.json"

# Any other key that is set, such as use_dora or one from a later peft, may change the maths.
_UNDERSTOOD = frozenset(
    (
        *("peft_type", "task_type", "base_model_name_or_path", "revision", "modules_to_save"),
        *("r", "lora_alpha", "lora_dropout", "use_rslora", "rank_pattern", "alpha_pattern"),
        *("bias", "init_lora_weights", "target_parameters", "trainable_token_indices"),
        # The tensors in the file say which modules are adapted.
        *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
        *("ensure_weight_tying", "modules_to_tie", "target_modules_to_tie"),
        # These have no effect on a trained adapter, or none without a key that is refused.
        *("auto_mapping", "peft_version", "inference_mode", "runtime_config", "eva_config"),
        *("megatron_core", "qalora_group_size"),
    )
)
_INITS = (True, False, "gaussian", "eva", "orthogonal")  # the others rewrite the base's weights


T = TypeVar("T")


class _ByModule(Generic[T]):
    """A value for all modules, and others by a pattern for a path's end. The first match wins."""

    def __init__(self, keys: Reader, key: str, read: Callable[[Reader, str], T], usual: T) -> None:
        own = keys.inside(key) if keys.values.get(key) else Reader({})
        self._values, self._usual = [read(own, pattern) for pattern in own.values], usual
        self._endings = Endings(own.values, f"{ADAPTER_CONFIG}'s {key}")

    def of(self, path: str) -> T:
        found = self._endings.first(path)
        return self._usual if found is None else self._values[found]


@dataclass(frozen=True)
class AdapterConfig:
    base: Origin | None
    ranks: _ByModule[int]
    alphas: _ByModule[float]
    dropout: float
    stabilised: bool
    whole_modules: tuple[str, ...]
    parameters: tuple[str, ...]  # the ends of the paths of stacks and routers that are adapted
    tokens: Mapping[str, tuple[int, ...]]  # that were trained, by the end of their table's path

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> "AdapterConfig":
        keys = Reader(values)
        keys.choice("peft_type", "", ("LORA",))
        keys.choice("task_type", "CAUSAL_LM", ("CAUSAL_LM",))
        keys.choice("bias", "none", ("none",))
        if keys.has("init_lora_weights") and values["init_lora_weights"] not in _INITS:
            raise keys.refuse("init_lora_weights", "one that leaves the base model as it is")
        for key in sorted(values.keys() - _UNDERSTOOD):
            if values[key]:
                raise keys.refuse(key, "off, since boostr does not implement it; merge it in peft")
        if (dropout := keys.number("lora_dropout", 0.0)) >= 1:
            raise keys.refuse("lora_dropout", "below 1")
        base, revision = (_text(keys, key) for key in ("base_model_name_or_path", "revision"))
        return cls(
            base=Origin(base, revision) if base else None,
            ranks=_ByModule(keys, "rank_pattern", Reader.size, keys.size("r", 8)),
            alphas=_ByModule(keys, "alpha_pattern", Reader.number, keys.number("lora_alpha", 8)),
            dropout=dropout,
            stabilised=keys.flag("use_rslora", False),
            whole_modules=keys.typed("modules_to_save", tuple[str, ...], ()),
            parameters=keys.typed("target_parameters", tuple[str, ...], ()),
            tokens=_tokens(keys, "trainable_token_indices"),
        )

    def trained_tokens(self, path: str) -> tuple[int, ...]:
        return next((ids for end, ids in self.tokens.items() if path.endswith(end)), ())

    def rank_and_scale(self, path: str) -> tuple[int, float]:
        rank, alpha = self.ranks.of(path), self.alphas.of(path)
        return rank, alpha / (math.sqrt(rank) if self.stabilised else rank)


def config_values(
    modules: Mapping[str, tuple[int, float]],
    parameters: Mapping[str, tuple[int, float]],
    others: list[str],
    whole_modules: list[str],
    base: Origin,
    dropout: float,
) -> dict[str, Any]:
    """For the rank and scale of `modules` and `parameters`, by their paths in transformers.

    `others` are the paths that have no adapter.
    """
    # peft matches the ends of paths, and what comes before the blocks can differ from the disk's.
    layers, stacks = (
        {re.sub(r"^[\w.]+?\.(?=layers\.)", "", path): value for path, value in given.items()}
        for given in (modules, parameters)
    )
    ranks = {path: rank for path, (rank, _) in (layers | stacks).items()}
    alphas = {path: _tidy(rank * scale) for path, (rank, scale) in (layers | stacks).items()}
    rank, alpha = (Counter(values.values()).most_common(1)[0][0] for values in (ranks, alphas))
    leaves = {path.rpartition(".")[2] for path in layers}
    leaves_suffice = not any(path.rpartition(".")[2] in leaves for path in others)
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": dropout,
        "rank_pattern": {path: own for path, own in ranks.items() if own != rank},
        "alpha_pattern": {path: own for path, own in alphas.items() if own != alpha},
        "target_modules": sorted(leaves) if leaves_suffice else list(layers),
        **({"target_parameters": list(stacks)} if stacks else {}),
        "modules_to_save": whole_modules or None,
        "bias": "none",
        "inference_mode": True,
    }


def _tokens(keys: Reader, key: str) -> dict[str, tuple[int, ...]]:
    if isinstance(keys.values.get(key), dict):
        tables = keys.inside(key)
        return {name: tables.typed(name, tuple[Count, ...], ()) for name in tables.values}
    return {"": keys.typed(key, tuple[Count, ...], ())}


def _tidy(alpha: float) -> float:
    return round(alpha) if math.isclose(alpha, round(alpha), rel_tol=1e-12) else alpha


def _text(keys: Reader, key: str) -> str | None:
    if not keys.has(key):
        return None
    text: str = keys.typed(key, str, None)
    if len(text) > MAX_NAME or re.search("[\0\ud800-\udc7f\udd00-\udfff]", text):  # in no path
        raise keys.refuse(key, f"a name of up to {MAX_NAME:,} valid characters")
    return text
