"""Recognises images, video and audio, so that they are refused by name and never dropped."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from boostr.data.fields import normal_name

_KINDS = {
    **dict.fromkeys(("image", "img", "pixel_value"), "an image"),
    **dict.fromkeys(("video", "pixel_values_video"), "a video"),
    **dict.fromkeys(("audio", "input_feature"), "audio"),
}
# Such as image, images, input_image, imageUrl, audio_path and image_2, but not image_caption.
_NAME = re.compile(
    rf"(?:input_|output_)?({'|'.join(_KINDS)})s?_?(?:url|path|file|byte|data|base64|embed|\d+)?s?"
)
_BLOBS = "inline_data", "inlinedata", "file_data", "filedata"  # Gemini's, which have a MIME type
_DATA_URL = re.compile(r"data:(image|video|audio)/")
_MODULES = {"PIL": "an image", "AudioDecoder": "audio", "VideoDecoder": "a video"}


def refuse_fields(values: Mapping[Any, Any], owner: str, hint: str = "") -> None:
    """Raise ValueError if one of these fields holds media, judging by its name or by its value.

    `owner` says whose fields they are. In `hint`, {name} stands for the field's name.
    """
    for name, value in values.items():
        kind = _named(name) or _held(value)
        if kind and value is not None and value is not False and not _is_empty(value):
            raise _refusal(f"{owner} {name!r:.40}", kind, hint.format(name=name))


def refuse_columns(values: Mapping[str, Any], named: Collection[str]) -> None:
    """Raise ValueError for a column of media. Those that the caller `named` are read as text."""
    hint = ". To go on without it, pass ignore_columns=[{name!r}] (--ignore-columns {name})"
    refuse_fields(
        {k: v for k, v in values.items() if k not in named or _held(v)}, "the column", hint
    )


def refuse_part(part: Any) -> None:
    """Raise ValueError if a part of a message is media, as its type or its Python class says."""
    named = part.get("type") if isinstance(part, Mapping) else None
    if kind := _named(named):
        raise _refusal(f"a message's part of type {named!r}", kind)
    if kind := _held(part):
        raise _refusal("a part of a message", kind)


def refuse_result(item: Any) -> None:
    """As `refuse_part`, for an item in a tool's result, where a record may have any `type`."""
    if not isinstance(item, Mapping) or _held(item) or _is_media_part(item):
        refuse_part(item)


def _is_media_part(item: Mapping[Any, Any]) -> bool:
    """Return whether an item holds its media inline, or has the shape of a provider's part."""
    if not _named(kind := item.get("type", "")):
        return False
    return (
        len(item) == 1  # transformers' placeholder
        or (kind in item and len(item) == 2)  # OpenAI's chat API, and transformers
        or kind.startswith("input_")  # OpenAI's Responses API
        or (isinstance(source := item.get("source"), Mapping) and "type" in source)  # Anthropic
        or any(isinstance(item.get(key), str | bytes) for key in ("data", "base64"))  # MCP
        or any(_held(value) or _DATA_URL.search(str(value)) for value in item.values())
    )


def _named(name: Any) -> str | None:
    found = _NAME.fullmatch(normal_name(name)) if isinstance(name, str) else None
    return _KINDS[found[1]] if found else None


def _held(value: Any) -> str | None:
    """Return the kind of media that a value is, or that a list of them starts with."""
    if isinstance(value, list | tuple) and value and not isinstance(value[0], Mapping):
        value = value[0]
    if not isinstance(value, Mapping):
        kind = type(value)
        return _MODULES.get(kind.__module__.partition(".")[0]) or _MODULES.get(kind.__name__)
    if "sampling_rate" in value and "array" in value:
        return "audio"
    if isinstance(value.get("bytes"), bytes):  # as the datasets library stores media in Parquet
        return "an image or other media"
    for key, blob in value.items():
        if normal_name(key) in _BLOBS and isinstance(blob, Mapping):
            return _named(str(blob.get("mime_type") or blob.get("mimeType")).partition("/")[0])
    return None


def _is_empty(value: Any) -> bool:
    return isinstance(value, Collection) and not len(value)


def _refusal(what: str, kind: str, hint: str = "") -> ValueError:
    return ValueError(f"{what} holds {kind}; boostr runs only the language model{hint}")
