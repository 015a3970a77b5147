"""gpt-oss, with a limit that its small activations reach."""

CONFIGS = {
    "gpt_oss": dict(
        head_dim=8,
        sliding_window=5,
        num_local_experts=4,
        num_experts_per_tok=2,
        swiglu_alpha=1.3,
        swiglu_limit=0.6,
        rope_parameters=dict(
            rope_type="yarn", factor=4.0, truncate=False, original_max_position_embeddings=64
        ),
    ),
}
