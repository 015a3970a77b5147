"""The block in which a reasoning model thinks before it answers."""

OPEN, CLOSE = "<think>", "</think>"  # which data sets also write inside an answer's text

_CLOSING_TAGS = {
    **{f"<{name}>": f"</{name}>" for name in ("think", "thinking", "thought", "reasoning")},
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "<|channel>thought": "<channel|>",
}


def awaited_tag(prompt: str) -> str | None:
    """The tag that the answer must write first, if the prompt ends by opening a block."""
    end = prompt[-200:].rstrip()
    return next((close for tag, close in _CLOSING_TAGS.items() if end.endswith(tag)), None)


def is_turned_off(prompt: str) -> bool:
    """Whether the prompt ends by closing a block, which is how templates forbid reasoning."""
    return prompt[-200:].rstrip().endswith(tuple(_CLOSING_TAGS.values()))


def split_inline(content: str) -> tuple[str, str]:
    """The block at the start of an answer's text, from inside its opening tag, and the rest.

    The block has its closing tag and the space after that, and is "" if there is none. A model
    whose prompt opened the block writes no opening tag.
    """
    _, found, after = content.partition(CLOSE)
    if not found:
        return "", content
    answer = after.lstrip()
    return content[: len(content) - len(answer)].lstrip().removeprefix(OPEN).lstrip(), answer
