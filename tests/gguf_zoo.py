"""The tiny model of every family that llama.cpp has, with only the settings that it implements."""

import re

import gguf
import torch
from gguf import GGMLQuantizationType as Type

import boostr
import ggufs
import tiny
import zoo

_SIZES = dict(vocab_size=ggufs.VOCAB, hidden_size=64, intermediate_size=96)
_PLAIN = dict(attention_bias=False)
_NO_WINDOW = dict(use_sliding_window=False)
_MAMBA = dict(mamba_proj_bias=False, mamba_d_state=16, mamba_d_head=16)
_GRANITE = dict(_MAMBA, shared_intermediate_size=32, position_embedding_type="nope")
_ONLY_ATTENTION = dict(layer_types=["full_attention"] * 2, position_embedding_type="rope")
_FALCON = dict(_MAMBA, mamba_d_ssm=128, head_dim=16, mamba_norm_before_gate=False)
_NEMOTRON = dict(
    mamba_head_dim=16,
    ssm_state_size=16,
    moe_intermediate_size=32,
    mlp_bias=False,
    n_routed_experts=8,
    moe_shared_expert_intermediate_size=64,
    hybrid_override_pattern="M*E",
)
_QWEN = dict(
    _PLAIN,
    full_attention_interval=2,
    head_dim=128,
    rms_norm_eps=1e-6,
    linear_key_head_dim=32,
    linear_value_head_dim=32,
)
_QWEN_EXPERTS = dict(_QWEN, moe_intermediate_size=32, shared_expert_intermediate_size=64)
_YARN = dict(type="yarn", factor=4.0, original_max_position_embeddings=64)
_LATENT = dict(
    kv_lora_rank=64,
    qk_nope_head_dim=32,
    v_head_dim=16,
    moe_intermediate_size=32,
    attention_bias=False,
)
_MSCALED = dict(_LATENT, q_lora_rank=32, rope_scaling=dict(_YARN, mscale=0.7, mscale_all_dim=0.7))
OSS_ROPE = dict(_YARN, rope_type="yarn", rope_theta=100.0)
_LFM = dict(conv_bias=False)
# The changes to tiny_configs.py. After a "+" comes a second variant of the same config.
CHANGES = {
    "llama": {},
    "mistral": dict(sliding_window=None),
    "mixtral": dict(sliding_window=None),
    "qwen2": _NO_WINDOW,
    "qwen3": _NO_WINDOW | _PLAIN,
    "qwen3_moe": dict(
        _NO_WINDOW, mlp_only_layers=[], norm_topk_prob=True, moe_intermediate_size=32
    ),
    "smollm3": dict(_NO_WINDOW, no_rope_layer_interval=4, num_hidden_layers=4, mlp_bias=False),
    "ministral3": dict(
        rope_parameters=zoo.values("ministral3")["rope_parameters"]
        | dict(mscale=1.0, mscale_all_dim=1.0)
    ),
    "phi3": dict(
        sliding_window=None,
        original_max_position_embeddings=16,
        rope_scaling=dict(
            type="longrope", short_factor=[1, 1, 1, 2, 2, 2], long_factor=[*range(2, 8)]
        ),
    ),
    "olmo2": _PLAIN,
    "olmo3": {},
    "gemma3_text": dict(query_pre_attn_scalar=16, sliding_window_pattern=6, num_hidden_layers=6),
    "gemma4_text": dict(vocab_size_per_layer_input=ggufs.VOCAB, hidden_size_per_layer_input=32),
    "gemma4_text/experts": dict(moe_intermediate_size=32),
    "gemma4_unified_text": _PLAIN,
    "gpt2": dict(scale_attn_by_inverse_layer_idx=False, n_inner=None, n_ctx=256),
    "gpt_oss": dict(
        swiglu_alpha=1.702,
        swiglu_limit=7.0,
        head_dim=16,
        rope_parameters=dict(OSS_ROPE, truncate=False),
    ),
    "granite": {},
    "granitemoehybrid": _GRANITE,
    "granitemoehybrid/dense": dict(_GRANITE, shared_intermediate_size=96),
    "granitemoehybrid+attention": _GRANITE | _ONLY_ATTENTION,
    "granitemoehybrid/dense+attention": dict(
        _GRANITE | _ONLY_ATTENTION, shared_intermediate_size=96
    ),
    "bamba": dict(_MAMBA, attn_rotary_emb=8),
    "mamba2": dict(use_bias=False, head_dim=16, state_size=16, intermediate_size=128),
    "falcon_h1": dict(_FALCON | _PLAIN, projectors_bias=False, mlp_bias=True),
    "falcon_h1/unnormed": _FALCON,
    "nemotron_h": _NEMOTRON,
    "nemotron_h/latent": dict(_NEMOTRON, moe_latent_size=32),
    "nemotron_h+dense": dict(_NEMOTRON, hybrid_override_pattern="M*-", mlp_bias=True),
    "lfm2": dict(_LFM, block_multiple_of=32),
    "lfm2_moe": dict(_LFM, routed_scaling_factor=1.0, moe_intermediate_size=32),
    "qwen3_5_text": _QWEN,
    "qwen3_5_moe_text": _QWEN_EXPERTS,
    "qwen3_next": dict(_QWEN_EXPERTS, mlp_only_layers=[], norm_topk_prob=True),
    "deepseek_v2": dict(_MSCALED, mlp_bias=False, topk_method="greedy", n_group=1, topk_group=1),
    "deepseek_v2/lite": _LATENT,
    "deepseek_v3": dict(_MSCALED, scoring_func="sigmoid"),
    "glm4_moe_lite": dict(
        _LATENT,
        mlp_layer_types=["dense", "sparse"],
        first_k_dense_replace=1,
        rope_interleave=True,
        rms_norm_eps=1e-6,
    ),
}


