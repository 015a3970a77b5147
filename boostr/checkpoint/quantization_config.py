"""The `quantization_config` of config.json: transformers' "fp8", and "compressed-tensors".

Schemes for activations and for the cache are not read, since boostr quantises neither to them.
"""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from boostr.errors import CheckpointError
from boostr.models.reader import Reader
from boostr.quant.schemes import Scheme

KEY = "quantization_config"
_LAYOUTS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_FP8_BLOCK = 128, 128


@dataclass(frozen=True)
class Group:
    scheme: Scheme
    targets: tuple[str, ...] = ()  # modules' names, "re:" and a pattern, or classes

    def claim(self, module: str, is_table: bool) -> int:
        """How closely it names the module. The higher claim wins."""
        patterns = (target[3:] for target in self.targets if target.startswith("re:"))
        kind = "Embedding" if is_table else "Linear"
        by_pattern = any(re.match(pattern, module) for pattern in patterns)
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
    groups = keys.inside("config_groups")
    return [_group(groups.inside(name)) for name in groups.values]


def config_values(
    linears: Mapping[str, Scheme | None], tables: Mapping[str, Scheme | None], *, is_standard: bool
) -> dict[str, Any]:
    """For every projection and table by its name on disk, with None where it is in float.

    transformers keeps the weights of a standard model packed, and can open any other only by
    dequantising as it loads. That takes one scheme for all, and would misread a second in silence.
    """
    usual = Counter(filter(None, linears.values())).most_common(1)
    targets = {scheme: ["Linear"] for scheme, _ in usual}
    for name, scheme in (*linears.items(), *tables.items()):
        if scheme and (name in tables or scheme != usual[0][0]):
            targets.setdefault(scheme, []).append(name)
    if len(kinds := set(tables.values())) == 1 and (shared := kinds.pop()):
        targets[shared].append("Embedding")  # transformers may know the table by another name
    groups = [_group_values(scheme, names) for scheme, names in targets.items()]
    layouts = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": [name for name, scheme in linears.items() if scheme is None],
        **({"dequantize": True} if len(groups) == 1 and not is_standard else {}),
    }


def _group_values(scheme: Scheme, targets: list[str]) -> dict[str, Any]:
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
        "format": "float-quantized" if is_fp8 else "pack-quantized",
    }


def _fp8_groups(block: tuple[int, int]) -> list[Group]:
    return [Group(Scheme("fp8", granularity)) for granularity in ("tensor", "row", block)]


def _group(group: Reader) -> Group:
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
    return Group(Scheme("fp8" if is_float else f"int{bits}", granularity), _targets(group))


def _block(keys: Reader, key: str, default: tuple[int, int] | None) -> tuple[int, int]:
    match keys.values.get(key) or default:
        case [int(height), int(width)] if height > 0 and width > 0:
            return height, width
        case str(text) if found := re.fullmatch(r"([1-9]\d{0,8})x([1-9]\d{0,8})", text):
            return int(found[1]), int(found[2])
    raise keys.refuse(key, "two positive integers")


def _targets(group: Reader) -> tuple[str, ...]:
    targets = group.values.get("targets") or []
    if not isinstance(targets, list) or not all(isinstance(target, str) for target in targets):
        raise group.refuse("targets", "a list of names")
    for target in targets:
        try:
            re.compile(target[3:] if target.startswith("re:") else "")
        except re.error as error:
            raise CheckpointError(f"{KEY} has the broken pattern {target!r}: {error}") from None
    return tuple(targets)
