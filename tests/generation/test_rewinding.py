"""A chat on a model whose state cannot be trimmed reads each turn a bounded number of times."""

import pytest
import torch

import boostr
import tiny
import zoo
from boostr.generation.conversation import Conversation
from boostr.models.state import JointState, bytes_of
from chat_formats import GEMMA, QWEN

USER = {"role": "user", "content": "x" * 60}
RESULT = {"role": "tool", "content": "4 m"}
FAMILIES = {"mamba2": QWEN, "qwen3_5_text": QWEN, "lfm2": QWEN, "gemma4_text": GEMMA}


def talking(family):
    sizes = {name: 300 for name in zoo.values(family) if name.startswith("vocab_size")}
    form, model = FAMILIES[family], zoo.model(family, max_position_embeddings=4096, **sizes)
    model.tokenizer = form.model().tokenizer
    model.generation_config = form.model().generation_config
    return form, model.eval(), tiny.reading(model)


def turn(form, model, read, cache, message, reply):
    """Return how many tokens of its prompt a turn read, after checking it against no cache."""
    read.clear()
    got = boostr.generate(model, [message], cache=cache, **form.saying(reply, logprobs=True))
    count = sum(read) - len(got.tokens)
    logits = model(torch.tensor([got.prompt_tokens + got.tokens])).logits[0]
    want = logits[-len(got.tokens) - 1 : -1].log_softmax(-1)[range(len(got.tokens)), got.tokens]
    torch.testing.assert_close(got.logprobs, want.tolist(), atol=1e-4, rtol=0)
    return count


@pytest.mark.parametrize("family", FAMILIES)
def test_each_turn_reads_as_much_as_the_last_even_in_a_fork(family):
    form, model, read = talking(family)
    cache = model.new_cache(1, 512)
    counts = [turn(form, model, read, cache, USER, form.thought) for _ in range(2)]
    fork = cache.fork(max_length=1024)
    counts += [turn(form, model, read, one, USER, form.thought) for one in (fork, fork, cache)]
    assert len(set(counts[1:])) == 1 and counts[1] < 2 * len(USER["content"])
    assert len(fork.histories[0].marks) == 1
    cache.reset()
    assert not cache.histories[0].marks


@pytest.mark.parametrize("family", FAMILIES)
def test_so_does_each_turn_of_a_conversation(family):
    form, model, read = talking(family)
    chat, counts = Conversation(model, **form.saying(form.thought)), []
    for _ in range(3):
        read.clear()
        chat._options = Conversation(model, **form.saying(form.thought))._options  # a new script
        list(chat.say(USER["content"]))
        counts.append(sum(read))
    assert counts[1] == counts[2] and chat.reused > 2 * len(USER["content"])


def test_a_question_after_tool_calls_goes_back_only_to_the_first_call():
    form, model, read = talking("qwen3_5_text")
    cache = model.new_cache(1, 2048)
    turns = [(USER, form.call), (RESULT, form.call), (RESULT, form.thought)] * 2 + [
        (USER, form.answer)
    ]
    counts = [turn(form, model, read, cache, *one) for one in turns]
    assert counts[1:4] == counts[4:]


@pytest.mark.parametrize("joint", [False, True])
def test_a_mark_copies_only_what_cannot_be_trimmed(joint):
    model, ids = zoo.model("qwen3_5_text").eval(), tiny.ids(2, 12)
    cache = model.new_cache(2, 16)
    with torch.no_grad():
        model(ids[:, :5], cache=cache)
        want, fixed = cache.snapshot(1), [s for s in cache.layers if not s.can_trim(5)]
        layers = cache.layers
        cache.layers = marked = (JointState(layers),) if joint else layers
        cache.mark(1)
        cache.layers = layers
        model(ids[:, 5:], cache=cache)
    cache.layers = marked
    assert 2 * bytes_of(cache.histories[1].marks[0].layers) == bytes_of(fixed) < bytes_of(layers)
    assert [cache.nearest_trim(1, n) for n in (4, 5, 11, 12)] == [0, 5, 5, 12]
    assert not cache.can_trim(0, 5) and not cache.can_trim(1, 6)
    cache.trim(1, 5)
    for ours, theirs in zip(layers, want.layers, strict=True):
        for got, kept in zip(ours.used(5).tensors(), theirs.tensors(), strict=True):
            assert torch.equal(got[1], kept[0])
