"""Blocks and their layers can be wrapped, replaced, removed, repeated and reordered."""

import copy

import pytest
import torch
from torch import nn

import boostr
import tiny
import zoo
from boostr.lora.surgery import adapted_layers
from boostr.models import JointState, layers
from boostr.quant.surgery import quantized_layers

PROMPTS = [[5, 6, 7, 8, 9, 10, 11], [9, 10], [5, 6, 7, 20]]


class Open(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.anything = inner

    def forward(self, *args, **kwargs):
        return self.anything(*args, **kwargs)


class Named(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.held = nn.ModuleList([inner])

    def forward(self, x, step, state):
        return self.held[0](x, step, state)


class Steered(Named):
    def __init__(self, inner, width):
        super().__init__(inner)
        self.vector = nn.Parameter(torch.linspace(-1, 1, width))

    def forward(self, x, step, state):
        return super().forward(x, step, state) + self.vector


def wrap_everything(module):
    for name, inner in [*module._modules.items()]:
        if inner is not None and not isinstance(inner, layers.Rope):
            wrap_everything(inner)
            if not isinstance(inner, nn.ModuleList):
                setattr(
                    module, name, Named(Open(inner)) if hasattr(inner, "new_state") else Open(inner)
                )
    return module


@torch.no_grad()
def answers(model):
    """Each prompt's greedy tokens and their log-probabilities, with no cache."""
    for prompt in PROMPTS:
        ids, logprobs = [*prompt], []
        for _ in range(4):
            best = model(torch.tensor([ids])).logits[0, -1].log_softmax(-1).max(-1)
            ids, logprobs = [*ids, int(best.indices)], [*logprobs, float(best.values)]
        yield ids[len(prompt) :], logprobs


def assert_generates(model, want):
    options = dict(max_new_tokens=4, logprobs=True, ignore_eos=True)
    batch = boostr.generate_batch(model, PROMPTS, **options)
    alone = boostr.generate(model, PROMPTS[0], **options)
    for done, (tokens, logprobs) in zip([*batch, alone], [*want, want[0]], strict=True):
        assert (done.tokens, done.logprobs) == (tokens, pytest.approx(logprobs, abs=2e-4))


KINDS = ["olmo2", "gpt2", "mamba2", "falcon_h1", "nemotron_h", "qwen3_next", "lfm2_moe"]
KINDS += ["gemma4_text", "gemma4_text/experts", "deepseek_v3", "gpt_oss"]


@pytest.mark.parametrize("name", KINDS)
def test_every_module_can_be_wrapped(name):
    model = zoo.model(name)
    ids, cache = tiny.ids(2, 8), model.new_cache(2, 8)
    with torch.no_grad():
        want = model(ids, labels=ids)
        wrap_everything(model)
        parts = [model(part, cache=cache).logits for part in ids.split([6, 1, 1], 1)]
    tiny.assert_matches(torch.cat(parts, 1), want.logits)
    model.train().recompute = True
    (loss := model(ids, labels=ids).loss).backward()
    if name != "gpt2":  # which has dropout
        tiny.assert_matches(loss, want.loss)


def _steer(model):
    model.layers[1] = Steered(model.layers[1], model.config.hidden_size)


def _swap(model):
    model.layers[0], model.layers[1] = model.layers[1], model.layers[0]


CHANGES = {
    "wrapped": wrap_everything,
    "steered": _steer,
    "removed": lambda model: model.layers.pop(0 if model.first_borrower is None else 2),
    "identity": lambda model: model.layers.__setitem__(-1, nn.Identity()),
    "repeated": lambda model: model.layers.insert(2, model.layers[0]),
    "reordered": _swap,
}
every_change = pytest.mark.parametrize("change", CHANGES)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        *(("bamba", change) for change in CHANGES),
        ("gemma4_text", "removed"),
        ("gemma4_text", "repeated"),
    ],
)
def test_generation_follows_a_change_after_caches_were_pooled(name, change):
    model = zoo.model(name, **({"num_hidden_layers": 3} if name == "bamba" else {}))
    boostr.generate_batch(model, PROMPTS, max_new_tokens=4, ignore_eos=True)
    boostr.generate(model, PROMPTS[0], max_new_tokens=4, ignore_eos=True)
    CHANGES[change](model)
    assert_generates(model, [*answers(model)])


def test_a_block_cannot_borrow_keys_from_one_that_was_removed():
    del (model := zoo.model("gemma4_text")).layers[0]
    with pytest.raises(ValueError, match="no earlier layer lends"):
        model(tiny.ids(1, 3))


def test_a_block_after_those_that_borrow_keys_sees_the_whole_prompt():
    model = zoo.model("gemma4_text")
    model.layers.append(zoo.model("llama").layers[0])
    assert_generates(model, [*answers(model)])


def test_a_layer_can_be_replaced_by_one_with_another_signature():
    model, mixture = zoo.model("llama"), zoo.model("mixtral").layers[0]
    assert_generates(model, [*answers(model)])
    first, second = model.layers
    first.self_attn, first.mlp = nn.Identity(), layers.ShortConv(32, 3)
    second.mlp = next(m for m in mixture.children() if isinstance(m, layers.MixtureOfExperts))
    second.post_attention_layernorm = layers.ShortConv(32, 2)
    assert_generates(model, [*answers(model)])


