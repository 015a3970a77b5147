"""`boostr generate --input`."""

import contextlib
import itertools
import json
import os
import sys
import time
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from boostr.checkpoint import fingerprints
from boostr.cli import answers, flags, terminal
from boostr.data.prompt_rows import PromptRow, read_prompts
from boostr.errors import CheckpointError, DataError
from boostr.generation import job
from boostr.generation.options import resolve
from boostr.models import Decoder
from boostr.progress import tracked

_PLACES = ("model", "adapter", "tokenizer")
_SETTINGS = ("dtype", "quant", "revision", "prompt_column")


def answer_file(given: Mapping[str, Any]) -> None:
    source, column = Path(given["input"]).expanduser(), given["prompt_column"]
    output = Path(given["output"]).expanduser() if given["output"] else None
    options = flags.generation_options(given)
    settings = {name: _place(given[name]) for name in _PLACES} | options
    settings |= {name: given[name] for name in _SETTINGS}
    settings["ignore_columns"] = ignored = flags.ignored_columns(given)
    with (
        answers.opened(output, source)
        if output
        else contextlib.nullcontext(sys.stdout.buffer) as file
    ):
        total = _count(read_prompts(source, column, ignored)) if source.is_file() else None
        rows = itertools.islice(read_prompts(source, column, ignored), total)
        written = answers.AnswerFile(file, job.answer_fields(given["logprobs"]))
        kept = output if output and output.is_file() else None
        torn = None
        if kept and kept.stat().st_size and not given["overwrite"]:
            answers.check_settings(kept, settings)
            torn = written.resume(rows)
            terminal.note(f"{kept} already has {written.count} answers; --overwrite starts again")
        earlier = written.count
        if row := torn or next(rows, None):
            model = flags.load_model(given)
            extra = {"batch_size": given["batch_size"], "keep_going": True}
            resolved = resolve(model, options | extra, batch=True)
            if kept:
                settings[answers.MODEL] = _fingerprint(model)
            if kept and earlier:
                answers.check_settings(kept, settings)
            elif kept:
                file.truncate(0)
                answers.record_settings(kept, settings)
            start = time.perf_counter()
            ticks = tracked(range((total or 0) - earlier), "prompts", not file.isatty())
            next(ticks, None)
            left = itertools.chain([row], rows)
            for pair in job.answered(model, left, resolved, ready=bool(total), first=earlier):
                written.add(*pair)
                next(ticks, None)
            prompts = terminal.counted(written.count - earlier, "prompt")
            terminal.note(f"{prompts} in {time.perf_counter() - start:.1f} s")
    if not written.count:
        raise DataError(f"{source} holds no prompts")
    if written.failures:
        raise DataError(
            f'{written.failures} of {written.count} prompts failed; their rows have an "error". '
            f"The first is on the output's {written.first_error}"
        )


def _count(rows: Iterable[PromptRow]) -> int:
    """Reading it all first also finds a file that is of no use, before any work is done."""
    count, faults, first = 0, 0, None
    for row in rows:
        count += 1
        if isinstance(row.prompt, DataError):
            faults, first = faults + 1, first or row.prompt
    if first and faults == count:
        raise first
    return count


def _fingerprint(model: Decoder) -> str:
    """Of all that decides its answers, since another model may since have taken its name."""
    texts = [json.dumps([model.config.to_dict(), model.generation_config], sort_keys=True)]
    with contextlib.suppress(CheckpointError):  # it has no tokenizer
        texts += (
            str(model.tokenizer.chat_template),
            str(sorted(model.tokenizer.get_vocab().items())),
        )
    weights = fingerprints.of_tensors(model.state_dict().items())
    return f"{weights}-{zlib.crc32(ascii(texts).encode()):08x}"


def _place(name: str | None) -> str | None:
    return os.path.realpath(name) if name and os.path.exists(name) else name
