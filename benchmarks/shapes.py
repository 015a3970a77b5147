"""Writes a bf16 checkpoint with random weights in the shape of a published model.

It is for compare.py. The mixtures have few layers, to fit a small machine. The tokenizer is only
there for llama.cpp's converter, which wants one.
"""

import argparse
from pathlib import Path
from typing import Any

import boostr

SHAPES: dict[str, dict[str, Any]] = {
    "llama-3.2-1b": dict(
        model_type="llama",
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_key_value_heads=8,
        rope_theta=5e5,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
    ),
    "qwen3-30b-a3b": dict(  # whose other sizes are the family's defaults
        model_type="qwen3_moe",
        num_hidden_layers=4,
        head_dim=128,
        norm_topk_prob=True,
        rope_theta=1e7,
    ),
    "granite-4.0-h-tiny": dict(
        model_type="granitemoehybrid",
        vocab_size=100352,
        hidden_size=1536,
        num_hidden_layers=10,
        layer_types=["mamba"] * 5 + ["attention"] + ["mamba"] * 4,
        num_attention_heads=12,
        num_key_value_heads=4,
        mamba_n_heads=48,
        mamba_d_head=64,
        mamba_d_state=128,
        intermediate_size=512,
        num_local_experts=64,
        num_experts_per_tok=6,
        embedding_multiplier=12,
        attention_multiplier=1 / 128,
        residual_multiplier=0.22,
        logits_scaling=6,
        max_position_embeddings=131072,
        tie_word_embeddings=True,
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    model = boostr.from_config(SHAPES[args.name], dtype="bfloat16", tokenizer=args.tokenizer)
    boostr.save(model, args.folder)


if __name__ == "__main__":
    main()
