"""Works out what a model must write, after the generation prompt, to produce a given message.

That is usually what the template adds when the message joins the conversation. But a template may
also rewrite what came before, open a reasoning block for generation alone, or strip reasoning.
"""

import os
import re
from collections.abc import Collection
from typing import Any

from boostr.data import encoding, reasoning
from boostr.data.dialect import ANSWER, MARK, QUESTION, example_call, example_result
from boostr.data.messages import Message
from boostr.data.template import ChatTemplate, cannot_show, name_of_calls

_HALF_A_TAG = re.compile(r"<[^<>]*\Z|\[[^\[\]]*\Z")
_BEFORE = "zq7before"  # marks the end of the message before the answer
_NOT_FOUND = "the answer cannot be found in the chat template's output"


def answer_ids(
    template: ChatTemplate,
    history: list[Message],
    prompt: str,
    answer: Message,
    ends: Collection[int],
) -> tuple[list[int], bool]:
    """Return the answer's ids, and whether the last of them is a token that ends the turn.

    `prompt` is the rendered `history`, and `ends` are the tokens at which generation stops.
    """
    tokenizer = template.tokenizer
    text, closing = answer_text(template, history, prompt, answer)
    ids = encoding.encode_sequel(tokenizer, text, after=prompt)
    # Only what the template adds can end the turn: the answer may contain a special token too.
    added = range(max(len(ids) - len(encoding.encode_sequel(tokenizer, closing)), 0), len(ids))
    if (end := next((at for at in added if ids[at] in ends), None)) is not None:
        return ids[: end + 1], True
    calls = "tool_calls" in answer
    if opener := _result_opener(template, ends) if calls else template.turn_ends[-1:]:
        return ids + opener, True
    specials = [at for at in added if ids[at] in template.specials]
    if specials and not (calls and _closes_each_call(template, ids[specials[-1]])):
        return ids[: specials[-1] + 1], True
    return ids, False


def answer_text(
    template: ChatTemplate, history: list[Message], prompt: str, answer: Message
) -> tuple[str, str]:
    """Return the answer's whole text, and the suffix of it that the template added."""
    block, dialect = "", template.dialect
    content, thought = answer["content"], answer.get("reasoning_content", "")
    if not (content.strip() or thought or "tool_calls" in answer):
        raise ValueError('an answer is empty; to skip it, give it "weight": 0')
    is_unclosed = content.lstrip().startswith(reasoning.OPEN) and reasoning.CLOSE not in content
    if is_unclosed and dialect.reasons:
        raise ValueError(f"an answer opens {reasoning.OPEN} and never closes it")
    opening, close = dialect.tags or reasoning.THINK
    is_shown = dialect.shows_reasoning["tool_calls" in answer]
    answer = (
        dialect.with_reasoning_apart(answer) if is_shown or close != reasoning.CLOSE else answer
    )
    if dialect.tags and not is_shown:  # the template may strip the block, so it gets the rest alone
        content = answer["content"]
        if dialect.starts_with_block(content, dialect.tags):
            block, content = reasoning.split_inline(content, dialect.tags)
        answer = answer | {"content": content}
        if thought := answer.pop("reasoning_content", ""):
            block = reasoning.closed(thought, close)
    has_thought = "reasoning_content" in answer or block.strip() not in ("", close)
    if has_thought and reasoning.is_turned_off(prompt):
        raise ValueError(
            "an answer has reasoning, but the chat template's prompt turns that off. Turn it on in "
            "template_args or chat_template_kwargs (usually enable_thinking), or remove it"
        )

    tail = _template_suffix(template, history, answer)
    whole = template.render([*history, answer], prompt=False)
    is_prefix = whole.startswith(prompt)
    text = whole[len(prompt) :] if is_prefix else _realigned(template, history, answer)
    if opened := reasoning.opened_tags(prompt):
        close = opened[1]
        if text.lstrip().startswith(close):
            text = block.rstrip().removesuffix(close) + text
        elif block or close not in text:
            is_spaced = prompt.endswith("\n") and close.startswith("</")
            text = (block or (reasoning.closed("", close) if is_spaced else close)) + text
    elif has_thought and block:
        text = f"{opening}\n{block}{text}"
    return text, os.path.commonprefix([text[::-1], tail[::-1]])[::-1]  # noqa: RUF071  (not paths)


def _template_suffix(template: ChatTemplate, history: list[Message], answer: Message) -> str:
    """Return what the template writes after the answer. Raise if it drops part of the answer."""
    marked, wanted = dict(answer), {}
    calls = answer.get("tool_calls", [])
    template.require_supported(answer)
    if "reasoning_content" in answer:
        marked["reasoning_content"], wanted["reasoning"] = f"{MARK}r{MARK}", f"{MARK}r"
    marked["tool_calls"] = [_marked_call(call, number) for number, call in enumerate(calls)]
    if calls:
        wanted[name_of_calls(calls)] = f"{MARK}{len(calls) - 1}x"
    else:
        del marked["tool_calls"]
    if answer["content"].strip():
        marked["content"] = f"{MARK}c{MARK}"
        wanted["text beside a tool call" if calls else "an answer"] = f"{MARK}c"
    text = template.render([*history, marked], prompt=False)
    if missing := [what for what, label in wanted.items() if label not in text]:
        raise cannot_show(missing[0])
    return text.rpartition(MARK)[2]


def _marked_call(call: dict[str, Any], number: int) -> dict[str, Any]:
    arguments = dict.fromkeys(call["function"]["arguments"], MARK)
    return call | {"function": {"name": f"{MARK}{number}x{MARK}", "arguments": arguments}}


def _realigned(template: ChatTemplate, history: list[Message], answer: Message) -> str:
    """Find the answer's text when the rendered conversation does not start with the prompt."""
    marked = [*history[:-1], history[-1] | {"content": _BEFORE}]

    def tail(*more: Message) -> str:
        _, found, after = template.render([*marked, *more], prompt=not more).rpartition(_BEFORE)
        if not found:
            raise ValueError(_NOT_FOUND)
        return after

    opening, text = tail(), tail(answer)
    if text.startswith(opening):  # only earlier turns were rewritten
        return text[len(opening) :]
    # Generation adds more than the header of an answer, such as the opening of a reasoning block.
    plain = tail({"role": "assistant", "content": MARK}).partition(MARK)[0]
    header = _HALF_A_TAG.sub("", os.path.commonprefix([opening, plain]))  # noqa: RUF071
    if not text.startswith(header):
        raise ValueError(_NOT_FOUND)
    return text[len(header) :]


def _result_opener(template: ChatTemplate, ends: Collection[int]) -> list[int]:
    """Return the end token that opens a tool's result, if the template ends calls that way."""
    try:
        call, answered = (
            template.render([QUESTION, example_call(), *more], prompt=False)
            for more in ([], [example_result()])
        )
        # Where nothing closes a turn, as in GLM, the model ends by opening the next one.
        if template.render([QUESTION, ANSWER], prompt=False).rstrip().endswith(MARK):
            ends = template.specials
    except ValueError:
        return []
    first = encoding.encode_sequel(template.tokenizer, answered[len(call) :])[:1]
    return first if answered.startswith(call) and set(first) <= set(ends) else []


def _closes_each_call(template: ChatTemplate, token: int) -> bool:
    """Return whether this token follows every call. Stopping at it would rule out a second call."""
    one = example_call()
    two = one | {"tool_calls": one["tool_calls"] * 2}
    try:
        once, twice = (template.render([QUESTION, calls], prompt=False) for calls in (one, two))
    except ValueError:
        return False
    return twice.count(template.specials[token]) > once.count(template.specials[token])
