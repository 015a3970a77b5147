"""Holds an answer to a JSON schema, through llguidance."""

import contextlib
import json
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from boostr.data.encoding import special_tokens
from boostr.data.reasoning import awaited_tag
from boostr.errors import CheckpointError
from boostr.generation.lookarounds import without_lookarounds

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
_WRAPPERS = "json_schema", "schema", "function", "parameters", "input_schema"
# Keywords that forbid nothing.
_NOTES = "title", "description", "default", "examples", "definitions"
_MOST_BLANKS = 4  # tokens of white space, between a reasoning block and the value

# By tokenizer, with what each was made for. Making one takes up to a second.
_vocabularies: "WeakKeyDictionary[Any, tuple[object, LLTokenizer]]" = WeakKeyDictionary()


def schema_source(value: Any) -> Any:
    """Return the `json_schema` option as a dict or as JSON text, or raise ValueError."""
    if isinstance(value, dict | str):
        return value
    if hasattr(value, "model_json_schema"):
        return value.model_json_schema()
    raise ValueError("it should be a dict, JSON text or a pydantic model")


class Schema:
    """Compiled for one tokenizer, and for logits of `size`."""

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
                json.dumps(without_lookarounds(self._values)),
                # As json.dumps writes. Free to add white space, a model may never stop.
                defaults={
                    "whitespace_flexible": False,
                    "item_separator": ", ",
                    "key_separator": ": ",
                },
                overrides={"lenient": False, "coerce_one_of": False},
            )
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"json_schema is not a JSON object: {error}") from None
        _refuse_example(self._values)
        if (widest := _most_properties(self._values)) > MAX_PROPERTIES:
            raise ValueError(
                f"json_schema has an object of {widest:,} properties, and the limit is "
                f"{MAX_PROPERTIES:,}"
            )
        self._start = LLMatcher(vocabulary, grammar, log_level=0, limits=LLParserLimits(**_LIMITS))
        if self._start.is_error():
            raise ValueError(f"json_schema cannot be used: {_fault(self._start)}")

    @cached_property
    def blanks(self) -> NDArray[np.bool_]:
        """[V]: the tokens that are white space."""
        return np.array([self._vocabulary.decode_bytes([i]).isspace() for i in range(self.size)])

    def breach(self, text: str) -> ValueError | None:
        """How a finished answer fails to fit, if it does.

        llguidance lets a few through: a repeated key counts twice towards `minProperties`, and a
        range narrower than 1 may take its exclusive bound.
        """
        import jsonschema
        from referencing import Registry

        try:
            value = json.loads(text)
        except (ValueError, RecursionError) as error:
            return ValueError(f"the answer cannot be read as JSON: {error}")
        # Where Python cannot judge, as with an older draft's keywords, llguidance's word stands.
        with contextlib.suppress(Exception):
            kind = jsonschema.validators.validator_for(self._values)
            for found in kind(self._values, registry=Registry()).iter_errors(value):
                if not _disputed(found):
                    kind.check_schema(self._values)
                    return ValueError(f"the answer breaks json_schema: {found.message:.300}")
        return None