def values(name, **changes):
    return zoo.values(name.partition("+")[0], **_SIZES | CHANGES[name] | changes)


def oracle(name, **changes):
    return zoo.oracle(name.partition("+")[0], **_SIZES | CHANGES[name] | changes)


def model(name, **changes):
    """With a tokenizer, and with every weight and learned buffer off its default."""
    made = boostr.from_config(values(name, **changes), tokenizer=ggufs.byte_level())
    with torch.no_grad():
        for tensor in made.state_dict(keep_vars=True).values():
            tensor.add_(torch.randn_like(tensor), alpha=0.8 / made.config.hidden_size**0.5)
    return made


def contents(path):
    """The types and bytes of a file's matrices. Its vectors may have gone through exp and log."""
    tensors = (t for t in gguf.GGUFReader(path).tensors if t.name.endswith("weight"))
    return {t.name: (t.tensor_type, t.data.tobytes()) for t in tensors if "norm" not in t.name}


def assert_loads_exactly(model, path):
    """The model has the values of a copy of the file that the gguf package has dequantised."""
    kind = Type.F32
    floats = ggufs.edited(path, tensors=lambda name, *held: (gguf.dequantize(*held), kind))
    got = tiny.dequantised(model).state_dict()
    for name, want in boostr.load(floats, dtype="float32").state_dict().items():
        assert torch.equal(got[name], want), name


def random_blocks(shape, kind):
    """Any bytes are a block. These have small floats wherever a scale may be."""
    count, size = gguf.GGML_QUANT_SIZES[kind]
    raw = torch.randint(256, (*shape[:-1], shape[-1] // count, size), dtype=torch.uint8)
    if kind == Type.MXFP4:
        raw[..., 0] = 120
    else:
        for end in {2, 4, size - 2, size}:
            raw[..., end - 1] = 0x1C
    return raw.flatten(-2).numpy()


def in_blocks(path, kind_of):
    """A copy in which each matrix has random blocks of the type `kind_of(name)`, if that fits."""

    def changed(name, data, kind):
        wanted = kind_of(name.split(".")[-2]) if name.endswith(".weight") else None
        if not wanted or data.ndim < 2 or data.shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0]:
            return data, kind
        return random_blocks(data.shape, wanted), wanted

    return ggufs.edited(path, tensors=changed)


def projections(kind):
    return lambda name: None if re.search("norm|gate_inp$|conv1d|^conv$", name) else kind
