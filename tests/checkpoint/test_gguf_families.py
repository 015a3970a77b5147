"""Every family in and out of GGUF, without llama.cpp. test_gguf_converter.py has the oracle."""

import contextlib
import re
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from hypothesis import given, settings
from hypothesis import strategies as st

import boostr
import gguf_zoo
import ggufs
import tiny
import zoo
from boostr import CheckpointError
from boostr.checkpoint.gguf import reading
from boostr.checkpoint.gguf.header import read_header
from boostr.checkpoint.source import open_source
from boostr.models import registry
from boostr.models.families import llama
from boostr.ops.formats import FORMATS, Fields
from boostr.quant import widening
from boostr.quant.blocks import SCHEMES
from boostr.quant.joined import JoinedWeight
from boostr.quant.schemes import Scheme
from boostr.quant.surgery import quantized_layers
from boostr.quant.weights import give_memory, new_weight
from gguf_zoo import in_blocks, projections

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
IDS = torch.arange(3, 27)[None]
LOADS_AS = {
    "mistral": "llama",
    "gemma4_unified_text": "gemma4_text",
    "glm4_moe_lite": "deepseek_v3",
}
LOADS_AS |= {"granitemoehybrid/dense+attention": "granite"}
_WIDE = dict(hidden_size=256, mamba_d_head=64, linear_key_head_dim=128, linear_value_head_dim=128)


def test_every_family_is_listed_here_or_is_not_in_llama_cpp():
    listed = {re.split("[/+]", name)[0] for name in gguf_zoo.CHANGES}
    assert listed == {name for name in zoo.FAMILIES if registry.find_family(name).gguf}
    assert set(zoo.FAMILIES) - listed == {"lfm3", "olmo_hybrid"}


@pytest.mark.parametrize("name", gguf_zoo.CHANGES)
def test_a_file_has_the_librarys_names_and_comes_back_to_us_and_transformers(
    tmp_path, no_grad, name
):
    path = ggufs.saved(model := gguf_zoo.model(name), tmp_path)
    again, file = boostr.load(path), gguf.GGUFReader(path)
    assert again.config.model_type == LOADS_AS.get(name, model.config.model_type)
    assert again.config.context_length == model.config.context_length
    tiny.assert_matches(again(IDS).logits, model(IDS).logits, 5e-5)
    boostr.save(again, tmp_path / "folder")
    theirs = zoo.reopened(tmp_path / "folder")
    tiny.assert_matches(theirs(IDS, use_cache=False).logits, model(IDS).logits)
    architecture = file.fields["general.architecture"].contents()
    [known] = [key for key, own in gguf.MODEL_ARCH_NAMES.items() if own == architecture]
    names = {gguf.TENSOR_NAMES[tensor] for tensor in gguf.MODEL_TENSORS[known]}
    for tensor in file.tensors:
        stem = re.sub(r"\.(weight|bias|scale)$", "", tensor.name)
        assert re.sub(r"^blk\.\d+", "blk.{bid}", stem) in names


@pytest.mark.parametrize("name", [n for n in gguf_zoo.CHANGES if not re.search("/|[+]", n)])
def test_blocks_keep_their_bits_in_and_out(tmp_path, name):
    kind = Type[list(SCHEMES)[len(name) % len(SCHEMES)]]
    kind = Type.Q5_1 if gguf.GGML_QUANT_SIZES[kind][0] > 32 else kind
    path = in_blocks(ggufs.saved(gguf_zoo.model(name), tmp_path), projections(kind))
    gguf_zoo.assert_loads_exactly(model := boostr.load(path, dtype="float32"), path)
    formats = {layer.weight.scheme.format for layer in quantized_layers(model).values()}
    assert set("+".join(formats).split("+")) == {SCHEMES[kind.name].format}
    assert gguf_zoo.contents(ggufs.saved(model, tmp_path)) == gguf_zoo.contents(path)


