"""The real SmolLM2-135M-Instruct."""

from pathlib import Path

import pytest
import torch
import transformers

import boostr
import tiny
from boostr import ops

pytestmark = [pytest.mark.hub, pytest.mark.usefixtures("no_grad")]
MESSAGES = [{"role": "user", "content": "Why is the sky blue?"}]


def theirs_in(dtype):
    return transformers.AutoModelForCausalLM.from_pretrained(tiny.SMOL, dtype=dtype)


@pytest.fixture(scope="module")
def exact():
    return theirs_in(torch.float32)


def test_fp32_gives_transformers_greedy_tokens(exact):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.SMOL)
    inputs = tokenizer.apply_chat_template(
        MESSAGES, add_generation_prompt=True, return_tensors="pt"
    )
    want = exact.generate(**inputs, max_new_tokens=48, do_sample=False)[0].tolist()
    with ops.trace() as calls:
        done = boostr.generate(boostr.load(tiny.SMOL, dtype="float32"), MESSAGES, max_new_tokens=48)
    assert done.prompt_tokens + done.tokens == want
    assert done.text == tokenizer.decode(done.tokens)
    assert {backend for _, backend in calls} == {"cpu"}


def test_bf16_is_no_further_from_fp32_than_transformers_is(smol, exact):
    text = (Path(__file__).parents[2] / "LICENSE").read_text()
    ids = torch.tensor([smol.tokenizer.encode(" ".join(text.split()))[:192]])
    truth, cache = exact(ids).logits.log_softmax(-1), smol.new_cache(1, 192)

    def divergence(logits):
        return (truth.exp() * (truth - logits.float().log_softmax(-1))).sum(-1).mean()

    bar = divergence(theirs_in(torch.bfloat16)(ids).logits)
    assert divergence(smol(ids).logits) <= bar
    assert (
        divergence(torch.cat([smol(one, cache=cache).logits for one in ids.split(1, 1)], 1)) <= bar
    )
