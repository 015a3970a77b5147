"""What single families do, and the spellings of their configs."""

import copy
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import boostr
import tiny
import zoo
from tiny import assert_matches


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gemma3_text", {}),
        (
            "phi3",
            {"rope_scaling": {"type": "su", "short_factor": [1, 2, 3], "long_factor": [4, 5, 6]}},
        ),
        ("qwen2", {"use_sliding_window": False, "sliding_window": 0}),
        ("mixtral", {"num_experts": 3}),
        ("qwen3_moe", {"decoder_sparse_step": 2, "norm_topk_prob": True}),
        ("smollm3", {"no_rope_layers": [0, 1]}),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}),
        ("mistral", {"sliding_window": None, "num_key_value_heads": 4}),
        ("bamba", {"partial_rotary_factor": 1.0}),
        ("bamba", {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.75}}),
        ("granitemoehybrid", {"layer_types": ["mamba", "attention"]}),
        ("nemotron_h", {"mamba_n_groups": 4, "mamba_d_conv": 3, "attention_bias": True}),
        ("qwen3_next", {"layer_types": None, "full_attention_interval": 2}),
        ("qwen3_5_text", {"rope_parameters": {"rope_theta": 900, "mrope_section": [2, 1, 1]}}),
        ("qwen3_5_moe_text", {"rms_norm_eps": 1e-6}),
        ("qwen3_next", {"rms_norm_eps": 1e-6}),
        ("gemma4_text/experts", {"rms_norm_eps": 1e-6}),
        ("gemma4_text", {"rms_norm_eps": 1e-6}),
        ("lfm3", {"norm_eps": 1e-5}),
        ("gemma4_text", {"num_global_key_value_heads": 1}),  # only for attention_k_eq_v
        ("gemma4_unified_text", {"layer_types": None, "num_hidden_layers": 3}),
        ("lfm2", {"layer_types": None, "full_attn_idxs": [0], "block_ff_dim": 50}),
        ("lfm2", {"tie_embedding": False, "block_auto_adjust_ff_dim": False}),
        ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False}),
        ("lfm3", {"layer_types": None, "num_hidden_layers": 5, "sliding_window": 3}),
        ("olmo3", {"rope_theta": 300.0, "rms_norm_eps": 1e-5}),
        ("olmo_hybrid", {"rope_parameters": None, "layer_types": None}),
        ("olmo_hybrid", {"linear_allow_neg_eigval": False, "linear_key_head_dim": None}),
        ("gpt2", {"scale_attn_weights": False, "n_inner": None, "tie_word_embeddings": False}),
    ],
    ids=str,
)
def test_a_config_as_publishers_write_it_is_read_and_saved(name, changes, tmp_path, no_grad):
    """transformers saves every key in its own latest spelling, so its file is replaced."""
    config, ids = tmp_path / "config.json", tiny.ids(1, 13)
    config.write_text(text := json.dumps(zoo.values(name, **changes)))
    theirs = tiny.randomised(transformers.AutoConfig.from_pretrained(tmp_path))
    theirs.save_pretrained(tmp_path)
    config.write_text(text)
    model, want = boostr.load(tmp_path), theirs(ids).logits
    assert_matches(model(ids).logits, want)
    boostr.save(model, tmp_path)
    assert_matches(zoo.reopened(tmp_path)(ids).logits, want, 0)
    assert boostr.load(tmp_path).config == model.config


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("mistral", "layer_types", ["full_attention"]),
        ("qwen2", "layer_types", ["full_attention", "chunked_attention"]),
        ("qwen3", "sliding_window", 0),
        ("qwen3", "partial_rotary_factor", 0.5),
        ("phi3", "partial_rotary_factor", 1.5),
        ("gemma3_text", "hidden_activation", "gelu"),
        ("gemma3_text", "use_bidirectional_attention", True),
        ("gemma3_text", "rope_parameters", {"rope_theta": 5}),
        ("granite", "logits_scaling", 0),
        ("mixtral", "num_experts_per_tok", 5),
        ("bamba", "z_loss_coefficient", 0.1),
        ("bamba", "mamba_d_head", 7),
        ("granitemoehybrid", "position_embedding_type", "alibi"),
        ("nemotron_h", "hybrid_override_pattern", "M?"),
        ("nemotron_h", "n_group", 3),
        ("falcon_h1", "ssm_multipliers", [1, 1]),
        ("qwen3_5_text", "linear_num_key_heads", 3),
        ("qwen3_5_text", "output_gate_type", "sigmoid"),
        ("gemma4_text", "use_bidirectional_attention", "all"),
        ("gemma4_text", "num_kv_shared_layers", 3),
        ("gemma4_text", "per_layer_config", {"0": {"head_dim": 4}}),
        ("gemma4_text", "per_layer_config", {"1": {"head_dim": 4}, "3": {"head_dim": 8}}),
        ("gemma4_text/experts", "top_k_experts", None),
        ("lfm2", "layer_types", ["conv", "sliding_attention"]),
        ("gpt2", "activation_function", "relu"),
        ("olmo_hybrid", "linear_dt_min", 0),
        ("gpt2", "add_cross_attention", True),
    ],
    ids=str,
)
def test_a_value_that_is_not_supported_is_refused_by_name(name, key, value):
    with pytest.raises(boostr.CheckpointError, match=key):
        boostr.from_config(zoo.values(name, **{key: value}), device="meta")


