"""Turns a conversation into training sequences, with labels on the assistant's answers.

Each answer follows exactly the prompt that generation would give it. Answers share a sequence as
long as each prompt extends the previous one, which holds unless the template rewrites old turns.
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
    """Tokenises one conversation. `close` adds an end token where the template writes none."""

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
        messages = template.escaped([self._clipped(message) for message in chat.messages])
        self._messages = messages
        roles = list(enumerate(message["role"] for message in messages))
        self._system_count = next(i for i, role in roles if role not in ("system", "developer"))
        self._latest = {  # for each message, the index of the latest one with this role
            wanted: list(itertools.accumulate((i * (role == wanted) for i, role in roles), max))
            for wanted in ("user", "assistant")
        }
        self.written_ends: set[int] = set()  # the tokens with which the template closed answers

    def sequences(self) -> Iterator[Ids]:
        """Yield the sequences. One that is longer than `max_length` may be incomplete."""
        first, is_cut_off = 0, False
        while first < len(self._learnt):
            turn = self._learnt[first]
            after_user = self._messages[turn - 1]["role"] == "user"
            if is_cut_off and not after_user:  # only a user's turn lets a template drop reasoning
                first += 1
                continue
            sequence, count = self._sequence_from(first, abridged=True)
            if count > 1 and not self._is_exact(sequence, self._learnt[first + count - 1]):
                sequence, count = self._sequence_from(first, abridged=False)
            self._template.require_shown(self._messages[: self._learnt[first + count - 1]])
            yield sequence
            is_cut_off = set(sequence.labels[: self._max_length]) == {IGNORED_LABEL}
            if is_cut_off and after_user:
                return
            first += count

    def _sequence_from(self, first: int, *, abridged: bool) -> tuple[Ids, int]:
        """Return the sequence that starts with answer number `first`, and its count of answers.

        Rendering the whole history for each answer would take quadratic time. So if `abridged`,
        each answer is rendered after only a few messages, and the caller must check the result.
        """
        turn, count = self._learnt[first], 1
        prompt, answer = self._prompt_and_answer(turn)
        ids, labels = prompt + answer, [IGNORED_LABEL] * len(prompt) + answer
        for following in itertools.islice(self._learnt, first + 1, None):
            if len(ids) >= self._max_length:
                break
            history = self._abridged(turn) if abridged else self._messages[:turn]
            if (more := self._next_answer(history, turn, following, answer)) is None:
                break
            gap, answer = more
            ids += gap + answer
            labels += [IGNORED_LABEL] * len(gap) + answer
            turn, count = following, count + 1
        return Ids(ids, labels), count

    def _is_exact(self, sequence: Ids, last: int) -> bool:
        """Check an abridged sequence against the full prompt and text of its last answer."""
        return last <= _SHORT or sequence.ids == [*itertools.chain(*self._prompt_and_answer(last))]

    def _prompt_and_answer(self, turn: int) -> tuple[list[int], list[int]]:
        history = self._messages[:turn]
        prompt = self._template.render(history, prompt=True)
        ids = encoding.encode_rendered(self._template.tokenizer, prompt)
        return ids, self._answer(history, prompt, turn)

    def _next_answer(
        self, history: list[Message], turn: int, following: int, answer: list[int]
    ) -> tuple[list[int], list[int]] | None:
        """Return the ids up to the next answer and that answer's, or None if the past changes."""
        longer = history + self._messages[turn:following]
        before, prompt = (self._template.render(h, prompt=True) for h in (history, longer))
        if not prompt.startswith(before):
            return None
        added = prompt.removeprefix(before)
        ids = encoding.encode_rendered(self._template.tokenizer, added, after=before)
        if ids[: len(answer)] != answer:
            return None
        return ids[len(answer) :], self._answer(longer, prompt, following)

    def _answer(self, history: list[Message], prompt: str, turn: int) -> list[int]:
        ids, ended = answer_ids(self._template, history, prompt, self._messages[turn], self._ends)
        self.written_ends.update(ids[-1:] * ended)
        return ids if ended else self._close(ids)

    def _abridged(self, turn: int) -> list[Message]:
        """Keep only the system messages, the last user's message, and the last call since."""
        if turn <= _SHORT:
            return self._messages[:turn]
        asked, called = (self._latest[role][turn - 1] for role in ("user", "assistant"))
        asked = max(asked, self._system_count)
        recent = self._messages[max(called, asked + 1) : turn]
        return [*self._messages[: self._system_count], self._messages[asked], *recent]

    def _clipped(self, message: Message) -> Message:
        """Drop text far beyond `max_length`, which would only cost time and memory."""
        return message | {
            key: encoding.clipped(self._template.tokenizer, text, self._max_length)
            for key in ("content", "reasoning_content")
            if isinstance(text := message.get(key), str)
        }
