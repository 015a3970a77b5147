"""Compiles what an answer must be: JSON of a schema, a regex's match, a choice, or tool calls."""

import json
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from boostr.generation import schema
from boostr.generation.reply import Reply
from boostr.generation.splitting import CHANNEL, MESSAGE
from boostr.generation.tools.lark import CallGrammar, answer_or_call, literal
from boostr.generation.tools.toolset import Toolset
from boostr.generation.vocabulary import Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher

CONSTRAINTS = "json_schema", "regex", "choices"  # the options that constrain an answer's text
MAX_REGEX = 10_000  # characters
# llguidance's errors point into the grammar that is built here, which the caller has never seen.
_PLACE_IN_GRAMMAR = re.compile(r"(?s)^at \d+\(\d+\): |\n *\d+ \| .*")
# The parser holds several items for each optional property that could come next.
_LIMITS: dict[str, Any] = {
    "max_items_in_row": 100_000,
    "step_max_items": 5_000_000,
    "initial_lexer_fuel": 50_000_000,
    "step_lexer_fuel": 50_000_000,
}


class Grammar:
    """A compiled grammar, which any number of replies can share. Raises ValueError if it is bad."""

    def __init__(
        self, name: str, options: Mapping[str, Any], vocabulary: Vocabulary, tools: Toolset | None
    ) -> None:
        """`name` is the one of `CONSTRAINTS` that is in `options`, or else "a required call"."""
        from llguidance import LLMatcher, LLParserLimits

        self.name, self.vocabulary = name, vocabulary
        self.has_calls = tools is not None and tools.mode != "none"
        self._schema = schema.checked_schema(options[name]) if name == "json_schema" else None
        try:
            source = self._source(options.get(name), tools if self.has_calls else None)
            limits = LLParserLimits(**_LIMITS)
            self._start = LLMatcher(vocabulary.tokens, source, log_level=0, limits=limits)
        except (TypeError, LookupError, AttributeError, RecursionError, UnicodeError) as error:
            raise ValueError(f"{name} cannot be used, as it is malformed: {error!r:.200}") from None
        if self._start.is_error():
            raise ValueError(f"{name} cannot be used: {error_of(self._start)}")

    def matcher(self) -> "LLMatcher":
        return self._start.deep_copy()

    def error(self, reply: Reply) -> ValueError | None:
        """Check a finished reply for what the grammar could not enforce."""
        if reply.calls or self.name not in CONSTRAINTS:
            if reply.calls and not reply.text.strip():
                return None
            return ValueError(f"the model's call breaks its tool's schema: {reply.text:.300}")
        if self._schema is None:
            return None
        try:
            broken = schema.violation(self._schema, json.loads(reply.text))
        except (ValueError, RecursionError) as error:
            return ValueError(f"the answer cannot be read as JSON: {error}")
        return ValueError(f"the answer breaks json_schema: {broken}") if broken else None

    def _source(self, given: Any, tools: Toolset | None) -> str:
        from llguidance import regex_to_lark

        answer = ""
        if self.name == "json_schema":
            answer = f"%json {json.dumps(schema.for_llguidance(self._schema))}"
        elif self.name == "regex":
            schema.check_size("regex", given, MAX_REGEX)
            answer = f"/{regex_to_lark(given, 'd')}/"
        elif self.name == "choices":
            schema.check_size("choices", json.dumps(given, ensure_ascii=False))
            answer = f"CHOICE\nCHOICE: {' | '.join(map(literal, given))}"
        if tools is None:
            return f"start: {answer}"
        rules = CallGrammar(tools.syntax, self.vocabulary.markers)
        calls = rules.calls(tools.schemas, many=tools.many)
        if not answer:
            return rules.source(calls)
        if self._schema is not None and (keys := tools.syntax.object_keys) and tools.is_unmarked:
            return rules.source(rules.json(answer_or_call(self._schema, tools.schemas, keys)))
        header = rules.fixed(f"{CHANNEL}final{MESSAGE}") * tools.form.is_harmony
        return f"{rules.source(f'{calls} | {header} answer')}answer: {answer}"


def error_of(matcher: "LLMatcher") -> str:
    cause = matcher.get_error().partition("<state>")[0]
    return _PLACE_IN_GRAMMAR.sub("", cause).strip()[:500]
