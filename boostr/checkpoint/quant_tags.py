"""Choose among a repository's GGUF files by a tag such as Q4_K_M, as llama.cpp's -hf does."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

DEFAULT = "latest"  # Ollama's name for the tag that is left out
_PREFERRED = "Q4_K_M", "Q8_0"
# Vision towers, importance matrices and draft models are stored as GGUF files too. As in
# llama.cpp, "Imatrix" with a capital is left to the models that were made with one.
_COMPANION = re.compile(r"(?i:mmproj)|imatrix|mtp-|eagle3-|dflash-|dspark-")
_ENDING = re.compile(r"(?:-(\d{5})-of-\d{5})?\.gguf$", re.IGNORECASE)


def model_files(names: Iterable[str]) -> list[str]:
    """Return the GGUF files that hold a model, sorted. A split one is listed by its first part."""
    firsts = (n for n in names if (end := _ENDING.search(n)) and end[1] in (None, "00001"))
    return sorted(name for name in firsts if not _COMPANION.search(PurePosixPath(name).name))


def choose_file(names: Iterable[str], tag: str) -> str | None:
    """Return the model file with this tag, or None. The tag may also be a whole file name."""
    files = model_files(names)
    if tag.lower() == DEFAULT:
        return next(filter(None, [*(choose_file(files, tag) for tag in _PREFERRED), *files]), None)
    # Unlike llama.cpp, match whole words only, or F16 would find BF16.
    word = re.escape(_ENDING.sub("", tag))
    pattern = re.compile(rf"(?P<longer>UD-)?(?<![a-z0-9]){word}(?P<rest>[-./].*)?$", re.IGNORECASE)
    ranked = [
        # The file's own name counts for more than its folder's, and Q4_K_M is not UD-Q4_K_M.
        (found is not own, bool(found["rest"]), bool(found["longer"]), name)
        for name in files
        for stem in [_ENDING.sub("", name)]
        if (found := (own := pattern.search(PurePosixPath(stem).name)) or pattern.search(stem))
    ]
    return min(ranked)[-1] if ranked else None


def tag_of(name: str) -> str:
    """Return the last word of a file's name, which by convention is its quantisation."""
    stem = PurePosixPath(_ENDING.sub("", name)).name
    found = re.search(r"(UD-)?\w+$", stem, re.IGNORECASE)
    return found[0] if found else stem
