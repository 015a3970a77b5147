"""Quantised weights and adapters on a split model, against one process's."""

import io

import peft
import pytest
import torch
import transformers
from gguf import GGMLQuantizationType as Type
from safetensors.torch import save_file

import boostr
import gguf_zoo
import ggufs
import gptqs
import ranks
import tiny
import zoo
from boostr.checkpoint.adapter_config import OWN_BASE
from boostr.checkpoint.adapter_serving import with_adapters
from boostr.checkpoint.saving import write_checkpoint
from boostr.models.parallel import group_of
from split_models import (
    assert_holds_shares,
    assert_same_files,
    assert_same_gradients,
    assert_same_logits,
    each,
    pair,
)

GPTQ = dict(quant_method="gptq", bits=3, group_size=32, sym=False, desc_act=True)
AWQ = dict(quant_method="awq", bits=4, group_size=32, zero_point=True, version="GEMM")


def check_format(source, options, out):
    whole, split = pair(source, **options)
    assert_holds_shares(whole, split)
    assert_same_logits(whole, split)
    assert_same_files(whole, split, out / f"whole{source.suffix}")
    if quant := options.get("quant"):
        later = boostr.quantize(boostr.load(source, tensor_parallel=True), quant)
        assert_holds_shares(whole, later)
    for model in whole, split:
        torch.manual_seed(0)
        boostr.add_lora(model, rank=2)
    assert_same_files(whole, split, out / "adapter", boostr.save_adapter)
    assert not (out / "adapter" / OWN_BASE).exists()


def formats(cases):
    each(check_format, cases)


def fp8_in_blocks(folder):
    """As DeepSeek publishes it. Both cuts fall inside a block."""
    boostr.save(zoo.model("mistral", **gptqs.SIZES, num_hidden_layers=1), folder)
    tensors = gptqs.load(folder)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        grid = [-(-size // 32) for size in tensors[name].shape]
        tensors[name] = (8 * tensors[name]).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = (1 + torch.rand(grid)) / 8
    save_file(tensors, folder / "model.safetensors")
    config = dict(quant_method="fp8", weight_block_size=[32, 32])
    tiny.edit_json(folder / "config.json", quantization_config=config)
    return folder


def in_mixed_blocks(folder, name, **changes):
    """Neighbours have different types, even those that boostr holds as one weight."""
    kinds, seen = [Type.Q5_1, Type.Q8_0, Type.IQ4_NL], {}

    def kind_of(part):
        return gguf_zoo.projections(seen.setdefault(part, kinds[len(seen) % 3]))(part)

    path = ggufs.saved(gguf_zoo.model(name, **changes), folder, f"{name}.gguf")
    return gguf_zoo.in_blocks(path, kind_of)


def test_quantised_weights_keep_their_values_wherever_they_are_cut(tmp_path):
    boostr.save(zoo.model("gpt_oss"), tmp_path / "experts")
    boostr.save(zoo.model("gpt2"), tmp_path / "transposed")
    wide = gguf_zoo.model("llama", hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    cases = [
        (gptqs.saved(tmp_path / "gptq", "gptq", GPTQ), {}),
        (gptqs.saved(tmp_path / "awq", "awq", AWQ), {}),
        (fp8_in_blocks(tmp_path / "fp8"), {}),
        (in_mixed_blocks(tmp_path, "deepseek_v3"), {}),
        (gguf_zoo.in_blocks(ggufs.saved(wide, tmp_path), gguf_zoo.projections(Type.Q4_K)), {}),
        (tmp_path / "experts", dict(quant="int4")),
        (tmp_path / "transposed", dict(quant="fp8")),
    ]
    ranks.run(2, formats, [(*case, tmp_path / f"out{at}") for at, case in enumerate(cases)])


@torch.no_grad()
def with_exact_factors(model):
    """Their products have no rounding error, so merged weights can be compared to the bit."""
    for name, parameter in model.named_parameters():
        if "lora_" in name or "modules_to_save" in name:
            parameter.copy_(torch.randint(-3, 4, parameter.shape) / 16)
    return model


def check_adapter(adapter, out):
    whole, split = pair(adapter)
    assert_holds_shares(whole, split)
    assert_same_gradients(whole, split)
    assert_same_files(whole, split, out / "adapter", boostr.save_adapter)
    assert not (out / "adapter" / OWN_BASE).exists()
    assert_same_files(whole, split, out / "merged")
    assert_holds_shares(boostr.merge_lora(whole), boostr.merge_lora(split))
    assert_same_logits(whole, split)


def adapting(folder, cases):
    each(check_adapter, cases)
    base, out = folder / "llama", folder / "out"

    served = [with_adapters(model, {"a": folder / "plain"}) for model in pair(base)]
    for model in served:
        model.select(["a", None])
    assert_same_logits(*served)

    whole, split = pair(base)
    for model in whole, split:
        torch.manual_seed(0)
        boostr.add_lora(boostr.add_tokens(model, ["<a>", "wibble"]), rank=2)
    assert_same_gradients(whole, split)

    # One rank's edit is enough for the adapter to need a copy of the whole base.
    if group_of(split).rank == 1:
        split.layers[0].mlp.up_proj.weight.data.mul_(2)
    boostr.save_adapter(split, out / "edited")
    assert (out / "edited" / OWN_BASE).exists()
    assert_same_logits(boostr.load(out / "edited"), split)

    split = boostr.load(base, tensor_parallel=True)
    with pytest.raises(ValueError, match="cannot calibrate a model that is split"):
        boostr.quantize(split, "int4", calibration=True)
    with pytest.raises(ValueError, match="only a share of the model"):
        write_checkpoint(split, out, out)
    for share in split, split.state_dict():
        with pytest.raises(TypeError, match=r"use boostr\.save"):
            torch.save(share, io.BytesIO())
    split.load_state_dict(split.state_dict())
    if group_of(split).rank == 1:
        split.lm_head.weight.data[0, 0] = torch.nan
    with pytest.raises(boostr.CheckpointError, match="holds NaN"):
        boostr.save(split, out / "never")
    with pytest.raises(ValueError, match="the path to save to must be the same"):
        boostr.save(split, out / f"never{group_of(split).rank}")
    assert not [*out.glob("never*")]


@pytest.mark.filterwarnings("ignore:::peft")
def test_adapters_load_train_merge_serve_and_are_saved_whole(tmp_path):
    boostr.save(tiny.talker(), base := tmp_path / "llama")
    boostr.save(zoo.model("deepseek_v3"), tmp_path / "deepseek")
    tables = dict(rank=2, targets=["embed_tokens", "lm_head", "o_proj"])
    models = {
        "plain": boostr.add_lora(boostr.load(base), rank=2),
        "tables": boostr.add_lora(boostr.load(base, quant="int4"), **tables),
        "tokens": boostr.add_tokens(boostr.load(base, quant="int8"), ["</s>", "<a>"]),
        "experts": boostr.add_lora(boostr.load(tmp_path / "deepseek"), rank=2, experts=True),
    }
    for name, model in models.items():
        boostr.save_adapter(with_exact_factors(model), tmp_path / name)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(base)
    theirs.resize_token_embeddings(tiny.FIRST_PIECE + 3, mean_resizing=False)
    config = peft.LoraConfig(r=2, modules_to_save=["embed_tokens", "lm_head"])
    with_exact_factors(peft.get_peft_model(theirs, config)).save_pretrained(tmp_path / "resized")
    cases = [(tmp_path / name, tmp_path / "out" / name) for name in (*models, "resized")]
    ranks.run(2, adapting, tmp_path, cases)
