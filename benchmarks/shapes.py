"""Writes a bf16 checkpoint with random weights in the shape of a published model.

It is for compare.py. The larger models have few layers, to fit a small machine. The tokenizer is
only there for llama.cpp's converter, which wants one.

For Qwen3.5 the converter needs --no-mtp. llama.cpp knows DeepSeek-V2-Lite by its 27 layers, so pass
that file through `llama-quantize --override-kv deepseek2.attention.q_lora_rank=int:0`, with the
type COPY for bf16. The type MXFP4_MOE makes gpt-oss's usual file, whose other weights are Q8_0.
"""

import argparse
from pathlib import Path
from typing import Any

import torch

import boostr
from boostr.models import Decoder
from boostr.models.layers.linear import StackedLinear
from boostr.quant import surgery
from boostr.quant.schemes import MXFP4
from boostr.quant.weights import give_memory, new_weight

SLIDING, FULL = "sliding_attention", "full_attention"
# For the models that keep only a few layers, whose own head would be most of what a step reads.
SMALL_VOCABULARY = 49152
GEMMA4 = dict(
    model_type="gemma4_text",
    head_dim=256,
    global_head_dim=512,
    rope_parameters={
        SLIDING: dict(rope_type="default", rope_theta=1e4),
        FULL: dict(rope_type="proportional", rope_theta=1e6, partial_rotary_factor=0.25),
    },
    final_logit_softcapping=30.0,
    max_position_embeddings=131072,
    tie_word_embeddings=True,
)
GPT_OSS = dict(
    model_type="gpt_oss",
    vocab_size=SMALL_VOCABULARY,
    hidden_size=2880,
    intermediate_size=2880,
    num_hidden_layers=2,
    layer_types=[SLIDING, FULL],
    num_attention_heads=64,
    num_key_value_heads=8,
    head_dim=64,
    sliding_window=128,
    num_local_experts=32,
    num_experts_per_tok=4,
    max_position_embeddings=131072,
)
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
    "qwen3.5-0.8b": dict(
        model_type="qwen3_5_text",
        vocab_size=248320,
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=24,
        layer_types=(["linear_attention"] * 3 + [FULL]) * 6,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=256,
        linear_num_key_heads=16,
        linear_num_value_heads=16,
        rope_parameters=dict(rope_type="default", rope_theta=1e7, partial_rotary_factor=0.25),
        max_position_embeddings=262144,
        tie_word_embeddings=True,
    ),
    "gemma-4-e2b": dict(  # 10 of its 35 layers; 5 share a cache, where it has 20
        GEMMA4,
        vocab_size=262144,
        hidden_size=1536,
        intermediate_size=6144,
        num_hidden_layers=10,
        layer_types=([SLIDING] * 4 + [FULL]) * 2,
        num_kv_shared_layers=5,
        use_double_wide_mlp=True,
        num_attention_heads=8,
        num_key_value_heads=1,
        sliding_window=512,
        hidden_size_per_layer_input=256,
        vocab_size_per_layer_input=262144,
    ),
    "gemma-4-26b-a4b": dict(
        GEMMA4,
        vocab_size=SMALL_VOCABULARY,
        hidden_size=2816,
        intermediate_size=2112,
        num_hidden_layers=2,
        layer_types=[SLIDING, FULL],
        num_kv_shared_layers=0,
        num_attention_heads=16,
        num_key_value_heads=8,
        num_global_key_value_heads=2,
        attention_k_eq_v=True,
        sliding_window=1024,
        hidden_size_per_layer_input=0,
        enable_moe_block=True,
        num_experts=128,
        top_k_experts=8,
        moe_intermediate_size=704,
    ),
    "gpt-oss-20b": GPT_OSS,
    "gpt-oss-20b-mxfp4": GPT_OSS,  # with its experts in MXFP4, as published
    "lfm2-1.2b": dict(
        model_type="lfm2",
        vocab_size=65536,
        hidden_size=2048,
        intermediate_size=8192,
        block_auto_adjust_ff_dim=False,
        block_ffn_dim_multiplier=1.0,
        block_multiple_of=256,
        num_hidden_layers=16,
        layer_types=[FULL if i in (2, 5, 8, 10, 12, 14) else "conv" for i in range(16)],
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=128000,
        tie_word_embeddings=True,
    ),
    "deepseek-v2-lite": dict(
        model_type="deepseek_v2",
        vocab_size=SMALL_VOCABULARY,
        hidden_size=2048,
        intermediate_size=10944,
        num_hidden_layers=4,
        first_k_dense_replace=1,
        num_attention_heads=16,
        num_key_value_heads=16,
        q_lora_rank=None,
        kv_lora_rank=512,
        qk_nope_head_dim=128,
        qk_rope_head_dim=64,
        v_head_dim=128,
        n_routed_experts=64,
        n_shared_experts=2,
        num_experts_per_tok=6,
        moe_intermediate_size=1408,
        rope_parameters=dict(
            rope_type="yarn",
            rope_theta=1e4,
            factor=40.0,
            mscale=0.707,
            mscale_all_dim=0.707,
            original_max_position_embeddings=4096,
        ),
        max_position_embeddings=163840,
    ),
}


def gemma_tokenizer(size: int) -> Any:
    """Make up what the converter wants for Gemma: BPE with byte fallback, and `size` tokens."""
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    tokens = ["<pad>", "<eos>", "<bos>", "\n", "a", "aa", *(f"<0x{i:02X}>" for i in range(256))]
    tokens += [f"token{i}" for i in range(len(tokens), size)]
    vocabulary = {token: i for i, token in enumerate(tokens)}
    made = Tokenizer(models.BPE(vocabulary, [("a", "a")], byte_fallback=True))
    made.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    special = dict(pad_token="<pad>", eos_token="<eos>", bos_token="<bos>")
    return PreTrainedTokenizerFast(tokenizer_object=made, **special)


def draw_mxfp4_experts(model: Decoder) -> None:
    """Replace the experts' weights by random MXFP4 ones of about the same size."""
    stacks: list[torch.Tensor] = [m.weight for m in model.modules() if isinstance(m, StackedLinear)]
    weights = {stack: new_weight(stack.shape, MXFP4) for stack in stacks}
    give_memory(weights.values(), model.dtype, model.device)
    for matrix in (matrix for weight in weights.values() for matrix in weight.matrices()):
        rows, columns = matrix.shape
        codes = torch.randint(256, (rows, columns // 2), dtype=torch.uint8)
        matrix.write_codes(slice(0, rows), codes.view(torch.int32))
        matrix.write_scales(slice(0, rows), torch.full(MXFP4.grid(matrix.shape), 2.0**-7))
    surgery.swap_in(model, weights)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    config = SHAPES[args.name]
    is_gemma = config["model_type"] == "gemma4_text"
    tokenizer = gemma_tokenizer(config["vocab_size"]) if is_gemma else args.tokenizer
    model = boostr.from_config(config, dtype="bfloat16", tokenizer=tokenizer)
    if args.name.endswith("-mxfp4"):
        draw_mxfp4_experts(model)
    boostr.save(model, args.folder)


if __name__ == "__main__":
    main()
