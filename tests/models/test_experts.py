"""Mixtures of experts, beyond what holds for every family."""

import copy

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import boostr
import tiny
import zoo
from boostr import ops
from tiny import assert_matches


@pytest.mark.parametrize("quant", [None, *tiny.QUANTS])
def test_a_decode_step_reads_only_the_chosen_experts(quant, no_grad):
    model = zoo.model("mixtral", num_hidden_layers=1, num_local_experts=16)
    mixture = (boostr.quantize(model, quant) if quant else model).layers[0].block_sparse_moe
    ids, unchosen = tiny.ids(1, 4), torch.ones(16, dtype=torch.bool)

    def note(router, args, out):
        unchosen[out[1]] = False

    with mixture.gate.register_forward_hook(note):
        want = model(ids).logits
    for layer in mixture.experts.children():
        (layer.weight.scales if quant else layer.weight)[unchosen] = torch.nan
    cache = model.new_cache(1, 4)
    got = torch.cat([model(token, cache=cache).logits for token in ids.split(1, 1)], 1)
    assert_matches(got, want, 1e-2 if quant else 1e-4)
    assert cache.replay.steps == 3


@pytest.mark.parametrize("name", ["mixtral", "granitemoehybrid"])
def test_the_balancing_loss_is_that_of_transformers(name, tmp_path):
    theirs, ids = zoo.saved(tmp_path, name), tiny.ids(2, 9)
    mask = (torch.arange(9) < torch.tensor([[9], [4]])).long()
    labels = ids.masked_fill(mask == 0, -100)
    out = boostr.load(tmp_path)(ids, mask, labels=labels)
    assert_matches(out.aux_loss, theirs(ids, mask, output_router_logits=True).aux_loss, 1e-5)
    assert_matches(out.loss, theirs(ids, mask, labels=labels).loss, 1e-5)  # it is not added


@pytest.mark.parametrize("options", [{}, {"packing": False}, {"recompute": True}], ids=str)
@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
def test_full_fine_tuning_balances_the_routers(name, options, tmp_path):
    model, rows = zoo.model(name), tiny.rows(9, 4)
    ids = torch.tensor([rows[0]["input_ids"], rows[1]["input_ids"] + [0] * 5])
    out = (before := copy.deepcopy(model))(
        ids, torch.arange(9) < torch.tensor([[9], [4]]), labels=ids
    )
    plain = out.loss - 0.1 * out.aux_loss * model.config.output_router_logits
    (plain + 0.1 * out.aux_loss).backward()
    result = boostr.finetune(model, rows, tmp_path, precision="fp32", max_grad_norm=0, **options)
    assert_matches(result.losses, [plain.item()], 1e-5)
    want = {f"exp_avg/{name}": parameter.grad for name, parameter in before.named_parameters()}
    assert_matches(tiny.first_gradients(tmp_path), want, 1e-5)


@pytest.mark.parametrize("quant", [None, "int4", "fp8"])
@pytest.mark.parametrize("name", zoo.EXPERTS)
def test_an_adapter_on_the_experts_trains_reopens_and_merges(name, quant, tmp_path):
    theirs, ids = zoo.saved(tmp_path / "base", name), tiny.ids(1, 9)
    model = boostr.load(tmp_path / "base", quant=quant)
    targets = {path.split(".")[-1] for path, _ in model.named_modules() if ".experts." in path} - {
        "weight"
    }
    boostr.add_lora(model, rank=4, targets=targets)
    losses = boostr.finetune(model, tiny.rows(30), tmp_path / "out", steps=3, lr=3e-3).losses
    assert losses[-1] < losses[0]
    assert all(p.any() for path, p in model.named_parameters() if "lora_B" in path)
    with torch.no_grad(), ops.use_backend("reference"):
        want = model(ids).logits
        assert_matches(boostr.load(tmp_path / "out")(ids).logits, want, 0)
        assert_matches(boostr.merge_lora(model)(ids).logits, want)
        if name in ("mixtral", "qwen3_moe") and not quant:
            assert_matches(
                peft.PeftModel.from_pretrained(theirs, tmp_path / "out")(ids).logits, want
            )


