"""A tiny config for every family, with whatever changes the maths moved off its default."""

import tiny

WINDOW = 5
BASE = dict(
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
# A norm after a layer of random weights magnifies its rounding errors, unless eps is large.
_LARGE_EPS = 0.3
_DELTA = dict(
    layer_types=["linear_attention", "full_attention"],
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=6,
    linear_value_head_dim=10,
    linear_conv_kernel_dim=3,
    attention_bias=True,
)
_QWEN = dict(
    _DELTA, rms_norm_eps=_LARGE_EPS, head_dim=16, rope_theta=500.0, partial_rotary_factor=0.5
)
_QWEN_EXPERTS = dict(
    _QWEN,
    num_experts=6,
    num_experts_per_tok=3,
    moe_intermediate_size=20,
    shared_expert_intermediate_size=24,
    output_router_logits=True,
    router_aux_loss_coef=0.1,
)
_KINDS = ["sliding_attention", "full_attention"]
_GEMMA = dict(
    layer_types=_KINDS,
    sliding_window=WINDOW,
    head_dim=8,
    global_head_dim=16,
    rms_norm_eps=_LARGE_EPS,
    final_logit_softcapping=2.0,
)
_ONE_KEY = dict(attention_k_eq_v=True, num_global_key_value_heads=1)
_LFM = dict(layer_types=["conv", "full_attention"], conv_bias=True)
_YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=8)
# No two of latent attention's widths are alike.
_LATENT = dict(
    num_key_value_heads=4,
    kv_lora_rank=20,
    q_lora_rank=24,
    qk_nope_head_dim=10,
    qk_rope_head_dim=8,
    v_head_dim=14,
    moe_intermediate_size=12,
    n_routed_experts=8,
    num_experts_per_tok=3,
    routed_scaling_factor=1.7,
)
_MSCALED = dict(
    type="yarn", factor=4.0, original_max_position_embeddings=64, mscale=0.9, mscale_all_dim=0.6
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
    "qwen3_5_text": dict(_QWEN, tie_word_embeddings=True),
    "qwen3_5_moe_text": _QWEN_EXPERTS,
    "qwen3_next": dict(_QWEN_EXPERTS, mlp_only_layers=[1], norm_topk_prob=False),
    "olmo_hybrid": dict(_DELTA, rope_parameters=dict(rope_theta=None)),
    "gemma4_text": dict(
        _GEMMA,
        num_hidden_layers=4,
        layer_types=_KINDS * 2,
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
        vocab_size_per_layer_input=97,
        hidden_size_per_layer_input=6,
    ),
    "gemma4_text/experts": dict(
        _GEMMA | _ONE_KEY,
        hidden_size_per_layer_input=0,
        enable_moe_block=True,
        num_experts=5,
        top_k_experts=2,
        moe_intermediate_size=20,
    ),
    "gemma4_unified_text": dict(_GEMMA | _ONE_KEY, attention_bias=True),
    "lfm2": dict(_LFM, block_multiple_of=8, block_ffn_dim_multiplier=1.1),
    "lfm2_moe": dict(
        _LFM,
        num_dense_layers=1,
        num_experts=6,
        num_experts_per_tok=2,
        moe_intermediate_size=20,
        routed_scaling_factor=1.5,
    ),
    "lfm3": dict(layer_types=["conv", "full_attention"], head_dim=12, norm_eps=_LARGE_EPS),
    "lfm3/plain": dict(
        layer_types=_KINDS,
        sliding_window=WINDOW,
        head_dim=12,
        use_sandwich_norm=False,
        use_attention_gate=False,
    ),
    "ministral3": dict(
        head_dim=12,
        max_position_embeddings=32,
        rope_parameters=dict(_YARN, rope_theta=500.0, llama_4_scaling_beta=0.5),
    ),
    "olmo3": dict(
        layer_types=_KINDS,
        sliding_window=WINDOW,
        max_position_embeddings=32,
        rope_scaling=_YARN,
        rms_norm_eps=_LARGE_EPS,
    ),
    "gpt2": dict(
        n_inner=40, scale_attn_by_inverse_layer_idx=True, embd_pdrop=0, attn_pdrop=0, resid_pdrop=0
    ),
    "deepseek_v2": dict(
        _LATENT,
        first_k_dense_replace=1,
        topk_method="group_limited_greedy",
        n_group=4,
        topk_group=2,
        attention_bias=True,
        mlp_bias=True,
        rope_scaling=_MSCALED,
    ),
    "deepseek_v2/lite": dict(_LATENT, num_hidden_layers=1, q_lora_rank=None),
    "deepseek_v3": dict(
        _LATENT, first_k_dense_replace=1, n_group=4, topk_group=2, rope_scaling=_MSCALED
    ),
    "glm4_moe_lite": dict(
        _LATENT,
        mlp_layer_types=["sparse", "dense"],
        rope_interleave=False,
        norm_topk_prob=False,
        rms_norm_eps=1e-2,
    ),
    "gpt_oss": dict(
        head_dim=8,
        sliding_window=WINDOW,
        num_local_experts=4,
        num_experts_per_tok=2,
        swiglu_alpha=1.3,
        swiglu_limit=0.6,
        rope_parameters=dict(
            rope_type="yarn", factor=4.0, truncate=False, original_max_position_embeddings=64
        ),
    ),
}
