"""Opens the published models on the meta device, from what is known of their files.

Each entry has the config's sizes and unusual keys, the stored tensors, and the number of values in
the language model. Where the files' totals are public, they check that the patterns are complete.

The names and shapes follow public listings of the files, but for these. Gemma 4 12B, LFM2-1.2B and
OLMo 3 have transformers' names, and LFM2-8B-A1B has those of a larger LFM2.5. The other Gemma 4s,
Ministral 3 and Qwen3.6-35B-A3B follow partial listings or descriptions.
"""

import functools
import itertools
import json
import math
import re
from dataclasses import dataclass

import pytest
import torch

import boostr
from boostr.checkpoint import reading
from boostr.checkpoint.gguf.config import config_metadata
from boostr.checkpoint.tensors import StoredTensor
from boostr.lora.surgery import plain_state
from boostr.models.registry import find_family
from mtp_zoo import head_of

DTYPES = dict(bf16=torch.bfloat16, f32=torch.float32, u8=torch.uint8, fp8=torch.float8_e4m3fn)
SLIDING, FULL, DELTA = "sliding_attention", "full_attention", "linear_attention"
FP8 = dict(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[128, 128])
YARN = dict(beta_fast=32, beta_slow=1, original_max_position_embeddings=4096)


@dataclass
class Published:
    config: dict
    patterns: str  # lines of "name shape [dtype]", in which (a|b) and (0-3) are alternatives
    values: int  # of the language model: its parameters, and any stored scalars or routing biases
    unused: str = "$^"  # matches the names of the tensors that are only kept for saving
    totals: tuple[int, int | None] | None = None  # of the files: tensors, and elements in them

    def tensors(self):
        found = {}
        for pattern, sizes, *dtype in filter(None, map(str.split, self.patterns.splitlines())):
            shape = () if sizes == "scalar" else tuple(map(int, sizes.split("x")))
            choices = map(alternatives, re.split(r"[()]", pattern))
            names = map("".join, itertools.product(*choices))
            found |= dict.fromkeys(names, (shape, DTYPES[dtype[0] if dtype else "bf16"]))
        return found


def alternatives(text):
    if span := re.fullmatch(r"(\d+)-(\d+)", text):
        return map(str, range(int(span[1]), int(span[2]) + 1))
    return text.split("|")


def under(prefix, patterns):
    return "".join(f"\n{prefix}.{line.strip()}" for line in patterns.splitlines() if line.strip())


def by_kind(prefix, kinds, **patterns):
    """Give each layer the tensors of its kind."""
    return "".join(under(f"{prefix}.{i}", patterns[kind]) for i, kind in enumerate(kinds))


def linear(name, rows, columns):
    return f"\n{name}.weight {rows}x{columns}"


def block_fp8(name, rows, columns, scales="f32"):
    grid = f"{math.ceil(rows / 128)}x{math.ceil(columns / 128)}"
    return f"{linear(name, rows, columns)} fp8\n{name}.weight_scale_inv {grid} {scales}"


def tensor_fp8(name, rows, columns):
    return f"{linear(name, rows, columns)} fp8\n{name}.(weight_scale_inv|activation_scale) scalar"


def mlp(name, dim, width, matrix=linear):
    return matrix(f"{name}.(gate|up)_proj", width, dim) + matrix(f"{name}.down_proj", dim, width)


def stacked(name, experts, dim, width):
    return f"""
        {name}.gate_up_proj {experts}x{2 * width}x{dim}
        {name}.down_proj {experts}x{dim}x{width}"""


def attention(dim, queries, keys, matrix=linear):
    return (
        matrix("self_attn.q_proj", queries, dim)
        + matrix("self_attn.(k|v)_proj", keys, dim)
        + matrix("self_attn.o_proj", dim, queries)
    )


def sizes(model_type, vocabulary, dim, layers, heads, kv_heads, **others):
    keys = dict(model_type=model_type, vocab_size=vocabulary, hidden_size=dim)
    keys |= dict(num_hidden_layers=layers, num_attention_heads=heads, num_key_value_heads=kv_heads)
    return keys | others


