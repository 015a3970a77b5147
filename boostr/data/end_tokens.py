"""Collects the tokens that end an answer, which a checkpoint may name in any of four places."""

import contextlib
from collections.abc import Mapping
from typing import Any

from boostr.data.answer_text import answer_ids
from boostr.data.dialect import QUESTION, example_call
from boostr.data.encoding import special_tokens
from boostr.data.template import ChatTemplate


def listed_ends(settings: Mapping[str, Any]) -> list[int]:
    """Return the `eos_token_id` of a generation config or a model config, as a list."""
    ends = settings.get("eos_token_id")
    return [] if ends is None else list(ends) if isinstance(ends, list | tuple) else [ends]


def all_ends(
    generation_config: Mapping[str, Any],
    config: Mapping[str, Any],
    tokenizer: Any,
    template_args: Mapping[str, Any],
) -> list[int]:
    """Return the end tokens of the tokenizer, both configs and the template, in that order."""
    # A config often keeps its class's default id, which in another vocabulary is ordinary text.
    plausible = special_tokens(tokenizer).keys() - {tokenizer.bos_token_id, tokenizer.unk_token_id}
    own = tokenizer.eos_token_id, getattr(tokenizer, "eot_token_id", None)
    ends = [token for token in (*own, *listed_ends(generation_config)) if token is not None]
    ends += [token for token in listed_ends(config) if token in plausible]
    with contextlib.suppress(ValueError):  # there is no template
        template = ChatTemplate(tokenizer, template_args)
        ends += template.turn_ends[-1:] * set(ends).isdisjoint(template.turn_ends)
        if template.dialect.shows_calls:  # a call may end with a token of its own
            prompt = template.render([QUESTION], prompt=True)
            ids, ended = answer_ids(template, [QUESTION], prompt, example_call(), ends)
            ends += ids[-1:] * ended
    return list(dict.fromkeys(ends))