class Guide:
    """Where one answer stands in its schema.

    If the prompt has opened a reasoning block, the schema holds only from that block's end.
    """

    def __init__(self, schema: Schema, prompt: Sequence[int]) -> None:
        self.schema, self._matcher = schema, schema._start.deep_copy()
        self._awaited = awaited_tag(self._spelled(prompt[-32:]))
        self.reasoning: str | None = "" if self._awaited else None
        self._closing = self._awaited or ""
        self._recent: list[int] = []  # enough of the block's tokens to spell its closing tag
        self._blanks = _MOST_BLANKS if self._awaited else 0  # that may still come
        self._in_value = not self._awaited

    def token_mask(self) -> NDArray[np.bool_]:
        """[V]: the tokens that cannot come next."""
        if self._awaited:
            return np.isin(np.arange(self.schema.size), self.schema.ends, kind="table")
        bits = ~np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        barred = np.unpackbits(bits, count=self.schema.size, bitorder="little").view(np.bool_)
        return barred & ~self.schema.blanks if self._blanks else barred

    def add(self, token: int) -> bool:
        """Says whether the value is complete."""
        if self._awaited:
            self._recent = [*self._recent[-len(self._awaited) :], token]
            _, found, after = self._spelled(self._recent).partition(self._awaited)
            self._awaited = None if found else self._awaited
            if not after.strip():
                return False
            tokens = self.schema._vocabulary.tokenize_str(after.lstrip())  # the tag's token runs on
        elif self._blanks and self.schema.blanks[token]:
            self._blanks -= 1
            return False
        else:
            tokens = [token]
        self._blanks, self._in_value = 0, True
        self._matcher.consume_tokens(tokens)
        return self._matcher.is_stopped()

    def of_value(self, piece: str) -> str:
        """The part of the latest token's text that belongs to the value; the rest is reasoning."""
        if self.reasoning is None or not self._closing:
            return piece
        if not self._in_value:
            self.reasoning += piece
            return ""
        text = self.reasoning + piece
        thought, _, value = (
            text.partition(self._closing) if self._closing in text else (self.reasoning, "", piece)
        )
        self.reasoning, self._closing = thought.strip(), ""
        return value.lstrip()

    def _spelled(self, tokens: Sequence[int]) -> str:
        """With special tokens, since a tag may be one."""
        return str(self.schema.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))

    @property
    def error(self) -> ValueError | None:
        if not self._matcher.is_error():
            return None
        return ValueError(f"the answer cannot go on within json_schema: {_fault(self._matcher)}")


def _unwrapped(schema: Any) -> Any:
    """From inside OpenAI's `response_format`, or from the definition of a tool."""
    if not isinstance(schema, dict) or "properties" in schema:
        return schema
    if schema.get("type") == "json_object":
        return {"type": "object"}
    inner = (schema[key] for key in _WRAPPERS if isinstance(schema.get(key), dict))
    return next(map(_unwrapped, inner), schema)


def _refuse_example(schema: Any) -> None:
    """JSON Schema ignores unknown keys, so {"age": "integer"} would allow anything."""
    from jsonschema import Draft202012Validator

    keys = schema if isinstance(schema, dict) else {}
    unknown = [key for key in keys if key[:1] != "$" and key not in _NOTES]
    if unknown and Draft202012Validator.VALIDATORS.keys().isdisjoint(keys):
        raise ValueError(
            f"json_schema has the key {unknown[0]!r:.40}, and no keyword of JSON Schema. Write it "
            'as {"type": "object", "properties": {...}}'
        )


def _most_properties(schema: Any) -> int:
    if isinstance(schema, list):
        return max(map(_most_properties, schema), default=0)
    if not isinstance(schema, dict):
        return 0
    own = len(names) if isinstance(names := schema.get("properties"), dict) else 0
    return max(own, _most_properties(list(schema.values())))


def _disputed(found: Any) -> bool:
    """To Python, 0.3 is no multiple of 0.1, and a regex may mean something else."""
    return found.validator in ("multipleOf", "pattern") or any(map(_disputed, found.context))


def _fault(matcher: "LLMatcher") -> str:
    return matcher.get_error().partition("<state>")[0].strip()[:500]


def _vocabulary(tokenizer: Any, size: int, ends: list[int]) -> "LLTokenizer":
    from llguidance import LLTokenizer, TokenizerWrapper

    purpose = len(tokenizer), size, ends
    made_for, vocabulary = _vocabularies.get(tokenizer, (None, None))
    if vocabulary is None or made_for != purpose:
        spelling = _Spelling(tokenizer, size)
        wrapper, slices = TokenizerWrapper(spelling), LLTokenizer.json_slices()
        vocabulary = LLTokenizer(wrapper, eos_token=ends or spelling.eos_token_id, slices=slices)
        _vocabularies[tokenizer] = purpose, vocabulary
    return vocabulary


class _Spelling:
    """Each token's bytes, and the tokens for text that the schema dictates, such as a key."""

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
        """The tokenizer's own, unless it would normalise the text or find a special token in it."""
        ids = self._plain.tokenize_bytes(text)
        if self._plain.decode_bytes(ids) == text and not any(
            map(self._plain.is_special_token, ids)
        ):
            return ids
        return self._plain.greedy_tokenize(text.decode())