@pytest.mark.parametrize(
    "name", ["qwen3_5_text", "qwen3_next", "gpt_oss", "granitemoehybrid", "deepseek_v3"]
)
@settings(max_examples=2)
@given(kinds=st.permutations([Type[name] for name in SCHEMES]))
def test_types_may_differ_within_what_we_hold_as_one_weight(tmp_path, name, kinds):
    seen, short = {}, [kind for kind in kinds if gguf.GGML_QUANT_SIZES[kind][0] == 32]

    def kind_of(part):
        fitting = short if part in ("attn_k_b", "attn_v_b") else kinds
        return projections(seen.setdefault(part, fitting[len(seen) % len(fitting)]))(part)

    path = in_blocks(ggufs.saved(gguf_zoo.model(name, **_WIDE), tmp_path), kind_of)
    gguf_zoo.assert_loads_exactly(model := boostr.load(path, dtype="float32"), path)
    assert gguf_zoo.contents(ggufs.saved(model, tmp_path)) == gguf_zoo.contents(path)


@pytest.mark.parametrize("name", ["qwen3_next", "gpt_oss", "granitemoehybrid", "deepseek_v3"])
def test_a_weight_in_two_formats_computes_and_is_saved_as_its_values(tmp_path, no_grad, name):
    kinds = dict.fromkeys(("attn_qkv", "ffn_gate_exps", "ffn_gate_shexp", "attn_k_b"), Type.Q5_1)
    kinds |= dict.fromkeys(("attn_gate", "ffn_up_exps", "ffn_up_shexp", "attn_v_b"), Type.Q8_0)

    def rounded(name, data, kind):
        wanted = kinds.get(name.split(".")[-2], kind) if name.endswith("weight") else kind
        return gguf.quantize(data, wanted), wanted

    model = boostr.load(ggufs.edited(ggufs.saved(gguf_zoo.model(name), tmp_path), tensors=rounded))
    layers = [m for m in quantized_layers(model).values() if isinstance(m.weight, JoinedWeight)]
    assert layers
    for layer in layers:
        floats, pieces = layer.weight.dequantize(), layer.weight.pieces()
        assert layer.weight.nbytes == sum(p.nbytes for p in pieces) + layer.weight.rows.nbytes
        x = torch.eye(floats.shape[-1])[[0, 17, -1]]  # which no kernel's rounding changes
        chosen = [torch.tensor([[0, 2], [3, 1], [2, 1]])] * (floats.dim() == 3)
        tiny.assert_matches(
            layer(x, *chosen), layer.as_float(torch.nn.Parameter(floats))(x, *chosen)
        )
        wide = widening.widened(layer.weight)
        give_memory([wide], torch.float32, x.device)
        for pair in zip(wide.matrices(), layer.weight.matrices(), strict=True):
            widening.widen_into(*pair)
        assert (wide.dequantize() - floats).abs().max() <= 0.51 / 127 * floats.abs().max()
    want, cache = tiny.dequantised(model)(IDS).logits, model.new_cache(1, IDS.shape[1])
    steps = torch.cat([model(token, cache=cache).logits for token in IDS.split(1, 1)], 1)
    assert (steps - want).abs().median() < 0.02
    assert name == "gpt_oss" or (cache.replay.steps and cache.replay.obstacle is None)
    boostr.save(model, tmp_path / "folder")
    assert torch.equal(tiny.dequantised(boostr.load(tmp_path / "folder"))(IDS).logits, want)


def test_a_k_quant_keeps_its_blocks_where_the_file_permutes_columns(tmp_path):
    source = ggufs.saved(gguf_zoo.model("qwen3_5_text", **_WIDE), tmp_path)
    path = in_blocks(source, {"ssm_out": Type.Q5_K}.get)
    gguf_zoo.assert_loads_exactly(model := boostr.load(path), path)
    assert model.layers[0].linear_attn.out_proj.weight.order is not None
    assert gguf_zoo.contents(ggufs.saved(model, tmp_path)) == gguf_zoo.contents(path)


def test_a_weight_with_its_own_order_of_columns_is_rounded_and_not_scrambled(tmp_path):
    model = boostr.quantize(ggufs.model(), "int4")
    (weight := model.layers[0].mlp.down_proj.weight).order = torch.randperm(96).int()
    with pytest.warns(
        UserWarning, match="1 tensors in int4 were rounded to Q8_0, since GGUF orders"
    ):
        got = boostr.load(ggufs.saved(model, tmp_path)).layers[0].mlp.down_proj.weight.dequantize()
    assert (got - weight.dequantize()).abs().max() <= 0.51 / 127 * got.abs().max()


