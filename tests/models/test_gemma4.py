"""What passes between Gemma 4's blocks besides the residual: keys, and per-layer embeddings."""

import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import boostr
import tiny
import zoo
from tiny import assert_matches


@pytest.fixture(scope="module")
def gemma():
    torch.manual_seed(0)
    return zoo.model("gemma4_text")


def test_the_borrowing_layers_have_no_cache(gemma):
    assert [len(state.tensors()) for state in gemma.new_cache(1, 9).layers] == [2, 2, 0, 0]


@settings(max_examples=10)
@given(st.lists(tiny.sentences(), min_size=1, max_size=3))
def test_a_prompt_needs_the_borrowing_layers_only_for_its_last_token(gemma, prompts):
    widths = set()
    with gemma.layers[2].register_forward_pre_hook(lambda _, args: widths.add(args[0].shape[1])):
        options = dict(max_new_tokens=3, ignore_eos=True, logprobs=True)
        answers = [*boostr.generate_batch(gemma, prompts, **options)]
    assert widths == {1}
    for prompt, done in zip(prompts, answers, strict=True):
        with torch.no_grad():
            logits = gemma(torch.tensor([prompt + done.tokens])).logits[0, len(prompt) - 1 : -1]
        assert_matches(done.logprobs, logits.log_softmax(1)[range(3), done.tokens].tolist())


@pytest.mark.parametrize("compiled", [False, True])
def test_recomputed_blocks_give_the_same_gradients(compiled):
    model, ids = zoo.model("gemma4_text").train(), tiny.ids(2, 9)

    def gradients(run):
        return torch.autograd.grad(run(ids, labels=ids).loss, [*model.parameters()])

    want, model.recompute = gradients(model), True
    run = torch.compile(model, backend="eager", fullgraph=True) if compiled else model
    assert_matches(gradients(run), want)


def test_calibration_reaches_every_block():
    model, ids = zoo.model("gemma4_text"), tiny.ids(1, 9)
    with torch.no_grad():
        want = model(ids).logits
        boostr.quantize(model, "int8", calibration=[tiny.ids(40).tolist() for _ in range(4)])
        assert (model(ids).logits - want).norm() < 0.03 * want.norm()


def test_both_tables_grow_with_the_vocabulary(tmp_path, no_grad):
    wrapper, ids = boostr.as_transformers(zoo.model("gemma4_text")), torch.tensor([[5, 99, 98]])
    wrapper.resize_token_embeddings(100, mean_resizing=False)
    wrapper.save_pretrained(tmp_path)
    for other in boostr.load(tmp_path), zoo.reopened(tmp_path):
        assert_matches(other(ids).logits, wrapper(ids).logits)


@pytest.mark.parametrize("quant", [None, "int8"])
def test_an_adapter_may_add_tokens(quant, tmp_path, no_grad):
    theirs, ids = zoo.saved(tmp_path / "base", "gemma4_text"), torch.tensor([[5, 99, 98]])
    theirs.resize_token_embeddings(100, mean_resizing=False)
    theirs.model.embed_tokens_per_layer.weight[tiny.VOCAB :] = 0  # the adapter does not store them
    adapted = peft.get_peft_model(theirs, peft.LoraConfig(target_modules=["q_proj"]))
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    model = boostr.load(tmp_path / "base", adapter=tmp_path / "adapter", quant=quant)
    got, want = model(ids).logits, adapted(ids).logits
    assert (got - want).norm() < (0.05 if quant else 1e-5) * want.norm()
    boostr.save_adapter(model, tmp_path / "again")
    assert_matches(boostr.load(tmp_path / "again")(ids).logits, got)
