"""Where a checkpoint's files come from: a folder or a repository on the hub, or a GGUF in one."""

import os
import re
from pathlib import Path, PurePosixPath

from boostr.checkpoint.atomic import finish_replacing
from boostr.checkpoint.bounded import check_name
from boostr.errors import CheckpointError

_MARKS = (
    "config.json",
    "adapter_config.json",
    "tokenizer_config.json",
)  # a source has one at least
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_HUB_FILE = re.compile(r"(\w[\w.-]*/\w[\w.-]*)/(.+)", re.ASCII)
GGUF_MAGIC = b"GGUF"


class Source:
    """A folder, or the file `gguf` in one. `name` is what the user called it, for messages."""

    def __init__(
        self, name: str, folder: Path, address: str | None = None, gguf: str | None = None
    ) -> None:
        self.name, self.folder, self.gguf = name, folder, gguf
        # What opens it again, from any working directory.
        self.address = address or str(folder / (gguf or ""))

    def names(self, subfolder: str) -> list[str]:
        """The files in a subfolder, as `find` takes them."""
        files = filter(os.path.isfile, (self.folder / subfolder).glob("*"))
        return [f"{subfolder}/{path.name}" for path in files]

    def find(self, name: str) -> Path | None:
        """The file on disk, or None if the source has no such file."""
        path = self.folder / (name if self.gguf else self._checked(name))  # the user named a GGUF
        if not (self._covers(name) and os.path.exists(path)):
            return None
        if not os.path.isfile(path):
            raise CheckpointError(f"{path} is a folder, a pipe or a device; put the file there")
        return path

    def on_disk(self) -> "Source":
        """The files that are on this machine by now, with no more downloads."""
        return Source(self.name, self.folder, self.address, self.gguf)

    def refuse_ggufs(self) -> None:
        """For a source with no checkpoint: if it has GGUF files, says how to open one."""
        _refuse_ggufs(self.name, self.address, self._listing())

    def _listing(self) -> list[str]:
        return [path.name for path in self.folder.glob("*")]

    def _covers(self, name: str) -> bool:
        """What lies beside a GGUF file is no part of it, unless that is split."""
        return self.gguf in (None, name) or is_gguf(name)

    def _checked(self, name: str) -> str:
        path = PurePosixPath(check_name(name, self.name))
        if path.is_absolute() or ".." in path.parts or re.search(r"[\\:\0]", name):
            raise CheckpointError(f"{self.name} names the file {name!r}, which lies outside it")
        return name


class _Repository(Source):
    """A repository whose files are downloaded when asked for, all from one commit."""

    def __init__(self, name: str, revision: str | None, files: list[str], gguf: str | None) -> None:
        self.name = self.address = f"{name}/{gguf}" if gguf else name
        self._repository, self._revision, self._files, self.gguf = name, revision, files, gguf
        # Asking by branch, once, is what lets the hub's cache find the commit when offline.
        firsts = [file for file in ([gguf] if gguf else _MARKS) if file in files]
        if not firsts:
            _refuse_ggufs(f"{name} has no {gguf}, but" if gguf else name, name, files)
            raise CheckpointError(
                f"{name} has no {gguf or 'config.json, so it is not a checkpoint'}"
            )
        self.folder = _root(self._download(self._checked(firsts[0])), firsts[0])
        self._revision = self.folder.name

    def names(self, subfolder: str) -> list[str]:
        return [file for file in self._files if file.startswith(f"{subfolder}/")]

    def find(self, name: str) -> Path | None:
        is_there = self._checked(name) in self._files and self._covers(name)
        return self._download(name) if is_there else None

    def _listing(self) -> list[str]:
        return self._files

    def _download(self, file: str) -> Path:
        from huggingface_hub import hf_hub_download

        try:
            return Path(hf_hub_download(self._repository, file, revision=self._revision))
        except Exception as error:  # the hub's client raises its HTTP library's errors too
            raise _explained(error, self._repository, self._revision, file) from error


