"""What single families do, and the spellings of their configs."""

import json

import peft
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
    ],
    ids=str,
)
def test_a_value_that_is_not_supported_is_refused_by_name(name, key, value):
    with pytest.raises(boostr.CheckpointError, match=key):
        boostr.from_config(zoo.values(name, **{key: value}), device="meta")


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_the_text_half_of_a_multimodal_gemma_opens(prefix, tmp_path, no_grad):
    vision = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
    config = transformers.Gemma3Config(
        text_config=zoo.values("gemma3_text"),
        vision_config=dict(vision, image_size=8, patch_size=4),
        mm_tokens_per_image=4,
    )
    (theirs := tiny.randomised(config)).save_pretrained(tmp_path)
    stored = load_file(tmp_path / "model.safetensors").items()
    tensors = {name.replace("language_model.model.", prefix): t.clone() for name, t in stored}
    assert f"{prefix}norm.weight" in tensors and any("vision_tower" in name for name in tensors)
    save_file(tensors, tmp_path / "model.safetensors")
    model, ids = boostr.load(tmp_path), tiny.ids(1, 13)
    assert_matches(model(ids).logits, theirs(input_ids=ids).logits)
    boostr.save(model, tmp_path / "text")
    assert_matches(zoo.reopened(tmp_path / "text")(ids).logits, model(ids).logits)
    boostr.save_adapter(tiny.randomise_adapter(boostr.add_lora(model)), tmp_path / "adapter")
    adapted = peft.PeftModel.from_pretrained(theirs, tmp_path / "adapter")
    for other in adapted, boostr.load(tmp_path / "adapter"):
        assert_matches(other(input_ids=ids).logits, model(ids).logits)


def test_gemmas_embedding_scale_is_rounded_as_in_transformers(tmp_path):
    theirs, ids = zoo.saved(tmp_path, "gemma3_text").bfloat16(), tiny.ids(1, 50)
    got = boostr.load(tmp_path, dtype="bfloat16").embed_tokens(ids)
    assert torch.equal(got, theirs.get_input_embeddings()(ids))


def test_nemotrons_prediction_heads_are_not_loaded(tmp_path):
    zoo.saved(tmp_path, "nemotron_h")
    tensors = {name: t.clone() for name, t in load_file(tmp_path / "model.safetensors").items()}
    save_file(tensors | {"mtp.layers.0.norm.weight": torch.ones(3)}, tmp_path / "model.safetensors")
    assert torch.equal(boostr.load(tmp_path).norm.weight, tensors["backbone.norm_f.weight"])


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
    ("name", "changes"), [("phi3", {"resid_pdrop": 0.3}), ("mixtral", {"router_jitter_noise": 0.3})]
)
def test_noise_is_only_for_training(name, changes, tmp_path, no_grad):
    theirs, ids = zoo.saved(tmp_path, name, **changes), tiny.ids(1, 9)
    model = boostr.load(tmp_path)
    for training in False, True:
        with torch.random.fork_rng():
            want = theirs.train(training)(ids).logits
        assert_matches(model.train(training)(ids).logits, want)
