"""RoPE settings, to and from an architecture's metadata and the tensor of divisors.

llama.cpp divides each frequency by its divisor, scales it by the type, and multiplies queries and
keys by `attn_factor`, on top of the factor that yarn implies.
"""

import math
import warnings
from typing import Any

import torch
from torch import Tensor

from boostr.checkpoint.gguf.header import Metadata
from boostr.checkpoint.gguf.layout import ROPE_DIVISORS
from boostr.errors import CheckpointError
from boostr.models.layers import RopeConfig
from boostr.models.layers.rope import divisors_of
from boostr.models.reader import Reader

_TYPE, _FACTOR, _GAIN = "rope.scaling.type", "rope.scaling.factor", "rope.scaling.attn_factor"
_ORIGINAL, _YARN = "rope.scaling.original_context_length", "rope.scaling.yarn_"
KEYS = (
    *("rope.freq_base", "rope.scale_linear", "rope.scaling.finetuned"),
    *(_TYPE, _FACTOR, _GAIN, _ORIGINAL),
    *(f"{_YARN}{key}" for key in ("beta_fast", "beta_slow", "attn_factor")),
)
_LLAMA3: dict[str, Any] = {
    "rope_type": "llama3",
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def read_rope(keys: Reader, head_dim: int, context: int, divisors: Tensor | None) -> dict[str, Any]:
    """As the `rope_parameters` of a config.json."""
    kind = keys.choice(_TYPE, "linear", ("none", "linear", "yarn"))
    stated = keys.number(_FACTOR, keys.number("rope.scale_linear", 0.0))
    factor = 1.0 if kind == "none" else stated or 1.0
    gain, theta = keys.number(_GAIN, 1.0), keys.number("rope.freq_base", 1e4, positive=True)
    if kind == "yarn":
        if divisors is not None:
            raise keys.refuse(_TYPE, f"other than yarn in a file that has {ROPE_DIVISORS}")
        return {"rope_theta": theta, **_read_yarn(keys, factor, gain, context)}
    if divisors is None and gain == 1:
        scaling = {"rope_type": "linear", "factor": factor} if factor != 1 else {}
        return {"rope_theta": theta, "rope_type": "default", **scaling}
    divisors = torch.ones(head_dim // 2, device="cpu") if divisors is None else divisors.float()
    if divisors.shape != (head_dim // 2,) or not (divisors.isfinite() & (divisors > 0)).all():
        raise CheckpointError(f"{ROPE_DIVISORS} must hold {head_dim // 2} numbers above 0")
    divisors = divisors * factor
    llama3 = {**_LLAMA3, "rope_theta": theta, "factor": float(f"{divisors.max():.6g}")}
    if gain == 1 and divisors.allclose(divisors_of(RopeConfig(head_dim=head_dim, **llama3))):
        return llama3
    # Any other divisors are those of a longrope that has the same ones at every length.
    return {
        "rope_type": "longrope",
        "rope_theta": theta,
        "factor": 1.0,
        "attention_factor": gain,
        "original_max_position_embeddings": context,
        **dict.fromkeys(("short_factor", "long_factor"), divisors.tolist()),
    }


def _read_yarn(keys: Reader, factor: float, gain: float, context: int) -> dict[str, Any]:
    implied = _yarn_gain(factor)
    # Converters fill it from either of two config keys, of which transformers reads only one.
    noted = keys.number(key := f"{_YARN}attn_factor", implied * gain)
    if not math.isclose(noted, implied * gain, rel_tol=1e-4):
        warnings.warn(f"{keys.prefix}{key} is not applied, here or in llama.cpp", stacklevel=2)
    betas = (key for key in ("beta_fast", "beta_slow") if keys.has(_YARN + key))
    return {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": keys.size(_ORIGINAL, 0, least=0) or context,
        **({"attention_factor": implied * gain} if gain != 1 else {}),
        **{key: keys.number(_YARN + key, positive=True) for key in betas},
    }


def written_rope(rope: RopeConfig, architecture: str) -> tuple[Metadata, Tensor | None]:
    """And the divisors. Raises CheckpointError if llama.cpp would turn by other angles."""
    kind, gain = rope.rope_type, rope.attention_factor
    metadata: Metadata = {"rope.freq_base": rope.rope_theta, "rope.dimension_count": rope.head_dim}
    divisors = None
    if kind == "linear":
        metadata |= {_TYPE: kind, _FACTOR: rope.factor}
    elif kind == "yarn" and (rope.beta_fast, rope.beta_slow, rope.truncate) == (32, 1, True):
        metadata |= {_TYPE: kind, _FACTOR: rope.factor}
        metadata[_ORIGINAL] = rope.original_max_position_embeddings
        gain /= _yarn_gain(rope.factor)
    elif kind == "dynamic" or rope.short_factor != rope.long_factor:
        raise CheckpointError(
            f"its rope_type is {kind}, and llama.cpp's angles do not follow a sequence's length"
        )
    elif kind != "default":
        if architecture != "llama":
            what = "yarn with its own beta_fast, beta_slow or truncate" if kind == "yarn" else kind
            raise CheckpointError(
                f"its rope_type is {what}, which llama.cpp's {architecture} lacks"
            )
        divisors = divisors_of(rope)
    return metadata | ({} if math.isclose(gain, 1) else {_GAIN: gain}), divisors


def _yarn_gain(factor: float) -> float:
    return 1 + 0.1 * math.log(max(factor, 1.0))
