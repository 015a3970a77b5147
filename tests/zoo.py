"""Builds the tiny model of every family, in boostr and in transformers."""

import copy

import torch
import transformers

import boostr
import tiny
from tiny_configs import BASE, CONFIGS

FAMILIES = [name for name in CONFIGS if "/" not in name]
EXPERTS = ["mixtral", "qwen3_moe", "granitemoehybrid", "nemotron_h", "deepseek_v3"]


def values(name, **changes):
    """As a config.json has them."""
    own = CONFIGS[name] if name == "mamba2" else BASE | CONFIGS[name]
    return copy.deepcopy({"model_type": name.partition("/")[0], **own, **changes})


def shallow(name):
    """Changes that leave a layer of each kind, for the interpreter, which is slow."""
    needs_two = name in ("gemma3_text", "bamba", "granitemoehybrid", "nemotron_h")
    needs_two |= name.startswith(("gemma4", "lfm", "deepseek", "glm4", "olmo_hybrid"))
    last = dict(max_window_layers=0, no_rope_layer_interval=1, mlp_only_layers=[])
    narrow = dict(num_attention_heads=2, num_key_value_heads=1, hidden_size=16, mamba_n_heads=2)
    layers = {} if needs_two else dict(num_hidden_layers=1)
    return layers | {key: v for key, v in (last | narrow).items() if key in values(name)}


def oracle(name, **changes):
    return tiny.randomised(transformers.AutoConfig.for_model(**values(name, **changes)))


def model(name, **changes):
    """Ours alone, with weights large enough for every part to count."""
    ours = boostr.from_config(values(name, **changes))
    with torch.no_grad():
        for parameter in ours.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return ours


def saved(folder, name, **changes):
    """As `tiny.saved`."""
    (theirs := oracle(name, **changes)).save_pretrained(folder)
    return theirs


def reopened(folder):
    """By transformers, which must find a place for every tensor, and a tensor for every place."""
    load = transformers.AutoModelForCausalLM.from_pretrained
    theirs, report = load(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values())
    for parameter in theirs.parameters():  # torch's last bits depend on a weight's alignment
        parameter.data = parameter.data.clone()
    return theirs
