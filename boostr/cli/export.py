"""`boostr export`."""

from typing import Annotated

from typer import Context, Option

from boostr.cli import flags, terminal
from boostr.errors import CheckpointError


def export(
    context: Context,
    output: Annotated[str, Option(help="The folder to write.")],
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
    model: flags.Model = flags.DEFAULT_MODEL,
    adapter: flags.Adapter = None,
    dtype: flags.Dtype = None,
    revision: flags.Revision = None,
    tokenizer: flags.Tokenizer = None,
    threads: flags.Threads = None,
) -> None:
    """Write a checkpoint that transformers opens, with any adapter merged into it."""
    from boostr.checkpoint import save
    from boostr.checkpoint.adapter_config import ADAPTER_CONFIG
    from boostr.checkpoint.saving import folder_at
    from boostr.lora.surgery import adapted_layers, merge_lora

    folder = folder_at(output)
    if (folder / ADAPTER_CONFIG).exists():  # transformers would apply it a second time
        raise CheckpointError(f"{output} holds an adapter; choose another output")
    if not overwrite and folder.is_dir() and any(folder.glob("[!.]*")):
        raise CheckpointError(f"{output} is not empty; choose another output, or pass --overwrite")
    loaded = flags.load_model({**context.params, "device": "cpu"})
    save(merge_lora(loaded) if adapted_layers(loaded) else loaded, output)  # with no second copy
    if as_json:
        terminal.show_json({"output": output})
    else:
        terminal.show(f"wrote {output}")
