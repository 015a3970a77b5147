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
    ids = torch.tensor(smol.tokenizer.encode(" ".join(text.split()))[: 8 * 96]).view(8, 96)
    truth, cache = exact(ids).logits.log_softmax(-1, dtype=torch.float64), smol.new_cache(8, 96)

    def divergences(logits):
        return (truth.exp() * (truth - logits.log_softmax(-1, dtype=torch.float64))).sum(-1)

    bar = divergences(theirs_in(torch.bfloat16)(ids).logits)
    stepwise = torch.cat([smol(one, cache=cache).logits for one in ids.split(1, 1)], 1)
    for ours in map(divergences, (smol(ids).logits, stepwise)):
        # A few tokens make most of a plain mean, which so moves by a tenth with the processor's
        # rounding. The geometric mean is steady, and the plain one shows a token that is far off.
        assert (ours / bar).log().mean() <= 0
        assert ours.mean() <= 1.25 * bar.mean()
