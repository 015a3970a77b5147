"""Several adapters on one base, each held to the model that has loaded it alone."""

import copy

import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import boostr
import tiny
import zoo
from boostr import ops
from boostr.checkpoint.adapter_serving import with_adapters
from boostr.errors import CheckpointError
from boostr.lora import rows, surgery
from boostr.ops.low_rank import add_low_rank

pytestmark = [pytest.mark.usefixtures("no_grad"), pytest.mark.filterwarnings("ignore:::peft")]
OPTIONS = {
    "wide": dict(rank=19, alpha=7),
    "usual": dict(),
    "few": dict(rank=3, alpha=12, targets=["o_proj"]),
}
NAMES = ["few", None, "wide", "usual", "wide"]
BASES = {
    "llama": lambda: tiny.model("llama", attention_bias=True),
    "hybrid": tiny.hybrid,
    "int4": lambda: boostr.quantize(tiny.model("llama", hidden_size=64), "int4"),
    "bf16": lambda: tiny.model("llama").bfloat16(),
    "latent": lambda: zoo.model("deepseek_v2/lite"),
    "flattened": lambda: zoo.model("nemotron_h/latent"),
}
WITH_EXPERTS = "latent", "flattened"


def adapted(base, **options):
    return tiny.randomise_adapter(boostr.add_lora(copy.deepcopy(base), **options))


def served_and_alone(base):
    alone = {name: adapted(base, **options) for name, options in OPTIONS.items()}
    layers = {name: surgery.adapted_layers(model) for name, model in alone.items()}
    return rows.row_adapted(base, layers), alone | {None: base}


def decoded(model, ids, cache=None):
    cache = cache or model.new_cache(*ids.shape)
    parts = ids.split([ids.shape[1] - 4, 1, 1, 1, 1], 1)
    return torch.cat([model(part, cache=cache).logits for part in parts], 1)


def saved_base(folder):
    tiny.saved(folder / "base", "llama")
    return boostr.load(folder / "base")


def peft_adapter(folder, name, *, embeddings=False, **options):
    config = peft.LoraConfig(**{"target_modules": ["q_proj", "down_proj"]} | options)
    model = peft.get_peft_model(tiny.oracle("llama"), config)
    for parameter in model.parameters():
        parameter += parameter.requires_grad * torch.randn_like(parameter) / 10
    model.save_pretrained(folder / name, save_embedding_layers=embeddings)
    return model.eval()


@pytest.mark.parametrize("kind", BASES)
def test_each_row_gets_its_own_adapter(kind, backend):
    served, alone = served_and_alone(base := BASES[kind]())
    ids, cache = tiny.ids(5, 24), served.new_cache(5, 24)
    wanted = {name: decoded(model, ids).float() for name, model in alone.items()}
    for names in NAMES, NAMES[::-1]:
        served.select(names)
        cache.reset()
        for row, (name, got) in enumerate(zip(names, decoded(served, ids, cache), strict=True)):
            want = wanted[name][row]
            # An expert's last bits depend on how many of the other rows' tokens choose it.
            if name is None and kind not in WITH_EXPERTS:
                assert torch.equal(got.float(), want)
            elif kind in ("int4", "bf16"):  # the served factors are rounded to 16 bits
                assert (got - want).norm() < 0.1 * (want - wanted[None][row]).norm()
            else:
                tiny.assert_matches(got, want)
    if backend == "cpu":
        assert cache.replay.steps == 7 and len(cache.replay.recorded.segments) == 1
    served.select(None)
    for model in base, served:
        assert torch.equal(decoded(model, ids).float(), wanted[None])


@pytest.mark.parametrize("kind", ["hybrid", "int4", "bf16"])
def test_a_tentative_pass_gives_the_bits_of_single_steps(kind):
    served, alone = served_and_alone(BASES[kind]())
    served.select("wide")
    for model in served, alone["wide"]:
        ids, cache = tiny.ids(1, 12), model.new_cache(1, 12)
        model(ids[:, :5], cache=cache)
        other = cache.fork()
        want = [model(token, cache=other).logits for token in ids[:, 5:].split(1, 1)]
        with cache.tentative():
            got = model(ids[:, 5:], cache=cache).logits
        assert cache.drafts_exactly and torch.equal(got, torch.cat(want, 1))


@settings(max_examples=30)
@given(
    ranks=st.lists(st.integers(0, 35), min_size=1, max_size=4).filter(any),
    sizes=st.tuples(st.integers(1, 6), st.integers(1, 30), st.integers(1, 99), st.integers(1, 600)),
    by_rank=st.booleans(),
)
def test_the_kernel_at_any_size_reads_only_a_rows_own_adapter(ranks, sizes, by_rank):
    (batch, length, width, outputs), ends = sizes, torch.tensor([0, *ranks]).cumsum(0)
    spans, choices = ends.unfold(0, 2, 1), torch.randint(len(ranks), (batch,))
    down, up = torch.randn(sum(ranks), width) / width**0.5, torch.randn(outputs, sum(ranks))
    up = up.t().contiguous().t() if by_rank else up
    out, x = torch.randn(batch, length, outputs), torch.randn(batch, length, width)
    want = add_low_rank.reference(out, x, down, up, 0.5, choices, spans)
    for unused in set(range(len(ranks))) - set(choices.tolist()):
        down[slice(*spans[unused])] = up[:, slice(*spans[unused])] = torch.nan
    with ops.trace() as calls:
        tiny.assert_matches(add_low_rank(out, x, down, up, 0.5, choices, spans), want)
    assert calls["add_low_rank", "cpu"] == 1


