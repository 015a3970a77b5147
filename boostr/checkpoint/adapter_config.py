"""Read and write peft's adapter_config.json, and name the other parts of an adapter's folder."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from boostr.checkpoint.files import MAX_NAME, MAX_PATTERN, Pattern
from boostr.models.metadata import Origin
from boostr.models.multimodal import TOWERS
from boostr.models.reader import Count, Probability, Reader

ADAPTER_CONFIG = "adapter_config.json"
WEIGHT_FILES = "adapter_model.safetensors", "adapter_model.bin"  # the first is preferred
OWN_BASE = "boostr_base"  # the subfolder for a base model that is stored nowhere else
PREFIX = "base_model.model."  # of every tensor's name

# Any other key that is set, such as use_dora or one from a later peft, may change the maths.
_UNDERSTOOD = {
    *("peft_type", "task_type", "base_model_name_or_path", "revision", "modules_to_save"),
    *("r", "lora_alpha", "lora_dropout", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("bias", "init_lora_weights", "target_parameters", "trainable_token_indices"),
    *("token_indices", "init_weights"),  # of an adapter that has only tokens
    # These are not needed, since the tensors in the file show which modules are adapted.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("ensure_weight_tying", "modules_to_tie", "target_modules_to_tie"),
    # These have no effect on a trained adapter, or only together with a key that is refused.
    *("auto_mapping", "peft_version", "inference_mode", "runtime_config", "eva_config"),
    *("megatron_core", "qalora_group_size"),
    "fan_in_fan_out",  # it says how the base weight is stored, which the family knows
}
_INITS = None, True, False, "gaussian", "eva", "orthogonal"  # the others change the base's weights


class Overrides:
    """`rank_pattern` or `alpha_pattern`: the first regex that matches a path's end gives its value.

    A file may list thousands of experts, so plain paths are looked up and not tried in turn.
    """

    def __init__(self, keys: Reader, key: str, kind: type, default: float) -> None:
        values = _read_each(keys, key, kind)
        self._values = [*values.values(), default]
        self._patterns: dict[int, Pattern] = {}
        self._paths: dict[str, int] = {}
        self._dots = defaultdict(set)  # the positions of the paths' dots, by the paths' lengths
        for index, text in enumerate(values):
            if len(text) <= MAX_PATTERN and re.fullmatch(r"\w+(\.\w+)*", text):
                self._paths[text] = index
                self._dots[len(text)].add(frozenset(i for i, c in enumerate(text) if c == "."))
            else:
                self._patterns[index] = Pattern(text, f"{ADAPTER_CONFIG}'s {key}", r"(.*\.)?({})\Z")

    def __getitem__(self, path: str) -> Any:
        found = [index for index, pattern in self._patterns.items() if pattern.matches(path)]
        for end in path, *(path[i + 1 :] for i, c in enumerate(path) if c == "."):
            for dots in self._dots.get(len(end), ()):  # in a regex, a dot matches any character
                text = "".join("." if i in dots else c for i, c in enumerate(end))
                found += [self._paths[text]] if text in self._paths else []
        return self._values[min(found, default=-1)]


class AdapterConfig:
    """A validated config. A setting that boostr does not implement raises CheckpointError."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        keys = Reader(values)
        kind = keys.get("peft_type", Literal["LORA", "TRAINABLE_TOKENS"])
        keys.get("task_type", Literal["CAUSAL_LM"], "CAUSAL_LM")
        keys.get("bias", Literal["none"], "none")
        keeps_base = values.get("init_lora_weights") in _INITS
        keys.require(keeps_base, "init_lora_weights", "one that does not change the base model")
        for key in sorted(values.keys() - _UNDERSTOOD):
            keys.require(not values[key], key, "off, since boostr lacks it; merge with peft first")
        self.base, self.revision = (_name(keys, k) for k in ("base_model_name_or_path", "revision"))
        self.dropout: float = keys.get("lora_dropout", Probability, 0.0)
        self.modules_to_save = keys.get("modules_to_save", tuple[str, ...], ())
        self.target_parameters = keys.get("target_parameters", tuple[str, ...], ())
        self._rslora = keys.get("use_rslora", bool, False)
        self._ranks = Overrides(keys, "rank_pattern", int, keys.get("r", int, 8))
        self._alphas = Overrides(keys, "alpha_pattern", float, keys.get("lora_alpha", float, 8))
        key = "trainable_token_indices" if kind == "LORA" else "token_indices"
        ids = tuple[Count, ...]
        by_table = isinstance(values.get(key), dict)
        self._tokens = _read_each(keys, key, ids) if by_table else {"": keys.get(key, ids, ())}

    def trained_tokens(self, path: str) -> tuple[int, ...]:
        return next((ids for end, ids in self._tokens.items() if path.endswith(end)), ())

    def rank_and_scale(self, path: str) -> tuple[int, float]:
        rank, alpha = self._ranks[path], self._alphas[path]
        return rank, alpha / (math.sqrt(rank) if self._rslora else rank)


