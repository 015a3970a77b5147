"""What `boostr finetune` ends with: the loss and a few answers, before and after training."""

import statistics
import textwrap
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from boostr.checkpoint.teamwork import team_of
from boostr.cli import terminal
from boostr.data.rows import Chat, Pair, Preference, Row
from boostr.errors import CheckpointError
from boostr.generation import stream
from boostr.labels import IGNORED_LABEL
from boostr.models import Decoder
from boostr.models.generation_config import LABELS
from boostr.training.examples import Example, PreferencePair
from boostr.training.loop import Result
from boostr.training.options import Options
from boostr.training.output import HELD_OUT

_SECONDS = 20.0  # for all of one model's answers; each gets at least its first token
_ANSWER_TOKENS = 64
_LONG_PROMPT = 256  # tokens; shorter prompts are preferred, as reading one cannot be cut short
_TEXT_PROMPT = 24  # the tokens of a plain text that the model is given to continue
_SHOWN = 300  # characters of a prompt on the terminal
_CUT = "…"


@dataclass(frozen=True)
class Question:
    ids: list[int]  # the prompt, exactly as training reads it
    prompt: str
    expected: str


def questions(
    model: Decoder, previews: Sequence[tuple[Row, Example]], count: int
) -> list[Question]:
    """Choose up to `count` different prompts: short ones, with different answers if possible."""
    if model.metadata.load_tokenizer is None or not count:
        return []
    found = {tuple(q.ids): q for q in (_question(model, *preview) for preview in previews)}
    answers = [question.expected for question in found.values()]
    ranks = [
        (len(question.ids) > _LONG_PROMPT, answers[:at].count(question.expected), at, question)
        for at, question in enumerate(found.values())
    ]
    return [question for *_, question in sorted(ranks)[:count]]


def _question(model: Decoder, row: Row, example: Example) -> Question:
    example = example.sides()[0] if isinstance(example, PreferencePair) else example
    ids, learnt = example.ids.tolist(), np.r_[False, example.labels[1:] != IGNORED_LABEL, False]
    start = int(learnt.argmax())
    end = start + int(learnt[start:].argmin())
    if start == 1:  # a text, which has no prompt
        start = max(1, min(end // 2, _TEXT_PROMPT))
    row = row.chosen if isinstance(row, Preference) else row
    row = row.as_chat() if isinstance(row, Pair) else row
    asked = row.messages[row.learnt_turns()[0] - 1]["content"] if isinstance(row, Chat) else None
    prompt = asked if isinstance(asked, str) else _text(model, ids[:start])
    shown = min(end, start + _ANSWER_TOKENS)
    return Question(ids[:start], prompt, _text(model, ids[start:shown]) + _CUT * (shown < end))


@contextmanager
def held_to(model: Decoder, labels: Sequence[str]) -> Iterator[None]:
    """Let the model answer only with these labels, as it will after training, or freely if none."""
    config = model.generation_config
    own, config[LABELS] = config.get(LABELS), labels
    try:
        yield
    finally:
        del config[LABELS]
        if own is not None:
            config[LABELS] = own


def answers(model: Decoder, asked: Sequence[Question], options: Options) -> list[str | None]:
    """Answer greedily, within a time limit. A failure is only a warning, and gives None.

    Every rank of a split model must call this.
    """
    found: list[str | None] = []
    how: dict[str, Any] = dict(max_new_tokens=_ANSWER_TOKENS, temperature=0)
    how |= dict(chat=options.chat, template_args=options.template_args)  # these shape a label
    for question in asked:
        deadline, tokens, is_whole = time.monotonic() + _SECONDS / len(asked), [], False
        try:
            for delta in stream(model, question.ids, parts=True, **how):
                tokens += delta.tokens
                is_whole = delta.finish_reason not in (None, "length")
                if team_of(model).broadcast(time.monotonic() > deadline, "the time for a sample"):
                    break
            found.append(_text(model, tokens) + _CUT * (not is_whole))
        except (ValueError, CheckpointError, FloatingPointError, MemoryError) as error:
            warnings.warn(f"a sample prompt could not be answered: {error}", stacklevel=2)
            found.append(None)
    return found


def _text(model: Decoder, ids: list[int]) -> str:
    decoded = model.tokenizer.decode(
        ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
    return str(decoded)


def show_summary(
    output: str, result: Result, samples: Sequence[dict[str, Any]], was_split: bool
) -> None:
    _show_samples(samples)
    held_out = dict(zip(result.eval_steps, result.eval_losses, strict=True))
    _show_losses(result, held_out)
    if was_split:
        terminal.show(f"the held-out rows are in {Path(output, HELD_OUT)}")
    line = f"wrote {output} after {terminal.counted(len(result.losses), 'step')}"
    if result.kept_step in held_out:
        line += f", held-out loss {held_out[result.kept_step]:.4f}"
    terminal.show(line)


def _show_samples(samples: Sequence[dict[str, Any]]) -> None:
    for sample in samples:
        terminal.show("Held-out example" if sample["held_out"] else "Training example")
        for name in "prompt", "expected", "before", "after":
            if (text := sample[name]) is not None:
                text = text.strip()
                if name == "prompt" and len(text) > _SHOWN:  # the question is often at its end
                    text = text[: _SHOWN // 2] + f" {_CUT} " + text[-_SHOWN // 2 :]
                lines = textwrap.indent(text, " " * 12).lstrip(" ")
                terminal.show(f"  {name + ':':10}{lines}".rstrip())
        terminal.show("")


def _show_losses(result: Result, held_out: dict[int, float]) -> None:
    """Compare the held-out loss or, without one, the first and last training losses."""
    taken = len(result.losses)
    if result.stop_reason == "patience":
        terminal.show(f"stopped early at step {taken}, as the held-out loss had stopped falling")
    if result.kept_step in held_out:
        before = f"{held_out[0]:.4f} before, " if 0 in held_out else ""
        line = f"held-out loss: {before}{held_out[result.kept_step]:.4f} after"
        if result.kept_step != taken:
            line += f" (at step {result.kept_step}, which was kept)"
        elif (best := result.best_step) is not None and best != taken:
            line += f" (lowest at step {best}: {held_out[best]:.4f}; --keep-best ends there)"
        terminal.show(line)
    else:
        last = result.losses[-max(1, taken // 10) :]
        where = f"the last {len(last)} steps" if len(last) > 1 else "the last"
        terminal.show(
            f"training loss: {result.losses[0]:.4f} in the first step, "
            f"{statistics.fmean(last):.4f} in {where}"
        )
        terminal.note("to measure on rows that are not trained on, pass --eval-fraction 0.1")
