"""Resolve what the user named (a folder, a hub repository or a GGUF file) to local files."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from boostr.checkpoint import quant_tags
from boostr.checkpoint.atomic import finish_replacing
from boostr.checkpoint.files import check_name, read_bytes
from boostr.errors import CheckpointError

Location = str | os.PathLike[str]

GGUF_MAGIC = b"GGUF"
_CONFIGS = "config.json", "adapter_config.json", "tokenizer_config.json"  # a repository needs one
_WEIGHTS = ".safetensors", ".bin"
_HUB_HOST = re.compile(r"^((https://)?(hf|huggingface)\.co/|hf://)(?=[^/]+/)")
_HUB_PAGE = re.compile(r"([^/]+/[^/]+)/(?:blob|resolve|tree)/([^/]+)(/.+)?")
_TAGGED = re.compile(r"(.+):([\w.-]+)", re.ASCII)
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
        names = self.remote_files or _local_files(self.folder)
        faults = [*quant_tags.unfinished(names)] if self.remote_files else _faults(self.folder)
        causes = f": {'; '.join([*dict.fromkeys(faults)][:5])}" if faults else ""
        if found := quant_tags.model_files(names):
            listed = ", ".join(found[:40]) + ", ..." * (len(found) > 40)
            place, tag = self.repository or self.folder, quant_tags.tag_of(found[0])
            example = f"{place}/{found[0]} or {place}:{tag}"
            hint = f"It holds GGUF files ({listed}); name one, as in {example}"
        elif what.startswith("GGUF") and any(name.endswith(_WEIGHTS) for name in names):
            hint = "To quantise its own weights, name it alone, and pass quant= (--quant)"
        else:
            hint = "Check that this is the right folder, and that it was downloaded completely"
        return CheckpointError(f"{self.name} has no {what}{causes}. {hint}")


def is_gguf(path: Location) -> bool:
    return os.fspath(path).lower().endswith(".gguf")


def open_source(
    source: Location, revision: str | None = None, needed: tuple[str, ...] = _WEIGHTS
) -> Source:
    """Open a folder, a hub repository or a GGUF file. `name:TAG` picks a file of either.

    A repository that has no file with one of the `needed` endings opens as its default GGUF file.
    So does a folder that has no config, and only one GGUF model.
    """
    name = os.fspath(source)
    path = Path(os.path.expanduser(name))
    if name and os.path.isdir(path):
        finish_replacing(path)
        if not any(os.path.exists(path / config) for config in _CONFIGS):
            models = quant_tags.model_files(files := _local_files(path))
            if len(models) == 1 and not any(file.endswith(needed) for file in files):
                return open_source(path / models[0])
        return Source(name, path.absolute())
    if is_gguf(path):
        finish_replacing(path.parent)  # or a split file could have parts from two saves
    if os.path.isfile(path):
        # Some programs store GGUF files under a hash, with no suffix.
        if is_gguf(path) or read_bytes(path, len(GGUF_MAGIC)) == GGUF_MAGIC:
            return Source(name, path.absolute().parent, path.name)
        raise CheckpointError(f"{name} is a file; give a folder, a hub name or a GGUF file")
    place, tag = tagged.groups() if (tagged := _TAGGED.fullmatch(name)) else (name, None)
    if tag and os.path.isdir(folder := Path(os.path.expanduser(place))):
        if file := quant_tags.choose_file(_local_files(folder), tag):
            return open_source(folder / file)
        raise Source(place, folder.absolute()).missing(f"GGUF file for the tag {tag}")
    if tag and os.path.isfile(os.path.expanduser(place)):
        raise CheckpointError(f"{place} is a file, and a tag chooses among several; drop :{tag}")
    on_hub = _hub_name(place, revision) if isinstance(source, str) else ""
    if is_gguf(on_hub or place) and not tag:
        if not os.path.isdir(path.parent) and (parts := _HUB_FILE.fullmatch(on_hub)):
            return _open_repository(_list_repository(parts[1], revision), revision, parts[2])
        causes = (fault for fault in _faults(path.parent) if path.name in fault)
        cause = next(causes, "on the hub, use owner/model/file.gguf")
        raise CheckpointError(f"there is no file {name!r}; {cause}")
    if not _HUB_NAME.fullmatch(on_hub):
        raise CheckpointError(
            f"there is no folder {place!r}, and it is not a hub name (owner/model)"
        )
    listing = _list_repository(on_hub, revision)
    signs = (*needed, "config.json") if listing.snapshot else needed  # see `_open_repository`
    is_folder = not tag and any(file.endswith(signs) for file in listing.files)
    file = None if is_folder else quant_tags.choose_file(listing.files, tag or quant_tags.DEFAULT)
    if tag and not file:
        raise listing.missing(f"GGUF file for the tag {tag}")
    return _open_repository(listing, revision, file)


def _hub_name(name: str, revision: str | None) -> str:
    """Shorten a URL that was copied from the hub to owner/model or owner/model/file."""
    if not _HUB_HOST.match(name):
        return name
    name = _HUB_HOST.sub("", name).partition("?")[0].rstrip("/")
    if not (page := _HUB_PAGE.fullmatch(name)):
        return name
    if (own := unquote(page[2])) != (revision or "main"):  # an adapter must be able to record it
        raise CheckpointError(f"{name} is in the revision {own}; pass it as revision= (--revision)")
    return page[1] + unquote(page[3] or "")


def _faults(folder: Path) -> list[str]:
    """Describe the GGUF files in a folder that did not arrive whole."""
    broken = (path for path in _paths(folder) if is_gguf(path) and not os.path.exists(path))
    links = [f"{path.relative_to(folder)} is a link to a file that is gone" for path in broken]
    return [*links, *quant_tags.unfinished(_local_files(folder))]


def _paths(folder: Path) -> list[Path]:
    return [*folder.glob("*"), *folder.glob("[!.]*/*")]


def _local_files(folder: Path) -> list[str]:
    """List the files of a folder and of its subfolders, where large quantisations are kept."""
    paths = filter(os.path.isfile, _paths(folder))
    return [path.relative_to(folder).as_posix() for path in paths]


@dataclass(frozen=True)
class _Listing:
    """A repository's files or, if the hub cannot be reached, those that were downloaded."""

    repository: str
    files: tuple[str, ...]
    snapshot: Path | None = None  # the folder of the downloaded files
    failure: CheckpointError | None = None  # why the hub did not list them

    def missing(self, what: str) -> CheckpointError:
        if self.failure is None:
            files = Source(self.repository, Path(os.devnull), None, self.repository, self.files)
            return files.missing(what)
        downloaded = ", ".join(quant_tags.model_files(self.files))
        others = f". The downloaded copy has no {what}, only {downloaded}" if downloaded else ""
        return CheckpointError(f"{self.failure}{others}")