def qwen_config(model_type, vocabulary, dim, layers, heads, kv_heads, value_heads, **others):
    keys = sizes(model_type, vocabulary, dim, layers, heads, kv_heads, head_dim=256, **others)
    keys |= dict(linear_num_key_heads=16, linear_num_value_heads=value_heads)
    keys |= dict(linear_key_head_dim=128, linear_value_head_dim=128, linear_conv_kernel_dim=4)
    return keys | dict(full_attention_interval=4, max_position_embeddings=262144)


def qwen_experts(count, is_stacked, matrix=linear):
    each = mlp(f"mlp.experts.(0-{count - 1})", 2048, 512, matrix)
    return f"""{stacked("mlp.experts", count, 2048, 512) if is_stacked else each}
        {mlp("mlp.shared_expert", 2048, 512, matrix)}
        mlp.gate.weight {count}x2048
        mlp.shared_expert_gate.weight 1x2048"""


def qwen_tensors(prefix, config, delta_inputs, ffn, mtp_ffn, matrix=linear, decay="bf16"):
    dim, heads = config["hidden_size"], config["linear_num_value_heads"]
    queries, keys = 256 * config["num_attention_heads"], 256 * config["num_key_value_heads"]
    norms = f"(input|post_attention)_layernorm.weight {dim}"
    delta = f"""{delta_inputs}
        {matrix("out_proj", dim, 128 * heads)}
        conv1d.weight {128 * (32 + heads)}x1x4
        dt_bias {heads}
        A_log {heads} {decay}
        norm.weight 128 {decay}"""
    full = f"""{matrix("self_attn.q_proj", 2 * queries, dim)}
        {matrix("self_attn.(k|v)_proj", keys, dim)}
        {matrix("self_attn.o_proj", dim, queries)}
        self_attn.(q|k)_norm.weight 256"""
    kinds = ["delta", "delta", "delta", "full"] * (config["num_hidden_layers"] // 4)
    head = "" if config["tie_word_embeddings"] else linear("lm_head", config["vocab_size"], dim)
    return f"""{head}
        {prefix}.embed_tokens.weight {config["vocab_size"]}x{dim}
        {prefix}.norm.weight {dim}
        {under(f"{prefix}.layers.(0-{len(kinds) - 1})", norms + ffn)}
        {by_kind(f"{prefix}.layers", kinds, delta=under("linear_attn", delta), full=full)}
        {under("mtp.layers.0", norms + full + mtp_ffn)}
        mtp.fc.weight {dim}x{2 * dim}
        mtp.(norm|pre_fc_norm_embedding|pre_fc_norm_hidden).weight {dim}"""


def qwen_tower(dim, depth=27, width=1152, inner=4304):
    projections = {
        f"blocks.(0-{depth - 1}).attn.qkv": (3 * width, width),
        f"blocks.(0-{depth - 1}).attn.proj": (width, width),
        f"blocks.(0-{depth - 1}).mlp.linear_fc1": (inner, width),
        f"blocks.(0-{depth - 1}).mlp.linear_fc2": (width, inner),
        "merger.linear_fc1": (4 * width, 4 * width),
        "merger.linear_fc2": (dim, 4 * width),
        "patch_embed.proj": (width, "3x2x16x16"),
    }
    patterns = [f"{linear(name, *s)}\n{name}.bias {s[0]}" for name, s in projections.items()]
    patterns += [f"blocks.(0-{depth - 1}).norm(1|2).(weight|bias) {width}"]
    patterns += [f"merger.norm.(weight|bias) {width}", f"pos_embed.weight 2304x{width}"]
    return under("model.visual", "\n".join(patterns))


def qwen3_5(model_type, shape, keys, ffn, mtp_ffn, *, tower=(), fp8=False, decay="bf16", **facts):
    (dim, layers, _, _, heads), tied = shape, shape[0] == 1024
    rope = dict(rope_type="default", rope_theta=10000000, partial_rotary_factor=0.25)
    text = qwen_config(f"{model_type}_text", 248320, *shape, dtype="bfloat16", **keys) | dict(
        layer_types=[DELTA, DELTA, DELTA, FULL] * (layers // 4),
        rope_parameters=rope | dict(mrope_interleaved=True, mrope_section=[11, 11, 10]),
        attn_output_gate=True,
        mamba_ssm_dtype="float32",
        mtp_num_hidden_layers=1,
        tie_word_embeddings=tied,
    )
    config = dict(model_type=model_type, text_config=text, tie_word_embeddings=tied)
    config |= {"quantization_config": FP8} if fp8 else {}
    matrix = QWEN_FP8 if fp8 else linear
    inputs = matrix("in_proj_qkv", 128 * (32 + heads), dim) + matrix("in_proj_z", 128 * heads, dim)
    inputs += linear("in_proj_(a|b)", heads, dim)
    tensors = qwen_tensors("model.language_model", text, inputs, ffn, mtp_ffn, matrix, decay)
    return Published(config, tensors + qwen_tower(dim, *tower), unused="mtp|model.visual", **facts)


def qwen3_5_dense(shape, width, keys, **facts):
    ffn = mlp("mlp", shape[0], width)
    return qwen3_5("qwen3_5", shape, keys | {"intermediate_size": width}, ffn, ffn, **facts)


def qwen3_5_moe(ffn, mtp_ffn, **facts):
    keys = dict(num_experts=256, num_experts_per_tok=8, mlp_only_layers=[])
    keys |= dict(moe_intermediate_size=512, shared_expert_intermediate_size=512)
    shape = 2048, 40, 16, 2, 32
    return qwen3_5("qwen3_5_moe", shape, keys, ffn, mtp_ffn, values=34_660_610_688, **facts)


def qwen3_next():
    config = qwen_config("qwen3_next", 151936, 2048, 48, 16, 2, 32, tie_word_embeddings=False)
    config |= dict(num_experts=512, num_experts_per_tok=10, norm_topk_prob=True)
    config |= dict(moe_intermediate_size=512, shared_expert_intermediate_size=512)
    config |= dict(intermediate_size=5120, decoder_sparse_step=1, use_sliding_window=False)
    config |= dict(rope_theta=10000000, rope_scaling=None, partial_rotary_factor=0.25)
    inputs = linear("in_proj_qkvz", 12288, 2048) + linear("in_proj_ba", 64, 2048)
    ffn = qwen_experts(512, is_stacked=False)
    tensors = qwen_tensors("model", config, inputs, ffn, ffn)
    return Published(config, tensors, 79_674_391_296, "mtp", (75_944, 81_324_862_720))


def gemma4(model_type, shape, width, period, keys, extra, towers, **facts):
    """`extra` has the tensors that this size adds, and `towers` a few of the unused ones."""
    dim, layers, heads, kv_heads = shape
    kinds = ([SLIDING] * (period - 1) + [FULL]) * (layers // period)
    proportional = dict(rope_type="proportional", rope_theta=1e6, partial_rotary_factor=0.25)
    text = sizes(f"{model_type}_text", 262144, *shape, head_dim=256, global_head_dim=512) | dict(
        intermediate_size=width,
        layer_types=kinds,
        rope_parameters={FULL: proportional, SLIDING: dict(rope_type="default", rope_theta=1e4)},
        sliding_window=1024,
        final_logit_softcapping=30.0,
        attention_k_eq_v=True,
        use_bidirectional_attention="vision",
        hidden_size_per_layer_input=0,
        num_kv_shared_layers=0,
        num_experts=None,
        top_k_experts=None,
    )
    text |= keys
    global_keys = 512 * (text["num_global_key_value_heads"] or kv_heads)
    full = attention(dim, 512 * heads, global_keys) + "\nself_attn.(q|k)_norm.weight 512"
    mixers = {
        SLIDING: attention(dim, 256 * heads, 256 * kv_heads) + "\nself_attn.(q|k)_norm.weight 256",
        FULL: full.replace("(k|v)_proj", "k_proj") if text["attention_k_eq_v"] else full,
    }
    norms = "input|post_attention|pre_feedforward|post_feedforward"
    tensors = f"""embed_tokens.weight 262144x{dim}
        norm.weight {dim}
        layers.(0-{layers - 1}).layer_scalar 1
        layers.(0-{layers - 1}).({norms})_layernorm.weight {dim}
        {mlp(f"layers.(0-{layers - 1}).mlp", dim, width)}
        {by_kind("layers", kinds, **mixers)}
        {extra}"""
    config = dict(model_type=model_type, text_config=text, audio_config=None, dtype="bfloat16")
    patterns = under("model.language_model", tensors) + under("model", towers)
    return Published(config, patterns, **{"unused": r"model\.(?!language_model)"} | facts)


def gemma4_e2b():
    keys = dict(attention_k_eq_v=False, num_global_key_value_heads=None, sliding_window=512)
    keys |= dict(num_kv_shared_layers=20, use_double_wide_mlp=True, expert_intermediate_size=None)
    keys |= dict(hidden_size_per_layer_input=256, vocab_size_per_layer_input=262144)
    keys |= dict(use_bidirectional_attention=None)
    extra = f"""{mlp("layers.(15-34).mlp", 1536, 12288)}
        embed_tokens_per_layer.weight 262144x8960
        per_layer_model_projection.weight 8960x1536
        per_layer_projection_norm.weight 256
        layers.(0-34).per_layer_input_gate.weight 256x1536
        layers.(0-34).per_layer_projection.weight 1536x256
        layers.(0-34).post_per_layer_input_norm.weight 1536"""
    towers = """(vision|audio)_tower.layers.0.q_proj.input_max scalar
        embed_(vision|audio).embedding_projection.weight 1536x768"""
    # The layers that share a cache are stored with key and value projections that they never use.
    unused = r"model\.(?!language_model)|.*layers\.(1[5-9]|[23]\d)\.self_attn\.[kv]_"
    facts = dict(values=4_628_569_379, unused=unused)
    return gemma4("gemma4", (1536, 35, 8, 1), 6144, 5, keys, extra, towers, **facts)


def gemma4_moe():
    keys = dict(num_global_key_value_heads=2, enable_moe_block=True, moe_intermediate_size=704)
    keys |= dict(num_experts=128, top_k_experts=8)
    layer = f"""{stacked("experts", 128, 2816, 704)}
        router.proj.weight 128x2816
        router.scale 2816
        router.per_expert_scale 128
        post_feedforward_layernorm_(1|2).weight 2816
        pre_feedforward_layernorm_2.weight 2816"""
    extra, towers = under("layers.(0-29)", layer), "vision_tower.std_scale 1152"
    return gemma4("gemma4", (2816, 30, 16, 8), 2112, 6, keys, extra, towers, values=25_233_141_790)


def gemma4_dense(model_type, shape, global_kv_heads, towers, values):
    keys = dict(num_global_key_value_heads=global_kv_heads)
    return gemma4(model_type, shape, 4 * shape[0], 6, keys, "", towers, values=values)


def gpt_oss():
    config = sizes("gpt_oss", 201088, 2880, 24, 64, 8, head_dim=64, intermediate_size=2880)
    config |= dict(num_local_experts=32, num_experts_per_tok=4, experts_per_token=4)
    config |= dict(layer_types=[SLIDING, FULL] * 12, sliding_window=128, attention_bias=True)
    config |= dict(rope_scaling=YARN | dict(rope_type="yarn", factor=32.0, truncate=False))
    config |= dict(rope_theta=150000, max_position_embeddings=131072, swiglu_limit=7.0)
    config |= dict(hidden_act="silu", quantization_config=dict(quant_method="mxfp4"))
    layer = f"""{attention(2880, 4096, 512)}
        self_attn.q_proj.bias 4096
        self_attn.(k|v)_proj.bias 512
        self_attn.o_proj.bias 2880
        self_attn.sinks 64
        (input|post_attention)_layernorm.weight 2880
        mlp.router.weight 32x2880
        mlp.router.bias 32"""
    for name, rows in ("gate_up_proj", 5760), ("down_proj", 2880):
        layer += f"""
            mlp.experts.{name}_blocks 32x{rows}x90x16 u8
            mlp.experts.{name}_scales 32x{rows}x90 u8
            mlp.experts.{name}_bias 32x{rows}"""
    tensors = untied(201088, 2880) + under("model.layers.(0-23)", layer)
    return Published(config, tensors, 20_914_757_184, totals=(459, 11_956_805_184))


def untied(vocabulary, dim):
    return linear("(lm_head|model.embed_tokens)", vocabulary, dim) + f"\nmodel.norm.weight {dim}"


def lfm_tensors(vocabulary, kinds, taps=3, full=None):
    conv = f"""conv.in_proj.weight 6144x2048
        conv.out_proj.weight 2048x2048
        conv.conv.weight 2048x1x{taps}"""
    mixer = """self_attn.(q|out)_proj.weight 2048x2048
        self_attn.(k|v)_proj.weight 512x2048
        self_attn.(q|k)_layernorm.weight 64"""
    full = full or mixer
    return f"""model.embed_tokens.weight {vocabulary}x2048
        model.embedding_norm.weight 2048
        model.layers.(0-{len(kinds) - 1}).(operator|ffn)_norm.weight 2048
        {by_kind("model.layers", kinds, **{"conv": conv, FULL: full, SLIDING: full})}"""


def lfm_mlp(layers, width, name="feed_forward"):
    prefix = f"model.layers.({layers}).{name}"
    return linear(f"{prefix}.(w1|w3)", width, 2048) + linear(f"{prefix}.w2", 2048, width)


def lfm2():
    config = sizes("lfm2", 65536, 2048, 16, 32, 8, full_attn_idxs=[2, 5, 8, 10, 12, 14])
    config |= dict(block_ff_dim=12288, block_auto_adjust_ff_dim=True, block_multiple_of=256)
    config |= dict(block_ffn_dim_multiplier=1.0, conv_L_cache=3, conv_bias=False, rope_theta=1e6)
    kinds = [FULL if i in config["full_attn_idxs"] else "conv" for i in range(16)]
    tensors = lfm_tensors(65536, kinds) + lfm_mlp("0-15", 8192)
    return Published(config, tensors, 1_170_340_608)


def lfm2_moe():
    kinds = [FULL if i in (2, 6, 10, 14, 18, 21) else "conv" for i in range(24)]
    config = sizes("lfm2_moe", 65536, 2048, 24, 32, 8, layer_types=kinds, intermediate_size=7168)
    config |= dict(num_experts=32, num_experts_per_tok=4, moe_intermediate_size=1792)
    config |= dict(num_dense_layers=2, use_expert_bias=True, conv_L_cache=3, rope_theta=1e6)
    tensors = f"""{lfm_tensors(65536, kinds)} {lfm_mlp("0-1", 7168)}
        {lfm_mlp("2-23", 1792, "feed_forward.experts.(0-31)")}
        model.layers.(2-23).feed_forward.gate.weight 32x2048
        model.layers.(2-23).feed_forward.expert_bias 32 f32"""
    return Published(config, tensors, 8_339_930_560)  # published only as 8.3 billion


def lfm3():
    kinds = ["conv", "conv"] + [FULL, "conv", SLIDING, "conv"] * 5 + [FULL, "conv"]
    full = dict(rope_type="default", rope_theta=1e6, partial_rotary_factor=0.5)
    config = sizes("lfm3", 128000, 2048, 24, 16, 4, head_dim=128, intermediate_size=7680)
    config |= dict(layer_types=kinds, sliding_window=256, conv_L_cache=7, use_sandwich_norm=True)
    config["rope_parameters"] = {FULL: full, SLIDING: dict(rope_type="default", rope_theta=10000)}
    mixer = f"""{attention(2048, 2048, 512)}
        self_attn.(q|k)_norm.weight 128
        self_attn.gate_proj.weight 16x2048"""
    tensors = lfm_tensors(128000, kinds, 7, mixer) + lfm_mlp("0-23", 7680)
    tensors += "\nmodel.layers.(0-23).post_(operator|ffn)_norm.weight 2048"
    return Published(config, tensors, 1_728_801_536, totals=(286, 1_728_801_536))


def latent(config, widths, experts, head_dims, query_rank, matrix=linear, **facts):
    """`widths` are of the dense MLP and of an expert, and `head_dims` of the keys and values."""
    (dense, width), (count, top_k, shared), (plain, value) = widths, experts, head_dims
    config |= dict(intermediate_size=dense, moe_intermediate_size=width, n_routed_experts=count)
    config |= dict(num_experts_per_tok=top_k, n_shared_experts=shared, q_lora_rank=query_rank)
    config |= dict(kv_lora_rank=512, qk_rope_head_dim=64, qk_nope_head_dim=plain, v_head_dim=value)
    dim, heads = config["hidden_size"], config["num_attention_heads"]
    first, layers = config["first_k_dense_replace"], config["num_hidden_layers"]
    last = layers - 1 + config.get("num_nextn_predict_layers", 0)
    queries = "q_b_proj" if query_rank else "q_proj"
    mixer = f"""{matrix(queries, heads * (plain + 64), query_rank or dim)}
        {matrix("kv_a_proj_with_mqa", 576, dim)}
        {matrix("kv_b_proj", heads * (plain + value), 512)}
        {matrix("o_proj", dim, heads * value)}
        kv_a_layernorm.weight 512"""
    if query_rank:
        mixer += f"{matrix('q_a_proj', query_rank, dim)}\nq_a_layernorm.weight {query_rank}"
    mixture = mlp(f"experts.(0-{count - 1})", dim, width, matrix) + linear("gate", count, dim)
    mixture += mlp("shared_experts", dim, shared * width, matrix)
    if config["topk_method"] == "noaux_tc":
        mixture += f"\ngate.e_score_correction_bias {count} f32"
    tensors = f"""{untied(config["vocab_size"], dim)}
        model.layers.(0-{last}).(input|post_attention)_layernorm.weight {dim}
        {under(f"model.layers.(0-{last}).self_attn", mixer)}
        {mlp(f"model.layers.(0-{first - 1}).mlp", dim, dense, matrix)}
        {under(f"model.layers.({first}-{last}).mlp", mixture)}"""
    if last == layers:  # the layer for multi-token prediction is numbered like one more
        tensors += f"""
            model.layers.{last}.(embed_tokens|shared_head.head).weight {config["vocab_size"]}x{dim}
            model.layers.{last}.(enorm|hnorm|shared_head.norm).weight {dim}
            model.layers.{last}.eh_proj.weight {dim}x{2 * dim}"""
    return Published(config, tensors, unused=rf"model\.layers\.{layers}\.", **facts)


def deepseek_rope(mscale):
    scaling = YARN | dict(type="yarn", factor=40, mscale=mscale, mscale_all_dim=mscale)
    return dict(rope_theta=10000, rope_scaling=scaling, max_position_embeddings=163840)


def deepseek_v2_lite():
    config = sizes("deepseek_v2", 102400, 2048, 27, 16, 16, **deepseek_rope(0.707))
    config |= dict(first_k_dense_replace=1, moe_layer_freq=1, n_group=1, topk_group=1)
    config |= dict(scoring_func="softmax", topk_method="greedy", norm_topk_prob=False)
    facts = dict(values=15_706_484_224, totals=(5_291, 15_706_484_224))
    return latent(config, (10944, 1408), (64, 6, 2), (128, 128), None, **facts)


def deepseek_r1():
    config = sizes("deepseek_v3", 129280, 7168, 61, 128, 128, **deepseek_rope(1.0))
    config |= dict(first_k_dense_replace=3, moe_layer_freq=1, n_group=8, topk_group=4)
    config |= dict(scoring_func="sigmoid", topk_method="noaux_tc", routed_scaling_factor=2.5)
    config |= dict(num_nextn_predict_layers=1, quantization_config=FP8 | {"fmt": "e4m3"})
    facts = dict(values=671_026_419_200, totals=(91_991, 684_531_386_000))
    return latent(config, (18432, 2048), (256, 8, 1), (128, 128), 1536, block_fp8, **facts)


def glm_flash():
    config = sizes("glm4_moe_lite", 154880, 2048, 47, 20, 20, num_nextn_predict_layers=1)
    config |= dict(first_k_dense_replace=1, n_group=1, topk_group=1, topk_method="noaux_tc")
    config |= dict(rope_theta=1000000, rope_scaling=None, partial_rotary_factor=1.0)
    facts = dict(values=29_943_393_920, totals=(9_703, 31_221_488_576))
    return latent(config, (10240, 1536), (64, 4, 1), (192, 256), 768, **facts)


def ministral3():
    rope = YARN | dict(type="yarn", rope_type="yarn", factor=16.0, mscale=1.0, mscale_all_dim=1.0)
    rope |= dict(rope_theta=1e6, original_max_position_embeddings=16384, llama_4_scaling_beta=0.1)
    text = sizes("ministral3", 131072, 3072, 26, 32, 8, head_dim=128, intermediate_size=9216)
    text |= dict(rope_parameters=rope, sliding_window=None, tie_word_embeddings=True)
    text |= dict(max_position_embeddings=262144)
    fp8 = dict(quant_method="fp8", activation_scheme="static", weight_block_size=None)
    config = dict(model_type="mistral3", text_config=text, quantization_config=fp8)
    layer = attention(3072, 4096, 1024, tensor_fp8) + mlp("mlp", 3072, 9216, tensor_fp8)
    tensors = f"""language_model.model.embed_tokens.weight 131072x3072
        language_model.model.norm.weight 3072
        language_model.model.layers.(0-25).(input|post_attention)_layernorm.weight 3072
        {under("language_model.model.layers.(0-25)", layer)}
        (vision_tower.ln_pre|multi_modal_projector.norm).weight 1024"""
    return Published(config, tensors, 3_429_006_336, "vision_tower|multi_modal_projector")


def olmo_attention(dim, keys):
    return f"""{attention(dim, dim, keys)}
        self_attn.q_norm.weight {dim}
        self_attn.k_norm.weight {keys}
        post_(attention|feedforward)_layernorm.weight {dim}"""


def olmo3():
    yarn = YARN | dict(rope_type="yarn", factor=8.0, original_max_position_embeddings=8192)
    config = sizes("olmo3", 100278, 5120, 64, 40, 8, intermediate_size=27648, sliding_window=4096)
    config |= dict(layer_types=[SLIDING, SLIDING, SLIDING, FULL] * 16, rope_theta=500000)
    config |= dict(rope_scaling=yarn | {"attention_factor": 1.2079}, max_position_embeddings=65536)
    layer = olmo_attention(5120, 1024) + mlp("mlp", 5120, 27648)
    tensors = untied(100278, 5120) + under("model.layers.(0-63)", layer)
    return Published(config, tensors, 32_233_522_176, totals=(707, 32_233_522_176))


def olmo_hybrid():
    kinds = [DELTA, DELTA, DELTA, FULL] * 8
    config = sizes("olmo_hybrid", 100352, 3840, 32, 30, 30, intermediate_size=11008)
    config |= dict(linear_num_key_heads=30, linear_num_value_heads=30, layer_types=kinds)
    config |= dict(linear_key_head_dim=96, linear_value_head_dim=192, linear_allow_neg_eigval=True)
    config |= dict(rope_parameters={"rope_theta": None})
    delta = """linear_attn.(q|k)_proj.weight 2880x3840
        linear_attn.(v|g)_proj.weight 5760x3840
        linear_attn.(a|b)_proj.weight 30x3840
        linear_attn.o_proj.weight 3840x5760
        linear_attn.(q|k)_conv1d.weight 2880x1x4
        linear_attn.v_conv1d.weight 5760x1x4
        linear_attn.o_norm.weight 192
        linear_attn.(A_log|dt_bias) 30
        (input|post_attention)_layernorm.weight 3840"""
    tensors = untied(100352, 3840) + mlp("model.layers.(0-31).mlp", 3840, 11008)
    tensors += by_kind("model.layers", kinds, **{DELTA: delta, FULL: olmo_attention(3840, 3840)})
    return Published(config, tensors, 7_430_870_688, totals=(523, 7_430_870_688))


QWEN_FP8 = functools.partial(block_fp8, scales="bf16")
STACKED, SEPARATE = qwen_experts(256, is_stacked=True), qwen_experts(256, is_stacked=False)
SEPARATE_FP8 = qwen_experts(256, is_stacked=False, matrix=QWEN_FP8)
MODELS = {
    "Qwen3.5-0.8B": qwen3_5_dense(
        (1024, 24, 8, 2, 16),
        3584,
        {"mlp_only_layers": []},
        tower=(12, 768, 3072),
        decay="f32",
        values=752_393_024,
        totals=(488, 873_438_784),
    ),
    "Qwen3.6-27B": qwen3_5_dense(
        (5120, 64, 24, 4, 48),
        17408,
        {"output_gate_type": "swish"},
        values=26_895_998_464,
        totals=(1_199, 27_781_427_952),
    ),
    "Qwen3.5-35B-A3B": qwen3_5_moe(STACKED, SEPARATE, decay="f32", totals=(1_811, 35_951_822_704)),
    "Qwen3.6-35B-A3B": qwen3_5_moe(STACKED, STACKED, totals=(1_045, 35_951_822_704)),
    "Qwen3.6-35B-A3B-FP8": qwen3_5_moe(SEPARATE_FP8, SEPARATE_FP8, fp8=True, totals=(64_196, None)),
    "Qwen3-Next-80B-A3B": qwen3_next(),
    "gemma-4-E2B": gemma4_e2b(),
    "gemma-4-26B-A4B": gemma4_moe(),
    "gemma-4-31B": gemma4_dense(
        "gemma4", (5376, 60, 32, 16), 4, "vision_tower.std_scale 1152", 30_697_345_340
    ),
    "gemma-4-12B": gemma4_dense(
        "gemma4_unified", (3840, 48, 16, 8), 1, "vision_embedder.pos_norm.bias 3840", 11_907_350_320
    ),
    "gpt-oss-20b": gpt_oss(),
    "LFM2-1.2B": lfm2(),
    "LFM2-8B-A1B": lfm2_moe(),
    "LFM3-1.7B": lfm3(),
    "DeepSeek-V2-Lite": deepseek_v2_lite(),
    "DeepSeek-R1": deepseek_r1(),
    "GLM-4.7-Flash": glm_flash(),
    "Ministral-3-3B": ministral3(),
    "Olmo-3.1-32B": olmo3(),
    "Olmo-Hybrid-7B": olmo_hybrid(),
}


@pytest.mark.parametrize("name", [name for name in MODELS if MODELS[name].totals])
def test_the_patterns_add_up_to_the_published_totals(name):
    (count, elements), tensors = MODELS[name].totals, MODELS[name].tensors()
    assert len(tensors) == count
    assert elements in (None, sum(math.prod(shape) for shape, _ in tensors.values()))


@pytest.mark.parametrize("name", MODELS)
def test_every_stored_tensor_is_loaded_or_kept(name, tmp_path, monkeypatch):
    published, file = MODELS[name], tmp_path / "model.safetensors"
    (tmp_path / "config.json").write_text(json.dumps(published.config))
    listed = {key: StoredTensor(key, file, *entry) for key, entry in published.tensors().items()}
    monkeypatch.setattr(reading, "list_weights", lambda *_: listed)
    file.touch()
    model = boostr.load(tmp_path, device="meta")  # refuses missing, unexpected or misshapen tensors

    weights = plain_state(model, merged=False)
    if model.config.tie_word_embeddings:
        del weights["lm_head.weight"]
    assert sum(weight.shape.numel() for weight in weights.values()) == published.values
    kept = model.metadata.unread.shapes if model.metadata.unread else {}
    assert set(kept) == set(filter(re.compile(published.unused).match, listed))
    assert model.dtype == torch.bfloat16
    has_head = any(key.endswith(("mtp.fc.weight", "eh_proj.weight")) for key in kept)
    assert (head_of(model) is not None) == has_head  # it refuses wrong tensors too


@pytest.mark.parametrize("name", [n for n in MODELS if n not in ("LFM3-1.7B", "Olmo-Hybrid-7B")])
def test_nothing_in_its_config_is_refused_for_a_gguf_file(name):
    config = reading.parse_config(MODELS[name].config)
    known = {architecture.name for architecture in find_family(config.model_type).gguf}
    assert config_metadata(config)["general.architecture"] in known
