"""The tokens with which a checkpoint ends an answer. It may name them in any of four places."""

import contextlib
from collections.abc import Mapping
from typing import Any

from boostr.data.answer_text import answer_ids
from boostr.data.dialect import QUESTION, example_call
from boostr.data.encoding import special_tokens
from boostr.data.template import ChatTemplate


def listed_ends(settings: Mapping[str, Any]) -> list[int]:
    """Those of a generation config, or of a model's config."""
    ends = settings.get("eos_token_id")
    return [] if ends is None else list(ends) if isinstance(ends, list | tuple) else [ends]


def all_ends(
    generation_config: Mapping[str, Any],
    config: Mapping[str, Any],
    tokenizer: Any,
    template_args: Mapping[str, Any],
) -> list[int]:
    """The tokenizer's own first, then both configs', then those that close a template's turns."""
    specials = special_tokens(tokenizer)
    # A config often keeps its class's default id, which in another vocabulary is ordinary text.
    stated = [
        token
        for token in listed_ends(config)
        if token in specials and token not in (tokenizer.bos_token_id, tokenizer.unk_token_id)
    ]
    own = [tokenizer.eos_token_id, getattr(tokenizer, "eot_token_id", None)]
    ends = [
        token for token in (*own, *listed_ends(generation_config), *stated) if token is not None
    ]
    with contextlib.suppress(ValueError):  # there is no template
        template = ChatTemplate(tokenizer, template_args)
        ends += template.turn_ends[-1:] * set(ends).isdisjoint(template.turn_ends)
        if template.dialect.shows_calls:  # a call may end with a token of its own
            prompt = template.render([QUESTION], prompt=True)
            ids, ended = answer_ids(template, [QUESTION], prompt, example_call(), ends)
            ends += ids[-1:] * ended
    return list(dict.fromkeys(ends))
