"""Prints what `boostr eval` found beside the loss."""

from typing import TYPE_CHECKING

from boostr.cli import terminal

if TYPE_CHECKING:
    from boostr.evaluation.held_out import Evaluation

_CONFUSIONS, _WIDTH = 8, 40  # rows of the table, and characters in a cell


def shares(found: "Evaluation") -> dict[str, str]:
    """Return each share that applies, as a percentage under its name."""
    named = {
        "accuracy": found.accuracy,
        "chosen is likelier": found.chosen_likelier,
        "chosen has gained more": found.chosen_gained,
    }
    return {name: f"{share:.1%}" for name, share in named.items() if share is not None}


def show_details(found: "Evaluation") -> None:
    """Show the commonest confusions, and say what the accuracy leaves out."""
    if found.labels:
        label, count = next(iter(found.labels.items()))
        terminal.show(f"always answering {_cell(label)} would give {count / found.answers:.1%}")
    if found.confusions:
        rows = [(_cell(c.label), _cell(c.answer), c.times) for c in found.confusions[:_CONFUSIONS]]
        terminal.show("")
        terminal.show_table([("label", "answered", "times"), *rows])
    notes = (
        (found.outside_labels, "not among the labels; --hold-labels allows no others"),
        (found.unfinished, "still reasoning at the limit; --max-new-tokens raises it"),
        (found.skipped, "left out of the accuracy, as cut short, or with no text or end token"),
    )
    for count, what in notes:
        if count:
            terminal.note(f"{terminal.counted(count, 'answer')} {what}")


def _cell(text: str) -> str:
    """Fit a user's or a model's text into one short line."""
    line = " ".join(text.split()) or "(nothing)"
    return line if len(line) <= _WIDTH else f"{line[: _WIDTH - 3]}..."