@pytest.mark.parametrize("name", zoo.EXPERTS)
def test_routers_that_train_beside_an_adapter_go_to_peft_and_back(name, tmp_path, no_grad):
    theirs, ids = zoo.saved(tmp_path / "base", name), tiny.ids(1, 9)
    model = boostr.add_lora(boostr.load(tmp_path / "base"), targets=["o_proj"])
    for path, parameter in model.named_parameters():
        if path.endswith("gate.weight"):
            parameter.normal_().requires_grad_()
    boostr.save_adapter(model, tmp_path / "ours")
    adapted = peft.PeftModel.from_pretrained(copy.deepcopy(theirs), tmp_path / "ours")
    assert_matches(adapted(ids).logits, model(ids).logits)

    router = "router" if name == "granitemoehybrid" else "gate"
    config = peft.LoraConfig(target_modules=["o_proj"], modules_to_save=[router])
    adapted = peft.get_peft_model(theirs, config).eval()
    for path, tensor in adapted.state_dict().items():
        if "lora_" in path or "modules_to_save" in path:
            tensor.normal_(0, 0.3)
    adapted.save_pretrained(tmp_path / "theirs")
    boostr.save_adapter(
        boostr.load(tmp_path / "base", adapter=tmp_path / "theirs"), tmp_path / "again"
    )
    assert_matches(boostr.load(tmp_path / "again")(ids).logits, adapted(ids).logits)


def test_the_default_adapter_leaves_the_experts_and_routers():
    model = boostr.add_lora(zoo.model("mixtral"))
    assert all(".self_attn." in name for name, p in model.named_parameters() if p.requires_grad)


def test_a_router_that_needs_fp32_keeps_it(tmp_path):
    want = zoo.saved(tmp_path, "nemotron_h").model.layers[2].mixer.gate
    router = boostr.load(tmp_path, dtype="bfloat16").layers[2].mixer.gate
    assert_matches(router.state_dict(), want.state_dict(), 0)
    assert torch.equal(router.half().e_score_correction_bias, want.e_score_correction_bias)


def test_experts_in_fp8_blocks_load_as_they_are(tmp_path, no_grad):
    zoo.saved(tmp_path, "qwen3_moe")
    file, ids = tmp_path / "model.safetensors", tiny.ids(1, 9)
    floats, coded = {name: t.clone() for name, t in load_file(file).items()}, {}
    for name in [name for name in floats if ".experts." in name]:
        q, scale = ops.fp8_quantize(floats[name], granularity=(16, 24))
        coded |= {name: q, f"{name}_scale_inv": scale}
        floats[name] = ops.fp8_dequantize(q, scale, granularity=(16, 24))
    save_file(floats, file)
    want = boostr.load(tmp_path)(ids).logits
    save_file(floats | coded, file)
    settings = dict(quant_method="fp8", weight_block_size=[16, 24])
    tiny.edit_json(tmp_path / "config.json", quantization_config=settings)
    with ops.trace() as calls:
        assert_matches(boostr.load(tmp_path)(ids).logits, want)
    assert calls["fp8_expert_linear", "cpu"] == 6

    del coded[name], coded[f"{name}_scale_inv"]
    save_file(floats | coded, file)
    with pytest.raises(boostr.CheckpointError, match=r"experts\.5.* is not quantised like"):
        boostr.load(tmp_path)


@pytest.mark.parametrize("name", ["mixtral", "granitemoehybrid"])
def test_quantised_experts_reopen_in_transformers(name, tmp_path, no_grad):
    model, ids = boostr.quantize(zoo.model(name), "fp8"), tiny.ids(1, 9)
    boostr.save(model, tmp_path)
    assert_matches(zoo.reopened(tmp_path)(ids).logits, model(ids).logits)


def test_a_missing_expert_is_named(tmp_path):
    zoo.saved(tmp_path, "mixtral")
    tiny.edit_json(tmp_path / "config.json", num_local_experts=5)
    with pytest.raises(boostr.CheckpointError, match=r"missing.*experts\.4\.w1\.weight"):
        boostr.load(tmp_path)


def test_a_group_is_rated_by_its_best_expert_or_by_its_best_two(backend):
    logits = torch.tensor([[2.0, -9.0, 1.8, 1.7]])
    chosen = [ops.route(logits, 1, groups=2, rated_by=count)[1].item() for count in (1, 2)]
    assert chosen == [0, 2]


def test_the_normalisers_epsilon_counts_when_the_scores_are_small(backend):
    logits = torch.tensor([[-13.0, -14.0, -15.0]])
    weights, _ = ops.route(logits, 2, scoring="sigmoid", eps=1e-6)
    scores = logits[:, :2].sigmoid()
    assert_matches(weights, scores / (scores.sum() + 1e-6), 1e-5)
