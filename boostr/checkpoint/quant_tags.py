"""Choose among a repository's GGUF files by a tag such as Q4_K_M, as llama.cpp's -hf does."""

import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import PurePosixPath

DEFAULT = "latest"  # Ollama's name for the tag that is left out
_PREFERRED = "Q4_K_M", "Q8_0"
# Vision towers and draft models are stored as GGUF files too.
_COMPANION = re.compile(r"(?i:mmproj)|mtp-|eagle3-|dflash-|dspark-")
_ENDING = re.compile(r"(?:-(\d{5})-of-\d{5})?\.gguf$", re.IGNORECASE)
_QUANTIZED = re.compile(r"(?<![a-z0-9])([IT]?Q\d|MXFP4)", re.IGNORECASE)
TYPE = re.compile(rf"(UD-)?({_QUANTIZED.pattern}|(?<![a-z0-9])(B?F16|F32))\w*", re.IGNORECASE)
_TAIL = re.compile(r"(_?(\d|[KLMS]|X{1,2}[LS]|NL)){1,4}", re.IGNORECASE)  # of a type, as K_M is
_PARTIAL = re.compile(r"\.gguf\.(part\w*|incomplete|(cr)?download|tmp)$", re.IGNORECASE)


def model_files(names: Iterable[str]) -> list[str]:
    """Return the GGUF files that hold a model, sorted. A split one is listed by its first part."""
    firsts = (n for n in names if (end := _ENDING.search(n)) and end[1] in (None, "00001"))
    return sorted(name for name in firsts if _is_model(PurePosixPath(name).name))


def _is_model(name: str) -> bool:
    # A model that was made with an importance matrix may say so, but it also names its type.
    is_matrix = "imatrix" in name and not _QUANTIZED.search(name)
    return not (is_matrix or _COMPANION.search(name) or name.startswith("._"))  # macOS's metadata


def unfinished(names: Collection[str]) -> Iterator[str]:
    """Describe each file that is only a piece of a GGUF model."""
    for name in sorted(names):
        if re.search(r"\.gguf\.part\d+of\d+$", name):
            yield f"{name} is one piece of a file; join the pieces in order, with `cat`"
        elif _PARTIAL.search(name):
            yield f"{name} is an unfinished download"
        elif (end := _ENDING.search(name)) and end[1]:
            first = f"{name[: end.start(1)]}00001{name[end.end(1) :]}"
            if first not in names:
                yield f"the first part of a split file, {first}, is missing"


def choose_file(names: Iterable[str], tag: str) -> str | None:
    """Return the model file with this tag, or None. The tag may also be a whole file name."""
    files = model_files(names)
    if tag.lower() == DEFAULT:
        return next(filter(None, [*(choose_file(files, tag) for tag in _PREFERRED), *files]), None)
    # Unlike llama.cpp, match whole words only, or F16 would find BF16.
    word = re.escape(_ENDING.sub("", tag))
    inside = "[a-z0-9_]" if _TAIL.fullmatch(tag) else "[a-z0-9]"
    pattern = re.compile(rf"(?P<longer>UD-)?(?<!{inside}){word}(?P<rest>[-./].*)?$", re.IGNORECASE)
    ranked = [
        # The file's own name counts for more than its folder's, and Q4_K_M is not UD-Q4_K_M.
        (found is not own, bool(found["rest"]), bool(found["longer"]), name)
        for name in files
        for stem in [_ENDING.sub("", name)]
        if (found := (own := pattern.search(PurePosixPath(stem).name)) or pattern.search(stem))
    ]
    return min(ranked)[-1] if ranked else None


def tag_of(name: str) -> str:
    """Return the last type in a file's name, or else its last word."""
    stem = PurePosixPath(_ENDING.sub("", name)).name
    words = [found[0] for found in TYPE.finditer(stem)] or re.findall(r"\w+$", stem)
    return words[-1] if words else stem
