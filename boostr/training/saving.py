"""Saves a run's steps, unless they have diverged."""

import math
from contextlib import nullcontext

from boostr.checkpoint.savable import non_finite_parameter
from boostr.checkpoint.source import Source
from boostr.checkpoint.writing import find_original
from boostr.data.end_tokens import listed_ends
from boostr.models.generation_config import LABELS
from boostr.models.metadata import Origin
from boostr.runtime import ranks
from boostr.training.run import Run
from boostr.training.state import State

_DIVERGED = 3  # this many non-finite losses in a row are not worth saving


def save(run: Run, state: State) -> None:
    """Save the last step's state, beside the model of the step that is kept. All ranks call it."""
    model, latest = run.model, state.losses[-_DIVERGED:]
    if len(latest) == _DIVERGED and not any(map(math.isfinite, latest)):
        raise FloatingPointError(
            f"the loss was not finite in the last {_DIVERGED} steps, so they are not saved; "
            "try a lower lr, or another precision"
        )
    adopt_answers(run)
    team = run.comm.everyone if run.is_spread else ranks.ALONE
    with state.weights.published():
        # The model's own dtypes may overflow where the fp32 master weights do not.
        for name in filter(None, team.gather(non_finite_parameter(model), "saving")):
            raise FloatingPointError(
                f"after step {len(state.losses)}, {name} is not finite in "
                f"{model.dtype}, so it is not saved; try a lower lr, or another dtype"
            )
        if run.output:
            tensors = state.tensors(run.is_spread)
            best = state.earlier_best if run.comm.rank == 0 else None
            with best.swapped_in() if best else nullcontext():
                run.output.save(state, tensors, team)


def adopt_answers(run: Run) -> None:
    """Make the model generate as it was trained: with the system prompt, labels and end tokens."""
    run.undo_system.pop_all()
    run.model.generation_config.pop(LABELS, None)
    if labels := run.examples.labels.learnt():
        run.model.generation_config[LABELS] = labels
    known = listed_ends(run.model.generation_config)
    if new := sorted(run.examples.encoder.ends.difference(known)):
        run.model.generation_config["eos_token_id"] = known + new


def adopt_output(run: Run) -> None:
    """After full fine-tuning, record that the model's weights are those of the output's files."""
    if run.output and not run.is_adapter:
        model, files = run.model, Source(str(run.output.folder), run.output.folder)
        outer_type = original.model_type if (original := find_original(model)) else None
        model.metadata.origin = Origin(files.address, None, files, model.dtype, None, outer_type)