def _read_each(keys: Reader, key: str, kind: Any) -> dict[str, Any]:
    inner = keys.inside(key) if keys.values.get(key) else Reader({})
    return {name: inner.get(name, kind) for name in inner.values}


def _name(keys: Reader, key: str) -> str | None:
    text: str = keys.get(key, str, "")
    is_valid = len(text) <= MAX_NAME and not re.search("[\0\ud800-\udc7f\udd00-\udfff]", text)
    keys.require(is_valid, key, f"a name of up to {MAX_NAME:,} characters that a path can hold")
    return text or None


def config_values(
    modules: Mapping[str, tuple[int, float]],
    parameters: Mapping[str, tuple[int, float]],
    unadapted: list[str],
    base: Origin,
) -> dict[str, Any]:
    """Return a config that gives `modules` and stacked `parameters` their ranks and scales."""
    # peft matches the ends of paths, and its prefix before "layers" can differ from the file's.
    layers, stacks = (
        {re.sub(r"^[\w.]+?\.(?=layers\.)", "", path): value for path, value in given.items()}
        for given in (modules, parameters)
    )
    targets = layers | stacks
    ranks = {path: rank for path, (rank, _) in targets.items()}
    alphas = {path: _int_if_whole(rank * scale) for path, (rank, scale) in targets.items()}
    rank, alpha = (Counter(values.values()).most_common(1)[0][0] for values in (ranks, alphas))
    leaves = {path.rpartition(".")[2] for path in layers}
    # peft takes a bare "gate_proj" to mean the experts' too, and then doubles their rank.
    leaves_suffice = not stacks and not any(p.rpartition(".")[2] in leaves for p in unadapted)
    return {
        **common_values("LORA", base),
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {path: own for path, own in ranks.items() if own != rank},
        "alpha_pattern": {path: own for path, own in alphas.items() if own != alpha},
        "target_modules": sorted(leaves) if leaves_suffice else list(layers),
        **({"exclude_modules": excluded} if (excluded := excluded_towers(unadapted)) else {}),
        **({"target_parameters": list(stacks)} if stacks else {}),
        "bias": "none",
    }


def common_values(peft_type: str, base: Origin) -> dict[str, Any]:
    return {
        "peft_type": peft_type,
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        "inference_mode": True,
    }


def excluded_towers(paths: Iterable[str]) -> str | None:
    """Return `exclude_modules`, if these paths in transformers' model are a multimodal model's.

    Its towers have layers with the language model's names, and peft cannot adapt some of them.
    """
    has_towers = any(path.startswith("model.language_model.") for path in paths)
    return rf"(.*\.)?({'|'.join(TOWERS)})\..*" if has_towers else None


def _int_if_whole(alpha: float) -> float:
    return round(alpha) if math.isclose(alpha, round(alpha), rel_tol=1e-12) else alpha
