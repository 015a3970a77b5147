"""Checkpoints that auto-round writes, against its own dequantised weights."""

import pytest
import torch

import boostr
import gptqs
import tiny
import zoo
from boostr import ops
from boostr.quant.surgery import quantized_layers

auto_round = pytest.importorskip("auto_round")
MIXED = {"q_proj": dict(bits=8), "o_proj": dict(bits=16), "lm_head": dict(bits=4, group_size=64)}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("format", "packing", "settings"),
    [
        ("auto_gptq", "gptq", dict(bits=4, sym=False)),
        ("auto_gptq", "gptq", dict(bits=3, sym=False, group_size=-1)),
        ("auto_gptq", "gptq", dict(bits=2, sym=True, group_size=64)),
        ("auto_gptq", "gptq", dict(bits=4, sym=True, layer_config=MIXED)),
        ("auto_awq", "awq", dict(bits=4, sym=False)),
        ("auto_awq", "awq", dict(bits=4, sym=True)),
        ("auto_round", "gptq", dict(bits=8, sym=True)),
        ("auto_round", "gptq_v2", dict(bits=2, sym=False, layer_config=MIXED)),
        ("auto_round:gptqmodel", "gptq_v2", dict(bits=3, sym=False)),
        ("llm_compressor", None, dict(bits=4, sym=True)),
    ],
)
def test_its_files_open_and_our_packers_write_the_same(format, packing, settings, tmp_path):
    theirs = tiny.oracle("llama", hidden_size=64, intermediate_size=96, vocab_size=288)
    options = dict(iters=0, disable_opt_rtn=True, device_map="cpu", group_size=32) | settings
    (tool := auto_round.AutoRound(theirs, tiny.tokenizer(), **options)).quantize()
    layers = {
        name: (layer.weight.detach().float().clone(), layer.bits, layer.scale, layer.zp)
        for name, layer in theirs.named_modules()
        if getattr(layer, "bits", 16) < 16
    }
    tool.save_quantized(str(tmp_path), format=format)
    [folder] = [path.parent for path in tmp_path.rglob("config.json")]

    ours, tensors = quantized_layers(boostr.load(folder)), gptqs.load(folder)
    assert len(ours) == len(layers) >= 13
    for name, (want, bits, scales, zeros) in layers.items():
        weight = ours[name.removeprefix("model.")].weight
        # The tool rounds its dequantised weights to its own 16-bit dtype.
        torch.testing.assert_close(weight.dequantize(torch.float32), want, rtol=2**-8, atol=0)
        if packing:
            zeros = torch.as_tensor(zeros).expand(scales.shape).long()
            groups = torch.arange(want.shape[1]) // weight.scheme.block(want.shape)[1]
            codes = (weight.dequantize(torch.float32) / scales[:, groups]).round() + zeros[
                :, groups
            ]
            for leaf, tensor in gptqs.packed(packing, bits, codes, scales, zeros).items():
                assert torch.equal(tensor, tensors[f"{name}.{leaf}"])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name", ["mixtral", "qwen3_moe", "granitemoehybrid", "gemma4_text/experts"]
)
def test_its_mixtures_of_experts_open(name, tmp_path):
    sizes = {key: size for key, size in gptqs.SIZES.items() if key in zoo.values(name)}
    theirs = zoo.oracle(name, vocab_size=288, **sizes)
    options = dict(iters=0, disable_opt_rtn=True, device_map="cpu", group_size=32)
    (tool := auto_round.AutoRound(theirs, tiny.tokenizer(), **options)).quantize()
    want = theirs.float()(ids := tiny.ids(1, 20)).logits
    tool.save_quantized(str(tmp_path), format="auto_round")
    with ops.use_backend("reference"):
        got = boostr.load(tmp_path, dtype="float32")(ids).logits
    # The tool rounds its dequantised weights to bf16, which may change a token's experts.
    assert ((got - want).norm(dim=-1) / want.norm(dim=-1)).median() < 0.02
