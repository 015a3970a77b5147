"""Finds the block, such as <think>...</think>, in which a model reasons before it answers."""

Tags = tuple[str, str]  # the opening tag and the closing one
THINK = OPEN, CLOSE = "<think>", "</think>"  # which data sets also write inside an answer's text

_CLOSING_TAGS = {
    **{f"<{name}>": f"</{name}>" for name in ("think", "thinking", "thought", "reasoning")},
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "<|channel>thought": "<channel|>",
}


def tags_in(source: str) -> Tags | None:
    """Return the tags that a chat template mentions."""
    return next((tags for tags in _CLOSING_TAGS.items() if tags[1] in source), None)


def opened_tags(prompt: str) -> Tags | None:
    """Return the tags of the block that the prompt ends by opening, if it does."""
    end = prompt[-200:].rstrip()
    return next((tags for tags in _CLOSING_TAGS.items() if end.endswith(tags[0])), None)


def is_turned_off(prompt: str) -> bool:
    """Return whether the prompt ends by closing a block, which is how templates stop reasoning."""
    return prompt[-200:].rstrip().endswith(tuple(_CLOSING_TAGS.values()))


def closed(thought: str, close: str) -> str:
    """Return a block without its opening tag. Only XML-style tags have a blank line after them."""
    return f"{thought.strip()}\n{close}" + "\n\n" * close.startswith("</")


def split_inline(content: str, tags: Tags = THINK) -> tuple[str, str]:
    """Split an answer's text into its leading reasoning block, which may be "", and the rest.

    The block keeps its closing tag and the white space after it. It loses its opening tag, which
    is absent anyway if the prompt opened the block.
    """
    _, found, after = content.partition(tags[1])
    if not found:
        return "", content
    answer = after.lstrip()
    return content[: len(content) - len(answer)].lstrip().removeprefix(tags[0]).lstrip(), answer
