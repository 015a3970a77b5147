import pytest
import torch

import boostr
import tiny
from boostr.generation.conversation import Conversation

OPTIONS = dict(max_new_tokens=6, repetition_penalty=1.3)
ONLY_THE_LAST = "{{ bos_token }}{{ messages[0].content }}{{ messages[-1].content }}"


def letters_only(family, **changes):
    """A model whose answers encode back to the tokens that they came from."""
    model = tiny.talker(family, **changes)
    model.lm_head.bias = torch.nn.Parameter(torch.zeros(tiny.FIRST_PIECE))
    model.lm_head.bias.data[4 + ord("a") : 4 + ord("z")] = 100
    return model


def said(chat, text):
    return "".join(piece.text for piece in chat.say(text))


def assert_like_a_fresh_run(model, chat, text):
    want = boostr.generate(
        model, [*chat.messages, {"role": "user", "content": text}], **OPTIONS
    ).text
    assert said(chat, text) == want == chat.messages[-1]["content"]


@pytest.mark.parametrize(("template", "whole"), [(tiny.TEMPLATE, True), (ONLY_THE_LAST, False)])
@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_the_cache_is_reused_as_far_as_it_is_a_prefix(family, template, whole):
    model = letters_only(family, template=template)
    chat = Conversation(model, "Be brief.", **OPTIONS)
    for text in "One", "Two, which is longer", "Three, which is longer still, by far":
        assert_like_a_fresh_run(model, chat, text)
    assert bool(chat.reused) == (whole or family == "llama")  # recurrent state cannot rewind


@pytest.mark.parametrize("passes", [0, 3])
@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_the_turn_after_an_interrupt_is_like_a_fresh_run(family, passes):
    def interrupt(*_):
        if not next(left):
            raise KeyboardInterrupt

    model, left = letters_only(family), iter(range(passes, -1, -1))
    chat = Conversation(model, **OPTIONS)
    assert_like_a_fresh_run(model, chat, "One")
    with model.layers[1].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        list(chat.say("Two"))
    lengths = [len(message["content"]) for message in chat.messages]
    assert lengths == ([3, 6, 3, passes] if passes else [3, 6])
    assert_like_a_fresh_run(model, chat, "Three")