def test_a_wrapper_of_two_mixers_must_divide_the_state():
    class Pair(nn.ModuleList):
        def forward(self, x, step, state):
            for block, part in zip(self, state.parts if state else [None] * 2, strict=True):
                x = block(x, step, part)
            return x

    model = tiny.hybrid()
    want = [*answers(model)]
    model.layers = nn.ModuleList([pair := Pair(model.layers)])
    with pytest.raises(TypeError, match="Pair holds the mixers 0, 1"):
        model.new_cache(1, 4)
    pair.new_state = lambda *sizes: JointState(tuple(block.new_state(*sizes) for block in pair))
    assert_generates(model, want)


@every_change
def test_scores_perplexity_and_transformers(change, recwarn):
    model = tiny.talker(num_hidden_layers=3)
    CHANGES[change](model)
    (tokens, logprobs), *_ = answers(model)
    [score] = boostr.score(model, PROMPTS[0], [tokens])
    assert score == pytest.approx(sum(logprobs), abs=1e-3)
    ids = torch.tensor(PROMPTS[:1])
    theirs = boostr.as_transformers(model).generate(ids, max_new_tokens=4, do_sample=False)
    assert theirs[0, -4:].tolist() == tokens
    got = boostr.perplexity(model, PROMPTS[0])
    assert got == pytest.approx(model(ids, labels=ids).loss.exp().item(), rel=1e-4)


@every_change
@pytest.mark.parametrize("calibration", [None, [[*range(60)], [*range(40, 90)]]], ids=["", "gptq"])
@pytest.mark.filterwarnings("ignore:the calibration has only")
def test_quantising(change, calibration):
    model = zoo.model("qwen3", num_hidden_layers=3)
    CHANGES[change](model)
    want = model(ids := tiny.ids(1, 9)).logits
    boostr.quantize(model, "int8", calibration=calibration)
    assert not any(isinstance(module, nn.Linear) for module in model.modules())
    tiny.assert_matches(model(ids).logits, want, 0.08)


def test_wrapped_layers_keep_their_names():
    def schemes(model):
        model = boostr.quantize(copy.deepcopy(model), "Q4_K_M")
        return [layer.weight.scheme for layer in quantized_layers(model).values()]

    model = zoo.model("llama", hidden_size=64, intermediate_size=64)
    wrap_everything((wrapped := copy.deepcopy(model)).layers)
    assert schemes(wrapped) == schemes(model)
    boostr.add_lora(wrapped, targets=["q_proj", "layers.1.mlp.up_proj"])
    assert len(adapted_layers(wrapped)) == 3


@every_change
def test_a_model_is_saved_rightly_or_refused(change, tmp_path):
    model = zoo.model("qwen2", num_hidden_layers=3, max_window_layers=0)
    CHANGES[change](model)
    if change in ("wrapped", "steered", "identity"):
        with pytest.raises(
            boostr.CheckpointError, match=r"is an? (Open|Named|Steered|Identity), and"
        ):
            boostr.save(model, tmp_path)
        return
    boostr.save(model, tmp_path)
    want = model(ids := tiny.ids(1, 9)).logits
    for reopened in boostr.load(tmp_path), zoo.reopened(tmp_path):
        tiny.assert_matches(reopened(ids).logits, want)
    assert model.config.num_hidden_layers == 3


def test_blocks_that_the_config_tells_apart_are_not_saved_in_other_places(tmp_path):
    for change in "removed", "reordered":
        CHANGES[change](model := zoo.model("qwen2", num_hidden_layers=3))
        with pytest.raises(boostr.CheckpointError, match="no longer fits"):
            boostr.save(model, tmp_path)


@pytest.mark.parametrize("change", [name for name in CHANGES if name != "identity"])
def test_an_adapter_trains_and_loads_back(change, tmp_path, recwarn):
    boostr.save(tiny.model("llama", num_hidden_layers=3), tmp_path / "base")
    CHANGES[change](model := boostr.load(tmp_path / "base"))
    rows, ids = tiny.rows(9, 5, 7), tiny.ids(1, 9)
    boostr.add_lora(model, rank=2)
    losses = boostr.finetune(model, rows, tmp_path / "run", steps=3, lr=1e-2).losses
    assert losses[-1] < losses[0]
    boostr.save_adapter(model, tmp_path / "adapter")
    boostr.as_transformers(model).save_pretrained(tmp_path / "trainer")
    is_wrapped = change in ("wrapped", "steered")
    assert any("wrap those again" in str(warning.message) for warning in recwarn) == is_wrapped
    for folder in "run", "adapter", "trainer":
        assert (tmp_path / folder / "boostr_base").exists() != is_wrapped
        loaded = boostr.load(tmp_path / folder)
        if is_wrapped:
            CHANGES[change](loaded)
        tiny.assert_matches(loaded(ids).logits, model(ids).logits)


def test_an_adapter_is_refused_if_its_wrapper_trains(tmp_path):
    _steer(model := boostr.add_lora(tiny.model("llama")))
    with pytest.raises(boostr.CheckpointError, match=r"vector of the wrapper at layers\.1"):
        boostr.finetune(model, tiny.rows(5), tmp_path, on_step=pytest.fail)


def test_a_wrapped_model_compiles_into_one_graph():
    class Unseen(Open):
        pass

    model = tiny.model("llama", num_hidden_layers=1)
    want = model(ids := tiny.ids(1, 5)).logits
    model.layers[0].mlp = Unseen(model.layers[0].mlp)
    model.layers[0] = Unseen(model.layers[0])
    tiny.assert_matches(torch.compile(model, backend="eager", fullgraph=True)(ids).logits, want)
