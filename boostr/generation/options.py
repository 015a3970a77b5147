"""The options of generation: the caller's, validated, with the checkpoint's as defaults."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, InstanceOf, PlainValidator
from torch import Tensor

from boostr.data import media
from boostr.errors import CheckpointError
from boostr.generation.grammar import CONSTRAINTS, Grammar
from boostr.generation.labels import Trie, trie_of
from boostr.generation.model_drafter import check_tokenizers, flag_or_model
from boostr.generation.reply_format import ReplyFormat
from boostr.generation.schema import require_libraries, schema_source
from boostr.generation.stopping import EndTokens
from boostr.generation.tools.toolset import Toolset, checked_tools, read_choice
from boostr.generation.vocabulary import Vocabulary
from boostr.keywords import (
    Count,
    Flag,
    Integer,
    NonNegative,
    Number,
    OneOrMany,
    Positive,
    Size,
    validated,
    validated_options,
)
from boostr.models import Cache, Decoder
from boostr.models.decoder import unwrapped
from boostr.models.generation_config import FOLLOWED, LABELS, UNIMPLEMENTED
from boostr.models.parallel import group_of

LogitsProcessor = Callable[[Tensor, Tensor], Tensor]
Probability = Annotated[NonNegative, Field(le=1)]
Penalty = Annotated[Number, Field(ge=-2, le=2)]
Text = Annotated[str, Field(strict=True, min_length=1)]
# In JSON, the keys of an object are strings.
_TokenKey = Annotated[Count, BeforeValidator(lambda key: int(key) if str(key).isdecimal() else key)]
MAX_TOP_LOGPROBS = 100

_DERIVED = (
    *("end_tokens", "suppressed", "reply_format", "max_reasoning_tokens"),
    *("toolset", "grammar", "label_trie"),
)
# Models often reason for thousands of tokens, so the default limit would leave no answer.
_DEFAULT_REASONING_TOKENS = 8192


@dataclass(frozen=True)
class Options:
    """The keyword options of `generate`, `stream` and `generate_batch`, as `resolve` makes them."""

    max_new_tokens: Count = 256
    reasoning_budget: Count | None = None  # tokens, after which a block of reasoning is closed
    temperature: NonNegative = 1.0  # 0 is greedy
    top_k: Count = 0  # 0 keeps every token
    top_p: Probability = 1.0
    min_p: Probability = 0.0
    repetition_penalty: Positive = 1.0
    presence_penalty: Penalty = 0.0  # taken from the logit of each token that was generated
    frequency_penalty: Penalty = 0.0  # the same, for each time that it was
    logit_bias: Mapping[_TokenKey, Annotated[Number, Field(ge=-100, le=100)]] = field(
        default_factory=dict
    )
    n: Size = 1  # how many answers to the prompt
    seed: Integer | None = None  # None uses torch's global generator
    stop: OneOrMany[Text] = ()
    stop_tokens: OneOrMany[Count] = ()  # in addition to the checkpoint's end tokens
    ignore_eos: Flag = False  # continue past the checkpoint's end tokens
    logprobs: Flag = False
    top_logprobs: Annotated[Count, Field(le=MAX_TOP_LOGPROBS)] = 0  # it implies `logprobs`
    prompt_logprobs: Flag = False
    logits_processor: OneOrMany[LogitsProcessor] = ()  # each maps (input_ids, scores) to scores
    json_schema: Annotated[Any, PlainValidator(schema_source)] = None
    regex: Text | None = None  # which the whole answer must match
    choices: Annotated[OneOrMany[Text], Field(min_length=1)] | None = None  # the answer is one
    hold_labels: Flag = True  # whether a classifier from `finetune` answers only with its labels
    tools: Any = None  # their calls are parsed, unlike those of tools in `template_args`
    tool_choice: Any = "auto"  # or "none", "required" or a tool's name
    parallel_tool_calls: Flag = True  # whether one reply may make several calls
    chat: Flag | None = None  # whether a string is a user's message; None asks the tokenizer
    template_args: Mapping[str, Any] = field(default_factory=dict)  # for the chat template
    cache: InstanceOf[Cache] | None = None  # a cache of one row to continue from; not for batches
    # Whether to guess tokens ahead, or a smaller model to guess with. None does so where that
    # changes no bit of the result.
    speculate: Annotated[bool | Decoder | None, PlainValidator(flag_or_model)] = None
    batch_size: Size = 8  # for batches only
    keep_going: Flag = False  # for batches only: a bad prompt fails its own answer, not the call
    # The rest are not options. `resolve` derives them.
    end_tokens: EndTokens = field(default_factory=EndTokens)  # the caller's and the checkpoint's
    suppressed: tuple[int, ...] = ()  # the checkpoint's suppress_tokens, which are never chosen
    reply_format: ReplyFormat | None = None
    max_reasoning_tokens: int = 0  # which may be generated on top of `max_new_tokens`
    toolset: Toolset | None = None
    grammar: Grammar | None = None
    label_trie: Trie | None = None


GIVEN = tuple(name for name in Options.__annotations__ if name not in _DERIVED)


def checked(name: str, value: Any, shown: str | None = None) -> Any:
    """Validate the value of one option. An error calls it `shown`, if that is given."""
    return validated(shown or name, value, Options.__annotations__[name])


def resolve(
    model: Decoder,
    given: Mapping[str, Any],
    *,
    batch: bool = False,
    labels: Sequence[str] | None = None,
) -> Options:
    """Validate the caller's options, and take those that are absent or None from the checkpoint.

    `labels` are a served adapter's, in place of the model's own.

    Raises TypeError for an unknown option, ValueError for a bad value, and CheckpointError for a
    generation config that is invalid or asks for something that boostr does not implement.
    """
    unwrapped(model)  # refuses any other kind of model
    media.refuse_fields(given, "the option")
    others = *_DERIVED, *(["cache"] if batch else ["batch_size", "keep_going"])
    kinds = {name: kind for name, kind in Options.__annotations__.items() if name not in others}
    values = validated_options("generation", given, kinds)
    constraint = _constraint(values)
    if not isinstance(draft := values.get("speculate", False), bool):
        if group_of(draft) is not None:
            raise ValueError("a draft model cannot be split; load it without tensor_parallel")
        check_tokenizers(model, draft)

    stored = {key: value for key, value in model.generation_config.items() if value is not None}
    samples = bool(values.keys() & {"temperature", "top_k", "top_p", "min_p"})
    labels = stored.get(LABELS) if labels is None else labels
    if labels and not constraint and _is_plain_answer(values) and model.metadata.load_tokenizer:
        arguments = values.get("template_args", {})
        values["label_trie"] = trie_of(model, labels, values.get("chat"), arguments)
        stored["do_sample"] = False  # a classifier gives its best label, unless asked to sample
    for key, neutral in UNIMPLEMENTED.items():
        if stored.get(key, neutral) != neutral:
            raise CheckpointError(
                f"generation_config.json sets {key} to {stored[key]!r:.100}, which boostr does not "
                "implement; remove the key from that file, or from model.generation_config"
            )
    try:
        samples |= validated("do_sample", stored.get("do_sample", False), Flag)
        for key, name in FOLLOWED.items():
            if key in stored and name not in values:
                values[name] = checked(name, stored[key], key)
            elif key in stored and name == "stop" and values[name]:  # an empty list clears them
                values[name] += checked(name, stored[key], key)
        ends = stored.get("eos_token_id", model.metadata.config_eos_ids)
        ends = checked("stop_tokens", ends, "eos_token_id")
        suppressed = checked("stop_tokens", stored.get("suppress_tokens", ()), "suppress_tokens")
    except ValueError as error:
        raise CheckpointError(f"generation_config.json: {error}") from None
    asked, size = values.get("stop_tokens", ()), model.num_embeddings
    if outside := [token for token in asked if token >= size]:
        raise ValueError(f"stop_tokens has {outside[0]}, outside the vocabulary of {size}")
    if outside := [token for token in values.get("logit_bias", ()) if token >= size]:
        raise ValueError(f"logit_bias has {outside[0]}, outside the vocabulary of {size}")
    if values.get("top_logprobs"):
        values["logprobs"] = True
    if tools := checked_tools(values.get("tools")):
        arguments = {"literal_text": True, **values.get("template_args", {}), "tools": tools}
        values["template_args"] = arguments
    values["suppressed"] = tuple(token for token in suppressed if token < size)
    values["end_tokens"] = EndTokens(asked)
    if not values.get("ignore_eos"):
        values["end_tokens"] = EndTokens((*asked, *ends), model, values.get("template_args"))
    missing = functools.partial(getattr, model, "tokenizer")  # which raises CheckpointError
    load_tokenizer, raw = model.metadata.load_tokenizer or missing, values.get("chat") is False
    values["reply_format"] = ReplyFormat(load_tokenizer, values.get("template_args", {}), raw=raw)
    if "max_new_tokens" not in values:
        values["max_reasoning_tokens"] = values.get("reasoning_budget", _DEFAULT_REASONING_TOKENS)
    if tools:
        choice, many = values.get("tool_choice", "auto"), values.get("parallel_tool_calls", True)
        values["toolset"] = Toolset(values["reply_format"], tools, choice, many)
        values["suppressed"] += values["toolset"].barred
    if constraint:
        require_libraries(constraint)
        vocabulary = Vocabulary.of(model.tokenizer, size, values["end_tokens"].all)
        if ordinary := set(asked).difference(vocabulary.ends):
            raise ValueError(
                f"with {constraint}, stop_tokens must be special tokens; {min(ordinary)} is "
                "ordinary text, which the value may need"
            )
        values["grammar"] = Grammar(constraint, values, vocabulary, values.get("toolset"))
        values["end_tokens"] = EndTokens(vocabulary.ends)
    return Options(**values if samples else values | {"temperature": 0.0})


def _is_plain_answer(values: Mapping[str, Any]) -> bool:
    """Return whether the caller has asked for nothing that a classifier's label cannot be."""
    arguments = values.get("template_args", {})
    is_new = arguments.get("add_generation_prompt") is not False
    is_new &= not (arguments.get("continue_final_message") or arguments.get("tools"))
    is_other = values.get("tools") or values.get("ignore_eos")
    return bool(values.get("hold_labels", True) and is_new and not is_other)


def _constraint(values: dict[str, Any]) -> str | None:
    """Return the name of what constrains the answer, and clear the checkpoint's stop strings."""
    named = [name for name in CONSTRAINTS if name in values]
    if len(named) > 1:
        raise ValueError(f"{named[0]} cannot be used with {named[1]}; an answer has one format")
    if read_choice(values.get("tool_choice", "auto"))[0] == "required":
        if not values.get("tools"):
            raise ValueError("tool_choice asks for a call, but there are no tools")
        return "a required call"  # which leaves no text to constrain or to stop
    if named and values.setdefault("stop", ()):
        raise ValueError(f"stop cannot be used with {named[0]}, whose value it might cut short")
    return next(iter(named), None)
