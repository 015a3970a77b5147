"""Applies the option `system` to a model's chat template."""

from contextlib import ExitStack
from typing import Any

from boostr.data.dialect import QUESTION
from boostr.data.system import with_system
from boostr.data.template import ChatTemplate
from boostr.models import Decoder
from boostr.training.options import Options

_INSTEAD = "Leave it out, and write the instructions into each prompt"


def system_prompt(model: Decoder, options: Options) -> ExitStack:
    """Make `options.system` the template's default. Closing the returned stack undoes that.

    Raises ValueError if the model would not see the prompt.
    """
    undo = ExitStack()
    if options.system is None:
        return undo
    tokenizer = model.tokenizer
    if options.template_args.get("chat_template"):
        raise ValueError(
            "system is kept in the model's own chat template, so it cannot go with another in "
            "template_args; set model.tokenizer.chat_template instead"
        )
    if not (earlier := tokenizer.chat_template):
        raise ValueError(f"system needs a chat template, and this model has none. {_INSTEAD}")
    if options.chat is False:
        raise ValueError(f"system needs the chat template, which chat=False skips. {_INSTEAD}")
    if isinstance(earlier, dict):
        tokenizer.chat_template = {n: _changed(tokenizer, t, options) for n, t in earlier.items()}
    else:
        tokenizer.chat_template = _changed(tokenizer, earlier, options)
    undo.callback(setattr, tokenizer, "chat_template", earlier)
    return undo


def _changed(tokenizer: Any, source: str, options: Options) -> str:
    template = ChatTemplate(tokenizer, {**options.template_args, "chat_template": source})
    message = {"role": "system", "content": options.system}
    # A model's template for tool use may render nothing at all without tools.
    if options.system and any(template.dialect.last_turns):
        try:
            template.require_shown([message, QUESTION])
        except ValueError as error:
            cause = "this model's chat template has no place for a system message"
            raise ValueError(f"system cannot be used, as {cause}. {_INSTEAD}") from error
    as_parts = isinstance(template.dialect.adapted([message])[0]["content"], list)
    return with_system(source, options.system or "", as_parts=as_parts)
