"""`boostr generate --input`: answer every prompt in a file."""

import contextlib
import itertools
import json
import os
import sys
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from boostr.checkpoint import fingerprints
from boostr.checkpoint.gathering import whole_state_dict
from boostr.cli import flags, resumable_output, split, terminal
from boostr.data.prompt_rows import PromptRow, read_prompts
from boostr.errors import CheckpointError, DataError
from boostr.generation import job
from boostr.generation.options import Options, resolve
from boostr.models import Decoder
from boostr.progress import tracked

_SOURCES = ("model", "adapter", "tokenizer")
_SETTINGS = ("dtype", "quant", "kv_dtype", "revision", "prompt_column")
_TOPIC = "a file of prompts"


class _Start(NamedTuple):
    """What the first rank of a split model has found in the files."""

    has_rows: bool = False
    is_resumable: bool = False
    is_ready: bool = False  # as in `job.answered`
    first: int = 0


def answer_file(given: Mapping[str, Any]) -> None:
    """Run the command with these flags, resuming the output if it already has answers."""
    if split.is_follower():
        return _follow(given)
    source, column = Path(given["input"]).expanduser(), given["prompt_column"]
    output = Path(given["output"]).expanduser() if given["output"] else None
    options = flags.generation_options(given)
    settings = {name: _absolute_if_local(given[name]) for name in _SOURCES} | options
    settings |= {name: given[name] for name in _SETTINGS}
    settings["ignore_columns"] = ignored = flags.ignored_columns(given)
    with (
        resumable_output.opened(output, source)
        if output
        else contextlib.nullcontext(sys.stdout.buffer) as file
    ):
        total = _count(read_prompts(source, column, ignored)) if source.is_file() else None
        rows = itertools.islice(read_prompts(source, column, ignored), total)
        writer = resumable_output.AnswerWriter(file, job.answer_fields(given["logprobs"]))
        resumable = output if output and output.is_file() else None
        cut_off = None
        if resumable and resumable.stat().st_size and not given["overwrite"]:
            resumable_output.check_settings(resumable, settings)
            cut_off = writer.resume(rows)
            terminal.note(
                f"{resumable} already has {writer.count} answers; --overwrite starts again"
            )
        earlier = writer.count
        row = cut_off or next(rows, None)
        split.leaders(_Start(row is not None, bool(resumable), bool(total), earlier), _TOPIC)
        if row is not None:
            model, resolved = _loaded(given, options)
            if resumable:
                settings[resumable_output.FINGERPRINT] = _fingerprint(model)
            if resumable and earlier:
                resumable_output.check_settings(resumable, settings)
            elif resumable:
                file.truncate(0)
                resumable_output.record_settings(resumable, settings)
            start = time.perf_counter()
            ticks = tracked(range((total or 0) - earlier), "prompts", not file.isatty())
            next(ticks, None)
            left = split.leaders_items(itertools.chain([row], rows), _TOPIC)
            for pair in job.answered(model, left, resolved, ready=bool(total), first=earlier):
                writer.add(*pair)
                next(ticks, None)
            prompts = terminal.counted(writer.count - earlier, "prompt")
            terminal.note(f"{prompts} in {time.perf_counter() - start:.1f} s")
    if not writer.count:
        raise DataError(f"{source} holds no prompts")
    if writer.failures:
        raise DataError(
            f'{writer.failures} of {writer.count} prompts failed; their rows have an "error". '
            f"The first is on the output's {writer.first_error}"
        )


def _follow(given: Mapping[str, Any]) -> None:
    """Help the first rank, which alone opens the files, to answer the rows that it sends."""
    if not (start := split.leaders(_Start(), _TOPIC)).has_rows:
        return
    model, resolved = _loaded(given, flags.generation_options(given))
    if start.is_resumable:
        _fingerprint(model)
    rows: Iterator[PromptRow] = split.leaders_items((), _TOPIC)
    for _ in job.answered(model, rows, resolved, ready=start.is_ready, first=start.first):
        pass


def _loaded(given: Mapping[str, Any], options: dict[str, Any]) -> tuple[Decoder, Options]:
    model = flags.load_model(given)
    extra = {"batch_size": given["batch_size"], "keep_going": True}
    extra |= flags.speculation_option(given, model)
    return model, resolve(model, options | extra, batch=True)


def _count(rows: Iterable[PromptRow]) -> int:
    """Count the rows. If none holds a prompt, raise the first error before the model is loaded."""
    count, errors, first = 0, 0, None
    for row in rows:
        count += 1
        if isinstance(row.prompt, DataError):
            errors, first = errors + 1, first or row.prompt
    if first and errors == count:
        raise first
    return count


def _fingerprint(model: Decoder) -> str:
    """Checksum the weights, config and tokenizer, since a model can be retrained in place."""
    texts = [json.dumps([model.config.to_dict(), model.generation_config], sort_keys=True)]
    with contextlib.suppress(CheckpointError):  # it has no tokenizer
        tokenizer = model.tokenizer
        texts += str(tokenizer.chat_template), str(sorted(tokenizer.get_vocab().items()))
    weights = fingerprints.of_tensors(whole_state_dict(model))
    return f"{weights}-{zlib.crc32(ascii(texts).encode()):08x}"


def _absolute_if_local(name: str | None) -> str | None:
    return os.path.realpath(name) if name and os.path.exists(name) else name
