import copy

import pytest
import torch

import boostr
import tiny
from boostr import ops

TABLES = ["embed_tokens", "lm_head"]


def adapted(model, **options):
    return tiny.randomise_adapter(boostr.add_lora(model, **options))


def test_a_new_adapter_changes_nothing_and_is_all_that_trains(model, backend):
    ids = tiny.ids(2, 40)
    want, projections = model(ids).logits, [n for n, _ in model.named_modules() if "_proj" in n]
    if model.config.model_type == "mamba2":  # peft would refuse the others
        projections = [name for name in projections if name.endswith("in_proj")]
    assert boostr.add_lora(model) is model and not any(m.training for m in model.modules())
    tiny.assert_matches(model(ids).logits, want, 1e-5)
    model.train()(ids, labels=ids).loss.backward()
    grads = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    assert list(grads) == [f"{path}.lora_{factor}" for path in projections for factor in "AB"]
    assert all(grads[f"{path}.lora_B"].any() for path in projections)


@pytest.mark.parametrize("targets", [None, TABLES])
def test_replayed_decoding_matches_the_merged_model(model, backend, no_grad, targets):
    merged, ids = boostr.merge_lora(copy.deepcopy(adapted(model, targets=targets))), tiny.ids(2, 45)
    cache = model.new_cache(2, 45)
    got = [model(part, cache=cache).logits for part in ids.split([40, 1, 1, 1, 1, 1], 1)]
    tiny.assert_matches(torch.cat(got, 1), merged(ids).logits)
    assert cache.replay.steps == (4 if backend == "cpu" else 0), cache.replay.obstacle
    assert all(p.requires_grad for p in merged.parameters())


def test_an_fp32_adapter_on_a_bf16_model_is_replayed(model, no_grad):
    exact = adapted(model.bfloat16(), dropout=0.5)
    assert {p.dtype for p in exact.parameters() if p.requires_grad} == {torch.float32}
    ids, cache = tiny.ids(1, 6), model.new_cache(1, 6)
    got = torch.cat([model(token, cache=cache).logits for token in ids.split(1, 1)], 1)
    want = exact.float()(ids).logits
    assert cache.replay.steps == 5 and (got - want).norm() < 0.03 * want.norm()


@pytest.mark.parametrize("targets", [["lm_head"], ["embed_tokens"], TABLES])
def test_merging_into_a_tied_table_parts_it(targets, no_grad, tmp_path):
    model, ids = (
        adapted(tiny.model("llama", tie_word_embeddings=True), targets=targets),
        tiny.ids(1, 9),
    )
    want, before = model(ids).logits, copy.deepcopy(model.state_dict())
    boostr.save(model, tmp_path)
    tiny.assert_matches(model.state_dict(), before, 0)
    tiny.assert_matches(boostr.load(tmp_path)(ids).logits, want)
    tiny.assert_matches(boostr.merge_lora(model)(ids).logits, want)


def test_an_adapted_head_still_forms_no_logits(backend):
    model, ids = adapted(tiny.model("llama"), targets="lm_head").train(), tiny.ids(2, 9)
    trained = [p for p in model.parameters() if p.requires_grad]
    with ops.trace() as calls:
        fused = model(ids, labels=ids).loss
    plain = model(ids, labels=ids, keep_logits=True).loss
    assert calls["linear_cross_entropy", backend] == 1
    tiny.assert_matches(torch.autograd.grad(fused, trained), torch.autograd.grad(plain, trained))


def test_a_hook_on_an_adapted_projection_still_runs(no_grad):
    model, seen = tiny.model("llama"), []
    model.layers[0].mlp.up_proj.register_forward_hook(lambda *args: seen.append(args))
    merged, ids = boostr.merge_lora(copy.deepcopy(adapted(model))), tiny.ids(1, 5)
    tiny.assert_matches(model(ids).logits, merged(ids).logits)
    assert len(seen) == 2


def test_dropout_acts_only_in_training(no_grad):
    model, ids = adapted(tiny.model("llama"), dropout=0.5), tiny.ids(1, 9)
    assert torch.equal(model(ids).logits, model(ids).logits)
    assert not torch.equal(model.train()(ids).logits, model(ids).logits)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(rank=0), "rank"),
        (dict(alpha=float("nan")), "alpha"),
        (dict(dropout=1), "dropout"),
        (dict(targets=["q_proj", "in_proj"]), r"among .*up_proj.*not \['in_proj'\]"),
        (dict(targets=[]), "targets"),
    ],
)
def test_a_bad_option_changes_nothing(options, message):
    model = tiny.model("llama")
    with pytest.raises(ValueError, match=message):
        boostr.add_lora(model, **options)
    assert all(p.requires_grad for p in model.parameters())


def test_one_adapter_at_a_time(tmp_path):
    model = tiny.model("llama")
    for call in boostr.merge_lora, lambda model: boostr.save_adapter(model, tmp_path):
        with pytest.raises(ValueError, match="no adapter"):
            call(model)
    with pytest.raises(ValueError, match="already has an adapter"):
        boostr.add_lora(boostr.add_lora(model))
