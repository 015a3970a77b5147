"""`boostr quantize`."""

import warnings
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

from boostr.cli import flags, split, terminal
from boostr.cli.export import Output, reserved


@flags.shared(flags.ModelFlags)
@split.on_every_rank
def quantize(
    context: Context,
    quant: Annotated[
        str, Option(help="fp8, int8, int4, or a mix of GGUF's types, such as Q4_K_M.")
    ],
    output: Output,
    calibration: Annotated[
        str | None,
        Option(help="A file of text or examples. Default, below 8 bits: the model's own text."),
    ] = None,
    calibration_tokens: Annotated[
        int | None, Option(min=1, help="How much text to calibrate on. Default: 8,192 or more.")
    ] = None,
    no_calibration: Annotated[
        bool, Option("--no-calibration", help="Round to nearest, which is far quicker.")
    ] = False,
    group_size: Annotated[int, Option(help="How many integer weights share a scale.")] = 32,
    embeddings: Annotated[bool, Option(help="Quantise the embedding and head too.")] = True,
    progress: Annotated[bool, Option(help="Show progress on standard error.")] = True,
    compact: Annotated[
        bool,
        Option(
            "--compact",
            help="Save space, even if transformers cannot open the result. A mix always does.",
        ),
    ] = False,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
    **given: Any,
) -> None:
    """Write a quantised checkpoint or GGUF file, with any adapter merged into it first."""
    from boostr.checkpoint import save
    from boostr.checkpoint.adapter_loading import is_adapter
    from boostr.checkpoint.source import open_source
    from boostr.evaluation.report import weight_bytes
    from boostr.lora.surgery import has_adapter, merge_lora
    from boostr.quant import quantize as quantize_model
    from boostr.quant.mixes import MIXES
    from boostr.quant.schemes import Recipe
    from boostr.quant.surgery import refuse_quantized

    if no_calibration and (calibration is not None or calibration_tokens):
        flag = "--calibration" if calibration is not None else "--calibration-tokens"
        raise ValueError(f"give {flag} or --no-calibration, not both")
    recipe = Recipe(quant, group_size, embeddings)
    quant = recipe.format
    is_coarse = quant not in ("fp8", "int8", "Q8_0")
    wanted = not no_calibration and (is_coarse or calibration_tokens is not None)
    text = wanted if calibration is None else calibration
    gguf = context.with_resource(reserved(output, overwrite))
    if gguf and (quant == "fp8" or group_size % 32):
        raise ValueError(
            "a GGUF file holds int8 and int4, in groups of 32 or a multiple of that, and mixes "
            "such as Q4_K_M"
        )
    needs_floats = text is not False or given["adapter"]
    needs_floats = needs_floats or is_adapter(open_source(given["model"], given["revision"]))
    if gguf and quant in MIXES and not needs_floats:  # rounding to a mix can take minutes
        _check_family(given)
    try:
        loaded = flags.load_model_as(None if needs_floats else recipe, given)
    except MemoryError as error:
        if not needs_floats:
            raise
        hint = "Calibrating and merging need float weights; with no adapter, try --no-calibration"
        raise MemoryError(f"{error}. {hint}") from None
    if needs_floats:
        refuse_quantized(loaded)  # before merging hides it
        if gguf:
            from boostr.checkpoint.gguf.writing import model_metadata

            model_metadata(loaded, gguf)  # if GGUF cannot hold it, fail before calibrating
        options: dict[str, Any] = dict(group_size=group_size, embeddings=embeddings)
        options["calibration_tokens"] = calibration_tokens
        loaded = merge_lora(loaded) if has_adapter(loaded) else loaded
        quantize_model(loaded, quant, calibration=text, progress=progress, **options)
    size = weight_bytes(loaded)
    save(loaded, output, compact=compact or quant in MIXES)  # transformers has no K-quants
    written, note = (gguf.stat().st_size, "") if gguf else _folder_report(Path(output).expanduser())
    if as_json:
        terminal.show_json(
            {"output": output, "quant": quant, "weight_bytes": size, "file_bytes": written}
        )
    else:
        terminal.show(f"wrote {output}: {written / 1e6:,.1f} MB in {quant}{note}")


def _folder_report(folder: Path) -> tuple[int, str]:
    """Return the size of the saved weights, and what the user should know about their layout."""
    from boostr.checkpoint.files import read_json
    from boostr.checkpoint.quantization_config import KEY, ONLY_FOR_BOOSTR
    from boostr.checkpoint.saved_scales import SCALES
    from boostr.checkpoint.tensors import WEIGHTS

    size = (folder / WEIGHTS).stat().st_size
    if (folder / SCALES).exists():
        note = ", with some weights in floats for transformers; --compact keeps those quantised"
        return size + (folder / SCALES).stat().st_size, note
    status = read_json(folder / "config.json").get(KEY, {}).get("quantization_status")
    return size, ", which transformers cannot open" if status == ONLY_FOR_BOOSTR else ""


def _check_family(given: dict[str, Any]) -> None:
    """Raise CheckpointError if GGUF cannot describe the model, without reading its weights."""
    from boostr.checkpoint import load
    from boostr.checkpoint.gguf.config import config_metadata

    flags.start(given["threads"])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the real load repeats them
        config_metadata(load(given["model"], revision=given["revision"], device="meta").config)
