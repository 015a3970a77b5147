"""The chat templates that TRL ships, on a tokenizer that has their special tokens."""

import functools
import importlib.util
import re
from pathlib import Path

import tiny
from boostr.training.data import Examples
from boostr.training.options import resolve

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if "training" not in path.stem)

BAR = "\uff5c"  # DeepSeek's tokens have full-width bars
R1_END = f"<{BAR}end\u2581of\u2581sentence{BAR}>"
_SPECIAL = re.compile(
    rf"<\|[\w\"]+\|?>|<\w+\|>|<{BAR}[\w\u2581]+{BAR}>|<(?:start|end)_of_\w+>|\[/?INST\]|</assistant>"
)
# What these models' generation configs list, beside the tokens that close a plain answer.
_ENDS = {
    "gptoss": ["<|return|>", "<|call|>"],
    "glm": ["<|user|>", "<|observation|>"],
    "llama3": ["<|eot_id|>"],
}


@functools.cache
def _tokenizer(source):
    tokenizer = tiny.tokenizer(template=source)
    tokenizer.add_special_tokens({"extra_special_tokens": sorted(set(_SPECIAL.findall(source)))})
    return tokenizer


@functools.cache
def _model():
    return tiny.model("llama", vocab_size=400, max_position_embeddings=1 << 20)


def model(name, source=None):
    """One that is shared, and has this template until the next call."""
    shared = _model()
    shared.tokenizer = _tokenizer(source or (FOLDER / f"{name}.jinja").read_text("utf-8"))
    ends = [end for start, ends in _ENDS.items() if name.startswith(start) for end in ends]
    shared.generation_config = {"eos_token_id": shared.tokenizer.convert_tokens_to_ids(ends)}
    return shared


def examples(model, rows, **options):
    return Examples(model, rows, resolve({"max_length": 1 << 16} | options)).all()


def learnt(model, row, **options):
    """Each answer as its prompt's ids, and its own text."""
    found = []
    for example in examples(model, [row], **options):
        flags = "".join("x" if label >= 0 else " " for label in example.labels)
        for run in re.finditer("x+", flags):
            before, ids = example.ids[: run.start()].tolist(), example.ids[: run.end()].tolist()
            decode = model.tokenizer.decode
            found.append((before, decode(ids)[len(decode(before)) :]))
    return found


def labels(model, row, **options):
    return [text for _, text in learnt(model, row, **options)]
