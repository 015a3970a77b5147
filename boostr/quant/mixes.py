"""The mixes of GGUF types that llama.cpp names, such as Q4_K_M: which type each weight gets."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from boostr.models.parallel import group_of, shares
from boostr.models.registry import find_family
from boostr.models.wrappers import plain_path
from boostr.ops.formats import FORMATS


class _Place(NamedTuple):
    """What the rules know about a weight and its model."""

    number: int  # among the `total` weights with its role
    total: int
    experts: int
    sharing: int  # query heads for each head of values


def _spread(place: _Place) -> bool:
    """Select half of the layers: the first and last eighths, and every third one between them."""
    number, first = place.number, place.total // 8
    return not first <= number < 7 * place.total // 8 or (number - first) % 3 == 2


def _shared(place: _Place) -> bool:
    return place.sharing >= 4


def _eight_experts(place: _Place) -> bool:
    return place.experts == 8


class _Rule(NamedTuple):
    roles: str  # separated by spaces
    type: str
    applies: Callable[[_Place], bool] = lambda place: True


_COMMON, _OUT = _Rule("key value", "Q8_0", _eight_experts), _Rule("out", "Q5_K", _eight_experts)

# The usual type, and then the exceptions, of which the first that applies wins.
MIXES: dict[str, tuple[str, list[_Rule]]] = {
    "Q2_K": ("Q2_K", [_OUT, _Rule("value", "Q4_K", _shared), _Rule("value out down", "Q3_K")]),
    "Q3_K_S": ("Q3_K", [_OUT]),
    "Q3_K_M": (
        "Q3_K",
        [
            _OUT,
            _Rule("value", "Q5_K", lambda place: place.number < 2),
            _Rule("down", "Q5_K", lambda place: place.number < place.total // 16),
            _Rule("value out down", "Q4_K"),
        ],
    ),
    "Q3_K_L": ("Q3_K", [_Rule("out", "Q3_K", _eight_experts), _Rule("value out down", "Q5_K")]),
    "Q4_K_S": (
        "Q4_K",
        [
            _OUT,
            _Rule("value", "Q5_K", lambda place: place.number < 4),
            _Rule("down", "Q5_K", lambda place: place.number < place.total // 8),
        ],
    ),
    "Q4_K_M": ("Q4_K", [_OUT, _Rule("value down", "Q6_K", _spread)]),
    "Q5_K_S": ("Q5_K", []),
    "Q5_K_M": ("Q5_K", [_Rule("value down", "Q6_K", _spread)]),
    **{name: (name, []) for name in ("Q6_K", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0")},
    **{name: (name, [_OUT, _Rule("value", "Q5_K", _shared)]) for name in ("IQ4_NL", "IQ4_XS")},
}
ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}

# For rows that do not divide into blocks of 256. These types have blocks of 32.
_FALLBACKS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
_FALLBACKS["IQ4_XS"] = "IQ4_NL"
_SAME_SIZE = {"Q4_K": "IQ4_NL", "Q5_K": "Q5_0"}
_FORMAT_NAMES = {"Q4_0": "int4", "Q8_0": "int8"}

_ROLES = {  # by the end of a layer's path. A weight that also holds queries and keys is a "value".
    "float": r"wpe|per_layer_model_projection|kv_b_proj",  # GGUF transposes half of the last
    "embedding": r"embed_tokens(_per_layer)?",
    "head": r"lm_head",
    "key": r"k_proj",
    "value": r"v_proj|qkv_proj|c_attn|in_proj_qkvz?",
    "out": r"(self_attn|mixer|attn)\.(o_proj|c_proj)|self_attn\.out_proj",
    "down": r"down_proj|w2|output_linear|mlp\.c_proj",
}


def formats_of(mix: str, model: Any, layers: Mapping[str, Any]) -> dict[str, str]:
    """Return the format of each of these layers, by path, leaving out those that stay in float."""
    usual, rules = MIXES[mix]
    weights = {path: layer.weight for path, layer in layers.items()}
    roles = {path: _role(plain_path(model, path).removesuffix(".base_layer")) for path in layers}
    plain = {path.removesuffix(".base_layer"): weight for path, weight in weights.items()}
    is_tied = plain.get("lm_head") is plain.get("embed_tokens")
    experts = max((w.shape[0] for w in weights.values() if len(w.shape) == 3), default=0)
    sharing, cuts = _sharing(model), shares(model)

    def type_of(path: str, role: str | None) -> str:
        if role == "head" or (role == "embedding" and is_tied):
            return "Q8_0" if usual == "Q8_0" else "Q6_K"
        alike = [other for other in roles if roles[other] == role]
        number, total = alike.index(path), len(alike)
        if role == "down":  # a block with experts may have several
            number, total = int(path.split(".")[1]) if experts else number, len(model.layers)
        place = _Place(number, total, experts, sharing)
        own = (rule for rule in (_COMMON, *rules) if role in rule.roles.split())
        return next((rule.type for rule in own if rule.applies(place)), usual)

    formats = {}
    for path, role in roles.items():
        kind, width = type_of(path, role), cuts.get(f"{path}.weight", weights[path]).shape[-1]
        if width % 256:
            kind = _FALLBACKS.get(kind, kind)
        elif _has_reordered_columns(model, path):
            kind = (_FALLBACKS | _SAME_SIZE).get(kind, kind)
        name = _FORMAT_NAMES.get(kind, kind)
        if role != "float" and width % FORMATS[name].size == 0:
            formats[path] = name
    return formats


def _sharing(model: Any) -> int:
    if group_of(model) is not None:  # a rank's heads may be in another ratio
        with torch.device("meta"):
            model = find_family(model.config.model_type).build(model.config)
    attention = (layer for layer in model.layers[0].modules() if hasattr(layer, "kv_heads"))
    return next((layer.heads // layer.kv_heads for layer in attention), 0)


def mix_of(model: Any, layers: Mapping[str, Any]) -> str | None:
    """Return the name of the mix that gives these quantised layers their formats, if any does."""
    held = {path: layer.weight.scheme.format for path, layer in layers.items()}
    return next((mix for mix in MIXES if held and formats_of(mix, model, layers) == held), None)


def _has_reordered_columns(model: Any, path: str) -> bool:
    """GGUF reorders the value heads of Qwen3.5's DeltaNet, which would break up a long block."""
    parent, _, name = path.rpartition(".")
    mixer = model.get_submodule(parent)
    is_output = name == "out_proj" and hasattr(mixer, "in_proj_qkv")
    return is_output and mixer.value_heads > mixer.key_heads


def _role(path: str) -> str | None:
    return next((role for role, end in _ROLES.items() if re.search(rf"\b({end})$", path)), None)