def test_gemmas_embedding_scale_is_rounded_as_in_transformers(tmp_path):
    theirs, ids = zoo.saved(tmp_path, "gemma3_text").bfloat16(), tiny.ids(1, 50)
    got = boostr.load(tmp_path, dtype="bfloat16").embed_tokens(ids)
    assert torch.equal(got, theirs.get_input_embeddings()(ids))


def test_nemotrons_prediction_heads_are_not_loaded(tmp_path):
    zoo.saved(tmp_path, "nemotron_h")
    tensors = {name: t.clone() for name, t in load_file(tmp_path / "model.safetensors").items()}
    save_file(tensors | {"mtp.layers.0.norm.weight": torch.ones(3)}, tmp_path / "model.safetensors")
    assert torch.equal(boostr.load(tmp_path).norm.weight, tensors["backbone.norm_f.weight"])


def test_lfm3s_published_rope_is_proportional_and_is_saved_so(tmp_path, no_grad):
    theirs, ids = zoo.saved(tmp_path, "lfm3"), tiny.ids(1, 9)
    ropes = copy.deepcopy(theirs.config.rope_parameters)
    ropes["full_attention"]["rope_type"] = "default"
    tiny.edit_json(tmp_path / "config.json", rope_parameters=ropes)
    boostr.save(model := boostr.load(tmp_path), tmp_path)
    for other in model, zoo.reopened(tmp_path):
        assert_matches(other(ids).logits, theirs(ids).logits)


def test_deepseek_v2_has_no_prediction_layer_to_skip(tmp_path):
    zoo.saved(tmp_path, "deepseek_v2")
    tiny.edit_json(tmp_path / "config.json", num_hidden_layers=1)
    with pytest.raises(boostr.CheckpointError, match=r"unexpected tensors model\.layers\.1"):
        boostr.load(tmp_path)


def test_phi3_prefills_again_when_the_long_factors_begin(no_grad):
    model = zoo.model("phi3", original_max_position_embeddings=8, sliding_window=None)
    prompts, options = (
        [[5, 6, 7, 8, 9], [4] * 8],
        dict(max_new_tokens=6, ignore_eos=True, logprobs=True),
    )
    alone = [boostr.generate(model, prompt, **options) for prompt in prompts]
    cached = boostr.generate(model, prompts[0], cache=model.new_cache(1, 20), **options)
    for done in *alone, cached, *boostr.generate_batch(model, prompts, **options):
        ids = torch.tensor([done.prompt_tokens + done.tokens])
        ends = range(len(done.prompt_tokens), ids.shape[1])
        want = [
            model(ids[:, :end]).logits[0, -1].log_softmax(0)[ids[0, end]].item() for end in ends
        ]
        assert_matches(done.logprobs, want)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("phi3", {"resid_pdrop": 0.3}),
        ("mixtral", {"router_jitter_noise": 0.3}),
        ("gpt2", {"resid_pdrop": 0.3, "embd_pdrop": 0.2}),
    ],
)
def test_noise_is_only_for_training(name, changes, tmp_path, no_grad):
    theirs, ids = zoo.saved(tmp_path, name, **changes), tiny.ids(1, 9)
    model = boostr.load(tmp_path)
    for training in False, True:
        with torch.random.fork_rng():
            want = theirs.train(training)(ids).logits
        assert_matches(model.train(training)(ids).logits, want)
