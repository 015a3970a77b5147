"""Turns rows into token ids, with labels on the tokens to learn. A bad row raises ValueError."""

import itertools
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from boostr.files import encoding
from boostr.files.encoding import Message, encode_sequel, encode_text
from boostr.files.fields import Chat
from boostr.files.records import PlainText
from boostr.files.rows import Ids, Pair, Row
from boostr.files.text import unless_blank
from boostr.labels import IGNORED_LABEL
from boostr.models import Decoder

_MARK = "\ufdd1"  # a noncharacter, which no template holds
_OPEN_TAG = re.compile(r"<(\w+)>\s*\Z")


class Example:
    """All of a file's examples are held at once, so labels take a bit a token where they can."""

    __slots__ = ("_learnt", "ids")

    def __init__(self, ids: NDArray[np.int32], labels: NDArray[np.int32]) -> None:
        self.ids, learnt = ids, labels != IGNORED_LABEL
        own = np.array_equal(ids[learnt], labels[learnt])
        self._learnt = np.packbits(learnt).tobytes() if own else labels

    @property
    def labels(self) -> NDArray[np.int32]:
        """Not yet shifted, so the first is never learnt."""
        if not isinstance(self._learnt, bytes):
            return self._learnt
        learnt = np.unpackbits(np.frombuffer(self._learnt, np.uint8), count=len(self.ids))
        return np.where(learnt, self.ids, np.int32(IGNORED_LABEL))

    @property
    def trained(self) -> int:
        return int((self.labels[1:] != IGNORED_LABEL).sum())


