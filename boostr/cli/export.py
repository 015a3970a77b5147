"""`boostr export`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

from boostr.cli import flags, split, terminal
from boostr.errors import CheckpointError

Output = Annotated[str, Option(help="The folder to write, or a file whose name ends in .gguf.")]
ShardSize = Annotated[
    str | None, Option(metavar="SIZE", help="Split a GGUF file into parts of this size, as 5GB.")
]


@flags.shared(flags.ModelFlags, without=["quant", "device"])
@split.on_every_rank
def export(
    context: Context,
    output: Output,
    max_shard_size: ShardSize = None,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
    **given: Any,
) -> None:
    """Write a float checkpoint for transformers, or a GGUF file, with any adapter merged into it.

    A GGUF file keeps quantised weights as they are, unless --dtype asks for floats.
    """
    from boostr.checkpoint import save
    from boostr.lora.surgery import has_adapter, merge_lora, token_layers
    from boostr.quant.surgery import dequantize
    from boostr.quant.weights import QuantizedWeight

    gguf = context.with_resource(reserved(output, overwrite, max_shard_size is not None))
    if max_shard_size is not None:
        if gguf is None:
            raise ValueError("--max-shard-size needs an output that ends in .gguf")
        from boostr.checkpoint.gguf.writing import shard_size

        shard_size(max_shard_size)  # a mistake should show before the work
    loaded = flags.load_model({**given, "device": "cpu"})
    if gguf is None or given["dtype"] not in (None, "auto"):  # in place, to save memory
        for layer in token_layers(loaded).values():  # or merging would round their new rows
            if isinstance(layer.weight, QuantizedWeight):
                dequantize(loaded, layer.weight)
        dequantize(merge_lora(loaded) if has_adapter(loaded) else loaded)
    save(loaded, output, max_shard_size=max_shard_size)
    if gguf and not gguf.exists():
        from boostr.checkpoint.gguf.writing import files_of

        output = str(files_of(gguf)[0])
    if as_json:
        terminal.show_json({"output": output})
    else:
        terminal.show(f"wrote {output}")


@contextmanager
def reserved(output: str, overwrite: bool, in_parts: bool = False) -> Iterator[Path | None]:
    """Check the output and lock it against other writers. Yield its path if it is a GGUF file."""
    from boostr.checkpoint.atomic import check_writable, claimed
    from boostr.checkpoint.saving import output_folder
    from boostr.checkpoint.source import is_gguf

    if not is_gguf(output):
        flags.check_output(output, overwrite)
        with claimed(output_folder(output)):
            flags.check_output(output, overwrite)  # another writer may have just finished
            yield None
        return
    from boostr.checkpoint.gguf.writing import files_of  # a missing extra shows before the work

    if (path := Path(output).expanduser()).is_dir():
        raise CheckpointError(f"{output} is a folder; choose another output")
    check_writable(path.parent)
    with claimed(path.parent, path.name):
        # Only a save in parts deletes earlier parts, so a split file can be joined beside them.
        earlier = [file for file in files_of(path) if in_parts or file == path]
        if earlier and not overwrite:
            taken = output if path in earlier else earlier[0]
            raise CheckpointError(f"{taken} exists; choose another output, or pass --overwrite")
        yield path
