"""Latent attention and its families, beyond what holds for every family."""

import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import boostr
import tiny
import zoo
from boostr import ops
from boostr.models.layers import latent
from tiny import assert_matches

LITE = "deepseek_v2/lite"


def decoded(model, ids, sizes):
    cache = model.new_cache(*ids.shape)
    return torch.cat([model(part, cache=cache).logits for part in ids.split(sizes, 1)], 1), cache


def with_random_adapter(model):
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.normal_(0, 0.3)
    return model.eval()


def test_the_cache_holds_only_the_latent_and_the_shared_key():
    [state] = zoo.model(LITE).new_cache(2, 16).layers
    assert [tensor.shape for tensor in state.tensors()] == [(2, 1, 16, 20 + 8)]


@settings(max_examples=10)
@given(sizes=st.lists(st.integers(1, 30), min_size=1, max_size=5), most=st.integers(1, 4000))
def test_any_split_and_any_group_of_heads_give_the_same_logits(sizes, most):
    model, ids = zoo.model(LITE), tiny.ids(2, sum(sizes))
    with torch.no_grad(), pytest.MonkeyPatch.context() as patch:
        want = model(ids).logits
        patch.setattr(latent, "_MOST_EXPANDED", most)
        assert_matches(decoded(model, ids, sizes)[0], want)


def test_a_long_chunk_is_expanded_in_groups_and_a_short_one_is_absorbed(monkeypatch, no_grad):
    model = zoo.model(LITE)
    cache = model.new_cache(1, 64)
    monkeypatch.setattr(latent, "_MOST_EXPANDED", 2 * 50 * (10 + 14))
    for length, expected in (50, (2, 0)), (3, (1, 2)):
        with ops.trace() as calls:
            model(tiny.ids(1, length), cache=cache)
        assert (calls["attention", "cpu"], calls["head_linear", "cpu"]) == expected


def test_a_trimmed_row_goes_on_as_if_it_had_stopped_there(no_grad):
    model, ids = zoo.model(LITE), tiny.ids(1, 9)
    cache = model.new_cache(1, 16)
    model(torch.cat([ids[:, :6], tiny.ids(1, 5)], 1), cache=cache)
    cache.trim(0, 6)
    assert not cache.layers[0].latents[0, 0, 6:].any()
    assert_matches(model(ids[:, 6:], cache=cache).logits, model(ids).logits[:, 6:])


def test_prompts_that_share_a_prefix_generate_as_they_do_alone():
    model, start = zoo.model(LITE), tiny.ids(1, 70)[0].tolist()
    prompts, options = [[*start, 5, 6], [*start, 7], [9]], dict(max_new_tokens=5, ignore_eos=True)
    together = boostr.generate_batch(model, prompts, temperature=0, **options)
    alone = [boostr.generate(model, prompt, temperature=0, **options) for prompt in prompts]
    assert [result.tokens for result in together] == [result.tokens for result in alone]


@pytest.mark.parametrize("quant", [None, *tiny.QUANTS])
def test_an_adapter_is_absorbed_in_a_replayed_step(quant, monkeypatch, no_grad):
    model, ids = zoo.model(LITE, first_k_dense_replace=1), tiny.ids(2, 12)
    model = boostr.quantize(model, quant) if quant else model
    with_random_adapter(boostr.add_lora(model, rank=3, targets=["kv_b_proj"]))
    monkeypatch.setattr(latent, "_MOST_EXPANDED", 1)
    with ops.use_backend("reference"):
        want = model(ids).logits
        assert_matches(decoded(model, ids, [8, 1, 1, 1, 1])[0], want)
    got, cache = decoded(model, ids, [8, 1, 1, 1, 1])
    assert cache.replay.steps == 3
    assert (got - want).norm() / want.norm() < (2e-2 if quant else 1e-5)


def test_an_adapter_of_pefts_is_not_skipped(no_grad):
    model, ids = zoo.model(LITE), tiny.ids(1, 8)
    before = model(ids).logits
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["kv_b_proj"]), model)
    want = with_random_adapter(model)(ids).logits
    assert (want - before).abs().max() > 1e-2
    assert_matches(decoded(model, ids, [4, 1, 1, 1, 1])[0], want)


