"""Resolve what the user named (a folder, a hub repository or a GGUF file) to local files."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from boostr.checkpoint.atomic import finish_replacing
from boostr.checkpoint.files import check_name, read_bytes
from boostr.errors import CheckpointError

Location = str | os.PathLike[str]

GGUF_MAGIC = b"GGUF"
_CONFIGS = "config.json", "adapter_config.json", "tokenizer_config.json"  # a repository needs one
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_HUB_FILE = re.compile(r"(\w[\w.-]*/\w[\w.-]*)/(.+)", re.ASCII)


@dataclass(frozen=True)
class Source:
    """A local folder, or one GGUF file in it. A hub repository's folder is its cached snapshot."""

    name: str  # as the user gave it, for messages
    folder: Path
    gguf: str | None = None
    repository: str | None = None
    remote_files: tuple[str, ...] = ()  # those that `find` can download

    @property
    def address(self) -> str:
        """The name that opens it again, from any working directory."""
        if self.repository:
            return f"{self.repository}/{self.gguf}" if self.gguf else self.repository
        return str(self.folder / (self.gguf or ""))

    def find(self, name: str) -> Path | None:
        """Return a file's local path, downloading it first if need be, or None if there is none."""
        if self.gguf and name != self.gguf and not is_gguf(name):
            return None  # the files beside a GGUF file are not part of it, unless it is split
        if not self.gguf:
            parts = PurePosixPath(check_name(name, self.name))
            if parts.is_absolute() or ".." in parts.parts or re.search(r"[\\:\0]", name):
                raise CheckpointError(f"{self.name} names the file {name!r}, which is outside it")
        if self.repository and name in self.remote_files:
            return _download(self.repository, self.folder.name, name)
        if not os.path.exists(path := self.folder / name):
            return None
        if not os.path.isfile(path):
            raise CheckpointError(f"{path} is a folder, a pipe or a device, and not a file")
        return path

    def list_files(self, subfolder: str = "") -> list[str]:
        """Return the names of the files in a subfolder, in the form that `find` takes."""
        local = filter(os.path.isfile, (self.folder / subfolder).glob("*"))
        names = self.remote_files or [path.relative_to(self.folder).as_posix() for path in local]
        return [name for name in names if name.startswith(subfolder)]

    def offline(self) -> "Source":
        """Return the same source, limited to the files that are already downloaded."""
        return replace(self, remote_files=())

    def missing(self, what: str) -> CheckpointError:
        """Return the error for a missing file. If there are GGUF files, it says how to open one."""
        if found := sorted(filter(is_gguf, self.list_files())):
            listed = ", ".join(found[:30]) + ", ..." * (len(found) > 30)
            example = f"{self.repository or self.folder}/{found[0]}"
            hint = f"It holds GGUF files ({listed}); name one, as in {example}"
        else:
            hint = "Check that this is the right folder, and that it was downloaded completely"
        return CheckpointError(f"{self.name} has no {what}. {hint}")


def is_gguf(path: Location) -> bool:
    return os.fspath(path).lower().endswith(".gguf")


def open_source(source: Location, revision: str | None = None) -> Source:
    name = os.fspath(source)
    path = Path(os.path.expanduser(name))
    if name and os.path.isdir(path):
        finish_replacing(path)
        return Source(name, path.absolute())
    if os.path.isfile(path):
        # Some programs store GGUF files under a hash, with no suffix.
        if is_gguf(path) or read_bytes(path, len(GGUF_MAGIC)) == GGUF_MAGIC:
            return Source(name, path.absolute().parent, path.name)
        raise CheckpointError(f"{name} is a file; give a folder, a hub name or a GGUF file")
    if is_gguf(name):
        on_hub = isinstance(source, str) and not os.path.isdir(path.parent)
        if on_hub and (parts := _HUB_FILE.fullmatch(name)):
            return _open_repository(parts[1], revision, parts[2])
        raise CheckpointError(f"there is no file {name!r}; on the hub, use owner/model/file.gguf")
    if isinstance(source, str) and _HUB_NAME.fullmatch(name):
        return _open_repository(name, revision)
    raise CheckpointError(f"there is no folder {name!r}, and it is not a hub name (owner/model)")


def _open_repository(repository: str, revision: str | None, gguf: str | None = None) -> Source:
    """Download one file, which pins the commit and records it in the cache for offline use."""
    from huggingface_hub import errors, model_info, try_to_load_from_cache

    name, wanted = (f"{repository}/{gguf}", [gguf]) if gguf else (repository, [*_CONFIGS])
    try:
        siblings = model_info(repository, revision=revision, timeout=10).siblings
    except Exception as error:  # the hub's client also raises its HTTP library's errors
        for file in () if isinstance(error, errors.HFValidationError) else wanted:
            if isinstance(path := try_to_load_from_cache(repository, file, revision=revision), str):
                name = f"the downloaded copy of {name} (the hub cannot be reached)"
                return Source(name, Path(path).parents[file.count("/")], gguf, repository)
        raise _hub_error(error, repository, revision, "its list of files") from error
    listed = tuple(file.rfilename for file in siblings or ())
    for file in filter(listed.__contains__, wanted):
        folder = _download(repository, revision, file).parents[file.count("/")]
        return Source(name, folder, gguf, repository, listed)
    raise Source(repository, Path(os.devnull), None, repository, listed).missing(wanted[0])


def _download(repository: str, revision: str | None, file: str) -> Path:
    # Not `snapshot_download`: after Ctrl-C, it waits until its threads finish their files.
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, file, revision=revision))
    except Exception as error:
        raise _hub_error(error, repository, revision, file) from error


def _hub_error(error: Exception, name: str, revision: str | None, what: str) -> CheckpointError:
    from huggingface_hub import errors

    status = getattr(getattr(error, "response", None), "status_code", None)
    cause = f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0]}"
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    if isinstance(error, errors.GatedRepoError):
        text = f"{name} is gated: accept its terms at https://huggingface.co/{name}, then {log_in}"
    elif isinstance(error, errors.RevisionNotFoundError):
        text = f"{name} has no revision {revision!r}; check the branch, tag or commit"
    elif isinstance(error, errors.HFValidationError) or status in (401, 403, 404):
        text = f"{name} is no folder or public hub repository; check the name, or {log_in}"
    elif isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        text = f"cannot store {what} of {name} ({cause}); check the disk that holds HF_HOME"
    else:
        text = (
            f"cannot reach the hub for {name} ({what}), and it is not downloaded; check the "
            f"connection and HF_HUB_OFFLINE, or give a folder ({cause})"
        )
    return CheckpointError(text)
