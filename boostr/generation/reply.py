"""Reads a model's tokens as a reply: its reasoning, and the text of its answer."""

from collections.abc import Sequence

from boostr.generation.reply_format import ReplyFormat
from boostr.generation.results import ToolCall
from boostr.generation.stopping import StopFilter
from boostr.generation.text import Detokenizer

_STAND_INS = range(0xD800, 0xE000)  # lone surrogates, which no decoded text holds


class Reply:
    """The reply to one prompt, which grows token by token.

    Special tokens have no text, but a marker or a stop string may contain one. So each such token
    goes through the splitter and the stop filters as a stand-in character.

    A stop string applies to the answer alone, unless it contains a marker or a special token.
    """

    def __init__(
        self,
        form: ReplyFormat,
        prompt: Sequence[int],
        stops: Sequence[str] = (),
        *,
        guided: bool = False,
    ) -> None:
        self.form = form
        self.pieces: list[str] = []  # of the answer
        self.thoughts: list[str] = []  # pieces of the reasoning
        self.calls: list[ToolCall] = []
        self.reasoning_length = 0  # in tokens
        markers = form.markers(prompt, guided=guided)
        wanted = "\0".join([*markers, *stops])
        spelled = {t: text for t, text in form.specials.items() if text in wanted} if wanted else {}
        longest_first = sorted((spelled | form.call_tokens).items(), key=lambda t: -len(t[1]))
        codes = [*zip(longest_first, _STAND_INS, strict=False)]
        self._stand_ins = {token: chr(code) for (token, _), code in codes}
        self._spellings = [(text, chr(code)) for (_, text), code in codes]
        self._shown = {code: form.call_tokens.get(token) for (token, _), code in codes}

        marked = [s for s in stops if self._spell(s) != s or any(m in s for m in markers)]
        self._marked = {form: stop for stop in marked for form in (stop, self._spell(stop))}
        self._raw_stops = StopFilter([*self._marked])
        self._answer_stops = StopFilter([stop for stop in stops if stop not in marked])
        self._splitter, self._gap = form.splitter(prompt, markers, self._spell), form.gap(prompt)
        self._detokenizer = Detokenizer(form.tokenizer, prompt)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def reasoning(self) -> str | None:
        return "".join(self.thoughts).strip() if self._splitter.has_reasoned else None

    @property
    def state(self) -> str:
        return self._splitter.state

    @property
    def stopped(self) -> bool:
        """Whether it has reached a stop string."""
        return self._raw_stops.stopped or self._answer_stops.stopped

    @property
    def stop_string(self) -> str | None:
        return self._answer_stops.match or self._marked.get(self._raw_stops.match or "")

    def add(self, token: int, *, ends: bool = False) -> str:
        """Read a token, and return what it adds to the answer. One that `ends` it adds nothing."""
        piece = "" if ends else self._detokenizer.add(token)
        if ends:  # it may still complete a stop string
            self._shown.update(dict.fromkeys(map(ord, self._stand_ins.get(token, ""))))
        piece += self._stand_ins.get(token, "")
        text = self._keep(*self._splitter.add(self._raw_stops.add(piece)))
        self.reasoning_length += self.state == "reasoning"
        return text

    def finish(self, *, cut: bool) -> "Reply":
        """Release all that was held back. `cut` says that the model had not finished."""
        self._keep(*self._splitter.add(self._raw_stops.add(self._detokenizer.flush(), last=True)))
        self._keep(*self._splitter.flush(cut=cut), last=True)
        return self

    def _keep(self, thought: str, answer: str, *, last: bool = False) -> str:
        if thought := (thought if self.thoughts else thought.lstrip()).translate(self._shown):
            self.thoughts.append(thought)
        if (answer := answer.translate(self._shown)) and self._gap:
            answer, self._gap = answer.removeprefix(self._gap), ""
        if answer := self._answer_stops.add(answer, last=last):
            self.pieces.append(answer)
        return answer

    def _spell(self, text: str) -> str:
        for special, stand_in in self._spellings:
            text = text.replace(special, stand_in)
        return text


def read(
    form: ReplyFormat,
    prompt: Sequence[int],
    tokens: Sequence[int],
    stops: Sequence[str] = (),
    *,
    cut: bool = False,
) -> tuple[str, str | None]:
    """Return the answer and the reasoning in a whole reply."""
    reply = Reply(form, prompt, stops)
    for token in tokens:
        reply.add(token)
    return reply.finish(cut=cut).text, reply.reasoning
