"""Holds a classifier's answer to its labels, in the very tokens that it was trained to write."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from boostr.data.answer_text import answer_ids
from boostr.data.dialect import QUESTION
from boostr.data.encoding import encode_sequel, is_chat
from boostr.data.end_tokens import all_ends
from boostr.data.template import ChatTemplate
from boostr.models import Decoder

Trie = dict[tuple[int, ...], list[int]]  # the tokens that may follow each start of an answer

_KEPT = 16  # tries for each tokenizer, since rendering many labels takes longer than answering
_tries: "WeakKeyDictionary[Any, dict[str, Trie]]" = WeakKeyDictionary()


def trie_of(
    model: Decoder, labels: Sequence[str], chat: bool | None, template_args: Mapping[str, Any]
) -> Trie:
    tokenizer = model.tokenizer
    purpose = repr((labels, chat, template_args, tokenizer.chat_template, tokenizer.eos_token_id))
    purpose += str(len(tokenizer.added_tokens_decoder))
    kept = _tries.setdefault(tokenizer, {})
    if (trie := kept.get(purpose)) is None:
        following = defaultdict[tuple[int, ...], list[int]](list)
        for ids in _answers(model, labels, chat, template_args):
            for at, token in enumerate(ids):
                following[tuple(ids[:at])].append(token)
        if len(kept) >= _KEPT:
            kept.clear()
        kept[purpose] = trie = dict(following)
    return trie


def _answers(
    model: Decoder, labels: Sequence[str], chat: bool | None, template_args: Mapping[str, Any]
) -> list[list[int]]:
    """Return each label's ids, with all that the template writes around it, to its end token."""
    tokenizer = model.tokenizer
    ends = all_ends(model.generation_config, model.config.source, tokenizer, template_args)
    if not is_chat(tokenizer, chat, template_args):
        return [encode_sequel(tokenizer, label) + ends[:1] for label in labels]
    template = ChatTemplate(tokenizer, template_args)
    prompt = template.render([QUESTION], prompt=True)
    messages = ({"role": "assistant", "content": label} for label in labels)
    found = (answer_ids(template, [QUESTION], prompt, message, ends) for message in messages)
    return [ids if ended else ids + ends[:1] for ids, ended in found]


class LabelGuide:
    """Tracks one answer's progress through a trie, as a `Guide` does through a grammar."""

    error = None  # every start that the mask allows leads to a label

    def __init__(self, trie: Trie, size: int) -> None:
        self._trie, self._size = trie, size
        self._start: tuple[int, ...] = ()

    def token_mask(self) -> NDArray[np.bool_]:
        """Return a mask [V] that is True for the tokens that cannot come next."""
        mask = np.ones(self._size, np.bool_)
        mask[self._trie.get(self._start, [])] = False
        return mask

    def add(self, token: int, text: str) -> bool:
        """Consume a token, and return whether the answer is complete."""
        self._start += (token,)
        return self._start not in self._trie
