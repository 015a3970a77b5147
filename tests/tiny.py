"""Tiny random models, built by transformers, which is the oracle."""

import copy
import json
from itertools import chain
from pathlib import Path

import torch
import transformers
from hypothesis import strategies as st
from safetensors.torch import load_file

from boostr.models.registry import find_family
from boostr.quant.surgery import dequantize

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 97
QUANTS = "fp8", "int8", "int4"
ROOT = Path(__file__).parents[1]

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
    return randomised(config)


def randomised(config, auto=transformers.AutoModelForCausalLM):
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = auto.from_config(config)
        learned = "correction_bias", "expert_bias", "layer_scalar"
        biases = [t for name, t in model.named_buffers() if name.endswith(learned)]
        for tensor in *model.parameters(), *biases:
            tensor.add_(torch.randn_like(tensor), alpha=0.1)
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


def hybrid():
    """A Mamba2 block and then a Llama block, from the shared layers. It has no oracle."""
    mixed = model("llama", hidden_size=32)
    mixed.layers[0] = model("mamba2").layers[0]
    return mixed


def frozen(op, args, kwargs):
    """The float tensors of a call that take no gradient."""
    if op.__name__.startswith(("int_", "qlora_", "fp8_")):
        return args[2:4] if "expert" in op.__name__ else args[1:3]
    return [kwargs["bias"]] if op.__name__ == "route" else []


def dequantised(model):
    dequantize(floats := copy.deepcopy(model))
    return floats


def saved(folder, model_type, *, max_shard_size="1GB", **changes):
    """Has transformers write a checkpoint, and returns its model."""
    theirs = oracle(model_type, **changes)
    theirs.save_pretrained(folder, max_shard_size=max_shard_size)
    return theirs


def edit_json(path, *, remove=(), **changes):
    values = json.loads(path.read_text())
    path.write_text(json.dumps({k: v for k, v in values.items() if k not in remove} | changes))


def script(model, tokens):
    """Makes a model emit these ids, then the last one for ever, whatever it reads."""
    emitted = {}

    def force(module, args, kwargs, out):
        cache = kwargs["cache"]
        emitted[cache] = count = emitted.get(cache, -1) + 1
        out.logits.fill_(-10.0)[..., tokens[min(count, len(tokens) - 1)]] = 10.0

    model.register_forward_hook(force, with_kwargs=True)
    return model


def reading(model):
    """A list that gains the number of real tokens in each of the model's passes."""
    counts = []

    def count(_, arguments):
        ids, mask = (*arguments, None)[:2]
        counts.append(ids.numel() if mask is None else int(mask.sum()))

    model.register_forward_pre_hook(count)
    return counts


def sentences():
    """A strategy for lists of ids, which are made of so few phrases that many begin alike."""
    phrases = st.sampled_from([[*range(17)], [*range(9), *range(30, 41)], [5], [6, 7, 8]])
    return st.lists(phrases, min_size=1, max_size=4).map(lambda parts: [*chain(*parts)])


def tokenizer(*, template=None, pieces=()):
    """In Llama 2's style: it adds a BOS and a leading space, and falls back to bytes."""
    from tokenizers import Tokenizer, decoders, models, normalizers, processors

    names = ["<unk>", "<s>", "</s>", "\u2581", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    vocabulary = {name: number for number, name in enumerate(names)}
    core = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>", byte_fallback=True))
    space = normalizers.Replace(" ", "\u2581")
    core.normalizer = normalizers.Sequence([normalizers.Prepend("\u2581"), space])
    steps = decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )


TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{{ opening }}{% endif %}"
)
FIRST_PIECE = 260


def talker(model_type="llama", *, template=TEMPLATE, pieces=(), **changes):
    """A tiny model with a tokenizer, whose `pieces` have the ids from FIRST_PIECE on."""
    ours = model(model_type, vocab_size=FIRST_PIECE + len(pieces), **changes)
    ours.tokenizer = tokenizer(template=template, pieces=pieces)
    ours.generation_config = {"eos_token_id": 2}
    return ours


def randomise_adapter(model):
    """Ours or peft's, so that it changes the logits."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                parameter.normal_(0, 0.1)
    return model


def rows(*lengths):
    generator = torch.Generator().manual_seed(0)
    return [
        {"input_ids": torch.randint(VOCAB, (n,), generator=generator).tolist()} for n in lengths
    ]


def training_state(folder):
    tensors = load_file(folder / "training_state.safetensors")
    return {name: tensor.clone() for name, tensor in tensors.items() if "/" in name}


def first_gradients(folder):
    """Of a run of one step, after which Adam's means are a tenth of them."""
    return {name: 10 * t for name, t in training_state(folder).items() if "exp_avg/" in name}