@pytest.mark.parametrize("format", ["uint2", "uint3", "uint4"])
def test_zero_points_become_the_minimums_of_q4_1(tmp_path, format):
    model = boostr.quantize(ggufs.model(), "int8")
    give_memory(
        [weight := new_weight((64, 96), Scheme(format, (1, 64)))], torch.float32, IDS.device
    )
    levels, held = 1 << weight.scheme.bits, FORMATS[format]
    floats = torch.stack([torch.rand(64, 2) + 1, torch.randint(levels, (64, 2))], -1)
    weight.write_codes(slice(0, 64), held.pack(Fields(torch.randint(levels, (64, 96)))))
    weight.write_scales(slice(0, 64), floats.flatten(1))
    model.layers[0].mlp.down_proj.weight = weight
    with pytest.warns(UserWarning, match=f"1 tensors in {format} were written as Q4_1"):
        got = boostr.load(ggufs.saved(model, tmp_path)).layers[0].mlp.down_proj.weight.dequantize()
    assert (got - weight.dequantize()).abs().max() <= 2 * levels * 2**-11


def test_multipliers_are_folded_into_a_quantised_weights_scales(tmp_path, no_grad):
    model = boostr.quantize(gguf_zoo.model("falcon_h1", tie_word_embeddings=True), "int4")
    with pytest.warns(UserWarning, match="had their scales rounded to fp16"):
        path = ggufs.saved(model, tmp_path)
    assert ggufs.types(path)["blk.0.ssm_in.weight"] == "Q4_0"
    got, want = (tiny.dequantised(m)(IDS).logits for m in (boostr.load(path), model))
    tiny.assert_matches(got, want, 5e-3)


def test_routers_that_a_file_quantises_become_floats(tmp_path):
    source = ggufs.saved(gguf_zoo.model("qwen3_moe"), tmp_path)
    path = in_blocks(source, {"ffn_gate_inp": Type.Q8_0}.get)
    gguf_zoo.assert_loads_exactly(model := boostr.load(path), path)
    assert not quantized_layers(model)


def test_rare_types_become_int8_and_say_what_that_costs(tmp_path):
    source = ggufs.saved(gguf_zoo.model("mixtral", **_WIDE), tmp_path)
    path = in_blocks(source, {"ffn_up_exps": Type.IQ2_XXS, "attn_q": Type.TQ2_0}.get)
    said = r"converted to int8, with rounding: 2 IQ2_XXS, 2 TQ2_0\. They take 0\.3 MB, against 0\.1"
    with pytest.warns(UserWarning, match=said):
        got = tiny.dequantised(boostr.load(path)).state_dict()
    floats = ggufs.edited(path, tensors=lambda name, *held: (gguf.dequantize(*held), Type.F32))
    for name, want in boostr.load(floats).state_dict().items():
        assert (got[name] - want).abs().max() <= 0.51 / 127 * want.abs().max(), name


def rejoined(path, change):
    """A copy with other tensors. `change` edits a dict of each tensor's data and type."""
    held = {t.name: (t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}
    change(held)
    return ggufs.edited(path, tensors=lambda *tensor: None, extra=held)


def joining(name, axis, *members):
    def change(held):
        for first in [key for key in held if key.endswith(f".{members[0]}.weight")]:
            parts = [held.pop(first.replace(members[0], member)) for member in members]
            whole = np.concatenate([data for data, _ in parts], axis)
            held[first.replace(members[0], name)] = whole, parts[0][1]

    return change


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("mixtral", joining("attn_qkv", 0, "attn_q", "attn_k", "attn_v")),
        ("qwen3_5_moe_text", joining("ffn_gate_up_exps", 1, "ffn_gate_exps", "ffn_up_exps")),
    ],
)
def test_tensors_that_a_file_joins_are_cut_in_their_own_bits(tmp_path, name, change):
    path = in_blocks(ggufs.saved(gguf_zoo.model(name), tmp_path), projections(Type.Q4_1))
    again = ggufs.saved(boostr.load(rejoined(path, change)), tmp_path)
    assert gguf_zoo.contents(again) == gguf_zoo.contents(path)


