"""RoPE's settings in GGUF metadata.

llama.cpp divides each frequency by its entry in a tensor of divisors, applies the scaling type, and
multiplies queries and keys by `attn_factor` as well as by the factor that yarn implies.
"""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from boostr.errors import CheckpointError
from boostr.models.config import LIMITS
from boostr.models.gguf.settings import File, Setting, Values, needs
from boostr.models.layers.rope import RopeConfig, divisors_of
from boostr.models.reader import Count, Positive

DIVISORS, SLIDING_THETA = "rope_freqs.weight", "rope.freq_base_swa"
FINETUNED = "rope.scaling.finetuned"
_THETA, _WIDTH = "rope.freq_base", "rope.dimension_count"
_TYPE, _FACTOR, _GAIN = "rope.scaling.type", "rope.scaling.factor", "rope.scaling.attn_factor"
ORIGINAL, _YARN = "rope.scaling.original_context_length", "rope.scaling.yarn_"
_LENGTHS = {f"{length}_factor": f"rope_factors_{length}.weight" for length in ("long", "short")}
_STILL = 1e30  # the divisor of a frequency that does not turn
_LLAMA3: Values = {
    "rope_type": "llama3",
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def rope(**options: Any) -> Setting:
    """The setting for `rope_parameters`. The options are the fields of `_Rope`."""
    rules = _Rope(**options)
    return Setting(rules.read, rules.write)


def two_ropes(
    both: Callable[[Any], tuple[RopeConfig, RopeConfig]], **options: Any
) -> tuple[Setting, ...]:
    """The settings for one RoPE in full attention, and an unscaled one in sliding windows."""
    rules = _Rope(of=lambda config: both(config)[0], **options)

    def read(file: File, values: Values) -> Values:
        file.implied[_GAIN] = 1.0
        full = rules.read(file, values)["rope_parameters"]
        theta = file.get(SLIDING_THETA, Positive, rules.sliding_theta or full["rope_theta"])
        sliding = {"rope_type": "default", "rope_theta": theta}
        return {"rope_parameters": {"full_attention": full, "sliding_attention": sliding}}

    def write(config: Any) -> Values:
        if (written := rules.write(config)).get(_GAIN):
            raise CheckpointError("it would apply the attention_factor in sliding windows too")
        return written | {SLIDING_THETA: both(config)[1].rope_theta}

    is_plain = needs(lambda c: both(c)[1].rope_type == "default", "unscaled RoPE in windows")
    return is_plain, Setting(read, write)


@dataclass(frozen=True)
class _Rope:
    of: Callable[[Any], RopeConfig] = lambda config: config.rope_parameters
    head_dim: str = "head_dim"  # the field for a head's width
    partial: bool = False  # whether part of each head may stay as it is
    divisors: Literal["never", "optional", "always"] = "never"  # whether llama.cpp reads them
    longrope: bool = False  # whether it reads longrope's two sets of factors instead
    truncate: bool = True  # what yarn's `truncate` is in a file that does not say
    log_unit: float = 0.0  # if `yarn_log_multiplier` is read, its ratio to `mscale_all_dim`
    mscale: Callable[[float], float] = lambda all_dim: 1.0  # what llama.cpp then assumes
    sliding_theta: float | None = None  # the default in windows, unless it is the other one

    def read(self, file: File, values: Values) -> Values:
        head, most = values[self.head_dim], LIMITS["head_dim"]
        file.require(head <= most, "attention.key_length", f"at most {most:,}")
        width = file.get(_WIDTH, int, head)
        fits = width == head or (self.partial and width < head)
        file.require(fits, _WIDTH, f"{'at most ' * self.partial}{head}")
        file.used.add(FINETUNED)
        found = {"rope_theta": file.get(_THETA, Positive, 1e4)}
        original = file.get(ORIGINAL, Count, 0) or values["max_position_embeddings"]
        if file.has(ORIGINAL):
            found["original_max_position_embeddings"] = original
        if self.partial:
            found["partial_rotary_factor"] = _share(width, head)
        return {"rope_parameters": found | self._read_scaling(file, found, width, original)}

    def _read_scaling(self, file: File, found: Values, width: int, original: int) -> Values:
        kind = file.get(_TYPE, Literal["none", "linear", "yarn"], "linear")
        stated = file.get(_FACTOR, float, file.get("rope.scale_linear", float, 0.0))
        factor = 1.0 if kind == "none" else stated or 1.0
        gain = 1.0 if _GAIN in file.implied else file.get(_GAIN, float, 1.0)
        divisors = None if self.divisors == "never" else _read_divisors(file, DIVISORS, width)
        trained = {"original_max_position_embeddings": original}
        longrope = {"rope_type": "longrope", "attention_factor": gain, **trained}
        if self.longrope and file.has_tensor(_LENGTHS["long_factor"]):
            file.require(factor == 1, _FACTOR, "1 beside longrope's factors")
            both = {field: _read_divisors(file, name, width) for field, name in _LENGTHS.items()}
            return longrope | {field: t.tolist() for field, t in both.items() if t is not None}
        if kind == "yarn":
            file.require(divisors is None, _TYPE, f"other than yarn beside {DIVISORS}")
            return trained | self._read_yarn(file, factor, gain)
        if divisors is None and gain == 1:
            scaling = {"rope_type": "linear", "factor": factor} if factor != 1 else {}
            return {"rope_type": "default", **scaling}
        divisors = torch.ones(width // 2, device="cpu") if divisors is None else divisors
        turning = int((divisors < _STILL / 2).sum())
        is_proportional = turning < len(divisors) and (divisors[:turning] == 1).all()
        if gain == 1 and is_proportional and not self.partial:
            share = _share(2 * turning, width)
            return {"rope_type": "proportional", "factor": factor, "partial_rotary_factor": share}
        divisors = divisors * factor
        llama3 = {**_LLAMA3, "rope_theta": found["rope_theta"]}
        llama3["factor"] = float(f"{divisors.max():.6g}")
        if gain == 1 and divisors.allclose(divisors_of(RopeConfig(head_dim=width, **llama3))):
            return llama3
        # Any other divisors can be expressed as longrope, with equal short and long factors.
        return longrope | {"factor": 1.0} | dict.fromkeys(_LENGTHS, divisors.tolist())

    def _read_yarn(self, file: File, factor: float, gain: float) -> Values:
        found: Values = {"rope_type": "yarn", "factor": factor}
        multiplier = file.get(f"{_YARN}log_multiplier", float, 0.0) if self.log_unit else 0
        if all_dim := multiplier and round(multiplier / self.log_unit, 6):
            found |= {"mscale": self.mscale(all_dim), "mscale_all_dim": all_dim}
        applied = gain * self._yarn_gain(factor, all_dim)
        # Converters fill it from either of two config keys, of which transformers reads only one.
        noted = file.get(key := f"{_YARN}attn_factor", float, applied)
        if not math.isclose(noted, applied, rel_tol=1e-4):
            warnings.warn(f"{file.prefix}{key} is not applied, here or in llama.cpp", stacklevel=2)
        betas = (key for key in ("beta_fast", "beta_slow") if file.has(_YARN + key))
        found |= {key: file.get(_YARN + key, Positive) for key in betas}
        found |= {} if file.get(f"{_YARN}truncate", bool, self.truncate) else {"truncate": False}
        return found | ({"attention_factor": applied} if gain != 1 else {})

    def write(self, config: Any) -> Values:
        rope = self.of(config)
        kind, gain = rope.rope_type, rope.attention_factor
        written: Values = {_THETA: rope.rope_theta, _WIDTH: rope.head_dim}
        has_usual_ramp = (rope.beta_fast, rope.beta_slow) == (32, 1)
        has_usual_ramp &= rope.truncate or not self.truncate
        if kind == "longrope" and self.longrope:
            written[ORIGINAL] = rope.original_max_position_embeddings
            for field, name in _LENGTHS.items():
                written[name] = torch.tensor(getattr(rope, field), device="cpu")
        elif kind == "dynamic" or rope.short_factor != rope.long_factor:
            raise CheckpointError(f"its rope_type is {kind}, which changes with the length")
        elif self.divisors == "always":
            written[DIVISORS] = divisors_of(rope).clamp(max=_STILL)
        elif kind == "linear":
            written |= {_TYPE: kind, _FACTOR: rope.factor}
        elif kind == "yarn" and has_usual_ramp:
            all_dim = float((self.log_unit and rope.source.get("mscale_all_dim")) or 0)
            written |= {_TYPE: kind, _FACTOR: rope.factor}
            written[ORIGINAL] = rope.original_max_position_embeddings
            written[f"{_YARN}log_multiplier"] = self.log_unit * all_dim or None
            written[f"{_YARN}truncate"] = None if rope.truncate == self.truncate else rope.truncate
            gain /= self._yarn_gain(rope.factor, all_dim)
        elif kind != "default" and self.divisors == "never":
            what = "yarn with its own beta_fast, beta_slow or truncate" if kind == "yarn" else kind
            raise CheckpointError(f"its rope_type is {what}")
        elif kind != "default":
            written[DIVISORS] = divisors_of(rope).clamp(max=_STILL)
        return written | {_GAIN: None if math.isclose(gain, 1, rel_tol=1e-4) else gain}

    def _yarn_gain(self, factor: float, all_dim: float) -> float:
        growth = 0.1 * math.log(max(factor, 1.0))
        return (1 + growth * (self.mscale(all_dim) if all_dim else 1)) / (1 + growth * all_dim)


def _share(part: int, whole: int) -> float:
    """Return part / whole, so that multiplying it by `whole` and rounding down gives `part`."""
    share = part / whole
    return share if int(share * whole) == part else math.nextafter(share, 1)


def _read_divisors(file: File, name: str, width: int) -> Tensor | None:
    if (divisors := file.tensor(name)) is None:
        return None
    if divisors.shape != (width // 2,) or not (divisors.isfinite() & (divisors > 0)).all():
        raise CheckpointError(f"{name} must hold {width // 2} numbers above 0")
    return divisors.float()