def _list_repository(repository: str, revision: str | None) -> _Listing:
    from huggingface_hub import constants, errors, model_info

    try:
        siblings = model_info(repository, revision=revision, timeout=10).siblings
    except Exception as error:  # the hub's client also raises its HTTP library's errors
        failure = _hub_error(error, repository, revision, "its list of files")
        if isinstance(error, errors.HFValidationError):
            raise failure from error
        cache = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
        commit = revision or constants.DEFAULT_REVISION
        if os.path.isfile(reference := cache / "refs" / commit):
            commit = read_bytes(reference).decode(errors="replace").strip()
        if not os.path.isdir(snapshot := cache / "snapshots" / commit):
            raise failure from error
        paths = filter(os.path.isfile, snapshot.rglob("*"))
        files = tuple(path.relative_to(snapshot).as_posix() for path in paths)
        return _Listing(repository, files, snapshot, failure)
    return _Listing(repository, tuple(file.rfilename for file in siblings or ()))


def _open_repository(listing: _Listing, revision: str | None, gguf: str | None) -> Source:
    """Download one file, which pins the commit and records it in the cache for offline use."""
    repository = listing.repository
    name, wanted = (f"{repository}/{gguf}", [gguf]) if gguf else (repository, [*_CONFIGS])
    if (file := next(filter(listing.files.__contains__, wanted), None)) is None:
        raise listing.missing(wanted[0])
    if listing.snapshot:
        name = f"the downloaded copy of {name} (the hub cannot be reached)"
        return Source(name, listing.snapshot, gguf, repository)
    folder = _download(repository, revision, file).parents[file.count("/")]
    # Offline, the config shows that the repository's bare name does not mean this GGUF file.
    if gguf and "config.json" in listing.files and any(f.endswith(_WEIGHTS) for f in listing.files):
        _download(repository, folder.name, "config.json")
    return Source(name, folder, gguf, repository, listing.files)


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
