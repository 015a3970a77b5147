"""What holds for every family, from a tiny checkpoint that transformers saved."""

import copy
import json
import re
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers

import boostr
import tiny
import zoo
from boostr import ops
from boostr.models import registry
from tiny import assert_matches

REAL_CONFIGS = sorted((tiny.ROOT.parent / "shared/configs").glob("*.json"))
LENGTH = 19  # over three windows, and two chunks


@pytest.fixture(scope="module", params=zoo.CONFIGS)
def saved(request, tmp_path_factory):
    folder, theirs = tmp_path_factory.mktemp("family"), zoo.oracle(request.param)
    theirs.save_pretrained(folder)
    return SimpleNamespace(name=request.param, folder=folder, theirs=theirs)


@pytest.fixture
def model(saved):
    return boostr.load(saved.folder)


def decoded(model, ids, sizes, mask=None):
    cache, masks = (
        model.new_cache(*ids.shape),
        [None] * len(sizes) if mask is None else mask.split(sizes, 1),
    )
    parts = zip(ids.split(sizes, 1), masks, strict=True)
    return torch.cat([model(*part, cache=cache).logits for part in parts], 1), cache


def matrices(model):
    return {k: p for k, p in model.named_parameters() if p.dim() > 1 and not k.endswith(".bias")}


def test_every_family_is_here():
    assert set(zoo.FAMILIES) == registry._families.keys()


def test_logits_and_gradients_match_transformers(saved, model, tmp_path):
    ids, theirs = tiny.ids(2, LENGTH), copy.deepcopy(saved.theirs)
    ids[0, 4] = 3  # the pad's id, whose row takes no gradient
    want = theirs(ids, labels=ids)
    want.loss.backward()
    for parameter in theirs.parameters():  # so that they come under our names
        parameter.data = parameter.grad
    theirs.save_pretrained(tmp_path)
    gradients = dict(boostr.load(tmp_path).named_parameters())
    for backend in "reference", "cpu":
        with ops.use_backend(backend), ops.trace() as calls:
            assert_matches(model.eval()(ids).logits, want.logits)
            loss = model.train()(ids, labels=ids).loss
            assert_matches(loss, want.loss, 1e-5)
            got = torch.autograd.grad(loss, list(model.parameters()))
        assert_matches(dict(zip(gradients, got, strict=True)), gradients, 2e-5)
        assert {used for _, used in calls} == {backend}


def test_embeddings_mean_what_they_do_in_transformers(saved, model, no_grad):
    ids, given = tiny.ids(1, 4), torch.randn(1, 4, 32)
    if saved.name == "gemma4_text":  # transformers raises too, unless they are rows of its table
        with pytest.raises(ops.InvalidArgument, match="per-layer embeddings"):
            model(inputs_embeds=given)
        return
    assert_matches(model(inputs_embeds=given).logits, saved.theirs(inputs_embeds=given).logits)
    assert_matches(model(inputs_embeds=model.embed_tokens(ids)).logits, model(ids).logits, 0)


def test_cached_equals_uncached_and_is_replayed(model, backend, no_grad):
    ids = tiny.ids(2, LENGTH)
    got, cache = decoded(model, ids, [3, 1, 1, 1, 2, 7, 1, 1, 1, 1])
    assert_matches(got, model(ids).logits)
    assert backend == "reference" or (cache.replay.steps, cache.replay.obstacle) == (6, None)


def test_padded_equals_alone(model, no_grad):
    ids, mask = tiny.ids(3, LENGTH), torch.ones(3, LENGTH, dtype=torch.bool)
    mask[0, :9] = mask[1, 12:] = mask[2, 2::3] = False
    whole, (cached, _) = model(ids, mask).logits, decoded(model, ids, [7, 1, 1, 1, 8, 1], mask)
    for row, real in enumerate(mask):
        alone = model(ids[row, real][None]).logits[0]
        assert_matches((whole[row, real], cached[row, real]), (alone, alone))


def test_packed_equals_alone(model, no_grad):
    documents = [tiny.ids(1, length) for length in (7, 1, 11)]
    positions = torch.cat([torch.arange(ids.shape[1]) for ids in documents])[None]
    got = model(torch.cat(documents, 1), position_ids=positions).logits
    assert_matches(got, torch.cat([model(ids).logits for ids in documents], 1))


