"""A tiny config for every family, with whatever changes the maths moved off its default."""

import copy
import importlib
from pathlib import Path

import torch
import transformers

import boostr
import tiny

WINDOW = 5
_BASE = dict(
    vocab_size=tiny.VOCAB,
    hidden_size=32,
    intermediate_size=40,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=256,
    pad_token_id=3,
    bos_token_id=1,
    eos_token_id=2,
)
_MAMBA = dict(
    mamba_n_heads=8, mamba_n_groups=2, mamba_d_state=12, mamba_chunk_size=8, mamba_proj_bias=True
)
_GRANITE = dict(
    embedding_multiplier=3.0, attention_multiplier=0.6, residual_multiplier=0.7, logits_scaling=1.5
)
_WINDOWED = dict(use_sliding_window=True, sliding_window=WINDOW)
_FALCON = dict(
    _MAMBA,
    mamba_d_ssm=48,
    embedding_multiplier=5.6,
    lm_head_multiplier=0.6,
    key_multiplier=1.7,
    attention_in_multiplier=0.8,
    attention_out_multiplier=0.6,
    ssm_in_multiplier=1.2,
    ssm_out_multiplier=0.7,
    ssm_multipliers=[0.5, 0.8, 1.3, 1.6, 0.4],
    mlp_multipliers=[0.7, 1.4],
)
_NEMOTRON = dict(
    hybrid_override_pattern="M*E-",
    head_dim=16,
    mamba_num_heads=4,
    mamba_head_dim=8,
    n_groups=2,
    ssm_state_size=12,
    chunk_size=8,
    moe_intermediate_size=24,
    moe_shared_expert_intermediate_size=20,
)
# By model_type; after a slash, a second config for it.
CONFIGS = {
    "llama": dict(pad_token_id=None, attention_bias=True, mlp_bias=True),
    "mamba2": tiny.CONFIGS["mamba2"] | dict(use_bias=True),
    "mistral": dict(sliding_window=WINDOW, head_dim=12),
    "qwen2": dict(_WINDOWED, max_window_layers=1, tie_word_embeddings=True),
    "qwen3": dict(_WINDOWED, max_window_layers=1, head_dim=16, attention_bias=True),
    "gemma3_text": dict(
        sliding_window=WINDOW,
        sliding_window_pattern=2,
        head_dim=16,
        query_pre_attn_scalar=11,
        final_logit_softcapping=2.0,
        rope_theta=500.0,
        rope_local_base_freq=50.0,
        rope_scaling=dict(rope_type="linear", factor=2.0),
    ),
    "phi3": dict(
        sliding_window=WINDOW,
        partial_rotary_factor=0.75,
        original_max_position_embeddings=64,
        rope_scaling=dict(type="longrope", short_factor=[1, 1.5, 2], long_factor=[3, 5, 9]),
    ),
    "smollm3": dict(_WINDOWED, no_rope_layer_interval=2, mlp_bias=True),
    "olmo2": dict(attention_bias=True),
    "granite": dict(_GRANITE, tie_word_embeddings=True),
    "mixtral": dict(sliding_window=WINDOW, num_local_experts=4, router_aux_loss_coef=0.1),
    "qwen3_moe": dict(
        _WINDOWED,
        num_hidden_layers=3,
        mlp_only_layers=[0],
        head_dim=16,
        num_experts=6,
        num_experts_per_tok=3,
        moe_intermediate_size=20,
        output_router_logits=True,
        router_aux_loss_coef=0.1,
    ),
    "bamba": dict(_MAMBA, attn_layer_indices=[1], mlp_bias=True),
    "granitemoehybrid": dict(
        _MAMBA | _GRANITE,
        layer_types=["linear_attention", "full_attention"],
        num_local_experts=5,
        shared_intermediate_size=24,
        tie_word_embeddings=True,
    ),
    "granitemoehybrid/dense": dict(
        _MAMBA,
        layer_types=["full_attention", "linear_attention"],
        num_local_experts=0,
        shared_intermediate_size=24,
        position_embedding_type="rope",
    ),
    "nemotron_h": dict(
        _NEMOTRON, n_group=4, topk_group=2, num_experts_per_tok=3, routed_scaling_factor=2.5
    ),
    "nemotron_h/latent": dict(_NEMOTRON, moe_latent_size=16, mlp_bias=True, norm_topk_prob=False),
    "falcon_h1": dict(_FALCON, mamba_rms_norm=True, projectors_bias=True, attention_bias=True),
    "falcon_h1/unnormed": dict(_FALCON, num_hidden_layers=1),
    "falcon_h1/gate first": dict(
        _FALCON, num_hidden_layers=1, mamba_rms_norm=True, mamba_norm_before_gate=False
    ),
}
for _path in sorted(Path(__file__).parent.glob("zoo_*.py")):
    CONFIGS |= importlib.import_module(_path.stem).CONFIGS
FAMILIES = [name for name in CONFIGS if "/" not in name]
EXPERTS = ["mixtral", "qwen3_moe", "granitemoehybrid", "nemotron_h", "deepseek_v3"]


def values(name, **changes):
    """As a config.json has them."""
    own = CONFIGS[name] if name == "mamba2" else _BASE | CONFIGS[name]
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
