"""Read and write config.json's `quantization_config`.

boostr writes "fp8", "mxfp4" and "compressed-tensors". `gptq_config.py` reads the other methods.
Schemes for activations and for the cache are ignored, since boostr does not quantise those.
"""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

from boostr.checkpoint import gptq_config
from boostr.checkpoint.files import Pattern
from boostr.models.reader import Reader
from boostr.quant.schemes import MXFP4, OWN_FORMATS, Scheme
from boostr.quant.weights import QuantizedWeight

KEY = "quantization_config"
ONLY_FOR_BOOSTR = "only-for-boostr"  # a status that transformers refuses
MAX_GROUPS = 1024  # each weight is tried against each group
_Method = Literal[
    "compressed-tensors", "fp8", "mxfp4", "gptq", "awq", "auto-round", "intel/auto-round"
]
_Format = Literal[
    "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mxfp4-pack-quantized"
]
_FP8_BLOCK = 128, 128


@dataclass(frozen=True)
class Group:
    """A scheme, and the modules that it is for."""

    scheme: Scheme
    targets: frozenset[str] = frozenset()  # names of modules or of classes
    patterns: tuple[Pattern, ...] = ()
    is_symmetric: bool = True
    is_ordered: bool = False  # whether each weight must have a `g_idx`
    packing: gptq_config.Packing | None = None  # for GPTQ and AWQ

    def priority(self, module: str, is_embedding: bool) -> int:
        """Rank how it targets a module: by name, then by pattern, then by class."""
        by_class = ("Embedding" if is_embedding else "Linear") in self.targets
        by_pattern = any(pattern.matches(module) for pattern in self.patterns)
        return 3 if module in self.targets else 2 if by_pattern else int(by_class)


def integer_scheme(bits: int, granularity: str | tuple[int, int], *, symmetric: bool) -> Scheme:
    """Only 4 and 8 bits have symmetric formats. The others hold a zero point in any case."""
    return Scheme(f"int{bits}" if symmetric and bits in (4, 8) else f"uint{bits}", granularity)


def read_groups(config: Mapping[str, Any]) -> list[Group]:
    """Return the schemes that the tensors may have, and refuse any that boostr does not read."""
    # FP8 tensors with scales need no config.
    keys = Reader(config).inside(KEY) if config.get(KEY) else Reader({"quant_method": "fp8"})
    method = keys.values.get("quant_method")
    is_mlx = method is None and "bits" in keys.values
    named = "MLX's quantisation" if is_mlx else "this method of quantisation"
    keys.support(method in get_args(_Method), "quant_method", named)
    if method == "mxfp4":  # its tensors are known by their names
        return []
    if method == "fp8":
        block = _read_block(keys, "weight_block_size", _FP8_BLOCK)
        return [Group(Scheme("fp8", granularity)) for granularity in ("tensor", "row", block)]
    if method != "compressed-tensors":
        schemes = gptq_config.read_schemes(keys)
        keys.require(len(schemes) <= MAX_GROUPS, "dynamic", f"at most {MAX_GROUPS} schemes")
        return [Group(**settings._asdict()) for settings in schemes]
    keys.get("format", Literal[_Format, "mixed-precision"])
    rotates = keys.values.get("transform_config")
    keys.support(not rotates, "transform_config", "models that rotate their activations")
    if keys.values.get("sparsity_config"):
        keys.inside("sparsity_config").get("format", Literal["dense"], "dense")
    groups = keys.inside("config_groups")
    keys.require(len(groups.values) <= MAX_GROUPS, "config_groups", f"at most {MAX_GROUPS} groups")
    return [_read_group(groups.inside(name)) for name in groups.values]


def _read_group(group: Reader) -> Group:
    group.get("format", _Format, "pack-quantized")
    keys = group.inside("weights")
    is_float = keys.get("type", Literal["int", "float"], "int") == "float"
    bits, size = keys.get("num_bits", int, 8), keys.values.get("group_size")
    is_mxfp4, is_symmetric = is_float and (bits, size) == (4, 32), keys.get("symmetric", bool, True)
    known = bits == 8 or is_mxfp4 if is_float else bits in (2, 3, 4, 8)
    keys.require(known, "num_bits", "2, 3, 4 or 8 for integers, and 8 for floats other than MXFP4")
    keys.require(is_symmetric or not is_float, "symmetric", "true for floats")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    strategy = keys.get("strategy", Literal["tensor", "channel", "group", "block"], implied)
    granularity: str | tuple[int, int] = "tensor" if strategy == "tensor" else "row"
    if strategy == "group":
        granularity = 1, keys.get("group_size", int)
    elif strategy == "block":
        keys.require(is_float, "strategy", "'tensor', 'channel' or 'group' for integers")
        granularity = _read_block(keys, "block_structure", None)
    targets = group.values.get("targets") or []
    are_names = isinstance(targets, list) and all(isinstance(name, str) for name in targets)
    group.require(are_names, "targets", "a list of names")
    patterns = (Pattern(t[3:], f"config.json's {KEY}") for t in targets if t.startswith("re:"))
    if is_float:
        scheme = MXFP4 if is_mxfp4 else Scheme("fp8", granularity)
    else:
        scheme = integer_scheme(bits, granularity, symmetric=is_symmetric)
    is_ordered = keys.values.get("actorder") in (True, "group", "dynamic")
    keys.require(not (is_ordered and is_float), "actorder", "'weight' or null for floats")
    return Group(scheme, frozenset(targets), tuple(patterns), is_symmetric, is_ordered)


