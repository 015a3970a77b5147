"""Tiny configs of the families with latent attention. No two of their widths are alike."""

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
_YARN = dict(
    type="yarn", factor=4.0, original_max_position_embeddings=64, mscale=0.9, mscale_all_dim=0.6
)
CONFIGS = {
    "deepseek_v2": dict(
        _LATENT,
        first_k_dense_replace=1,
        topk_method="group_limited_greedy",
        n_group=4,
        topk_group=2,
        attention_bias=True,
        mlp_bias=True,
        rope_scaling=_YARN,
    ),
    "deepseek_v2/lite": dict(_LATENT, num_hidden_layers=1, q_lora_rank=None),
    "deepseek_v3": dict(
        _LATENT, first_k_dense_replace=1, n_group=4, topk_group=2, rope_scaling=_YARN
    ),
    "glm4_moe_lite": dict(
        _LATENT,
        mlp_layer_types=["sparse", "dense"],
        rope_interleave=False,
        norm_topk_prob=False,
        rms_norm_eps=1e-2,
    ),
}
