"""Tiny random models, built by transformers, which is the oracle."""

import torch
import transformers

from boostr.models.families import find_family

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 97

CONFIGS = {
    "llama": dict(
        vocab_size=VOCAB,
        hidden_size=48,
        intermediate_size=101,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=512,
    ),
    "mamba2": dict(
        vocab_size=VOCAB,
        hidden_size=32,
        num_hidden_layers=2,
        num_heads=8,
        head_dim=8,
        n_groups=2,
        state_size=12,
        chunk_size=8,
    ),
}


def oracle(model_type, **changes):
    """A seeded transformers model in fp32, with norms and biases moved off their defaults."""
    config = transformers.AutoConfig.for_model(model_type, **CONFIGS[model_type] | changes)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model.eval()


def twin(theirs):
    """Our model with the same weights, made without touching the disk."""
    family = find_family(theirs.config.model_type)
    model = family.build(family.config.from_dict(theirs.config.to_dict()))
    weights = theirs.state_dict()
    model.load_state_dict({k: weights[family.checkpoint_name(k)] for k in model.state_dict()})
    return model.eval()


def model(model_type, **changes):
    return twin(oracle(model_type, **changes))


def ids(*shape):
    return torch.randint(VOCAB, shape)


def assert_matches(got, want, tolerance=1e-4):
    torch.testing.assert_close(got, want, atol=tolerance, rtol=tolerance)
