"""`boostr finetune`."""

import dataclasses
import itertools
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Option

from boostr.cli import ctrl_c, flags, terminal
from boostr.interrupts import ending_as_on_ctrl_c

if TYPE_CHECKING:
    from boostr.models import Decoder

_LORA = "rank", "alpha", "targets", "dropout"
_SAVING = "saving the last finished step; press Ctrl-C again to keep only the previous save"


def _lora(help: str, *names: str) -> Any:
    return Option(*names, help=help, rich_help_panel="LoRA")


def _run(help: str, *names: str) -> Any:
    return Option(*names, help=help, rich_help_panel="Training")


@flags.shared(flags.ModelFlags, flags.DataFlags)
def finetune(
    context: Context,
    data: flags.Data,
    output: Annotated[str | None, Option(help="The folder for the adapter or the model.")] = None,
    resume: Annotated[bool, Option("--resume", help="Resume the run saved in --output.")] = False,
    overwrite: flags.Overwrite = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check the data, and show the first example.")
    ] = False,
    as_json: flags.Json = False,
    full: Annotated[bool, _lora("Train every weight, with no adapter.", "--full")] = False,
    rank: Annotated[int | None, _lora("The adapter's rank. Default: 16.")] = None,
    alpha: Annotated[
        float | None, _lora("The update is scaled by alpha / rank. Default: 32.")
    ] = None,
    targets: Annotated[
        list[str] | None,
        _lora("Layers to adapt, such as q_proj,v_proj. Default: all in the blocks."),
    ] = None,
    dropout: Annotated[float | None, _lora("Dropout on the adapter's input. Default: 0.")] = None,
    steps: Annotated[
        int | None, _run("The number of optimiser steps, instead of --epochs.")
    ] = None,
    epochs: Annotated[float | None, _run("Passes over the data. Default: 1.")] = None,
    grad_accum: Annotated[int | None, _run("Batches per optimiser step. Default: 1.")] = None,
    lr: Annotated[
        float | None, _run("Peak learning rate. Default: 2e-4; with --full, 2e-5.")
    ] = None,
    warmup_steps: Annotated[int | None, _run("Warm-up steps. Default: 5% of all steps.")] = None,
    weight_decay: Annotated[float | None, _run("Weight decay on matrices. Default: 0.")] = None,
    max_grad_norm: Annotated[float | None, _run("Clipping norm; 0 is off. Default: 1.")] = None,
    seed: Annotated[int, _run("The seed for adapter weights, shuffling and dropout.")] = 0,
    shuffle: Annotated[bool, _run("Shuffle the examples in each epoch.")] = True,
    packing: Annotated[
        bool, _run("Pack each batch into one sequence instead of padding it.")
    ] = True,
    precision: Annotated[str | None, _run("fp32, bf16, fp16 or fp8. Default: the fastest.")] = None,
    recompute: Annotated[bool, _run("Use gradient checkpointing.", "--recompute")] = False,
    shard: Annotated[bool, _run("Shard the model across torchrun's ranks.", "--shard")] = False,
    eval_data: Annotated[str | None, _run("Held-out examples, evaluated first and last.")] = None,
    eval_every: Annotated[int | None, _run("Also evaluate after every N steps.")] = None,
    save_every: Annotated[int | None, _run("Save after every N steps. Default: 100.")] = None,
    progress: Annotated[bool, _run("Show progress on standard error.")] = True,
    **_: Any,
) -> None:
    """Train a LoRA adapter, or the whole model, on a file of examples."""
    from boostr import training
    from boostr.checkpoint.loading import parse_device
    from boostr.training.communicators import joined
    from boostr.training.options import resolve
    from boostr.training.output import Output

    if not output and not dry_run:
        raise ValueError("give the folder to write to, with --output")
    given, options = context.params, flags.training_options(context.params)
    resolve(options)  # before the model is fetched
    with joined(parse_device(given["device"])) as comm, warnings.catch_warnings():
        if comm.rank:
            warnings.simplefilter("ignore")  # rank 0 gives the same warnings
        loaded = flags.load_model(given | {"device": "cpu"} if shard else given)
        loaded = _trainable(loaded, given)
        if dry_run:
            if output:
                Output(output, loaded, writes=False).check(resume, overwrite)
            report = _first_example(loaded, data, options)
        else:
            options["on_step"] = lambda _: ctrl_c.lift_deadline(_SAVING)
            with ending_as_on_ctrl_c(then_die=False):
                result = training.finetune(loaded, data, output, **options)
            report = {"output": output, **dataclasses.asdict(result)}
        if comm.rank:
            return
    if as_json:
        terminal.show_json(report)
    elif dry_run:
        terminal.show("".join(f"⟦{text}⟧" if learnt else text for text, learnt in report["first"]))
        counts = "{tokens} tokens, {trained_tokens} of them ⟦trained⟧".format(**report)
        terminal.note(f"{terminal.counted(report['examples'], 'example')}, {counts}")
    else:
        taken = terminal.counted(len(result.losses), "step")
        held_out = "".join(f", held-out loss {loss:.4f}" for loss in result.eval_losses[-1:])
        terminal.show(f"wrote {output} after {taken}{held_out}")


def _trainable(model: "Decoder", given: Mapping[str, Any]) -> "Decoder":
    import torch

    from boostr.lora.surgery import adapted_layers, add_lora, merge_lora
    from boostr.quant.surgery import format_of

    if given["full"] and (held := format_of(model.layers)):
        raise ValueError(
            f"{held} weights do not train; leave out --full, or use a float model, such as the one "
            "that `boostr export --dtype bfloat16` writes"
        )
    lora = {name: given[name] for name in _LORA if given[name] not in (None, (), [])}
    if lora and (given["full"] or adapted_layers(model)):
        reason = "--full" if given["full"] else "a model that has an adapter already"
        raise ValueError(f"--{next(iter(lora))} is for a new adapter, and cannot go with {reason}")
    if adapted_layers(model):
        return merge_lora(model) if given["full"] else model
    if "targets" in lora:
        lora["targets"] = ",".join(lora["targets"]).replace(",", " ").split()
    torch.manual_seed(given["seed"])
    return model if given["full"] else add_lora(model, **lora)


def _first_example(model: "Decoder", data: str, options: dict[str, Any]) -> dict[str, Any]:
    from boostr.training.data import Examples
    from boostr.training.options import resolve

    settings = resolve(options)
    examples = Examples(model, data, settings).all()
    if settings.eval_data is not None:
        Examples(model, settings.eval_data, settings).all()
    ids, learnt = examples[0].ids.tolist(), [False, *(examples[0].labels[1:] >= 0).tolist()]
    runs, end, before = [], 0, ""
    for trained, run in itertools.groupby(learnt):
        start, end = end, end + len(list(run))
        if model.metadata.load_tokenizer is None:
            text = "".join(f" {token}" for token in ids[start:end])
        else:  # decoded from the start, since a token alone can lose its leading space
            whole = model.tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False)
            text, before = whole[len(before) :], whole
        runs.append((text, trained))
    return {"first": runs, **flags.counts(examples)}
