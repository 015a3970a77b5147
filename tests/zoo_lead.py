"""Tiny configs of Qwen3.5, Gemma 4, LFM, Ministral 3, OLMo and GPT-2."""

_DELTA = dict(
    layer_types=["linear_attention", "full_attention"],
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=6,
    linear_value_head_dim=10,
    linear_conv_kernel_dim=3,
    attention_bias=True,
)
_QWEN = dict(_DELTA, head_dim=16, rope_theta=500.0, partial_rotary_factor=0.5)
_QWEN_EXPERTS = dict(
    _QWEN,
    num_experts=6,
    num_experts_per_tok=3,
    moe_intermediate_size=20,
    shared_expert_intermediate_size=24,
    output_router_logits=True,
    router_aux_loss_coef=0.1,
)
# A norm after a layer of random weights magnifies its rounding errors, unless eps is large.
_LARGE_EPS = 0.3
_KINDS = ["sliding_attention", "full_attention"]
_GEMMA = dict(
    layer_types=_KINDS,
    sliding_window=5,
    head_dim=8,
    global_head_dim=16,
    rms_norm_eps=_LARGE_EPS,
    final_logit_softcapping=2.0,
)
_ONE_KEY = dict(attention_k_eq_v=True, num_global_key_value_heads=1)
_LFM = dict(layer_types=["conv", "full_attention"], conv_bias=True)
_YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=8)
CONFIGS = {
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
        sliding_window=5,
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
        layer_types=_KINDS, sliding_window=5, max_position_embeddings=32, rope_scaling=_YARN
    ),
    "gpt2": dict(
        n_inner=40, scale_attn_by_inverse_layer_idx=True, embd_pdrop=0, attn_pdrop=0, resid_pdrop=0
    ),
}
