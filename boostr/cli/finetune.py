"""`boostr finetune`."""

import contextlib
import dataclasses
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Option

from boostr.cli import ctrl_c, flags, split, terminal
from boostr.errors import RankError
from boostr.interrupts import ending_as_on_ctrl_c

if TYPE_CHECKING:
    from boostr.models import Decoder
    from boostr.training.loop import Result
    from boostr.training.options import Options
    from boostr.training.run import Run

_LORA = "rank", "alpha", "targets", "dropout", "experts"
_SAVING = "saving the last finished step; press Ctrl-C again to keep only the previous save"


def _lora(help: str, *names: str) -> Any:
    return Option(*names, help=help, rich_help_panel="LoRA")


def _tokens(help: str, *names: str) -> Any:
    return Option(*names, help=help, rich_help_panel="New tokens")


def _run(help: str, *names: str) -> Any:
    return Option(*names, help=help, rich_help_panel="Training")


def _check(help: str, *names: str, **limits: Any) -> Any:
    return Option(*names, help=help, rich_help_panel="Evaluation", **limits)


@flags.shared(flags.ModelFlags, flags.ParallelFlags, flags.DataFlags)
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
    experts: Annotated[bool | None, _lora("Adapt a mixture's experts too.", "--experts")] = None,
    add_tokens: Annotated[list[str] | None, _tokens("Tokens to add, such as '<a>,<b>'.")] = None,
    add_special_tokens: Annotated[
        list[str] | None, _tokens("The same, but left out of generated text.")
    ] = None,
    end_token: Annotated[str | None, _tokens("A special token to add, that ends answers.")] = None,
    chat_template: Annotated[
        Path | None, _tokens("A Jinja file, which becomes the model's chat template.")
    ] = None,
    tokens_only: Annotated[
        bool, _tokens("Train only the new tokens, with no LoRA.", "--tokens-only")
    ] = False,
    steps: Annotated[
        int | None, _run("The number of optimiser steps, instead of --epochs.")
    ] = None,
    epochs: Annotated[float | None, _run("Passes over the data. Default: 1.")] = None,
    grad_accum: Annotated[int | None, _run("Batches per optimiser step. Default: 1.")] = None,
    lr: Annotated[
        float | None,
        _run("Peak learning rate. Default: 2e-4, or 2e-5 with --full; for pairs, 2e-5 or 1e-6."),
    ] = None,
    schedule: Annotated[
        str | None,
        _run("cosine (the default), linear, constant, inverse_sqrt or warmup_stable_decay."),
    ] = None,
    warmup_steps: Annotated[int | None, _run("Warm-up steps. Default: 5% of all steps.")] = None,
    beta: Annotated[float | None, _run("For preferences: DPO's beta. Default: 0.1.")] = None,
    weight_decay: Annotated[float | None, _run("Weight decay on matrices. Default: 0.")] = None,
    max_grad_norm: Annotated[float | None, _run("Clipping norm; 0 is off. Default: 1.")] = None,
    seed: Annotated[
        int, _run("The seed for adapter weights, shuffling, dropout and the split.")
    ] = 0,
    shuffle: Annotated[bool, _run("Shuffle the examples in each epoch.")] = True,
    packing: Annotated[
        bool, _run("Pack each batch into one sequence instead of padding it.")
    ] = True,
    precision: Annotated[str | None, _run("fp32, bf16, fp16 or fp8. Default: the fastest.")] = None,
    recompute: Annotated[
        bool, _run("Use gradient checkpointing in all blocks. Default: as needed.", "--recompute")
    ] = False,
    no_recompute: Annotated[bool, _run("Use it in no block.", "--no-recompute")] = False,
    int8_gradients: Annotated[
        bool, _run("On an integer base, run the backward pass's products in eight bits.")
    ] = True,
    shard: Annotated[bool, _run("Shard the model across torchrun's ranks.", "--shard")] = False,
    tensor_parallel_size: Annotated[
        int | None, _run("As --tensor-parallel, but over each group of this many ranks.")
    ] = None,
    eval_data: Annotated[str | None, _check("Held-out examples, evaluated first and last.")] = None,
    eval_fraction: Annotated[
        float | None, _check("Hold out this share of --data instead, such as 0.1.")
    ] = None,
    eval_every: Annotated[int | None, _check("Also evaluate after every N steps.")] = None,
    keep_best: Annotated[
        bool | None, _check("End with the weights that had the lowest held-out loss.")
    ] = None,
    patience: Annotated[
        int | None, _check("Stop after N evaluations in a row without a new best.")
    ] = None,
    samples: Annotated[
        int, _check("Prompts to answer before and after training.", min=0, max=32)
    ] = 3,
    report_to: Annotated[
        str | None, _check("tensorboard also writes the metrics for TensorBoard.")
    ] = None,
    save_every: Annotated[int | None, _run("Save after every N steps. Default: 100.")] = None,
    progress: Annotated[bool, _run("Show progress on standard error.")] = True,
    **_: Any,
) -> None:
    """Train a LoRA adapter, or the whole model, on a file of examples."""
    from boostr.checkpoint.loading import parse_device
    from boostr.cli.before_after import show_summary
    from boostr.cli.dry_run import check_data, show_first_example
    from boostr.runtime import ranks
    from boostr.training.options import resolve
    from boostr.training.output import Output
    from boostr.training.system import system_prompt

    given = context.params | {"recompute": recompute or (False if no_recompute else None)}
    if tensor_parallel_size is not None:
        given["tensor_parallel"] = tensor_parallel_size
    with ranks.joined(parse_device(given["device"])) as everyone, split.printing_once(everyone):
        if not output and not dry_run:
            raise ValueError("give the folder to write to, with --output")
        if recompute and no_recompute:
            raise ValueError("give --recompute or --no-recompute, not both")
        on_step = {"on_step": lambda _: ctrl_c.lift_deadline(_SAVING)}
        options = resolve(flags.training_options(given) | on_step)  # before any download
        loaded = flags.load_model(given | {"device": "cpu"} if shard else given)
        loaded = _trainable(loaded, given)
        if dry_run:
            if output:
                Output(output, loaded, writes=False).check(resume, overwrite)
            with system_prompt(loaded, options):
                report = check_data(loaded, data, options)
        else:
            result, answered = _train(loaded, options, given, samples)
            report = {"output": output, **dataclasses.asdict(result), "samples": answered}
        if everyone.rank:
            return
    if as_json:
        terminal.show_json(report)
    elif dry_run:
        show_first_example(report)
    else:
        show_summary(str(output), result, answered, was_split=bool(eval_fraction))


