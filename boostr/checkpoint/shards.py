"""Finds a checkpoint's weight files, and lists the tensors in them."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from boostr.checkpoint.json_file import MAX_VALUES, read_object
from boostr.checkpoint.safetensors_file import list_safetensors
from boostr.checkpoint.source import Source
from boostr.checkpoint.stored import Stored
from boostr.checkpoint.torch_file import list_torch_file
from boostr.errors import CheckpointError

WEIGHTS, TORCH_WEIGHTS, INDEX_SUFFIX = "model.safetensors", "pytorch_model.bin", ".index.json"
_NUMBERED = re.compile(r"-\d+-of-\d+\.(safetensors|bin)\Z")

Lister = Callable[[Path], dict[str, Stored]]


def list_tensors(source: Source) -> dict[str, Stored]:
    for name, lister in (WEIGHTS, list_safetensors), (TORCH_WEIGHTS, list_torch_file):
        if path := source.find(name):
            return lister(path)
        if index := source.find(name + INDEX_SUFFIX):
            return _list_shards(source, index, lister)
    source.refuse_ggufs()
    raise CheckpointError(
        f"{source.name} has no weights: expected {WEIGHTS}, {WEIGHTS}{INDEX_SUFFIX} or "
        f"{TORCH_WEIGHTS}. If a download was cut short, fetch it again"
    )


def read_index(index: Path) -> dict[str, str]:
    """The file of each tensor."""
    files = read_object(index, MAX_VALUES).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise CheckpointError(f"{index} needs a weight_map from tensor names to file names")
    return files


def own_shards(index: Path) -> set[str]:
    """Those that lie beside it and are surely its own: a damaged index could name any file."""
    files = read_index(index)

    def is_own(file: str) -> bool:
        if file != Path(file).name or not os.path.isfile(path := index.parent / file):
            return False
        if _NUMBERED.search(file):
            return True
        try:
            return any(files.get(name) == file for name in list_safetensors(path))
        except (CheckpointError, OSError):
            return False

    return set(filter(is_own, set(files.values())))


def _list_shards(source: Source, index: Path, lister: Lister) -> dict[str, Stored]:
    files = read_index(index)
    tensors: dict[str, Stored] = {}
    for file in sorted(set(files.values())):
        if (path := source.find(file)) is None:
            raise CheckpointError(
                f"{source.name} lacks the shard {file}, which {index.name} lists; fetch it again"
            )
        # The file itself may be a link, as all are in the hub's cache.
        if not path.parent.resolve().is_relative_to(source.folder.resolve()):
            raise CheckpointError(f"{index} names the shard {file}, which a link puts outside")
        # A tensor that stands in two shards is read from the one that the index names.
        tensors |= {name: s for name, s in lister(path).items() if files.get(name, file) == file}
    return tensors
