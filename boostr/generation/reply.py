"""Reads a model's tokens as a reply: its reasoning, the text of its answer, and its tool calls."""

from collections.abc import Sequence

from boostr.generation.reply_format import ReplyFormat
from boostr.generation.results import ToolCall
from boostr.generation.splitting import CALL_MARK
from boostr.generation.stopping import StopFilter
from boostr.generation.text import Detokenizer
from boostr.generation.tools.toolset import Toolset, numbered

_STAND_INS = range(0xD800, ord(CALL_MARK))  # lone surrogates, which no decoded text holds


class Reply:
    """The reply to one prompt, which grows token by token.

    Special tokens have no text, but a marker or a stop string may contain one. So each such token
    goes through the splitter and the stop filters as a stand-in character.

    A stop string applies to the answer's text alone, unless it has a marker or a special token.
    """

    def __init__(
        self,
        form: ReplyFormat,
        prompt: Sequence[int],
        stops: Sequence[str] = (),
        *,
        guided: bool = False,
        tools: Toolset | None = None,
    ) -> None:
        self.form, self._prompt = form, prompt
        self._reader = tools.reader() if tools else None
        self.pieces: list[str] = []  # of the answer
        self.thoughts: list[str] = []  # pieces of the reasoning
        self._blank = ""  # white space after the reasoning so far
        self.calls: list[ToolCall] = []
        self.reasoning_length = 0  # in tokens
        self.markers = markers = form.markers(prompt, guided=guided)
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
        self._splitter = form.splitter(prompt, markers, self._spell)
        self._gap = "" if guided else form.gap(prompt)
        self._detokenizer = Detokenizer(form.tokenizer, prompt)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def reasoning(self) -> str | None:
        return "".join(self.thoughts) if self._splitter.has_reasoned else None

    @property
    def state(self) -> str:
        return self._splitter.state

    @property
    def stopped(self) -> bool:
        """Whether it has reached a stop string, or made the one call that it may."""
        has_called = self._reader is not None and self._reader.is_done
        return has_called or self._raw_stops.stopped or self._answer_stops.stopped

    @property
    def stop_string(self) -> str | None:
        return self._answer_stops.match or self._marked.get(self._raw_stops.match or "")

    def add(self, token: int, *, ends: bool = False) -> str:
        """Read a token, and return what it adds after any reasoning. An end token adds nothing."""
        piece = "" if ends else self._detokenizer.add(token)
        if ends:  # it may still complete a stop string
            self._shown.update(dict.fromkeys(map(ord, self._stand_ins.get(token, ""))))
        if token in self._stand_ins:  # a stray byte before a marker must not come out after it
            piece += self._detokenizer.settle() + self._stand_ins[token]
        text = self._keep(*self._splitter.add(self._raw_stops.add(piece)))
        self.reasoning_length += self.state == "reasoning"
        return text

    def finish(self, *, cut: bool) -> "Reply":
        """Release all that was held back. `cut` says that the model had not finished."""
        self._keep(*self._splitter.add(self._raw_stops.add(self._detokenizer.flush(), last=True)))
        self._keep(*self._splitter.flush(cut=cut), last=True)
        return self

    def _keep(self, thought: str, answer: str, *, last: bool = False) -> str:
        self._think(thought.translate(self._shown))
        if (answer := answer.translate(self._shown)) and self._gap:
            answer, self._gap = answer.removeprefix(self._gap), ""
        for part in self._reader.add(answer, last=last) if self._reader else [answer]:
            if isinstance(part, str):
                self._say(part.replace(CALL_MARK, ""))
            elif not self._answer_stops.stopped:
                self.calls.append(numbered(part, self._prompt, self.calls))
        if last:
            self._say("", last=True)
        return answer

    def _think(self, text: str) -> None:
        """Keep reasoning without white space at either end, so that a stream joins to the same."""
        if words := text.rstrip():
            self.thoughts.append(self._blank + words if self.thoughts else words.lstrip())
            self._blank = ""
        self._blank += text[len(words) :]

    def _say(self, text: str, *, last: bool = False) -> None:
        if text := self._answer_stops.add(text, last=last):
            self.pieces.append(text)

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
    tools: Toolset | None = None,
) -> Reply:
    """Read a whole reply."""
    reply = Reply(form, prompt, stops, tools=tools)
    for token in tokens:
        reply.add(token)
    return reply.finish(cut=cut)
