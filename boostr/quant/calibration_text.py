"""The tokens that calibration reads: the caller's texts, or the model's own."""

import itertools
import os
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from boostr import ops
from boostr.data import encoding
from boostr.data.records import PlainText
from boostr.data.rows import Columns, Ids, Pair, Row
from boostr.data.sources import check_data, placed_rows
from boostr.data.template import ChatTemplate
from boostr.data.text import unless_blank
from boostr.errors import DataError
from boostr.models import Decoder
from boostr.progress import tracked

Calibration = bool | str | os.PathLike[str] | Iterable[Any]

WINDOW = 512  # tokens
_LEAST_WINDOWS, _MOST_WINDOWS = 16, 64
_MOST_READ = 1 << 19  # tokens, from which the windows are taken evenly
_FEW_TOKENS = 2048


def documents_of(
    model: Decoder, calibration: Calibration | None, progress: bool | None
) -> list[list[int]] | None:
    """Runs of token ids, none longer than a window."""
    if calibration is None or calibration is False:
        return None
    window = min(WINDOW, model.config.context_length or WINDOW)
    # With under four tokens for each of its inputs, a projection learns the text's quirks.
    widest = max(parameter.shape[-1] for parameter in model.layers.parameters())
    windows = min(max(4 * widest // WINDOW, _LEAST_WINDOWS), _MOST_WINDOWS)
    if calibration is True:
        return _sampled(model, windows, window, progress)
    is_file = isinstance(calibration, str | os.PathLike)
    if not (is_file or isinstance(calibration, Iterable)):
        raise TypeError(f"calibration must be texts, a file or True, not {calibration!r:.80}")
    check_data(calibration, "calibration")
    if isinstance(calibration, str) and not os.path.exists(os.path.expanduser(calibration)):
        raise DataError(
            f"cannot read {calibration!r:.200}: there is no such file. Texts go in a list"
        )
    if isinstance(calibration, list) and calibration and isinstance(calibration[0], int):
        calibration = [calibration]
    name = str(calibration) if is_file else "the calibration"
    documents, count = [], 0
    for ids in _encoded(model, calibration, name):
        documents += [ids[start : start + window] for start in range(0, len(ids), window)]
        if (count := count + len(ids)) >= _MOST_READ:
            break
    if not count:
        raise DataError(f"{name} holds no text")
    if count < _FEW_TOKENS:
        warnings.warn(
            f"{name} has only {count} tokens; several thousand serve better", stacklevel=4
        )
    kept = -(-len(documents) * min(count, windows * WINDOW) // count)
    return [documents[number * len(documents) // kept] for number in range(kept)]


def _encoded(model: Decoder, data: Any, name: str) -> Iterator[list[int]]:
    """Rows have the forms that fine-tuning takes, and every token of them counts."""
    columns = Columns(strict=False)
    for place, raw in placed_rows(data, columns, name):
        try:
            ids = list(itertools.islice(_ids_of(model, columns.read(raw)), _MOST_READ))
            if outside := [token for token in ids if not 0 <= token < model.num_embeddings]:
                raise ValueError(f"the token id {outside[0]} is outside the model's vocabulary")
        except ValueError as error:
            raise DataError(f"{place}: {error}") from None
        yield ids


def _ids_of(model: Decoder, row: Row | None) -> Iterable[int]:
    if row is None:
        return []
    if isinstance(row, Ids):
        return row.ids
    tokenizer = model.tokenizer
    if isinstance(row, Pair):
        row = row.as_chat() if tokenizer.chat_template else row.opening + row.answer
    if isinstance(row, str | PlainText):
        parts = unless_blank([row] if isinstance(row, str) else row.pieces)
        pieces = encoding.encode_pieces(tokenizer, parts, start=True) if parts else []
        return itertools.chain.from_iterable(pieces)
    arguments = {**row.template_args, "add_generation_prompt": False}
    return ChatTemplate(tokenizer, arguments).prompt_ids(row.messages)


def _sampled(model: Decoder, rows: int, length: int, progress: bool | None) -> list[list[int]]:
    """From the model's whole distribution, with a fixed seed, and on past any end token.

    Most rows open with a random token, for variety, and a few as the model's own texts do.
    """
    generator = torch.Generator().manual_seed(0)
    first = torch.randint(model.config.vocab_size, (rows,), generator=generator, device="cpu")
    start = model.generation_config.get("bos_token_id")
    if isinstance(start, int) and 0 <= start < model.config.vocab_size:
        first[::4] = start
    draws = torch.rand(length - 1, rows, generator=generator, dtype=torch.float32, device="cpu")
    tokens, cache = [first.to(model.device)], model.new_cache(rows, length)
    for uniform in tracked(draws.to(model.device).unbind(), "sampling text", progress):
        logits = model(tokens[-1][:, None], cache=cache).logits[:, -1]
        tokens.append(ops.sample_token(logits, uniform))
    return torch.stack(tokens, 1).tolist()
