"""Writes GPTQ and AWQ checkpoints. `test_auto_round.py` holds these packers to a real tool's."""

import json

import numpy as np
import torch
from safetensors.torch import load_file, save_file

import zoo

SIZES = dict(hidden_size=64, intermediate_size=96, moe_intermediate_size=32, head_dim=16)


def streams(codes, bits):
    """Packs each row of codes into int32 words, lowest bits first."""
    flat = (codes.long().numpy()[..., None] >> np.arange(bits) & 1).reshape(len(codes), -1)
    flat = np.pad(flat, ((0, 0), (0, -flat.shape[1] % 32))).astype(np.uint8)
    return torch.from_numpy(np.packbits(flat, 1, "little").copy().view(np.int32))


def packed(packing, bits, codes, scales, zeros):
    """The tensors for codes [N, K], and for scales and zero points [N, G]."""
    if packing == "awq":
        rows = torch.arange(len(codes)).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
        qweight, qzeros = (streams(t[rows].T, bits) for t in (codes, zeros))
    else:
        qweight = streams(codes, bits).T.contiguous()
        qzeros = streams(zeros.T - 1 * (packing == "gptq"), bits)
        if packing == "gptqmodel":
            qzeros -= streams(torch.ones_like(zeros.T), bits)
    return dict(qweight=qweight, qzeros=qzeros, scales=scales.T.contiguous())


def random_layer(shape, packing, bits=4, group_size=32, sym=True, desc_act=False, order=None, **_):
    """Its tensors, and the weight that they stand for."""
    size = shape[1] if group_size == -1 else group_size
    order = (torch.randperm if desc_act else torch.arange)(shape[1]) if order is None else order
    g_idx = order // size
    grid = shape[0], int(g_idx.max()) + 1
    codes, scales = torch.randint(2**bits, shape), ((torch.rand(grid) + 1) / 2**bits / 8).half()
    zeros = torch.full(grid, 2 ** (bits - 1)) if sym else torch.randint(2**bits, grid)
    tensors = packed(packing, bits, codes, scales, zeros)
    tensors |= {} if packing == "awq" else {"g_idx": g_idx.int()}
    return tensors, (codes - zeros[:, g_idx]) * scales.float()[:, g_idx]


def is_projection(name, tensor):
    is_router = name.endswith((".gate.weight", "_gate.weight"))
    in_block = ".layers." in name or ".h." in name
    return in_block and tensor.dim() == 2 and name.endswith(".weight") and not is_router


def saved(folder, packing, config, name="mistral", layers=None, **changes):
    """Writes folder/"float" and folder/"packed", which stand for the same weights.

    `layers` maps the ends of modules' names to their own settings, or to None for floats.
    """
    sizes = {key: size for key, size in SIZES.items() if key in zoo.values(name)}
    for kind in "float", "packed":
        zoo.saved(folder / kind, name, **sizes | {"vocab_size": 128} | changes)
    floats, tensors = {k: t.clone() for k, t in load(folder / "float").items()}, {}
    usual = config | {"sym": config.get("sym", not config.get("zero_point"))}
    for key, tensor in floats.items():
        module = key.removesuffix(".weight")
        own = [options for end, options in (layers or {}).items() if module.endswith(end)]
        if own == [None] or not (own or is_projection(key, tensor)):
            tensors[key] = tensor
            continue
        upright = tensor.T if name == "gpt2" else tensor
        parts, weight = random_layer(upright.shape, packing, **usual | (own[0] if own else {}))
        upright.copy_(weight)
        tensors |= {f"{module}.{leaf}": part for leaf, part in parts.items()}
    save(floats, folder / "float")
    save(tensors, folder / "packed")
    values = json.loads((folder / "packed/config.json").read_text())
    (folder / "packed/config.json").write_text(json.dumps(values | {"quantization_config": config}))
    return folder / "packed"


def load(folder):
    return {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}


def save(tensors, folder):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
