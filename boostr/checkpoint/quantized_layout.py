"""How to store a model's quantised weights so that transformers reads them rightly.

transformers has two ways to open a compressed-tensors checkpoint. The standard one follows a scheme
for each layer, but fails on a packed embedding and on most packed Mamba2 layers. The other
dequantises while loading, and applies one scheme to all. Neither reads a width that its groups do
not divide, nor a layer's experts in one tensor.

What the chosen way cannot read is stored as floats.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from boostr.checkpoint import quantization_config
from boostr.quant.schemes import Scheme
from boostr.quant.weights import QuantizedWeight

Weights = Mapping[str, QuantizedWeight | None]  # by the module's name on disk; None for floats


@dataclass(frozen=True)
class Layout:
    config: dict[str, Any] | None = None  # the value of `quantization_config`
    widened: Collection[str] = field(default_factory=set)
    unpacked: Collection[str] = field(default_factory=set)  # stored as a byte for each code


def plan(
    linears: Weights,
    tables: Weights,
    experts: Collection[str],
    *,
    must_dequantize: bool,
    compact: bool,
) -> Layout:
    """`tables` are the embedding and then the head, which is also among the `linears`.

    If `compact`, no weight is widened. If one would have been, transformers refuses the file.
    """
    every = {**linears, **tables}
    coded = {name: weight for name, weight in every.items() if weight is not None}
    kept = {name: weight.scheme for name, weight in coded.items() if _has_whole_groups(weight)}
    counts = Counter(scheme for name, scheme in kept.items() if name not in tables)
    usual = counts.most_common(1)[0][0] if counts else None
    # The experts of all layers are read in one way, which for FP8 knows nothing of blocks.
    is_blocked = (
        usual is not None and usual.format == "fp8" and not isinstance(usual.granularity, str)
    )
    if float_experts := any(is_blocked or kept.get(name, False) != usual for name in experts):
        kept = {name: scheme for name, scheme in kept.items() if name not in experts}
    is_mixed = len(set(kept.values())) > 1
    dequantizes = must_dequantize or (not is_mixed and not kept.keys().isdisjoint(tables))
    if dequantizes:
        kept = {name: scheme for name, scheme in kept.items() if usual in (None, scheme)}
    else:
        kept = {name: s for name, s in kept.items() if name not in tables or s.bits == 8}
    widened = coded.keys() - kept.keys()
    if compact and widened:
        schemes = {name: weight.scheme for name, weight in coded.items()}
        config = quantization_config.config_values(schemes, every, tables, dequantize=False)
        return Layout(config | {"quantization_status": quantization_config.ONLY_BOOSTR})
    if not kept:
        return Layout(None, widened)
    unpacked = set() if dequantizes else kept.keys() & tables.keys()
    config = quantization_config.config_values(
        kept, every, tables, dequantize=dequantizes, unpacked=unpacked
    )
    if float_experts:
        config["config_groups"]["float_experts"] = quantization_config.FLOAT_EXPERTS
    return Layout(config, widened, unpacked)


def _has_whole_groups(weight: QuantizedWeight) -> bool:
    scheme: Scheme = weight.scheme
    if len(weight.shape) != 2 or isinstance(scheme.granularity, str):
        return len(weight.shape) == 2
    return not any(size % part for size, part in zip(weight.shape, scheme.granularity, strict=True))
