"""The `quantization_config` of config.json: transformers' "fp8", and "compressed-tensors".

Schemes for activations and for the cache are not read, since boostr quantises neither to them.
"""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from boostr.checkpoint.patterns import Budget, Pattern
from boostr.models.reader import Reader
from boostr.quant.schemes import Scheme

KEY = "quantization_config"
ONLY_BOOSTR = "only-for-boostr"  # as the status, at which transformers raises and reads nothing
_LAYOUTS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_FP8_BLOCK = 128, 128
MAX_GROUPS = 1024  # each weight is tried against each


@dataclass(frozen=True)
class Group:
    scheme: Scheme
    targets: frozenset[str] = frozenset()  # modules' names, or classes
    patterns: tuple[Pattern, ...] = ()

    def claim(self, module: str, is_table: bool) -> int:
        """How closely it names the module. The higher claim wins."""
        kind = "Embedding" if is_table else "Linear"
        by_pattern = any(pattern.starts(module) for pattern in self.patterns)
        return 3 if module in self.targets else 2 if by_pattern else int(kind in self.targets)


def read_groups(config: Mapping[str, Any]) -> list[Group]:
    """The schemes that the checkpoint's tensors may have. Refuses any that boostr lacks."""
    if not config.get(KEY):
        return _fp8_groups(_FP8_BLOCK)  # FP8 tensors with scales speak for themselves
    keys = Reader(config).inside(KEY)
    if keys.choice("quant_method", "", ("compressed-tensors", "fp8")) == "fp8":
        return _fp8_groups(_block(keys, "weight_block_size", _FP8_BLOCK))
    keys.choice("format", "", (*_LAYOUTS, "mixed-precision"))
    if keys.values.get("transform_config"):
        raise keys.refuse("transform_config", "empty, since boostr does not rotate activations")
    if keys.values.get("sparsity_config"):
        keys.inside("sparsity_config").choice("format", "dense", ("dense",))
    groups, budget = keys.inside("config_groups"), Budget(f"config.json's {KEY}")
    if len(groups.values) > MAX_GROUPS:
        raise keys.refuse("config_groups", f"at most {MAX_GROUPS:,} groups")
    return [Group(_scheme(g), *_targets(g, budget)) for g in map(groups.inside, groups.values)]


def config_values(
    schemes: Mapping[str, Scheme],
    modules: Collection[str],
    tables: Collection[str],
    *,
    dequantize: bool,
    unpacked: Collection[str] = (),
) -> dict[str, Any]:
    """For the `schemes` of some `modules`, by their names on disk; the others are floats.

    `tables` are the embedding and then the head. `dequantize` has transformers do so on loading.
    """
    embedding = next(iter(tables))
    kinds = {name: (scheme, name not in unpacked) for name, scheme in schemes.items()}
    usual = Counter(kind for name, kind in kinds.items() if name != embedding).most_common(1)
    targets = {kind: ["Linear"] for kind, _ in usual}
    for name, kind in kinds.items():
        if name == embedding:  # transformers may know it by another name
            targets.setdefault(kind, []).extend((name, "Embedding"))
        elif kind != usual[0][0]:
            targets.setdefault(kind, []).append(name)
    groups = [_group_values(*kind, names) for kind, names in targets.items()]
    layouts = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": [name for name in modules if name not in schemes and name != embedding],
        **({"dequantize": True} if dequantize else {}),
    }


def _group_values(scheme: Scheme, is_packed: bool, targets: list[str]) -> dict[str, Any]:
    is_fp8 = scheme.format == "fp8"
    weights: dict[str, Any] = {"num_bits": scheme.bits, "type": "float" if is_fp8 else "int"}
    match scheme.granularity:
        case "tensor" | "row" as whole:
            weights["strategy"] = "tensor" if whole == "tensor" else "channel"
        case (1, size):
            weights |= {"strategy": "group", "group_size": size}
        case block:
            weights |= {"strategy": "block", "block_structure": list(block)}
    return {
        "targets": targets,
        "weights": {**weights, "symmetric": True, "dynamic": False},
        "format": "float-quantized"
        if is_fp8
        else "pack-quantized"
        if is_packed
        else "int-quantized",
    }


def _fp8_groups(block: tuple[int, int]) -> list[Group]:
    return [Group(Scheme("fp8", granularity)) for granularity in ("tensor", "row", block)]


def _scheme(group: Reader) -> Scheme:
    group.choice("format", _LAYOUTS[0], _LAYOUTS)
    keys = group.inside("weights")
    is_float = keys.choice("type", "int", ("int", "float")) == "float"
    if (bits := keys.size("num_bits", 8)) not in ((8,) if is_float else (4, 8)):
        raise keys.refuse("num_bits", "8 for floats, and 4 or 8 for integers")
    if not keys.flag("symmetric", True):
        raise keys.refuse("symmetric", "true, since boostr does not read asymmetric schemes")
    if keys.values.get("actorder") not in (None, False, "weight", "static"):
        raise keys.refuse("actorder", "'weight' or null, since boostr does not reorder groups")
    size = keys.values.get("group_size")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    strategies = "tensor", "channel", "group", *(["block"] if is_float else [])
    granularity: str | tuple[int, int]
    match keys.choice("strategy", implied, strategies):
        case "group":
            granularity = 1, keys.size("group_size")
        case "block":
            granularity = _block(keys, "block_structure", None)
        case whole:
            granularity = "tensor" if whole == "tensor" else "row"
    return Scheme("fp8" if is_float else f"int{bits}", granularity)


def _block(keys: Reader, key: str, default: tuple[int, int] | None) -> tuple[int, int]:
    match keys.values.get(key) or default:
        case [int(height), int(width)] if 0 < height < 2**53 and 0 < width < 2**53:
            return int(height), int(width)
        case str(text) if found := re.fullmatch(r"([1-9]\d{0,8})x([1-9]\d{0,8})", text):
            return int(found[1]), int(found[2])
    raise keys.refuse(key, "two positive integers")


def _targets(group: Reader, budget: Budget) -> tuple[frozenset[str], tuple[Pattern, ...]]:
    targets = group.values.get("targets") or []
    if not isinstance(targets, list) or not all(isinstance(target, str) for target in targets):
        raise group.refuse("targets", "a list of names")
    patterns = (Pattern(target[3:], budget) for target in targets if target.startswith("re:"))
    return frozenset(targets), tuple(patterns)


# transformers takes the experts' scheme from a group whose pattern mentions them, and under an
# integer scheme it drops experts that are floats. Under FP8 it keeps them. This matches nothing.
FLOAT_EXPERTS = _group_values(Scheme("fp8", "row"), True, ["re:^experts_are_floats$"])