def test_early_files_of_latent_attention_have_one_tensor_and_other_keys(tmp_path, no_grad):
    model = gguf_zoo.model("deepseek_v2/lite")

    def change(held):
        del held["blk.0.attn_k_b.weight"], held["blk.0.attn_v_b.weight"]
        held["blk.0.attn_kv_b.weight"] = (
            model.layers[0].self_attn.kv_b_proj.weight.numpy(),
            Type.F32,
        )

    keys = dict(key_length=40, value_length=16, head_count_kv=4)
    keys |= dict.fromkeys(("key_length_mla", "value_length_mla", "q_lora_rank"))
    keys = {f"deepseek2.attention.{key}": value for key, value in keys.items()}
    path = ggufs.edited(rejoined(ggufs.saved(model, tmp_path), change), keys)
    assert torch.equal(boostr.load(path)(IDS).logits, model(IDS).logits)


def test_layers_that_predict_further_tokens_are_skipped(tmp_path, no_grad):
    path = ggufs.saved(gguf_zoo.model("qwen3_5_text"), tmp_path)
    keys = dict(block_count=3, nextn_predict_layers=1) | {"attention.recurrent_layers": [1, 0, 0]}
    extra = dict.fromkeys(("blk.2.nextn.enorm.weight", "blk.2.attn_norm.weight"), np.ones(64))
    longer = ggufs.edited(path, {f"qwen35.{k}": v for k, v in keys.items()}, extra=extra)
    assert torch.equal(boostr.load(longer)(IDS).logits, boostr.load(path)(IDS).logits)


def test_an_mmproj_file_is_named_as_one(tmp_path):
    path = ggufs.edited(ggufs.saved(ggufs.model(), tmp_path), {"general.architecture": "clip"})
    with pytest.raises(CheckpointError, match=r"model\.gguf: it is an mmproj file"):
        boostr.load(path)


@pytest.mark.parametrize("name", ["gemma3_text", "qwen3_5_moe_text", "nemotron_h"])
def test_a_bf16_models_norms_and_decay_rates_come_back_in_bf16(tmp_path, no_grad, name):
    boostr.save(gguf_zoo.model(name).bfloat16(), tmp_path / "folder")
    model = boostr.load(tmp_path / "folder", quant="int8")
    again = boostr.load(ggufs.saved(model, tmp_path))
    assert again.dtype == torch.bfloat16
    got, want = (tiny.dequantised(m).state_dict() for m in (again, model))
    torch.testing.assert_close(got, want, rtol=0, atol=1e-6)


def test_an_f16_file_of_a_bf16_model_is_run_in_bf16_which_cannot_overflow(tmp_path):
    for dtype in torch.bfloat16, torch.float16:
        assert boostr.load(ggufs.saved(ggufs.model(dtype=dtype).half(), tmp_path)).dtype == dtype


@pytest.mark.parametrize("name", ["qwen3_next", "deepseek_v3", "gemma4_text/experts"])
def test_an_adapter_trains_on_a_file_and_finds_it_again(tmp_path, name):
    kinds = {"attn_gate": Type.Q4_1, "attn_k_b": Type.Q8_0}
    source = ggufs.saved(gguf_zoo.model(name), tmp_path)
    model = boostr.load(in_blocks(source, lambda n: projections(kinds.get(n, Type.Q5_0))(n)))
    rows, output = [{"input_ids": IDS[0].tolist()}], tmp_path / "adapter"
    losses = boostr.finetune(boostr.add_lora(model, rank=2), rows, output, steps=4, lr=3e-3).losses
    assert losses[-1] < losses[0] and not (output / "boostr_base").exists()
    assert torch.equal(boostr.load(output)(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("mixtral", dict(sliding_window=5), "sliding_window of 5"),
        ("phi3", dict(sliding_window=5), "sliding_window of 5"),
        ("qwen3_moe", dict(norm_topk_prob=False), "norm_topk_prob is False"),
        ("qwen3_next", dict(mlp_only_layers=[0]), "mlp_only_layers"),
        ("qwen3_5_text", dict(linear_key_head_dim=16), "linear_key_head_dim"),
        ("smollm3", dict(no_rope_layer_interval=2), "no_rope_layers"),
        ("gemma3_text", dict(query_pre_attn_scalar=11), "query_pre_attn_scalar"),
        ("gemma4_text", dict(layer_types=["full_attention", *["sliding_attention"] * 3]), "shared"),
        ("gpt_oss", dict(swiglu_limit=3.0), "swiglu_limit"),
        ("gpt2", dict(scale_attn_weights=False), "scale_attn_weights"),
        ("olmo3", dict(rope_theta=100.0), "same rope_theta"),
        ("bamba", dict(mamba_proj_bias=True), "mamba_proj_bias"),
        ("falcon_h1", dict(mamba_norm_before_gate=True), "mamba_norm_before_gate"),
        ("nemotron_h", dict(hybrid_override_pattern="ME-"), "not both"),
        ("lfm2_moe", dict(routed_scaling_factor=2.0), "routed_scaling_factor"),
        (
            "deepseek_v2",
            dict(topk_method="group_limited_greedy", n_group=4, topk_group=2),
            "greedy",
        ),
        ("deepseek_v3", dict(rope_scaling=dict(type="linear", factor=2.0)), "mscale_all_dim"),
        ("glm4_moe_lite", dict(mlp_layer_types=["sparse", "dense"]), "dense layers to come first"),
    ],
)
def test_what_llama_cpp_would_run_differently_is_refused(tmp_path, name, changes, words):
    with pytest.raises(CheckpointError, match=f"would run it differently: .*{words}"):
        ggufs.saved(gguf_zoo.model(name, **changes), tmp_path)