def test_what_is_saved_reopens_in_transformers(saved, model, tmp_path, no_grad):
    boostr.save(model, tmp_path)
    ids, theirs = tiny.ids(1, LENGTH), zoo.reopened(tmp_path)
    assert type(theirs) is type(saved.theirs)
    assert_matches(theirs(ids).logits, saved.theirs(ids).logits, 0)
    assert boostr.load(tmp_path).config == model.config


def test_an_adapter_learns_and_goes_to_peft(saved, model, tmp_path):
    refuses = model.config.model_type in ("mamba2", "falcon_h1", "nemotron_h")  # out_proj
    paths = [path for path, m in model.layers.named_modules() if isinstance(m, torch.nn.Linear)]
    targets = [path for path in paths if "out_proj" not in path] if refuses else None
    rows, ids = tiny.rows(12), tiny.ids(1, LENGTH)
    boostr.add_lora(model, rank=2, targets=targets)
    losses = boostr.finetune(model, rows, tmp_path, steps=3, lr=3e-3, precision="fp32").losses
    assert losses[-1] < losses[0]
    with torch.no_grad():
        got = model(ids).logits
        assert (got - saved.theirs(ids).logits).abs().max() > 1e-2
        assert_matches(boostr.load(tmp_path)(ids).logits, got, 0)
        theirs = peft.PeftModel.from_pretrained(copy.deepcopy(saved.theirs), tmp_path)
        assert_matches(theirs(ids).logits, got)
        assert_matches(boostr.merge_lora(model)(ids).logits, got)


@pytest.mark.filterwarnings("ignore:.*transformers misreads")
@pytest.mark.parametrize("quant", tiny.QUANTS)
def test_it_quantises(saved, model, quant, tmp_path, no_grad):
    ids, loaded = tiny.ids(1, 9), boostr.load(saved.folder, quant=quant)
    gates = r"(\.gate|shared_expert_gate|\.in_proj_(a|b|ba)|\.[ab]_proj)\.weight$"
    assert [name for name in matrices(loaded) if "conv" not in name] == [
        name for name in matrices(model) if re.search(gates, name)
    ]
    boostr.save(boostr.quantize(model, quant), tmp_path)
    assert_matches(boostr.load(tmp_path).state_dict(), loaded.state_dict(), 0)
    with ops.use_backend("reference"):
        want = loaded(ids).logits
    assert_matches(tiny.dequantised(loaded)(ids).logits, want)
    got, cache = decoded(loaded, ids, [6, 1, 1, 1])
    assert cache.replay.steps == 2
    # The median, since rounding the inputs may tip a token over to another expert.
    assert ((got - want).norm(dim=-1) / want.norm(dim=-1)).median() < 2e-2


def test_fresh_weights_in_bf16_generate(saved):
    model = boostr.from_config(zoo.values(saved.name), dtype="bfloat16")
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
    assert all(tensor.std() > 0 for tensor in matrices(model).values())
    cache = model.new_cache(1, 12)
    assert (
        len(boostr.generate(model, [4, 5], max_new_tokens=9, ignore_eos=True, cache=cache).tokens)
        == 9
    )
    assert cache.replay.steps == 8


@pytest.mark.parametrize("name", zoo.FAMILIES)
def test_absent_keys_take_the_defaults_of_transformers(name):
    theirs = transformers.AutoConfig.for_model(name)
    read = registry.find_family(name).config.from_dict
    ours, explicit = (vars(read(given)) for given in ({"model_type": name}, theirs.to_dict()))
    for key in (
        "source",
        "layer_types",
        "no_rope_layers",
        "full_attn_idxs",
    ):  # transformers fills them
        ours.pop(key, None), explicit.pop(key, None)
    if not getattr(theirs, "use_sliding_window", True):  # and then it forgets the size
        explicit["sliding_window"] = ours["sliding_window"]
    assert ours == explicit


@pytest.mark.parametrize("path", REAL_CONFIGS, ids=lambda path: path.stem)
def test_a_real_config_gives_the_parameter_count_of_transformers(path):
    values = json.loads(path.read_text())
    values.pop("quantization_config", None)
    model = boostr.from_config(values, device="meta")
    values = values if "model_type" in values else model.config.to_dict()
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**values)
        )
    assert sum(p.numel() for p in model.parameters()) == theirs.num_parameters()