def _read_block(keys: Reader, key: str, default: tuple[int, int] | None) -> tuple[int, int]:
    value: Any = keys.values.get(key) or default
    if isinstance(value, str) and re.fullmatch(r"\d{1,9}x\d{1,9}", value):
        value = [int(size) for size in value.split("x")]
    height, width = Reader({key: value}, keys.prefix).get(key, tuple[int, int])
    return height, width


@dataclass(frozen=True)
class Layout:
    """How a model's quantised weights are saved."""

    config: dict[str, Any] | None = None  # the value of `quantization_config`
    as_floats: Collection[str] = ()
    unpacked: Collection[str] = ()  # saved with a byte for each code
    fp8_block: tuple[int, int] | None = None  # if the method is "fp8"


@dataclass(frozen=True)
class Modules:
    """A model's projections and tables, by their names in the checkpoint."""

    weights: Mapping[str, object]  # floats or quantised
    embeddings: Collection[str]
    head: str
    experts: Collection[str]
    transposed: Collection[str]  # stored as [inputs, outputs], which no quantised format allows
    unread: Collection[str]  # float ones in the parts that boostr does not run
    joins_floats: bool  # whether transformers joins other tensors on loading, as it does experts

    @property
    def quantized(self) -> dict[str, QuantizedWeight]:
        return {name: w for name, w in self.weights.items() if isinstance(w, QuantizedWeight)}

    def other_than(self, kept: Collection[str]) -> list[str]:
        return [name for name in (*self.weights, *self.unread) if name not in kept]


def choose_layout(modules: Modules, *, must_dequantize: bool, compact: bool) -> Layout:
    """Choose a layout that transformers reads correctly, saving as floats what it cannot read.

    MXFP4 and FP8 in blocks keep the layouts that they are published in, each of which has a single
    scheme. With `compact`, nothing is saved as floats, and the config makes transformers refuse if
    need be.
    """
    schemes = {name: weight.scheme for name, weight in modules.quantized.items()}
    if MXFP4 in schemes.values():
        layout = _mxfp4_layout(modules)
    else:
        layout = _general_layout(modules, must_dequantize)
    if compact and layout.as_floats:
        config = _config({k: s for k, s in schemes.items() if _has_group(s)}, modules, ())
        # Without any group, transformers would ignore the status and make up the missing weights.
        config["config_groups"] = config["config_groups"] or {"none": _decoy("no_module")}
        return Layout(config | {"quantization_status": ONLY_FOR_BOOSTR})
    return layout


def _mxfp4_layout(modules: Modules) -> Layout:
    """transformers reads MXFP4 only as the format of all gpt-oss's experts, and of nothing else."""
    weights = modules.quantized
    held = {name for name, w in weights.items() if w.scheme == MXFP4 and w.order is None}
    if held != {*modules.experts} or not held or not held <= {*modules.transposed}:
        return Layout(None, weights.keys())
    others = modules.other_than(modules.experts)
    config = {"quant_method": "mxfp4", "modules_to_not_convert": others}
    return Layout(config, weights.keys() - modules.experts)