@pytest.mark.parametrize("kind", ["float", "quantised", "adapted", "adapted base"])
def test_a_hook_is_not_skipped(kind, no_grad):
    model, ids = zoo.model(LITE, first_k_dense_replace=1), tiny.ids(1, 8)
    if kind != "float":
        boostr.quantize(model, "fp8") if kind == "quantised" else boostr.add_lora(model)
    layer, before = model.layers[0].self_attn.kv_b_proj, model(ids).logits
    layer = layer.base_layer if kind == "adapted base" else layer
    layer.register_forward_hook(lambda module, args, out: (3 * out).sin())
    want = model(ids).logits
    assert (want - before).abs().max() > 1e-2
    assert_matches(decoded(model, ids, [4, 1, 1, 1, 1])[0], want)


def test_a_replayed_step_sees_a_weight_that_changed_in_place(no_grad):
    model, ids = zoo.model(LITE), tiny.ids(1, 4)
    cache = model.new_cache(1, 4)
    for token in ids[:, :3].split(1, 1):
        model(token, cache=cache)
    model.layers[0].self_attn.kv_b_proj.weight.data.normal_()  # one layer, so the cache stays valid
    assert_matches(model(ids[:, 3:], cache=cache).logits, model(ids).logits[:, 3:])
    assert cache.replay.steps == 3


def test_a_checkpoint_in_fp8_blocks_with_a_prediction_layer_loads_and_is_kept(tmp_path, no_grad):
    zoo.saved(tmp_path, "deepseek_v3")
    file, ids = tmp_path / "model.safetensors", tiny.ids(1, 9)
    floats, coded = {name: t.clone() for name, t in load_file(file).items()}, {}
    floats["model.layers.2.eh_proj.weight"] = torch.randn(32, 64)
    floats |= {n.replace(".1.", ".2.", 1): t + 1 for n, t in floats.items() if "layers.1." in n}
    for name in [name for name in floats if "_proj" in name]:
        q, scale = ops.fp8_quantize(floats[name], granularity=(4, 4))
        coded |= {name: q, f"{name}_scale_inv": scale}
        floats[name] = ops.fp8_dequantize(q, scale, granularity=(4, 4))
    save_file(floats, file)
    want = boostr.load(tmp_path)(ids).logits
    save_file(floats | coded, file)
    fp8 = dict(quant_method="fp8", weight_block_size=[4, 4])
    tiny.edit_json(tmp_path / "config.json", quantization_config=fp8)
    got, cache = decoded(model := boostr.load(tmp_path), ids, [6, 1, 1, 1])
    assert_matches(got, want)
    assert cache.replay.steps == 2
    boostr.save(model, tmp_path / "again")
    again = load_file(tmp_path / "again/model.safetensors")
    for name, tensor in (floats | coded).items():
        if "layers.2." in name:
            assert torch.equal(again[name].float(), tensor.float())
    assert_matches(boostr.load(tmp_path / "again")(ids).logits, want)


def test_only_the_declared_prediction_layers_go_unused():
    config = zoo.model("deepseek_v3", num_nextn_predict_layers=2).config
    unused = [config.is_unused(f"model.layers.{layer}.enorm.weight") for layer in range(1, 5)]
    assert unused == [False, True, True, False]


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("deepseek_v2", "norm_topk_prob", True),
        ("deepseek_v2", "scoring_func", "sigmoid"),
        ("deepseek_v2", "topk_method", "noaux_tc"),
        ("deepseek_v2", "num_experts_per_tok", None),
        ("deepseek_v2", "n_group", 3),
        ("deepseek_v3", "scoring_func", "softmax"),
        ("deepseek_v3", "moe_layer_freq", 2),
        ("deepseek_v3", "qk_rope_head_dim", 7),
        ("deepseek_v3", "num_experts_per_tok", 5),
        ("glm4_moe_lite", "mlp_layer_types", ["dense"]),
    ],
)
def test_a_setting_that_would_give_wrong_answers_is_refused(name, key, value):
    with pytest.raises(boostr.CheckpointError, match=key):
        boostr.from_config(zoo.values(name, **{key: value}), device="meta")
