"""OpenAI's `/v1/completions`: raw text or token ids, with no chat template."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from boostr.data.encoding import clipped, encode_rendered, encode_text, shared_length
from boostr.data.template import ChatTemplate
from boostr.generation import Completion, Delta
from boostr.generation.options import resolve
from boostr.keywords import Count, Flag
from boostr.server import options
from boostr.server.choices import Choices, Scored, token_name
from boostr.server.errors import ApiError, too_long
from boostr.server.fields import Fields
from boostr.server.translation import as_delta
from boostr.server.wire import Json

_DEFAULT_TOKENS = 16  # as OpenAI's


class Completions(Choices):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl-", "text_completion", "text_completion"

    def read(self, fields: Fields) -> None:
        super().read(fields)
        self.prompts = self._given = _prompts(fields)
        if not (parses := fields.take("parse_special", Flag, self.parse_special or None)):
            self.prompts = [self._as_text(p, must_ask=parses is None) for p in self._given]
        fields.allow_only({"suffix": ""})
        self._echoes = fields.take("echo", Flag, False)
        self._offsets: Counter[int] = Counter()  # where each choice's next token starts
        budget = fields.take("max_tokens", Count, _DEFAULT_TOKENS)
        self.options |= {"chat": False, "max_new_tokens": budget}
        self._keeps_end = False
        if (count := fields.take("logprobs", options.TopLogprobs)) is None:
            return
        if self._echoes and self.streams:
            raise fields.error("echo", "with logprobs cannot be streamed")
        self.options |= {"logprobs": True, "top_logprobs": count, "prompt_logprobs": self._echoes}
        # Harnesses score a text by asking for one more token, and dropping the last entry. That
        # entry must be there even if it is an end token, or they would drop the text's own last.
        self._keeps_end = self._echoes and budget == 1 and not self.options["ignore_eos"]
        if self._keeps_end:
            self._ends = resolve(self.model, self.options).end_tokens
            self.options |= {"ignore_eos": True, "stop_tokens": None}

    def choice(self, done: Completion, index: int) -> Json:
        delta = as_delta(done, index)
        if self._keeps_end and done.tokens and done.tokens[0] in self._ends:
            delta.content, delta.finish_reason = "", "stop"
        choice = self._choice(delta)
        if done.prompt_logprobs is not None:
            rows = [
                *self.scored(done.prompt_tokens, done.prompt_logprobs, done.prompt_top_logprobs)
            ]
            offsets = _offsets_in(self._prompt_text(index), [own[0] for own, _ in rows])
            before = _table(rows, offsets)
            choice["logprobs"] = {key: before[key] + choice["logprobs"][key] for key in before}
        return choice

    def chunk_choices(self, delta: Delta) -> Iterator[Json]:
        choice = self._choice(delta)
        if choice["text"] or delta.logprobs or delta.finish_reason:
            yield choice

    def _choice(self, delta: Delta) -> Json:
        index, text, table = delta.index, delta.content, None
        if index not in self._offsets and (self._echoes or delta.logprobs is not None):
            prompt = self._prompt_text(index)
            self._offsets[index], text = len(prompt), prompt * self._echoes + text
        if delta.logprobs is not None:
            rows, offsets = [*self.scored(delta.tokens, delta.logprobs, delta.top_logprobs)], []
            for (spelling, _), _ in rows:
                offsets.append(self._offsets[index])
                self._offsets[index] += _characters(spelling)
            table = _table(rows, offsets)
        ending = {"logprobs": table, "finish_reason": delta.finish_reason}
        return {"index": index, "text": text} | ending

    def _as_text(self, prompt: Any, *, must_ask: bool) -> Any:
        """Return a prompt in which the spelling of a control token is only text.

        With `must_ask`, such a prompt is refused. An editor or a harness means the token, and an
        application that quotes its user means the text, so either guess would wrong one of them.
        """
        if not isinstance(prompt, str):
            return prompt
        tokenizer, context = self.model.tokenizer, self.model.config.context_length
        if (escaped := self._template.escaped_text(prompt)) == prompt:
            return prompt
        if must_ask:
            at = shared_length(escaped, prompt) - 1
            problem = (
                f"the prompt spells a control token, at {prompt[at : at + 24]!r}; send "
                '"parse_special": true to mean the token, or false to mean the text. '
                "`boostr serve --parse-special` makes true the default"
            )
            raise ApiError(400, problem, param="prompt")
        start = {tokenizer.bos_token_id}.intersection(encode_text(tokenizer, "", start=True)[:1])
        if context is not None and clipped(tokenizer, prompt, context) != prompt:
            raise too_long(f"it has more tokens than the model's context of {context}")
        return [*start, *encode_rendered(tokenizer, escaped)]

    @cached_property
    def _template(self) -> ChatTemplate:
        """Only to tell which tokens control the model, so a base model gets a stand-in."""
        tokenizer = self.model.tokenizer
        stand_in = None if tokenizer.chat_template else "{{ messages[-1].content }}"
        return ChatTemplate(tokenizer, {"chat_template": stand_in})

    def _prompt_text(self, index: int) -> str:
        prompt = self._given[index // self.options["n"]]
        if isinstance(prompt, str):
            return prompt
        return str(self.model.tokenizer.decode(prompt, clean_up_tokenization_spaces=False))


def _prompts(fields: Fields) -> list[Any]:
    def is_prompt(value: Any) -> bool:
        return isinstance(value, str) or (isinstance(value, list) and {*map(type, value)} <= {int})

    given = fields.require("prompt", Any)
    prompts = given if isinstance(given, list) and not is_prompt(given) else [given]
    if not all(map(is_prompt, prompts)):
        raise fields.error("prompt", "must be a string, a list of token ids, or a list of either")
    return prompts


def _table(rows: list[tuple[Scored, list[Scored]]], offsets: list[int]) -> Json:
    def likeliest(own: Scored, top: list[Scored]) -> Json | None:
        found: Json = {}
        for spelling, logprob in *top, own:  # of two tokens with one spelling, the likelier counts
            found.setdefault(token_name(spelling), logprob)
        return None if own[1] is None else found

    return {
        "tokens": [token_name(own[0]) for own, _ in rows],
        "token_logprobs": [own[1] for own, _ in rows],
        "top_logprobs": [likeliest(*row) for row in rows],
        "text_offset": offsets,
    }


def _offsets_in(text: str, spellings: list[bytes]) -> list[int]:
    """Return the character at which each token starts.

    A start token or a leading space that the tokenizer has added is not in the text.
    """
    data, at, count, offsets = text.encode(), 0, 0, []
    for spelling in spellings:
        offsets.append(count)
        for piece in spelling, spelling.removeprefix(b" "):
            if data.startswith(piece, at):
                at, count = at + len(piece), count + _characters(piece)
                break
    return offsets


def _characters(spelling: bytes) -> int:
    """Return how many UTF-8 characters start in these bytes."""
    return sum(byte & 0xC0 != 0x80 for byte in spelling)
