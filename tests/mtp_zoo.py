"""Tiny checkpoints with a multi-token prediction head, stored as their makers store it."""

import re

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

import tiny
import zoo

_ATTENTION = dict(num_hidden_layers=1, layer_types=["full_attention"])
# A model of just these layers has the head's blocks.
BLOCKS = {
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"), _ATTENTION),
    "deepseek_v3": dict(num_hidden_layers=1, first_k_dense_replace=0),
    "glm4_moe_lite": dict(num_hidden_layers=1, mlp_layer_types=["sparse"]),
    **{name: dict(hybrid_override_pattern="*E") for name in ("nemotron_h", "nemotron_h/latent")},
}


def _ends(name, last):
    """Where the head's blocks begin, its two input norms, its projection and its final norm."""
    if name.startswith("qwen"):
        own = "layers.", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"
        return [f"mtp.{part}" for part in own]
    if name.startswith("nemotron"):
        own = "", "0.enorm", "0.hnorm", "0.eh_proj", "1.final_layernorm"
        return [f"mtp.layers.{part}" for part in own]
    own = "", "enorm", "hnorm", "eh_proj", "shared_head.norm"
    return [f"model.layers.{last}.{part}" for part in own]


def stored(folder):
    return {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}


def store(folder, tensors):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def saved(folder, name, **changes):
    """Writes a checkpoint. Returns its head: from ids and hidden states to its own and logits."""
    body = zoo.oracle(name, **changes | BLOCKS[name])
    body.save_pretrained(folder)
    own = stored(folder)
    config = zoo.saved(folder, name, **changes).config
    dim, last = config.hidden_size, config.num_hidden_layers
    start, *ends = _ends(name, last)
    blocks = r"^\w+\.layers\." + (r"0\." if start.startswith("model") else "")
    head = {re.sub(blocks, start, key): t for key, t in own.items() if re.match(blocks, key)}
    enorm, hnorm, project = torch.rand(dim) + 0.5, torch.rand(dim) + 0.5, torch.randn(dim, 2 * dim)
    norm = next(t for key, t in own.items() if re.fullmatch(r"\w+\.norm(_f)?\.weight", key))
    values = enorm, hnorm, project / dim**0.5, norm
    head |= {f"{end}.weight": value for end, value in zip(ends, values, strict=True)}
    if start.startswith("model"):
        copies = "embed_tokens", "shared_head.head"
        head |= {f"{start}{copy}.weight": torch.randn(config.vocab_size, dim) for copy in copies}
    store(folder, stored(folder) | head)
    if not name.startswith("qwen"):
        tiny.edit_json(folder / "config.json", num_nextn_predict_layers=1)
    if name.startswith("nemotron"):
        return _by_formula(_opened(folder), body, *values[:3])
    return _by_transformers(_opened(folder), name)


def _opened(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def _by_transformers(theirs, name):
    """It reads the head from the folder itself, once it is told that there is one."""
    config = theirs.config
    config.num_mtp_layers, config.mtp_mlp_layer_types = 1, ["sparse"]
    if name.startswith("qwen"):
        config.mtp_layer_types = ["full_attention"]
    else:
        theirs._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{config.num_hidden_layers}"]
    head = MtpModel.from_pretrained(theirs).eval()

    def run(ids, hidden):
        positions = torch.arange(1, ids.shape[1] + 1)[None]
        out = head.forward_layer(0, hidden, positions, None, input_ids=ids)
        return out, theirs.lm_head(out)

    return run


def _by_formula(theirs, body, enorm, hnorm, project):
    """transformers has no head for Nemotron-H, so this puts one together from its layers."""

    def norm(x, weight):
        return torch.rms_norm(x, weight.shape, weight, theirs.config.layer_norm_epsilon)

    def run(ids, hidden):
        both = torch.cat([norm(theirs.get_input_embeddings()(ids), enorm), norm(hidden, hnorm)], -1)
        out = body.base_model(inputs_embeds=both @ project.T, use_cache=False).last_hidden_state
        return out, theirs.lm_head(out)

    return run


def head_of(model):
    return model.metadata.mtp and model.metadata.mtp.head_for(model)


def logits(model, ids, hidden):
    """Of our head, in one pass."""
    pairs = torch.cat([model.embed_tokens(ids), hidden.to(model.dtype)], -1)
    return model.compute_logits(head_of(model)(inputs_embeds=pairs).last_hidden_state)
