"""Constrains an answer to a JSON schema, with llguidance."""

import contextlib
import json
import re
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from boostr.data.encoding import special_tokens
from boostr.errors import CheckpointError
from boostr.generation.reply import Reply

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_PROPERTIES = 5000  # of one object, as in OpenAI's structured outputs
# The parser holds several items for each optional property that could come next.
_LIMITS: dict[str, Any] = {
    "max_items_in_row": 100_000,
    "step_max_items": 5_000_000,
    "initial_lexer_fuel": 50_000_000,
    "step_lexer_fuel": 50_000_000,
}
# Values are formatted as by json.dumps. A model that is free to add whitespace may never stop.
_FORMAT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_WRAPPERS = "json_schema", "schema", "function", "parameters", "input_schema"
_ANNOTATIONS = "title", "description", "default", "examples", "definitions"  # constrain nothing
_LITERALS = "const", "enum", "default", "examples"  # their values are data, not schemas
_LOOKAROUND = re.compile(r"\(\?<?[=!]")
_NOT_ONLY = re.compile(r"\^\(\?!\^?\[([^\]^\\]+)\]\*\$\)")  # ^(?!^[abc]*$): not only a, b and c
_MAX_BLANKS = 4  # whitespace tokens between a reasoning block and the value

# Building llguidance's vocabulary takes up to a second, so each tokenizer's last one is cached.
_vocabularies: "WeakKeyDictionary[Any, tuple[object, LLTokenizer]]" = WeakKeyDictionary()


def schema_source(value: Any) -> Any:
    """Return the `json_schema` option as a dict or as JSON text, or raise ValueError."""
    if isinstance(value, dict | str):
        return value
    if hasattr(value, "model_json_schema"):
        return value.model_json_schema()
    raise ValueError("it should be a dict, JSON text or a pydantic model")


class Schema:
    """A JSON schema, compiled for a tokenizer and for `size` logits. Raises ValueError if bad."""

    def __init__(self, schema: Any, tokenizer: Any, size: int, ends: Collection[int]) -> None:
        try:
            import jsonschema  # noqa: F401
            from llguidance import LLMatcher, LLParserLimits
        except ImportError as error:
            raise ImportError(f"json_schema needs {error.name}, from boostr's json extra") from None
        # An ordinary token cannot be an end, since the value itself may need it.
        self.ends = sorted({*ends, tokenizer.eos_token_id} & special_tokens(tokenizer).keys())
        self.size, self.tokenizer = size, tokenizer
        self._vocabulary = vocabulary = _vocabulary(tokenizer, size, self.ends)
        try:
            text = schema if isinstance(schema, str) else json.dumps(schema, allow_nan=False)
            self._values = _unwrapped(json.loads(text))
            grammar = LLMatcher.grammar_from_json_schema(
                json.dumps(_without_lookarounds(self._values)),
                defaults=_FORMAT,
                overrides={"lenient": False, "coerce_one_of": False},
            )
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"json_schema is not a JSON object: {error}") from None
        _refuse_example(self._values)
        if (widest := _max_properties(self._values)) > MAX_PROPERTIES:
            raise ValueError(
                f"json_schema has an object of {widest:,} properties, and the limit is "
                f"{MAX_PROPERTIES:,}"
            )
        self._start = LLMatcher(vocabulary, grammar, log_level=0, limits=LLParserLimits(**_LIMITS))
        if self._start.is_error():
            raise ValueError(f"json_schema cannot be used: {_error_of(self._start)}")

    @cached_property
    def blanks(self) -> NDArray[np.bool_]:
        """A mask [V] of the tokens that are whitespace."""
        return np.array([self._vocabulary.decode_bytes([i]).isspace() for i in range(self.size)])

    def error(self, text: str) -> ValueError | None:
        """Validate a finished answer against the schema, and return the error if there is one.

        llguidance misses a few cases: a repeated key counts twice towards `minProperties`, and a
        range narrower than 1 may take its exclusive bound.
        """
        import jsonschema
        from referencing import Registry

        try:
            value = json.loads(text)
        except (ValueError, RecursionError) as error:
            return ValueError(f"the answer cannot be read as JSON: {error}")
        # If jsonschema itself fails, as on an older draft's keywords, llguidance is trusted.
        with contextlib.suppress(Exception):
            kind = jsonschema.validators.validator_for(self._values)
            for found in kind(self._values, registry=Registry()).iter_errors(value):
                if not _may_be_spurious(found):
                    kind.check_schema(self._values)
                    return ValueError(f"the answer breaks json_schema: {found.message:.300}")
        return None


