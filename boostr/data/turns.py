"""A conversation as sequences of tokens, with labels on the answers to learn.

Each answer follows exactly the prompt that generation would give it. Answers share a sequence for
as long as each prompt continues the one before, which it does unless the template rewrites turns.
"""

import itertools
from collections.abc import Callable, Collection, Iterator

from boostr.data import encoding
from boostr.data.answer_text import answer_ids
from boostr.data.messages import Message
from boostr.data.rows import Chat, Ids
from boostr.data.template import ChatTemplate
from boostr.labels import IGNORED_LABEL

_SHORT = 8  # messages; up to here, rendering all of them for each answer costs little


class Turns:
    """`close` adds an end token to an answer for which the template writes none."""

    def __init__(
        self,
        template: ChatTemplate,
        chat: Chat,
        max_length: int,
        ends: Collection[int],
        close: Callable[[list[int]], list[int]],
    ) -> None:
        self._template, self._max_length = template, max_length
        self._ends, self._close = ends, close
        self._learnt = chat.learnt_turns()
        messages = template.defused([self._clipped(message) for message in chat.messages])
        self._messages = messages
        self._leading = next(
            i for i, m in enumerate(messages) if m["role"] not in ("system", "developer")
        )
        self._latest = {
            role: list(
                itertools.accumulate((i * (m["role"] == role) for i, m in enumerate(messages)), max)
            )
            for role in ("user", "assistant")
        }
        self.written_ends: set[int] = set()  # the tokens with which the template closed answers

    def sequences(self) -> Iterator[Ids]:
        """One that passes `max_length` may be only the start of the true one."""
        first, hopeless = 0, False
        while first < len(self._learnt):
            turn = self._learnt[first]
            after_user = self._messages[turn - 1]["role"] == "user"
            if hopeless and not after_user:  # only a user's turn lets a template drop reasoning
                first += 1
                continue
            sequence, count = self._chain(first, abridged=True)
            if count > 1 and not self._is_exact(sequence, self._learnt[first + count - 1]):
                sequence, count = self._chain(first, abridged=False)
            self._template.require_shown(self._messages[: self._learnt[first + count - 1]])
            yield sequence
            hopeless = set(sequence.labels[: self._max_length]) == {IGNORED_LABEL}
            if hopeless and after_user:
                return
            first += count

    def _chain(self, first: int, *, abridged: bool) -> tuple[Ids, int]:
        """A sequence from the learnt turn of that number on, and how many answers it holds.

        Rendering the whole history for each answer would take quadratic time. So if `abridged`,
        each answer is rendered after only a few messages, and the caller must check the result.
        """
        turn, count = self._learnt[first], 1
        prompt, answer = self._exact(turn)
        ids, labels = prompt + answer, [IGNORED_LABEL] * len(prompt) + answer
        for following in itertools.islice(self._learnt, first + 1, None):
            if len(ids) >= self._max_length:
                break
            history = self._abridged(turn) if abridged else self._messages[:turn]
            if (more := self._link(history, turn, following, answer)) is None:
                break
            gap, answer = more
            ids += gap + answer
            labels += [IGNORED_LABEL] * len(gap) + answer
            turn, count = following, count + 1
        return Ids(ids, labels), count

    def _is_exact(self, sequence: Ids, last: int) -> bool:
        """Whether an abridged chain equals the true prompt of its last answer, and that answer."""
        return last <= _SHORT or sequence.ids == [*itertools.chain(*self._exact(last))]

    def _exact(self, turn: int) -> tuple[list[int], list[int]]:
        history = self._messages[:turn]
        prompt = self._template.render(history, prompt=True)
        ids = encoding.encode_rendered(self._template.tokenizer, prompt)
        return ids, self._answer(history, prompt, turn)

    def _link(
        self, history: list[Message], turn: int, following: int, answer: list[int]
    ) -> tuple[list[int], list[int]] | None:
        """The tokens between an answer and the next, and that one's; None if they do not follow."""
        longer = history + self._messages[turn:following]
        before, prompt = (self._template.render(h, prompt=True) for h in (history, longer))
        if not prompt.startswith(before):
            return None
        ids = encoding.encode_rendered(
            self._template.tokenizer, prompt[len(before) :], after=before
        )
        if ids[: len(answer)] != answer:
            return None
        return ids[len(answer) :], self._answer(longer, prompt, following)

    def _answer(self, history: list[Message], prompt: str, turn: int) -> list[int]:
        ids, ended = answer_ids(self._template, history, prompt, self._messages[turn], self._ends)
        self.written_ends.update(ids[-1:] * ended)
        return ids if ended else self._close(ids)

    def _abridged(self, turn: int) -> list[Message]:
        """The system message, the latest user's message, and any tool call and results since."""
        if turn <= _SHORT:
            return self._messages[:turn]
        asked, called = (self._latest[role][turn - 1] for role in ("user", "assistant"))
        asked = max(asked, self._leading)
        recent = self._messages[max(called, asked + 1) : turn]
        return [*self._messages[: self._leading], self._messages[asked], *recent]

    def _clipped(self, message: Message) -> Message:
        """Text past `max_length` would only cost time and memory."""
        tokenizer = self._template.tokenizer
        texts = (
            key for key in ("content", "reasoning_content") if isinstance(message.get(key), str)
        )
        return message | {
            key: encoding.clipped(tokenizer, message[key], self._max_length) for key in texts
        }