def _general_layout(modules: Modules, must_dequantize: bool) -> Layout:
    """Keep what transformers can read in compressed-tensors, or in "fp8" if the scales are blocks.

    transformers has two ways to open compressed-tensors. The standard way follows each layer's
    scheme, but fails on a packed embedding and on most packed Mamba2 layers. The other dequantises
    while loading, and applies one scheme to every layer. Neither reads a width that the group size
    does not divide, a layer's experts in one tensor, or the zero points of experts.
    """
    weights, experts, tables = (
        modules.quantized,
        modules.experts,
        {*modules.embeddings, modules.head},
    )
    kept = {name: weight.scheme for name, weight in weights.items() if _is_readable(weight)}
    kept = {name: scheme for name, scheme in kept.items() if name not in modules.transposed}
    only_symmetric = {*tables, *experts}
    kept = {name: s for name, s in kept.items() if name not in only_symmetric or _is_symmetric(s)}
    counts = Counter(scheme for name, scheme in kept.items() if name not in tables)
    usual = counts.most_common(1)[0][0] if counts else None
    # transformers reads all experts with one scheme, which for FP8 cannot have groups.
    block = usual.granularity if usual and usual.format == "fp8" else "row"
    has_groups = not isinstance(block, str) and block[0] == 1
    if float_experts := any(has_groups or kept.get(name, False) != usual for name in experts):
        kept = {name: scheme for name, scheme in kept.items() if name not in experts}
    if not isinstance(block, str) and not has_groups:
        kept = {name: s for name, s in kept.items() if s == usual and name not in tables}
        return Layout(
            _fp8_config(block, modules.other_than(kept)), weights.keys() - kept, (), block
        )
    is_mixed = len(set(kept.values())) > 1
    if dequantize := must_dequantize or (not is_mixed and not kept.keys().isdisjoint(tables)):
        kept = {name: scheme for name, scheme in kept.items() if usual in (None, scheme)}
    else:
        kept = {name: s for name, s in kept.items() if name not in tables or s.bits == 8}
    as_floats = weights.keys() - kept.keys()
    if not kept:
        return Layout(None, as_floats)
    unpacked = set() if dequantize else kept.keys() & tables
    config = _config(kept, modules, unpacked)
    if float_experts or (modules.joins_floats and not experts):
        # transformers takes the experts' scheme from a group whose pattern mentions them. It drops
        # float experts under an integer scheme but keeps them under FP8.
        config["config_groups"]["float_experts"] = _decoy("experts_are_floats")
    return Layout(config | ({"dequantize": True} if dequantize else {}), as_floats, unpacked)


def _decoy(name: str) -> dict[str, Any]:
    """Return an FP8 group whose pattern matches no module."""
    return _group(Scheme("fp8", "row"), True, [f"re:^{name}$"])


def _is_symmetric(scheme: Scheme) -> bool:
    return scheme.format in OWN_FORMATS


def _has_group(scheme: Scheme) -> bool:
    """Return whether the config describes this scheme. The others are known by their tensors."""
    return _is_symmetric(scheme) or scheme.format.startswith("uint")


def _is_readable(weight: QuantizedWeight) -> bool:
    """Return whether compressed-tensors can hold it: a matrix of whole groups, in order."""
    if weight.order is not None or not _has_group(weight.scheme):
        return False
    block = (1, 1) if isinstance(weight.scheme.granularity, str) else weight.scheme.granularity
    return len(weight.shape) == 2 and weight.shape[0] % block[0] == weight.shape[1] % block[1] == 0


def _fp8_config(block: tuple[int, int], floats: list[str]) -> dict[str, Any]:
    modules = (re.sub(r"(?<=\.experts)\..*", "", name) for name in floats)  # one in transformers
    return {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": list(block),
        "modules_to_not_convert": list(dict.fromkeys(modules)),
    }


def _config(
    schemes: Mapping[str, Scheme], modules: Modules, unpacked: Collection[str]
) -> dict[str, Any]:
    """Return compressed-tensors' config for some modules' `schemes`. The others are floats."""
    kinds = {name: (scheme, name not in unpacked) for name, scheme in schemes.items()}
    embeddings = modules.embeddings
    usual = Counter(kind for name, kind in kinds.items() if name not in embeddings).most_common(1)
    targets = {kind: ["Linear"] for kind, _ in usual}
    for name, kind in kinds.items():
        if name in embeddings:  # transformers may know it by another name
            targets.setdefault(kind, []).extend((name, "Embedding"))
        elif kind != usual[0][0]:
            targets.setdefault(kind, []).append(name)
    groups = [_group(*kind, list(dict.fromkeys(names))) for kind, names in targets.items()]
    formats = {group["format"] for group in groups}
    untargeted = () if any(name in schemes for name in embeddings) else embeddings
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": modules.other_than({*schemes, *untargeted}),
    }


def _group(scheme: Scheme, is_packed: bool, targets: list[str]) -> dict[str, Any]:
    kind = "float" if scheme.format == "fp8" else "int"
    symmetric = _is_symmetric(scheme)
    weights = {"num_bits": scheme.bits, "type": kind, "symmetric": symmetric, "dynamic": False}
    match scheme.granularity:
        case "tensor" | "row" as whole:
            weights["strategy"] = "tensor" if whole == "tensor" else "channel"
        case (1, size):
            weights |= {"strategy": "group", "group_size": size}
        case block:
            weights |= {"strategy": "block", "block_structure": list(block)}
    prefix = "pack" if kind == "int" and is_packed else kind
    return {"targets": targets, "weights": weights, "format": f"{prefix}-quantized"}