class Guide:
    """Tracks one reply's progress through its schema, which applies only after any reasoning."""

    def __init__(self, schema: Schema, reply: Reply, prompt: Sequence[int]) -> None:
        self.schema, self._matcher, self._reply = schema, schema._start.deep_copy(), reply
        self._in_reasoning = reply.state == "reasoning"
        # The runs of marker tokens that may come next, and whether one of them must.
        self._runs = reply.form.openings(prompt) if reply.state == "undecided" else []
        self._is_forced = reply.form.is_harmony
        self._blanks = 0  # whitespace tokens still allowed before the value

    def token_mask(self) -> NDArray[np.bool_]:
        """Return a mask [V] that is True for the tokens that cannot come next."""
        if self._in_reasoning:
            barred = [*self.schema.ends, *self._reply.form.barred_in_reasoning]
            return np.isin(np.arange(self.schema.size), barred, kind="table")
        if self._runs and self._is_forced:
            mask = np.ones(self.schema.size, np.bool_)
        else:
            bits = ~np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
            mask = np.unpackbits(bits, count=self.schema.size, bitorder="little").view(np.bool_)
        mask[[run[0] for run in self._runs]] = False
        return mask & ~self.schema.blanks if self._blanks else mask

    def add(self, token: int, text: str) -> bool:
        """Consume a token that added `text` to the answer. Return whether the value is complete."""
        tokens, followed = [token], [run[1:] for run in self._runs if run[0] == token]
        self._runs, self._is_forced = [*filter(None, followed)], True
        was_reasoning, self._in_reasoning = self._in_reasoning, self._reply.state == "reasoning"
        if followed or self._in_reasoning:
            return False
        if was_reasoning:
            self._runs = [*filter(None, [self._reply.form.after_reasoning])]
            self._blanks = 0 if self._runs else _MAX_BLANKS
            if not text:
                return False
            tokens = self.schema._vocabulary.tokenize_str(text)  # it shares a token with the tag
        elif self._blanks and self.schema.blanks[token]:
            self._blanks -= 1
            return False
        self._blanks = 0
        self._matcher.consume_tokens(tokens)
        return self._matcher.is_stopped()

    @property
    def error(self) -> ValueError | None:
        if not self._matcher.is_error():
            return None
        return ValueError(f"the answer cannot go on within json_schema: {_error_of(self._matcher)}")


def _unwrapped(schema: Any) -> Any:
    """Extract the schema from OpenAI's `response_format`, or from the definition of a tool."""
    if not isinstance(schema, dict) or "properties" in schema:
        return schema
    if schema.get("type") == "json_object":
        return {"type": "object"}
    inner = (schema[key] for key in _WRAPPERS if isinstance(schema.get(key), dict))
    return next(map(_unwrapped, inner), schema)