class Encoder:
    """Prompts get exactly the ids that generation gives them."""

    def __init__(
        self,
        model: Decoder,
        max_length: int,
        chat: bool | None,
        template_args: Mapping[str, Any],
        when: datetime,
    ) -> None:
        self.max_length = max_length
        self.ends: set[int] = set()  # the tokens that have closed an answer or a text
        self._when = when
        self._model, self._chat, self._template_args = model, chat, template_args

    def encode(self, row: Row) -> tuple[list[Example], bool]:
        """The examples that have something to learn, and whether `max_length` cut the row."""
        if isinstance(row, str | PlainText):
            return list(self._chunks([row] if isinstance(row, str) else row.pieces)), False
        if isinstance(row, Pair) and encoding.is_chat(self._tokenizer, self._chat):
            row = row.as_chat()
        if isinstance(row, Pair):
            prompt = encode_text(self._tokenizer, row.opening, start=True)
            answer = self._closed(encode_sequel(self._tokenizer, row.answer))
            wholes = [Ids(prompt + answer, [IGNORED_LABEL] * len(prompt) + answer)]
        else:
            wholes = self._conversation(row) if isinstance(row, Chat) else [row]
        limit = self.max_length
        examples = [self._example(whole.ids[:limit], whole.labels[:limit]) for whole in wholes]
        cut = any(len(whole.ids) > limit for whole in wholes)
        if not cut and not any(example.trained for example in examples):
            raise ValueError("the row has no labelled token after its first, so nothing to learn")
        return [example for example in examples if example.trained], cut

    @cached_property
    def _tokenizer(self) -> Any:
        return self._model.tokenizer

    @cached_property
    def _end_tokens(self) -> list[int]:
        ends = [self._tokenizer.eos_token_id, *stop_tokens(self._model)]
        return [token for token in ends if token is not None]

    def _example(self, ids: list[int], labels: list[int]) -> Example:
        size = self._model._vocabulary
        for tokens in ids, [label for label in labels if label != IGNORED_LABEL]:
            if tokens and not 0 <= min(tokens) <= max(tokens) < size:
                outside = min(tokens) if min(tokens) < 0 else max(tokens)
                raise ValueError(f"token id {outside} lies outside the vocabulary of {size}")
        return Example(np.array(ids, np.int32), np.array(labels, np.int32))

    def _closed(self, ids: list[int]) -> list[int]:
        """With one end token, if the model has any."""
        if self._end_tokens:
            ids = ids if ids[-1:] and ids[-1] in self._end_tokens else [*ids, self._end_tokens[0]]
            self.ends.add(ids[-1])
        return ids

    def _chunks(self, text: Iterable[str]) -> Iterator[Example]:
        """Each starts with the last token of the one before, so that every token is learnt once."""
        if (parts := unless_blank(text)) is None:
            return
        ids: list[int] = []
        pieces = encoding.encode_pieces(self._tokenizer, parts, start=True)
        for piece in itertools.chain(pieces, [None]):
            ids, first = self._closed(ids) if piece is None else ids + piece, 0
            while len(ids) - first >= (2 if piece is None else self.max_length):
                chunk = ids[first : first + self.max_length]
                yield self._example(chunk, chunk)
                first += len(chunk) - 1
            del ids[:first]

    def _conversation(self, row: Chat) -> list[Ids]:
        """One sequence, unless the template rewrites earlier turns; then the answers part ways."""
        if self._chat is False:
            raise ValueError("chat=False takes pairs, text or token ids, but the row is messages")
        if not self._tokenizer.chat_template and not self._template_args.get("chat_template"):
            raise ValueError("the model has no chat template, so it needs pairs or text")
        arguments = {**self._template_args, **row.template_args}
        arguments, sequences = encoding.dated(self._tokenizer, arguments, self._when), list[Ids]()
        for turn, message in enumerate(row.messages):
            learnt = message["role"] == "assistant" and message.get("weight", 1)
            if not learnt or turn < max(row.context, 1):
                continue
            opening = encoding.render(self._tokenizer, row.messages[:turn], arguments)
            prompt = encoding.encode_rendered(self._tokenizer, opening)
            answer = self._answer(opening, row.messages[: turn + 1], arguments)
            continues = sequences and prompt[: len(sequences[-1].ids)] == sequences[-1].ids
            labels = sequences.pop().labels if continues else []
            labels += [IGNORED_LABEL] * (len(prompt) - len(labels))
            sequences.append(Ids(prompt + answer, labels + answer))
        return sequences

    def _answer(
        self, opening: str, messages: list[Message], arguments: Mapping[str, Any]
    ) -> list[int]:
        """The last message as the template writes it after `opening`, up to its end token."""
        tokenizer, content = self._tokenizer, messages[-1]["content"].strip()
        closed = {**arguments, "add_generation_prompt": False}
        whole = encoding.render(tokenizer, messages, closed)
        if whole.startswith(opening):
            text = whole[len(opening) :]
        else:  # generation opens an answer in some other way, as with a reasoning model's <think>
            marked = [*messages[:-1], {**messages[-1], "content": _MARK}]
            _, found, closing = encoding.render(tokenizer, marked, closed).rpartition(_MARK)
            if not found or not content:
                raise ValueError("the answer cannot be found in what the chat template makes of it")
            if tag := _OPEN_TAG.search(opening):
                content = content.removeprefix(tag[0].strip()).lstrip()
                if f"</{tag[1]}>" not in content:
                    warnings.warn(
                        f"the chat template opens each answer with <{tag[1]}>, and some answers "
                        "never close it; template_args may turn that off",
                        stacklevel=1,
                    )
            text = content + closing
        ids = encode_sequel(tokenizer, text)
        # Only what the template adds can end the turn: the answer may spell a special token too.
        after = text[text.index(content) + len(content) :] if content in text else text
        added = range(max(len(ids) - len(encode_sequel(tokenizer, after)), 0), len(ids))
        ends = [i for i in added if ids[i] in self._end_tokens]
        ends = ends or [i for i in added if ids[i] in self._specials][-1:]
        if not ends:
            return self._closed(ids)
        self.ends.add(ids[ends[0]])
        return ids[: ends[0] + 1]

    @cached_property
    def _specials(self) -> dict[int, str]:
        return encoding.special_tokens(self._tokenizer)


def stop_tokens(model: Decoder) -> list[int]:
    """Those at which generation ends."""
    ends = model.generation_config.get("eos_token_id")
    return [] if ends is None else list(ends) if isinstance(ends, list | tuple) else [ends]
