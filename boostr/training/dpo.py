"""Chooses the objective that suits a run's examples."""

from boostr.errors import DataError
from boostr.models import Decoder
from boostr.training.communicators import Communicator
from boostr.training.examples import Example, PreferencePair
from boostr.training.objectives import Batch, Objective
from boostr.training.options import Options


def objective_for(
    model: Decoder, first: Example, held_out: Batch, options: Options, comm: Communicator
) -> Objective:
    """Return the objective for data that starts with the example `first`."""
    if any(isinstance(example, PreferencePair) for example in (first, *held_out[:1])):
        raise DataError("to learn the better answers, name completion_column='chosen'")
    return Objective(model, options, comm)
