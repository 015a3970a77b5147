"""Puts system and developer messages where a chat template accepts them."""

import itertools
from typing import Any

from boostr.data.messages import Message
from boostr.data.template import ChatTemplate
from boostr.server.wire import Json


def placed(messages: list[Message], tokenizer: Any, template_args: Json) -> list[Message]:
    """Merge the opening instructions, and add any later ones that the template cannot show."""
    opening = [*itertools.takewhile(_is_instruction, messages)]
    rest = messages[len(opening) :]
    if roles := {message["role"] for message in rest if _is_instruction(message)}:
        dialect = ChatTemplate(tokenizer, template_args).dialect
        moved = {role for role in roles if not dialect.shows_later(role)}
        opening += [message for message in rest if message["role"] in moved]
        rest = [message for message in rest if message["role"] not in moved]
    if len(opening) > 1:
        fields = {key: value for message in opening for key, value in message.items()}
        text = "\n\n".join(filter(None, (message["content"] for message in opening)))
        opening = [fields | {"role": "system", "content": text}]
    return opening + rest


def _is_instruction(message: Message) -> bool:
    return message["role"] in ("system", "developer")
