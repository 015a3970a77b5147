import math

import pytest

import boostr
import tiny
from boostr.evaluation.speed import Ceilings

BLOCKS, HEAD = 2 * (48 * (48 + 24 + 24 + 48) + 3 * 48 * 101), 48 * tiny.VOCAB


def test_ceilings_count_the_work_of_a_token():
    model, machine = tiny.model("llama").bfloat16(), Ceilings(bytes_per_second=1e9, flops=4e9)
    assert machine.prefill(model, 100) == pytest.approx(4e9 / (2 * BLOCKS))
    assert machine.prefill(model, 100, attention=True) == pytest.approx(
        4e9 / (2 * BLOCKS + 2 * 4 * 48 * 50)
    )
    assert machine.decode(model, depth=10) == pytest.approx(
        1e9 / (2 * (BLOCKS + HEAD + 2 * 2 * 24 * 10))
    )
    assert machine.decode(model, batch=8) == pytest.approx(4e9 / (2 * (BLOCKS + HEAD)))


def built(model_type, **keys):
    sizes = dict(vocab_size=100, hidden_size=32, intermediate_size=64, num_hidden_layers=1)
    heads = dict(num_attention_heads=2, num_key_value_heads=2)
    return boostr.from_config(dict(sizes | heads | keys, model_type=model_type), dtype="bfloat16")


def flops_and_bytes(model, **options):
    """Return the FLOP of a token in a prompt of 100, and the bytes of a step after 10 tokens."""
    flops = 1 / Ceilings(math.inf, 1).prefill(model, 100, **options)
    return pytest.approx((flops, 1 / Ceilings(1, math.inf).decode(model, depth=10)))


def test_a_shared_cache_counts_once_and_per_layer_embeddings_are_not_read_whole():
    keys = dict(num_hidden_layers=2, layer_types=["full_attention"] * 2, num_kv_shared_layers=1)
    keys |= dict(hidden_size_per_layer_input=8, vocab_size_per_layer_input=100, global_head_dim=16)
    borrower = 32 * (2 * 32 + 3 * 64 + 2 * 8)
    lender, per_layer, head, cache = borrower + 2 * 32 * 32, 32 * 2 * 8, 32 * 100, 10 * 2 * 32
    expected = 2 * (per_layer + lender), 2 * (per_layer + lender + borrower + head + cache)
    assert expected == flops_and_bytes(built("gemma4_text", **keys))


def test_a_token_reads_its_own_experts_the_shared_ones_and_the_latent_cache():
    keys = dict(q_lora_rank=None, kv_lora_rank=24, qk_nope_head_dim=12, qk_rope_head_dim=4)
    keys |= dict(v_head_dim=8, n_routed_experts=8, num_experts_per_tok=2, n_shared_experts=1)
    model = built("deepseek_v2", **keys, moe_intermediate_size=16, first_k_dense_replace=0)
    mixer = 32 * 2 * 16 + 32 * 28 + 24 * 2 * 20 + 2 * 8 * 32
    block, scores = mixer + (2 + 1) * 3 * 32 * 16, 50 * 2 * (16 + 8)
    router, head, cache = 32 * 8, 32 * 100, 10 * 28  # the router stays in fp32
    expected = 2 * (block + router + scores), 2 * (block + head + cache) + 4 * router
    assert expected == flops_and_bytes(model, attention=True)
