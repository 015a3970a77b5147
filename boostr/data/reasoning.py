"""Finds the block, such as <think>...</think>, in which a model reasons before it answers."""

OPEN, CLOSE = "<think>", "</think>"  # which data sets also write inside an answer's text

_CLOSING_TAGS = {
    **{f"<{name}>": f"</{name}>" for name in ("think", "thinking", "thought", "reasoning")},
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "<|channel>thought": "<channel|>",
}


def awaited_tag(prompt: str) -> str | None:
    """Return the closing tag that the answer must write, if the prompt ends by opening a block."""
    end = prompt[-200:].rstrip()
    return next((close for tag, close in _CLOSING_TAGS.items() if end.endswith(tag)), None)


def is_turned_off(prompt: str) -> bool:
    """Return whether the prompt ends by closing a block, which is how templates stop reasoning."""
    return prompt[-200:].rstrip().endswith(tuple(_CLOSING_TAGS.values()))


def split_inline(content: str) -> tuple[str, str]:
    """Split an answer's text into its leading reasoning block, which may be "", and the rest.

    The block keeps its closing tag and the white space after it. It loses its opening tag, which
    is absent anyway if the prompt opened the block.
    """
    _, found, after = content.partition(CLOSE)
    if not found:
        return "", content
    answer = after.lstrip()
    return content[: len(content) - len(answer)].lstrip().removeprefix(OPEN).lstrip(), answer
