"""`boostr finetune --dry-run`."""

import itertools
from typing import Any

from boostr.cli import flags, terminal
from boostr.models import Decoder
from boostr.training.data import Examples
from boostr.training.examples import Example, PreferencePair
from boostr.training.holdout import held_out_from
from boostr.training.options import Options


def check_data(model: Decoder, data: str, options: Options) -> dict[str, Any]:
    """Read all the data, and return its first example and its counts."""
    read = Examples(model, data, options, preferences=True)
    held_out, rest = held_out_from(model, read, options)
    examples = rest or read.all()
    sides = examples[0].sides() if isinstance(examples[0], PreferencePair) else examples[:1]
    shown = {name: _marked(model, e) for name, e in zip(("first", "rejected"), sides, strict=False)}
    return {**shown, **flags.counts(examples), "held_out_examples": len(held_out.examples)}


def show_first_example(report: dict[str, Any]) -> None:
    for name, title in ("first", ""), ("rejected", "rejected:\n"):
        if name in report:
            runs = (f"⟦{text}⟧" if learnt else text for text, learnt in report[name])
            terminal.show(title + "".join(runs))
    counts = "{tokens} tokens, {trained_tokens} of them ⟦trained⟧".format(**report)
    held_out = f"; {count} more held out" if (count := report["held_out_examples"]) else ""
    terminal.note(f"{terminal.counted(report['examples'], 'example')}, {counts}{held_out}")


def _marked(model: Decoder, example: Example) -> list[tuple[str, bool]]:
    """Split an example's text into runs, and say of each whether it is trained on."""
    ids, learnt = example.ids.tolist(), [False, *(example.labels[1:] >= 0).tolist()]
    runs, end, before = [], 0, ""
    for trained, run in itertools.groupby(learnt):
        start, end = end, end + len(list(run))
        if model.metadata.load_tokenizer is None:
            text = "".join(f" {token}" for token in ids[start:end])
        else:  # decoded from the start, since a token alone can lose its leading space
            whole = model.tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False)
            text, before = whole[len(before) :], whole
        runs.append((text, trained))
    return runs
