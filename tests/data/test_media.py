"""Images, video and audio are refused by name, wherever they come in."""

import numpy as np
import pytest

import boostr
import templates
from chat_formats import GEMMA

USER = {"role": "user", "content": "What is it?"}
ANSWER = {"role": "assistant", "content": "A cat."}
CALL = {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {}}]}
TEXT = {"type": "text", "text": "What is it?"}
PICTURE = type("Image", (), {"__module__": "PIL.Image"})()


def refused(kind, error=ValueError):
    return pytest.raises(error, match=f"holds {kind}.*; boostr runs only the language model")


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
@pytest.mark.parametrize(
    ("part", "kind"),
    [
        ({"type": "image"}, "an image"),
        ({"type": "image_url", "image_url": {"url": "a.png"}}, "an image"),
        ({"type": "video", "video": ["a.png"]}, "a video"),
        ({"type": "input_audio", "input_audio": {"data": "AA"}}, "audio"),
        ({"inline_data": {"mime_type": "audio/wav", "data": "AA"}}, "audio"),
        (TEXT | {"image": "a.png"}, "an image"),
        (PICTURE, "an image"),
    ],
)
def test_a_part_of_a_message(role, part, kind):
    chat = [USER, CALL, {"role": role, "content": [TEXT, part]}]
    with refused(kind):
        boostr.generate(GEMMA.model(), chat)
    with refused(kind, boostr.DataError):
        templates.examples(GEMMA.model(), [{"messages": [*chat, ANSWER]}])


@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        ([USER | {"images": np.zeros((1, 2, 2))}], {}),
        ([USER | {"content": PICTURE}], {}),
        ([USER, {"type": "input_image", "image_url": "a.png"}], {}),
        (["What is it?", PICTURE], {}),
        ("What is it?", {"images": ["a.png"]}),
        ("What is it?", {"template_args": {"image": "a.png"}}),
    ],
)
def test_an_image_beside_the_text(prompt, options):
    with refused("an image"):
        boostr.generate(GEMMA.model(), prompt, **options)


@pytest.mark.parametrize(
    "row", [{"messages": [USER, ANSWER]}, {"text": "A"}, {"input_ids": [1, 2]}]
)
@pytest.mark.parametrize(
    ("name", "value", "kind"),
    [
        ("image_path", "a.png", "an image"),
        ("pixel_values", np.ones((2, 2)), "an image"),
        ("photo", PICTURE, "an image"),
        ("scan", {"bytes": b"\x89PNG", "path": None}, "an image"),
        ("videos", ["a.mp4"], "a video"),
        ("speech", {"array": [0.0], "sampling_rate": 16000}, "audio"),
    ],
)
def test_a_column(row, name, value, kind):
    model = GEMMA.model()
    with refused(kind, boostr.DataError):
        templates.examples(model, [row | {name: value}])
    assert templates.examples(model, [row | {name: value}], ignore_columns=[name])


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image", "source": {"type": "url", "url": "https://x/1"}},
        {"type": "image", "data": "AA", "mimeType": "image/png", "_meta": {}},
        {"type": "image", "url": "data:image/png;base64,AA"},
        {"type": "input_image", "file_id": "1", "detail": "low"},
    ],
)
def test_a_providers_part_in_a_result(part):
    with refused("an image"):
        boostr.generate(GEMMA.model(), [USER, CALL, {"role": "tool", "content": [part]}])


@pytest.mark.parametrize("kind", ["video", "image"])
@pytest.mark.parametrize("key", ["title", "url", "path", "source"])
def test_what_only_mentions_media_is_text(kind, key):
    found = {"role": "tool", "content": [{"type": kind, key: "Cats"}]}
    row = {"messages": [USER | {"images": []}, CALL, found, ANSWER], "image_id": 7, "images": []}
    [*_, (prompt, _)] = templates.learnt(model := GEMMA.model(), row)
    assert "Cats" in model.tokenizer.decode(prompt)
