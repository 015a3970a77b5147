"""`finetune`, the entry point of training."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from boostr.checkpoint.atomic import claimed
from boostr.checkpoint.saving import output_folder
from boostr.checkpoint.source import Location
from boostr.data.sources import Data
from boostr.interrupts import ending_as_on_ctrl_c
from boostr.lora.surgery import adapted_layers
from boostr.models import Decoder
from boostr.models.decoder import unwrapped
from boostr.quant.surgery import format_of
from boostr.runtime import ranks
from boostr.runtime.team import Team
from boostr.training.loop import Result, train
from boostr.training.options import Options, resolve
from boostr.training.output import Output
from boostr.training.replicas import Replicas
from boostr.training.run import Run
from boostr.training.system import system_prompt

# The options that may differ between ranks, or whose rows are compared once they are read.
_NOT_COMPARED = "progress", "report_to", "on_step", "eval_data", "template_args"


def finetune(model: Decoder, data: Data, output: Location | None, **options: Any) -> Result:
    """Train the parameters that require gradients with AdamW, in place, and end in eval mode.

    Args:
        model: The model to train. Call `add_lora` first to train only an adapter.
        data: A file, a list of files, a DataFrame, a Dataset, or any iterable of rows.
        output: The folder for the adapter (or else the whole model), the metrics and the state to
            resume from. None writes nothing. Ctrl-C or an exception saves the last finished step.
        **options: The fields of `boostr.training.options.Options`, such as `epochs` and `lr`.

    Returns the `losses` of the steps, the `eval_losses` with their `eval_steps`, the `best_step`,
    the `kept_step` whose weights the model now has, and the `stop_reason`.

    Raises:
        TypeError, ValueError: An option is unknown or invalid, or there is nothing to train.
        DataError: A row is bad, or the data has nothing to learn.
        CheckpointError: The output cannot be written, or holds a run that cannot be resumed.
        FloatingPointError: Training diverged. The last good save is kept.
        MemoryError: The run cannot fit in the memory that is free.
        RankError: Another process of the run has died or failed.
        ImportError: `report_to` names a package that is not installed.
    """
    with prepared(unwrapped(model), data, output, resolve(options)) as run:
        return train(run)


@contextmanager
def prepared(
    model: Decoder, data: Data, output: Location | None, options: Options
) -> Iterator[Run]:
    """Claim the output, read the data and yield the run to `train`. The weights are unchanged."""
    trainable = [parameter.requires_grad for parameter in model.parameters()]
    if not any(trainable):
        raise ValueError("no parameter requires a gradient; call add_lora, or requires_grad_()")
    if (quant := format_of(model.layers)) and not adapted_layers(model) and all(trainable):
        raise ValueError(
            f"{quant} weights do not train; call add_lora, or freeze all but the float parameters "
            "to train"
        )
    if options.resume and output is None:
        raise ValueError("resume needs the output folder of the earlier run")
    if "tensorboard" in options.report_to and output is None:
        raise ValueError("report_to needs an output folder to write to")
    if options.shard and not ranks.is_launched():
        raise ValueError("shard needs several processes; start them with torchrun")
    with (
        ending_as_on_ctrl_c(then_die=True),
        ranks.joined(model.device) as everyone,
        ExitStack() as stack,
    ):
        comm = Replicas(model, everyone)
        if comm.is_split:
            _require_same_call(everyone, model, output, options)
        if options.shard and comm.is_split and comm.world_size == 1:
            raise ValueError(
                f"shard needs several tensor-parallel groups, but all {everyone.size} ranks are "
                "one group; leave it out, or split the model over fewer ranks"
            )
        with everyone.all_or_none("claiming the output"):
            if output is not None and everyone.rank == 0:
                stack.enter_context(claimed(output_folder(output)))
        writes, helps = everyone.rank == 0, comm.rank == 0
        folder = None if output is None else Output(output, model, writes, helps)
        undo = stack.enter_context(system_prompt(model, options))
        yield Run(model, data, folder, options, comm, undo)


def _require_same_call(
    everyone: Team, model: Decoder, output: Location | None, options: Options
) -> None:
    """The shares of a model would otherwise train differently, or wait for each other for ever."""
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    given = {name: value for name, value in vars(options).items() if name not in _NOT_COMPARED}
    given |= {"whether there is an output": output is not None, "what is trainable": trained}
    everyone.same_values(given, "finetune")
