"""Where a checkpoint's files come from: a folder, or a repository on the hub."""

import os
import re
from pathlib import Path, PurePosixPath

from boostr.errors import CheckpointError
from boostr.files.atomic import finish_replacing

_MARKS = (
    "config.json",
    "adapter_config.json",
    "tokenizer_config.json",
)  # a source has one at least
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


class Source:
    """A folder. `name` is what the user called it, for messages."""

    def __init__(self, name: str, folder: Path, address: str | None = None) -> None:
        self.name = name
        self.address = address or str(folder)  # which opens it again, from any working directory
        self.folder = folder

    def names(self, subfolder: str) -> list[str]:
        """The files in a subfolder, as `find` takes them."""
        return [f"{subfolder}/{path.name}" for path in (self.folder / subfolder).glob("*")]

    def find(self, name: str) -> Path | None:
        """The file on disk, or None if the source has no such file."""
        path = self.folder / self._checked(name)
        return path if os.path.isfile(path) else None

    def _checked(self, name: str) -> str:
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts or re.search(r"[\\:\0]", name):
            raise CheckpointError(f"{self.name} names the file {name!r}, which lies outside it")
        return name


class _Repository(Source):
    """A repository whose files are downloaded when asked for, all from one commit."""

    def __init__(self, name: str, revision: str | None, files: list[str]) -> None:
        self.name, self.address, self._revision, self._files = name, name, revision, files
        # Asking by branch, once, is what lets the hub's cache find the commit when offline.
        firsts = [file for file in _MARKS if file in files]
        if not firsts:
            raise CheckpointError(f"{name} has no config.json, so it is not a checkpoint")
        self.folder = self._download(firsts[0]).parent
        self._revision = self.folder.name

    def names(self, subfolder: str) -> list[str]:
        return [file for file in self._files if file.startswith(f"{subfolder}/")]

    def find(self, name: str) -> Path | None:
        return self._download(name) if self._checked(name) in self._files else None

    def _download(self, file: str) -> Path:
        from huggingface_hub import hf_hub_download

        try:
            return Path(hf_hub_download(self.name, file, revision=self._revision))
        except Exception as error:  # the hub's client raises its HTTP library's errors too
            raise _explained(error, self.name, self._revision, file) from error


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
        raise CheckpointError(f"{name} is a file; give the checkpoint's folder, or its hub name")
    if not isinstance(source, str) or not _HUB_NAME.fullmatch(name):
        raise CheckpointError(
            f"there is no folder {name!r}, and that is not a hub name (owner/model)"
        )
    return _open_repository(name, revision)


def _open_repository(name: str, revision: str | None) -> Source:
    from huggingface_hub import model_info, try_to_load_from_cache

    try:
        listing = model_info(name, revision=revision, timeout=10)
    except Exception as error:
        for file in _MARKS:
            try:
                cached = try_to_load_from_cache(name, file, revision=revision)
            except ValueError:  # not a valid name
                break
            if isinstance(cached, str):
                shown = f"the downloaded copy of {name} (the hub is out of reach)"
                return Source(shown, Path(cached).parent, name)
        raise _explained(error, name, revision, "its list of files") from error
    return _Repository(name, revision, [file.rfilename for file in listing.siblings or ()])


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
