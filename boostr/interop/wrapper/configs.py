"""Converts a decoder's settings to transformers' config objects, and back."""

import copy
import json
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import CONFIG_MAPPING, GenerationConfig, PreTrainedConfig

from boostr.models import Config, Decoder

_NOT_SETTINGS = "_name_or_path", "transformers_version", "dtype", "torch_dtype"


def model_config(decoder: Decoder) -> PreTrainedConfig:
    """Return a config of the family's class in transformers, or a generic one if none fits."""
    # JSON turns tuples into the lists that transformers requires.
    values = json.loads(json.dumps(decoder.config.to_dict()), object_hook=_decode_float)
    for key in (*_NOT_SETTINGS, "auto_map"):
        values.pop(key, None)
    try:
        config = CONFIG_MAPPING[decoder.config.model_type].from_dict(copy.deepcopy(values))
    except (KeyError, TypeError, ValueError, StrictDataclassError):
        config = PreTrainedConfig()
        vars(config).update({"use_cache": True, **values})
    config.dtype = decoder.dtype
    config.name_or_path = decoder.metadata.origin.name if decoder.metadata.origin else ""
    # TRL computes the logits itself, and looks for their scale and cap in the config.
    if decoder.logit_scale != 1 or hasattr(config, "logit_scale"):
        config.logit_scale = decoder.logit_scale
    if decoder.logit_cap is not None or hasattr(config, "final_logit_softcapping"):
        config.final_logit_softcapping = decoder.logit_cap
    return config


def _decode_float(value: dict[str, Any]) -> Any:
    """Decode the object that transformers writes for an infinite number."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def settings(config: PreTrainedConfig) -> dict[str, Any]:
    return {key: value for key, value in config.to_dict().items() if key not in _NOT_SETTINGS}


def edited(ours: Config, theirs: PreTrainedConfig, before: dict[str, Any]) -> Config:
    """Apply the changes made to `theirs` since `before`, such as the pad that Trainer sets."""
    changes = {k: v for k, v in settings(theirs).items() if k not in before or v != before[k]}
    return type(ours).from_dict(ours.to_dict() | changes) if changes else ours


def generation_config(decoder: Decoder) -> GenerationConfig:
    config = GenerationConfig.from_dict(copy.deepcopy(decoder.generation_config))
    config._from_model_config = None  # or transformers would override it from the model's config
    return config


def generation_values(config: GenerationConfig) -> dict[str, Any]:
    values: dict[str, Any] = config.to_diff_dict()
    return {key: v for key, v in values.items() if key not in (*_NOT_SETTINGS, "compile_config")}
