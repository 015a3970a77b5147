"""Configs, in every spelling, and the RoPE angles that they lead to."""

import json
from pathlib import Path

import pytest
import torch
import transformers

import boostr
import tiny

LLAMA = tiny.CONFIGS["llama"] | {"model_type": "llama"}
MAMBA = tiny.CONFIGS["mamba2"] | {"model_type": "mamba2"}
SHARED = [
    path
    for path in sorted((Path(__file__).parents[3] / "shared/configs").glob("*.json"))
    if json.loads(path.read_text()).get("model_type") in tiny.CONFIGS
]


def logits(config):
    torch.manual_seed(0)
    with torch.no_grad():
        return boostr.from_config(config | {"initializer_range": 0.2})(tiny.ids(1, 256)).logits


def cos_sin(model, positions):
    positions = torch.tensor([positions])
    return model.layers[0].self_attn.rope.cos_sin(positions, positions + 1)


def test_rope_theta_is_found_in_each_of_its_places():
    want = logits(LLAMA | {"rope_theta": 500000})
    assert not torch.allclose(want, logits(LLAMA), atol=1e-3)
    assert torch.equal(want, logits(LLAMA | {"rope_parameters": {"rope_theta": 5e5}}))
    assert torch.equal(
        want,
        logits(
            LLAMA | {"rope_theta": 1, "rope_scaling": None, "rope_parameters": {"rope_theta": 5e5}}
        ),
    )


def test_rope_scaling_replaces_rope_parameters():
    new = {"rope_parameters": {"rope_type": "linear", "factor": 2}}
    old = {"rope_scaling": {"type": "linear", "factor": 2.0}, "rope_parameters": {"rope_theta": 7}}
    assert torch.equal(logits(LLAMA | new), logits(LLAMA | old))


@pytest.mark.parametrize("cast", [True, False])
def test_neither_a_cast_nor_autocast_spoils_the_angles(cast):
    model, positions = boostr.from_config(LLAMA), [256, 257, 30001, *range(8000, 8016)]
    with torch.autocast("cpu", torch.bfloat16, enabled=not cast):
        cos, sin = cos_sin(model.to(torch.bfloat16) if cast else model, positions)
    angles = torch.tensor(positions).double()[:, None] / 1e4 ** (torch.arange(6).double() / 6)
    tiny.assert_matches((cos.double(), sin.double()), (angles.cos(), angles.sin()), 2e-3)
    assert len(cos.unique(dim=0)) == len(positions)


@pytest.mark.parametrize(("given", "want"), [({"attention_factor": 1.0}, 1.0), ({}, 1.1386)])
def test_yarns_attention_factor(given, want):
    model = boostr.from_config(
        LLAMA | {"rope_scaling": {"rope_type": "yarn", "factor": 4, **given}}
    )
    assert cos_sin(model, [0])[0][0, 0].item() == pytest.approx(want, abs=1e-4)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (LLAMA | {"model_type": "gptj"}, "'gptj'.*llama, mamba2"),
        ({"hidden_size": 8}, "no model_type"),
        (LLAMA | {"rope_scaling": {"rope_type": "spiral"}}, "rope_type.*spiral"),
        (LLAMA | {"rope_scaling": {"type": "linear"}}, "factor' is missing"),
        (LLAMA | {"rope_scaling": "linear"}, "rope_scaling"),
        (LLAMA | {"rope_scaling": {"type": "longrope", "short_factor": [1]}}, "short_factor"),
        (LLAMA | {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (LLAMA | {"hidden_act": "gelu"}, "hidden_act"),
        (LLAMA | {"head_dim": 7}, "head_dim"),
        (LLAMA | {"hidden_size": "48"}, "hidden_size"),
        (LLAMA | {"hidden_size": -48}, "hidden_size"),
        (LLAMA | {"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        (LLAMA | {"mlp_bias": "false"}, "mlp_bias"),
        (LLAMA | {"num_key_value_heads": 3}, "num_key_value_heads"),
        (LLAMA | {"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        (LLAMA | {"torch_dtype": "int8"}, "torch_dtype"),
        (MAMBA | {"num_heads": 4}, "num_heads"),
        (MAMBA | {"n_groups": 3}, "n_groups"),
        (MAMBA | {"time_step_limit": [1, 0]}, "time_step_limit"),
    ],
)
def test_a_value_that_is_not_supported_is_named(config, named):
    with pytest.raises(boostr.CheckpointError, match=named):
        boostr.from_config(config)


@pytest.mark.parametrize("config", [LLAMA, MAMBA | {"rescale_prenorm_residual": True}])
def test_fresh_weights_have_the_variance_that_transformers_gives_them(config):
    config = config | {"hidden_size": 256, "num_heads": 64, "pad_token_id": None}
    theirs = tiny.twin(
        transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    )
    ours = boostr.from_config(config)
    assert not ours.training
    for (name, got), want in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        assert got.square().mean().item() == pytest.approx(want.square().mean().item(), rel=0.3), (
            name
        )


@pytest.mark.parametrize("path", SHARED, ids=lambda path: path.stem)
def test_real_configs_give_transformers_parameter_count(path):
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(path)
        )
    ours = boostr.from_config(path, device="meta")
    assert sum(parameter.numel() for parameter in ours.parameters()) == theirs.num_parameters()


def test_a_limit_past_fp32_is_no_limit():
    values = tiny.CONFIGS["mamba2"] | {"model_type": "mamba2", "time_step_limit": [0, 1e308]}
    assert boostr.from_config(values).config.time_step_limit == (0, float("inf"))