def _train(
    model: "Decoder", options: "Options", given: Mapping[str, Any], samples: int
) -> tuple["Result", list[dict[str, Any]]]:
    """Train, and return the result with some prompts that were answered before and after."""
    from boostr.cli.before_after import answers, held_to, questions
    from boostr.training.api import prepared
    from boostr.training.loop import train

    # A run that is resumed from a model in its own output no longer has the untrained one.
    sources = {
        Path(name).expanduser().resolve() for name in (given["model"], given["adapter"]) if name
    }
    is_trained = options.resume and Path(given["output"]).expanduser().resolve() in sources
    with (
        ending_as_on_ctrl_c(then_die=False),
        prepared(model, given["data"], given["output"], options) as run,
    ):
        previews = run.held_out.previews or run.examples.previews
        asked = questions(model, previews, 0 if run.comm.rank else samples)
        with held_to(model, run.examples.labels.learnt()):
            before = [None] * len(asked) if is_trained else answers(model, asked, options)
        try:
            result = train(run)
        except (KeyboardInterrupt, RankError):
            terminal.note(_what_is_saved(run, given["output"]))
            raise
    ctrl_c.lift_deadline()  # nothing is left to save
    held_out = bool(run.held_out.examples)
    return result, [
        dict(prompt=q.prompt, expected=q.expected, before=first, after=last, held_out=held_out)
        for q, first, last in zip(asked, before, answers(model, asked, options), strict=True)
    ]


def _what_is_saved(run: "Run", output: str) -> str:
    from boostr.training.state import STATE

    with contextlib.suppress(OSError, ValueError, KeyError):
        saved = json.loads(Path(output, STATE).expanduser().read_bytes())
        if saved["started"] == run.info.started:  # or it is the run that --overwrite would replace
            return (
                f"stopped; step {saved['step']} of {run.steps} is saved in {output}. To continue, "
                "run the same command with --resume"
            )
    return "stopped before any step was saved"


def _trainable(model: "Decoder", given: Mapping[str, Any]) -> "Decoder":
    import torch

    from boostr.lora.surgery import adapted_layers, add_lora, has_adapter, merge_lora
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
    if given["tokens_only"] and (lora or given["full"] or adapted_layers(model)):
        raise ValueError("--tokens-only cannot go with --full, or with a LoRA adapter or its flags")
    continues = has_adapter(model) and not lora
    if given["full"] and continues:
        merge_lora(model)
    _add_tokens(model, given)
    if given["tokens_only"] and not has_adapter(model):
        raise ValueError("--tokens-only needs --add-tokens, --add-special-tokens or --end-token")
    if given["full"]:
        return model.requires_grad_()
    if continues or given["tokens_only"]:
        return model
    if "targets" in lora:
        lora["targets"] = _items(lora["targets"])
    torch.manual_seed(given["seed"])
    return add_lora(model, **lora)


def _add_tokens(model: "Decoder", given: Mapping[str, Any]) -> None:
    from boostr.data.text import read_pieces
    from boostr.lora import add_tokens

    if given["add_special_tokens"] or given["end_token"] is not None:
        special = _items(given["add_special_tokens"] or ())
        add_tokens(model, special, special=True, end_token=given["end_token"])
    if given["add_tokens"]:
        add_tokens(model, _items(given["add_tokens"]))
    if given["chat_template"] is not None:
        path = Path(given["chat_template"]).expanduser()
        if not (template := "".join(read_pieces(path))).strip():
            raise ValueError(f"the chat template {path} is empty")
        model.tokenizer.chat_template = template


def _items(values: Iterable[str]) -> list[str]:
    """Split a repeatable flag's values at commas and spaces."""
    return " ".join(values).replace(",", " ").split()