def test_folders_of_peft_and_of_boostr_leave_the_model_as_it_was(tmp_path):
    base, ids = saved_base(tmp_path), tiny.ids(3, 9)
    boostr.save_adapter(ours := adapted(base), tmp_path / "ours")
    options = dict(use_rslora=True, rank_pattern={"q_proj": 5}, embeddings=True)
    theirs = peft_adapter(tmp_path, "theirs", **options)
    before = repr(base), [(n, id(p), p.requires_grad) for n, p in base.named_parameters()]
    served = with_adapters(base, {name: tmp_path / name for name in ("ours", "theirs")})
    served.select(["theirs", None, "ours"])
    for row, model in enumerate([theirs, base, ours]):
        tiny.assert_matches(served(ids).logits[row], model(ids).logits[row])
    served.select("ours")
    tiny.assert_matches(served(ids[:2]).logits, ours(ids[:2]).logits)
    assert before == (repr(base), [(n, id(p), p.requires_grad) for n, p in base.named_parameters()])
    assert set(served.parameters()) == set(base.parameters())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (dict(modules_to_save=["norm"]), "modules_to_save"),
        (dict(use_dora=True), "use_dora"),
        (dict(trainable_token_indices=[3]), "trainable_token_indices"),
        (dict(target_modules=["embed_tokens"]), "adapts embed_tokens"),
        (dict(target_modules=["lm_head"]), "adapts lm_head"),
    ],
)
def test_what_cannot_vary_by_row_is_refused(tmp_path, options, cause):
    peft_adapter(tmp_path, "adapter", **options)
    with pytest.raises(CheckpointError, match=f"adapter 'mine'.*{cause}"):
        with_adapters(tiny.model("llama"), {"mine": tmp_path / "adapter"})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda model: model.norm.weight.add_(1).requires_grad_(), "replaces or resizes"),
        (lambda model: model.generation_config.update(eos_token_id=9), "end tokens"),
        (lambda model: setattr(model.tokenizer, "chat_template", "{{ 1 }}"), "chat template"),
        (lambda model: model.tokenizer.add_tokens(["<new>"]), "other tokens"),
    ],
)
def test_an_adapter_that_changes_more_than_projections_is_refused(tmp_path, change, cause):
    boostr.save(tiny.talker(), tmp_path / "base")
    change(model := boostr.add_lora(boostr.load(tmp_path / "base")))
    boostr.save_adapter(model, tmp_path / "adapter")
    with pytest.raises(CheckpointError, match=cause):
        with_adapters(boostr.load(tmp_path / "base"), {"mine": tmp_path / "adapter"})


def test_factors_that_are_not_finite_are_refused(tmp_path):
    model = peft_adapter(tmp_path, "adapter")
    model.base_model.model.model.layers[1].mlp.down_proj.lora_B.default.weight[0] = torch.inf
    model.save_pretrained(tmp_path / "adapter")
    with pytest.raises(CheckpointError, match="down_proj hold a NaN or an infinity"):
        with_adapters(tiny.model("llama"), {"mine": tmp_path / "adapter"})


def test_an_adapter_for_another_base_is_refused(tmp_path):
    boostr.save_adapter(model := adapted(saved_base(tmp_path)), tmp_path / "adapter")
    folders = {"mine": tmp_path / "adapter"}
    for changes in dict(hidden_size=32), dict(num_hidden_layers=1):
        with pytest.raises(CheckpointError, match="made for this base"):
            with_adapters(tiny.model("llama", **changes), folders)
    with pytest.raises(ValueError, match="already has an adapter"):
        with_adapters(model, folders)
    boostr.save(boostr.merge_lora(model), tmp_path / "base")
    with pytest.raises(CheckpointError, match="has changed since"):
        with_adapters(boostr.load(tmp_path / "base"), folders)


def test_a_bad_selection_is_refused():
    served, _ = served_and_alone(tiny.model("llama"))
    with pytest.raises(ValueError, match="no adapter named 'other'; the names are wide, usual"):
        served.select([None, "other"])
    served.select(["few", None])
    with pytest.raises(ops.InvalidArgument, match="the 2 rows"):
        served(tiny.ids(3, 4))


class Shuffling(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x.flatten(0, 1).flip(0)).flip(0).view(x.shape)


def test_a_layer_that_hides_the_rows_is_refused():
    base = tiny.model("llama")
    base.layers[0].mlp = Shuffling(base.layers[0].mlp)
    with pytest.raises(ops.InvalidArgument, match="each row its own adapter"):
        served_and_alone(base)[0](tiny.ids(2, 4))
