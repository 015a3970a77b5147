"""The config of the original Mamba2 checkpoints (state-spaces/mamba2-*), in transformers' terms."""

import math
from typing import Any

from boostr.models.reader import Reader


def is_original(config: dict[str, Any]) -> bool:
    return "model_type" not in config and {"d_model", "n_layer", "ssm_cfg"} <= config.keys()


def translated(config: dict[str, Any]) -> dict[str, Any]:
    keys = Reader(config)
    if not isinstance(config["ssm_cfg"], dict):
        raise keys.refuse("ssm_cfg", "an object")
    ssm = Reader(config["ssm_cfg"], "ssm_cfg.")
    if ssm.values.get("layer") != "Mamba2":
        raise ssm.refuse("layer", "'Mamba2': boostr does not implement Mamba 1")
    hidden, expand, head_dim = keys.size("d_model"), ssm.size("expand", 2), ssm.size("headdim", 64)
    implemented: list[tuple[Reader, str, object]] = [
        (keys, "d_intermediate", 0),
        (keys, "attn_layer_idx", []),
        (keys, "rms_norm", True),
        (ssm, "d_ssm", expand * hidden),
        (ssm, "D_has_hdim", False),
        (ssm, "rmsnorm", True),
        (ssm, "norm_before_gate", False),
    ]
    for reader, key, value in implemented:
        if reader.has(key) and reader.values[key] != value:
            raise reader.refuse(key, f"{value}, the only value that boostr implements")
    if expand * hidden % head_dim:
        raise ssm.refuse("headdim", f"a divisor of expand * d_model = {expand * hidden}")
    vocabulary = keys.size("vocab_size", 50277)
    return {
        "model_type": "mamba2",
        "vocab_size": vocabulary + -vocabulary % keys.size("pad_vocab_size_multiple", 8),
        "hidden_size": hidden,
        "num_hidden_layers": keys.size("n_layer"),
        "tie_word_embeddings": keys.flag("tie_embeddings", True),
        "residual_in_fp32": keys.flag("residual_in_fp32", True),
        "expand": expand,
        "head_dim": head_dim,
        "num_heads": expand * hidden // head_dim,
        "n_groups": ssm.size("ngroups", 1),
        "state_size": ssm.size("d_state", 128),
        "conv_kernel": ssm.size("d_conv", 4),
        "chunk_size": ssm.size("chunk_size", 256),
        "use_bias": ssm.flag("bias", False),
        "use_conv_bias": ssm.flag("conv_bias", True),
        "time_step_limit": ssm.numbers("dt_limit", 2, (0.0, math.inf)),
        # These models use GPT-NeoX's tokenizer, whose one special token is 0.
        **{key: config.get(key, 0) for key in ("bos_token_id", "eos_token_id", "pad_token_id")},
    }
