"""Read the settings of GPTQ, AWQ and auto-round checkpoints.

They list the bits and group sizes that a weight may have, and its tensors' shapes pick among those.
So the patterns that say which layers are quantised, and how, are never needed.
"""

import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from boostr.checkpoint.files import read_json
from boostr.checkpoint.source import Source
from boostr.models.reader import Reader
from boostr.quant.schemes import Scheme

CONFIG_FILES = "quantize_config.json", "quant_config.json"  # the first AutoGPTQ's and AutoAWQ's
# "gptq" stores each zero point minus one. "gptqmodel" subtracts those ones from a whole word at
# once, so a zero point of 0 borrows from its neighbour. The other two store them as they are.
Packing = Literal["gptq", "gptqmodel", "gptq_v2", "awq"]
_ROTATIONS = "rotation_config", "hadamard_config", "spinquant_config"
_GPTQMODEL_PACKS_3_BITS = 7, 3, 6  # the earliest version that is known to do so correctly


class Settings(NamedTuple):
    """These are fields of a `quantization_config.Group`."""

    scheme: Scheme
    is_symmetric: bool
    is_ordered: bool
    packing: Packing


def beside_config(source: Source, given: object) -> Any:
    """Complete config.json's `quantization_config` from the tool's own file, if there is one."""
    if given and not (isinstance(given, dict) and given.get("quant_method") in ("gptq", "awq")):
        return given
    for path in filter(None, map(source.find, CONFIG_FILES)):
        own = read_json(path)
        if "w_bit" in own:
            own |= {"quant_method": "awq", "bits": own["w_bit"]}
            own |= {"group_size": own.get("q_group_size")}
        if "bits" in own:
            return {"quant_method": "gptq", **own, **(given or {})}  # type: ignore[dict-item]
    return given


def weights_name(settings: object) -> str | None:
    """Return the stem that AutoGPTQ gave the weights' file, in place of "model"."""
    if not isinstance(settings, Mapping) or settings.get("quant_method") != "gptq":
        return None
    usual = f"gptq_model-{settings.get('bits')}bit-{settings.get('group_size')}g"
    return str(settings.get("model_file_base_name") or usual)


def read_schemes(keys: Reader) -> set[Settings]:
    """Return the usual settings, and those of each layer that overrides them."""
    for key in _ROTATIONS:
        keys.support(not keys.values.get(key), key, "models that rotate their activations")
    layers = [keys]
    for key in filter(keys.has, ("dynamic", "extra_config")):
        for name, changes in keys.inside(key).values.items():
            if isinstance(changes, dict) and not name.startswith("-:"):
                layers.append(Reader({**keys.values, **changes}, f"{keys.prefix}{key}.{name}."))
    return {_read_scheme(layer) for layer in layers if layer.get("bits", int, 4) < 16}


def _read_scheme(keys: Reader) -> Settings:
    bits, size = keys.get("bits", int, 4), keys.values.get("group_size", 128)
    is_int = keys.get("data_type", str, "int") in ("int", "int_sym", "int_asym")
    keys.support(is_int, "data_type", "other types than integers in this layout")
    packing = _read_packing(keys, bits)
    if packing == "awq":
        keys.support(bits == 4, "bits", "other widths than 4 in AWQ's packing")
    keys.support(bits in (2, 3, 4, 8), "bits", "other widths than 2, 3, 4 or 8")
    granularity = "row" if size == -1 else (1, keys.get("group_size", int, 128))
    is_symmetric = keys.get("sym", bool, True)
    if keys.values["quant_method"] == "awq":
        is_symmetric = not keys.get("zero_point", bool, True)
    is_ordered = keys.get("desc_act", bool, False) and not keys.get("static_groups", bool, False)
    return Settings(Scheme(f"uint{bits}", granularity), is_symmetric, is_ordered, packing)


def _read_packing(keys: Reader, bits: int) -> Packing:
    if keys.values["quant_method"] == "awq":
        for key in "version", "format", "checkpoint_format":
            keys.support(keys.get(key, str, "gemm").lower() == "gemm", key, "this layout of AWQ")
        keys.support(keys.values.get("backend") != "llm-awq", "backend", "this layout of AWQ")
        return "awq"
    if keys.values["quant_method"] != "gptq":
        key = "packing_format" if keys.has("packing_format") else "backend"
        name = keys.get(key, str, "auto")
        is_known = re.search(r"^auto(_round)?$|gptq|awq|exllama|triton", name)
        keys.support(is_known, key, "this layout of auto-round")
        is_first = name == "auto" or re.search("gptq(?!model)", name)
        return "awq" if "awq" in name else "gptq" if is_first else "gptq_v2"
    keys.support(not keys.values.get("is_marlin_format"), "is_marlin_format", "Marlin's layout")
    key = "checkpoint_format" if keys.has("checkpoint_format") else "format"
    layout = keys.get(key, str, "gptq")
    keys.support(layout in ("gptq", "gptq_v2"), key, "this layout of GPTQ")
    if layout == "gptq_v2":
        return "gptq_v2"
    tools = str(keys.inside("meta").values.get("quantizer")) if keys.has("meta") else ""
    if not (found := re.search(r"gptqmodel:(\d{1,9})\.(\d{1,9})\.(\d{1,9})", tools)):
        return "gptq"
    is_fixed = bits == 3 and tuple(map(int, found.groups())) >= _GPTQMODEL_PACKS_3_BITS
    return "gptq" if is_fixed else "gptqmodel"
