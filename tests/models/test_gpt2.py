"""GPT-2's limit on positions, and the published distilgpt2."""

import pytest
import torch
import transformers

import boostr
import tiny
import zoo
from boostr import ops

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.mark.hub
def test_published_weights_give_transformers_logits_and_tokens():
    model, prompt = boostr.load("distilgpt2"), "The city's oldest bridge was built in"
    theirs = transformers.AutoModelForCausalLM.from_pretrained("distilgpt2")
    with ops.trace() as calls:
        done = boostr.generate(model, prompt, max_new_tokens=24)
    ids = torch.tensor([done.prompt_tokens])
    want = theirs.generate(ids, max_new_tokens=24, do_sample=False)
    assert done.prompt_tokens + done.tokens == want[0].tolist()
    tiny.assert_matches(model(want).logits, theirs(want).logits)
    assert {backend for _, backend in calls} == {"cpu"}


@pytest.mark.hub
def test_fp8_keeps_the_published_models_perplexity():
    text = " ".join((tiny.ROOT / "LICENSE").read_text().split())[:1000]
    exact, fp8 = (boostr.load("distilgpt2", quant=quant) for quant in (None, "fp8"))
    assert boostr.perplexity(fp8, text) < 1.05 * boostr.perplexity(exact, text)


def test_a_token_with_no_position_is_refused_and_the_cache_stays_whole():
    model, ids = zoo.model("gpt2", max_position_embeddings=8), tiny.ids(1, 9)
    cache = model.new_cache(1, 20)
    for token in ids[:, :8].split(1, 1):
        last = model(token, cache=cache).logits
    for call in lambda: model(ids), lambda: model(ids[:, 8:], cache=cache):
        with pytest.raises(ops.InvalidArgument, match="at most the 8 tokens"):
            call()
    with pytest.raises(ops.InvalidArgument, match="position_ids"):
        model(ids, position_ids=torch.arange(9))
    cache.trim(0, 7)
    tiny.assert_matches(model(ids[:, 7:8], cache=cache).logits, last)
    mask = torch.arange(9)[None] > 0  # a pad takes no position
    tiny.assert_matches(model(ids.roll(1), mask).logits[:, -1:], last)
    done = boostr.generate(model, [4, 5, 6], ignore_eos=True)
    assert (len(done.tokens), done.finish_reason) == (5, "length")