def test_a_save_in_parts_replaces_the_earlier_ones(tmp_path, no_grad):
    path = ggufs.saved(model := gguf_zoo.model("mixtral"), tmp_path)
    for most, count in (200_000, 6), ("0.5MB", 2):
        boostr.save(model, path, max_shard_size=most)
        names = [f"model-{n + 1:05}-of-{count:05}.gguf" for n in range(count)]
        assert sorted(file.name for file in tmp_path.iterdir()) == names
        assert torch.equal(boostr.load(tmp_path / names[-1])(IDS).logits, model(IDS).logits)
    boostr.save(model, path, max_shard_size="1GB")
    assert list(tmp_path.iterdir()) == [path]
    for where, most in (path, "many"), (path, 0), (tmp_path / "folder", "1GB"):
        with pytest.raises(ValueError, match="max_shard_size"):
            boostr.save(model, where, max_shard_size=most)


def test_a_save_that_died_between_two_parts_is_finished_on_loading(tmp_path, no_grad):
    old, new, written = ggufs.model(), ggufs.model(), tmp_path / ".boostr-written"
    boostr.save(old, tmp_path / "a.gguf", max_shard_size="300kB")
    boostr.save(new, written / "a.gguf", max_shard_size="300kB")
    first = (written / "a-00001-of-00002.gguf").replace(tmp_path / "a-00001-of-00002.gguf")
    assert torch.equal(boostr.load(first)(IDS).logits, new(IDS).logits)


def test_a_family_of_ones_own_brings_its_own_table(tmp_path, monkeypatch, no_grad):
    monkeypatch.setattr(registry, "_families", dict(registry._families))
    table = replace(llama.GGUF, name="own", tensors={**llama.GGUF.tensors, "norm": "last_norm"})
    boostr.family("own", gguf=table)(llama.llama)
    path = ggufs.saved(model := ggufs.model("own"), tmp_path)
    assert "last_norm.weight" in ggufs.types(path)
    assert (again := boostr.load(path)).config.model_type == "own"
    assert torch.equal(again(IDS).logits, model(IDS).logits)


JUNK = [
    None,
    0,
    1,
    3,
    7,
    2**31,
    2**40,
    -1,
    0.5,
    float("nan"),
    "yarn",
    True,
    [],
    [0, 1],
    [[]],
    ["a"],
]


@settings(max_examples=25)
@pytest.mark.filterwarnings("ignore:.*not applied")
@given(st.sampled_from(list(gguf_zoo.CHANGES)), st.data())
def test_any_value_of_a_key_loads_or_gets_an_error(tmp_path, monkeypatch, name, data):
    path = ggufs.saved(gguf_zoo.model(name), tmp_path)
    metadata, entries = read_header(open_source(path))
    own = [key for key in metadata if not key.startswith(("general", "tokenizer"))]
    for key in data.draw(st.lists(st.sampled_from(own), min_size=3, max_size=3)):
        changed = metadata | {key: data.draw(st.sampled_from(JUNK))}
        monkeypatch.setattr(reading, "read_header", lambda source, m=changed: (m, entries))
        with contextlib.suppress(CheckpointError):
            assert boostr.load(path)(IDS[:, :3]).logits.shape == (1, 3, ggufs.VOCAB)
