"""`boostr export`."""

from typer import Context

from boostr.cli import flags, terminal


def export(
    context: Context,
    output: flags.Output,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
    model: flags.Model = flags.DEFAULT_MODEL,
    adapter: flags.Adapter = None,
    dtype: flags.Dtype = None,
    revision: flags.Revision = None,
    tokenizer: flags.Tokenizer = None,
    threads: flags.Threads = None,
) -> None:
    """Write a float checkpoint that transformers opens, with any adapter merged into it."""
    from boostr.checkpoint import save
    from boostr.lora.surgery import adapted_layers, merge_lora
    from boostr.quant.surgery import dequantize

    flags.check_output(output, overwrite)
    loaded = flags.load_model({**context.params, "device": "cpu"})
    dequantize(merge_lora(loaded) if adapted_layers(loaded) else loaded)  # with no second copy
    save(loaded, output)
    if as_json:
        terminal.show_json({"output": output})
    else:
        terminal.show(f"wrote {output}")