def _without_lookarounds(schema: Any) -> Any:
    """Rewrite regex lookaheads, which llguidance lacks and pydantic writes for `Decimal`.

    The result allows no value that the original forbids. llguidance refuses any that remain.
    """
    if isinstance(schema, list):
        return [_without_lookarounds(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    schema = {k: v if k in _LITERALS else _without_lookarounds(v) for k, v in schema.items()}
    guard = _NOT_ONLY.match(pattern := _pattern(schema))
    if guard and "-" not in guard[1][1:-1]:  # a dash in the middle would make a range
        other = {"pattern": f"[^{guard[1].replace('-', '')}{'-' * ('-' in guard[1])}]"}
        schema["pattern"] = "^" + pattern[guard.end() :]
        schema["allOf"] = [*schema.get("allOf", ()), other]
    if isinstance(choices := schema.get("anyOf"), list):
        kept = [choice for choice in choices if not _LOOKAROUND.search(_pattern(choice))]
        if any(choice != {"type": "null"} for choice in kept):
            schema["anyOf"] = kept
    return schema


def _pattern(schema: Any) -> str:
    pattern = schema.get("pattern") if isinstance(schema, dict) else None
    return pattern if isinstance(pattern, str) else ""


def _refuse_example(schema: Any) -> None:
    """JSON Schema ignores unknown keys, so {"age": "integer"} would allow anything."""
    from jsonschema import Draft202012Validator

    keys = schema if isinstance(schema, dict) else {}
    unknown = [key for key in keys if key[:1] != "$" and key not in _ANNOTATIONS]
    if unknown and Draft202012Validator.VALIDATORS.keys().isdisjoint(keys):
        raise ValueError(
            f"json_schema has the key {unknown[0]!r:.40}, and no keyword of JSON Schema. Write it "
            'as {"type": "object", "properties": {...}}'
        )


def _max_properties(schema: Any) -> int:
    if isinstance(schema, list):
        return max(map(_max_properties, schema), default=0)
    if not isinstance(schema, dict):
        return 0
    own = len(names) if isinstance(names := schema.get("properties"), dict) else 0
    return max(own, _max_properties(list(schema.values())))


def _may_be_spurious(found: Any) -> bool:
    """Whether an error may be false: in Python 0.3 is no multiple of 0.1, and regexes differ."""
    return found.validator in ("multipleOf", "pattern") or any(map(_may_be_spurious, found.context))


def _error_of(matcher: "LLMatcher") -> str:
    return matcher.get_error().partition("<state>")[0].strip()[:500]


def _vocabulary(tokenizer: Any, size: int, ends: list[int]) -> "LLTokenizer":
    from llguidance import LLTokenizer, TokenizerWrapper

    purpose = len(tokenizer), size, ends
    made_for, vocabulary = _vocabularies.get(tokenizer, (None, None))
    if vocabulary is None or made_for != purpose:
        adapter = _TokenizerAdapter(tokenizer, size)
        wrapper, slices = TokenizerWrapper(adapter), LLTokenizer.json_slices()
        vocabulary = LLTokenizer(wrapper, eos_token=ends or adapter.eos_token_id, slices=slices)
        _vocabularies[tokenizer] = purpose, vocabulary
    return vocabulary


class _TokenizerAdapter:
    """A tokenizer for llguidance: each token's bytes, and tokens for forced text such as keys."""

    bos_token_id = None

    def __init__(self, tokenizer: Any, size: int) -> None:
        from llguidance.hf import from_tokenizer

        try:
            self._plain = plain = from_tokenizer(tokenizer, slices=[])
        except ValueError as error:
            raise CheckpointError(f"json_schema cannot use this tokenizer: {error}") from None
        textual = set(tokenizer.get_vocab().values()) - special_tokens(tokenizer).keys()
        textual = {token for token in textual if not plain.is_special_token(token)}
        # llguidance needs an end token, so one more id stands in where there is none.
        self.eos_token_id = max(size, plain.vocab_size)
        ids = range(self.eos_token_id + 1)
        self.tokens = [plain.decode_bytes([i]) if i in textual else b"<%d>" % i for i in ids]
        self.special_token_ids = [i for i in ids if i not in textual]

    def __call__(self, text: bytes) -> list[int]:
        """Tokenise as usual, or greedily if that alters the text or gives a special token."""
        ids = self._plain.tokenize_bytes(text)
        if self._plain.decode_bytes(ids) != text or any(map(self._plain.is_special_token, ids)):
            return self._plain.greedy_tokenize(text.decode())
        return ids