def is_gguf(path: str | os.PathLike[str]) -> bool:
    """By its name."""
    return os.fspath(path).lower().endswith(".gguf")


def open_source(source: str | os.PathLike[str], revision: str | None = None) -> Source:
    name = os.fspath(source)
    path = Path(os.path.expanduser(name))
    if name and os.path.isdir(path):
        try:
            finish_replacing(path)
        except OSError as error:
            raise CheckpointError(
                f"cannot finish an interrupted save in {name}: {error}"
            ) from error
        return Source(name, path.absolute())
    if os.path.isfile(path):
        if is_gguf(path) or _starts_as_gguf(path):
            return Source(name, path.absolute().parent, gguf=path.name)
        raise CheckpointError(
            f"{name} is a file; give the checkpoint's folder, its hub name, or a GGUF file"
        )
    if is_gguf(name):
        on_hub = isinstance(source, str) and not os.path.isdir(path.parent)
        if not (on_hub and (parts := _HUB_FILE.fullmatch(name))):
            raise CheckpointError(
                f"there is no file {name!r}; one on the hub is named as owner/model/file.gguf"
            )
        return _open_repository(parts[1], revision, parts[2])
    if not isinstance(source, str) or not _HUB_NAME.fullmatch(name):
        raise CheckpointError(
            f"there is no folder {name!r}, and that is not a hub name (owner/model)"
        )
    return _open_repository(name, revision)


def _starts_as_gguf(path: Path) -> bool:
    """Some programs keep their models under a hash, with no suffix."""
    try:
        with path.open("rb") as file:
            return file.read(len(GGUF_MAGIC)) == GGUF_MAGIC
    except OSError:
        return False


def _refuse_ggufs(name: str, address: str, files: list[str]) -> None:
    if found := sorted(filter(is_gguf, files)):
        listed = ", ".join(found[:30]) + ", ..." * (len(found) > 30)
        raise CheckpointError(
            f"{name} holds GGUF files ({listed}); name one, as in {address}/{found[0]}"
        )


def _root(downloaded: Path, file: str) -> Path:
    """The folder of the commit."""
    return downloaded.parents[file.count("/")]


def _open_repository(name: str, revision: str | None, gguf: str | None = None) -> Source:
    from huggingface_hub import model_info, try_to_load_from_cache

    try:
        listing = model_info(name, revision=revision, timeout=10)
    except Exception as error:
        for file in [gguf] if gguf else _MARKS:
            try:
                cached = try_to_load_from_cache(name, file, revision=revision)
            except ValueError:  # not a valid name
                break
            if isinstance(cached, str):
                address = f"{name}/{gguf}" if gguf else name
                shown = f"the downloaded copy of {address} (the hub is out of reach)"
                return Source(shown, _root(Path(cached), file), address, gguf)
        raise _explained(error, name, revision, "its list of files") from error
    return _Repository(name, revision, [file.rfilename for file in listing.siblings or ()], gguf)


def _explained(error: Exception, name: str, revision: str | None, what: str) -> CheckpointError:
    from huggingface_hub import errors

    status = getattr(getattr(error, "response", None), "status_code", None)
    cause = f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0]}"
    if isinstance(error, errors.GatedRepoError):
        return CheckpointError(
            f"{name} is gated: accept its terms at https://huggingface.co/{name}, then log in with "
            "`hf auth login` or set HF_TOKEN"
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return CheckpointError(
            f"{name} has no revision {revision!r}; check the branch, tag or commit"
        )
    if isinstance(error, errors.HFValidationError) or status in (401, 403, 404):
        return CheckpointError(
            f"{name} is not a folder, and the hub does not offer it; check the name or, if it is "
            "private, log in with `hf auth login`"
        )
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return CheckpointError(f"cannot store {what} of {name} ({cause}); check HF_HOME's disk")
    return CheckpointError(
        f"cannot reach the hub for {name} ({what}), and it is not downloaded; check the connection "
        f"and HF_HUB_OFFLINE, or give a folder ({cause})"
    )
