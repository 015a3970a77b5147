"""The models of the GPU benchmarks: real shapes with random weights, or tiny ones on a CPU."""

import gc
from typing import Any

import torch
from gpu_timing import CARD, PRESENT

import boostr

_LLAMA = dict(model_type="llama", vocab_size=128256, num_key_value_heads=8)
_LLAMA |= dict(max_position_embeddings=8192)
CONFIGS: dict[str, dict[str, Any]] = {
    "llama-1b": dict(
        _LLAMA, hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, head_dim=64
    ),
    "llama-8b": dict(_LLAMA, hidden_size=4096, intermediate_size=14336, num_hidden_layers=32),
    "llama-70b": dict(
        _LLAMA,
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=80,
        num_attention_heads=64,
    ),
    "mamba2-2.7b": dict(
        model_type="mamba2",
        vocab_size=50288,
        hidden_size=2560,
        num_hidden_layers=64,
        num_heads=80,
        n_groups=1,
        tie_word_embeddings=True,
    ),
    "qwen3.5-9b": dict(model_type="qwen3_5_text", hidden_size=4096, num_hidden_layers=32),
    # These three have fewer layers than the originals, so that training and quantising fit too.
    "qwen3-30b-a3b/4": dict(model_type="qwen3_moe", num_hidden_layers=12, head_dim=128),
    "gpt-oss-20b/2": dict(model_type="gpt_oss", num_hidden_layers=12, num_local_experts=32),
    "deepseek-v2-lite/2": dict(
        model_type="deepseek_v2",
        hidden_size=2048,
        intermediate_size=10944,
        moe_intermediate_size=1408,
        num_hidden_layers=14,
        num_attention_heads=16,
        num_experts_per_tok=6,
        first_k_dense_replace=1,
        q_lora_rank=None,
        max_position_embeddings=8192,
    ),
}
_HEADS = dict(intermediate_size=64, num_attention_heads=2, num_key_value_heads=2)
_EXPERTS = dict(_HEADS, moe_intermediate_size=32, num_experts_per_tok=2)
_TINY = {
    "llama": _HEADS,
    "mamba2": dict(num_heads=2, head_dim=32, state_size=16),
    "qwen3_5_text": dict(
        _HEADS,
        num_hidden_layers=2,
        full_attention_interval=2,
        linear_num_key_heads=2,
        linear_num_value_heads=2,
    ),
    "qwen3_moe": dict(_EXPERTS, num_local_experts=4),
    "gpt_oss": dict(_EXPERTS, num_local_experts=4),
    "deepseek_v2": dict(_EXPERTS, n_routed_experts=4, kv_lora_rank=32, num_hidden_layers=2),
}
_held: dict[tuple[str, str], Any] = {}


def config_of(name: str) -> dict[str, Any]:
    config = CONFIGS[name]
    small = dict(vocab_size=64, hidden_size=32, num_hidden_layers=1) | _TINY[config["model_type"]]
    return config if PRESENT else config | small


def ours(name: str, quant: str = "bf16", **options: Any) -> Any:
    model = boostr.from_config(config_of(name), dtype="bfloat16", device=CARD, **options)
    return model if quant == "bf16" else boostr.quantize(model, quant)


def held(name: str, quant: str = "bf16") -> Any:
    """Return the model that the last case used, if it is the same. Otherwise that one is freed."""
    if (name, quant) not in _held:
        free_memory()
        _held[name, quant] = ours(name, quant)
    return _held[name, quant]


def free_memory() -> None:
    _held.clear()
    gc.collect()
    if PRESENT:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def theirs(name: str) -> Any:
    import transformers

    free_memory()
    transformers.logging.set_verbosity_error()
    with CARD:
        settings = transformers.AutoConfig.for_model(**config_of(name))
        return transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16).eval()
