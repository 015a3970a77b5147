"""Calibrated quantisation: gathers sample text, and applies GPTQ to one block after another."""

import functools
import itertools
import os
import warnings
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from boostr import ops
from boostr.data import encoding
from boostr.data.columns import Columns
from boostr.data.records import PlainText
from boostr.data.rows import Ids, Pair, Preference, Row
from boostr.data.sources import check_data, placed_rows
from boostr.data.template import ChatTemplate
from boostr.data.text import unless_blank
from boostr.errors import DataError
from boostr.models import Decoder, Step
from boostr.models.decoder import run_block
from boostr.models.overrides import may_pack
from boostr.progress import tracked
from boostr.quant import gptq, surgery
from boostr.quant.weights import QuantizedWeight, matrices

Calibration = bool | str | os.PathLike[str] | Iterable[Any]

WINDOW = 512  # tokens
_MIN_WINDOWS, _MAX_WINDOWS = 16, 64
_MAX_READ = 1 << 19  # tokens, from which the windows are taken evenly
_FEW_TOKENS = 2048


def documents_of(
    model: Decoder,
    calibration: Calibration | None,
    progress: bool | None,
    tokens: int | None = None,
) -> list[list[int]] | None:
    """Return the token ids to calibrate on, in documents of at most `WINDOW` tokens."""
    if calibration is None or calibration is False:
        return None
    window = min(WINDOW, model.config.context_length or WINDOW)
    windows = _windows(model, tokens)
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
        if (count := count + len(ids)) >= _MAX_READ:
            break
    if not count:
        raise DataError(f"{name} holds no text")
    if count < _FEW_TOKENS:
        warnings.warn(f"{name} has only {count} tokens; give several thousand", stacklevel=4)
    kept = -(-len(documents) * min(count, windows * WINDOW) // count)
    return [documents[number * len(documents) // kept] for number in range(kept)]


def working_memory(model: Decoder, tokens: int | None) -> int:
    """Estimate the bytes of the blocks' inputs, four copies of a Hessian, and a block's drifts."""
    inputs = 2 * _windows(model, tokens) * WINDOW * model.config.hidden_size * model.dtype.itemsize
    drifts = max(sum(p.numel() for p in b.parameters() if p.dim() == 2) for b in model.layers)
    return inputs + 4 * (4 * _widest(model) ** 2 + drifts)


def _windows(model: Decoder, tokens: int | None) -> int:
    """By default, take a token for each input feature. Four times as many gain only about 6%."""
    if tokens is not None:
        return -(-tokens // WINDOW)
    return min(max(_widest(model) // WINDOW, _MIN_WINDOWS), _MAX_WINDOWS)


def _widest(model: Decoder) -> int:
    return max(parameter.shape[-1] for parameter in model.layers.parameters())


def _encoded(model: Decoder, data: Any, name: str) -> Iterator[list[int]]:
    """Tokenise rows of any form that `finetune` takes, including their unlabelled tokens."""
    columns = Columns(strict=False)
    for place, raw in placed_rows(data, columns, name):
        try:
            ids = list(itertools.islice(_ids_of(model, columns.read(raw)), _MAX_READ))
            if outside := [token for token in ids if not 0 <= token < model.num_embeddings]:
                raise ValueError(f"the token id {outside[0]} is outside the model's vocabulary")
        except ValueError as error:
            raise DataError(f"{place}: {error}") from None
        yield ids


def _ids_of(model: Decoder, row: Row | None) -> Iterable[int]:
    if row is None:
        return []
    if isinstance(row, Preference):
        row = row.chosen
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
    """Sample text from the model at temperature 1, with a fixed seed, ignoring end tokens.

    A quarter of the rows start with the BOS token, and the rest with a random one for variety.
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


@dataclass
class _Row:
    """The inputs of the next block, for one packed row of documents."""

    exact: Tensor  # [1, S, hidden], from the float blocks
    quantized: Tensor  # the same, from the quantised blocks
    step: Step


class _Call(NamedTuple):
    args: tuple[Tensor, ...]  # a projection's input and, for experts, each token's choices
    out: Tensor


def calibrate(
    model: Decoder,
    weights: Mapping[Tensor, QuantizedWeight],
    documents: list[list[int]],
    progress: bool | None,
) -> None:
    """Fill the quantised `weights`, by GPTQ where it applies, and swap them into the blocks."""
    packed = _packed(documents) if may_pack(model) else ([document] for document in documents)
    rows = [_first_block_inputs(model, row) for row in packed]
    left = dict(weights)
    for block in tracked(list(model.layers), "calibrating blocks", progress):
        _calibrate_block(block, rows, left)
        round_to_nearest(block, left)
        surgery.swap_in(block, weights)
        for row in rows:
            row.quantized = run_block(block, row.quantized, row.step, None)
    if (head := getattr(model.lm_head, "weight", None)) in left:
        inputs = gptq.Statistics(head.shape[1], head.device)
        for row in rows:
            inputs.add(model.norm(row.quantized))
        _solve(inputs, {head: left.pop(head)})
    round_to_nearest(model, left)


def round_to_nearest(module: nn.Module, left: dict[Tensor, QuantizedWeight]) -> None:
    """Fill those of the weights in `left` that belong to this module, and remove them from it."""
    for name, floats in module.named_parameters():
        if floats in left:
            with naming(name):
                for part, values in zip(left.pop(floats).matrices(), matrices(floats), strict=True):
                    for rows in part.bands():
                        part.round_rows(rows, values[rows])


@contextmanager
def naming(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot quantise {name}: {error}") from None


def _calibrate_block(
    block: nn.Module, rows: list[_Row], left: dict[Tensor, QuantizedWeight]
) -> None:
    """Fill the weights that the block multiplies by, and remove them from `left`."""
    seen: dict[tuple[Tensor, ...], gptq.Statistics] = {}
    routed: dict[Tensor, list[tuple[Tensor, ...]]] = {}
    for row in rows:
        row.exact, exact = _run_block(block, row.exact, row.step, left)
        calls = _run_block(block, row.quantized, row.step, left)[1]
        sharing: dict[Tensor, list[Tensor]] = {}  # the weights that multiply each input
        for floats, call in calls.items():
            if floats.dim() == 3:  # a Hessian for every expert would take far more memory
                routed.setdefault(floats, []).append(call.args)
            elif floats in exact:
                sharing.setdefault(call.args[0], []).append(floats)
        for x, own in sharing.items():
            if (group := tuple(own)) not in seen:
                seen[group] = gptq.Statistics(x.shape[-1], x.device)
            shortfalls = {floats: exact[floats].out - calls[floats].out for floats in group}
            seen[group].add(x, exact[group[0]].args[0], shortfalls)
    while seen:
        group, inputs = seen.popitem()
        _solve(inputs, {floats: left.pop(floats) for floats in group if floats in left})
    for floats, arguments in routed.items():
        x, chosen = map(torch.cat, zip(*arguments, strict=True))
        for expert, part in enumerate(left.pop(floats).matrices()):
            inputs = gptq.Statistics(x.shape[-1], x.device)
            is_own = chosen == expert  # x has a row for each token, or for each choice
            inputs.add(x[is_own.any(1) if x.dim() == 2 else is_own])
            _solve(inputs, {floats[expert]: part})


def _solve(inputs: gptq.Statistics, weights: Mapping[Tensor, QuantizedWeight]) -> None:
    solver = functools.cache(functools.partial(gptq.Solver, inputs))
    for floats, weight in weights.items():
        solver(weight.scheme.span(weight.shape)).fill(weight, floats, inputs.drifts.get(floats))


def _run_block(
    block: nn.Module, x: Tensor, step: Step, watched: Container[Tensor]
) -> tuple[Tensor, dict[Tensor, _Call]]:
    """Return the block's output, and each projection's arguments and output, by its weight."""
    calls = {}

    def record(layer: surgery.FloatLayer, inputs: tuple[Tensor, ...], out: Tensor) -> None:
        calls[layer.weight] = _Call(inputs, out)

    with ExitStack() as hooks:
        for layer in surgery.float_layers(block).values():
            if not isinstance(layer, nn.Embedding) and layer.weight in watched:
                hooks.enter_context(layer.register_forward_hook(record))
        return run_block(block, x, step, None), calls


def _packed(documents: list[list[int]]) -> Iterator[list[list[int]]]:
    row: list[list[int]] = []
    for document in documents:
        if row and sum(map(len, row)) + len(document) > WINDOW:
            yield row
            row = []
        row.append(document)
    yield row


class _Reached(Exception):
    """Stops a forward pass at the first block, and carries that block's arguments."""


class _Stop(nn.Module):
    def forward(self, x: Tensor, step: Step) -> None:
        raise _Reached(x, step)


def _first_block_inputs(model: Decoder, documents: list[list[int]]) -> _Row:
    pairs = [pair for document in documents for pair in enumerate(document)]
    positions, ids = torch.tensor(pairs, device=model.device).T[:, None]
    first = model.layers[0]
    try:
        model.layers[0] = _Stop()
        model(ids, position_ids=positions)
    except _Reached as reached:
        return _Row(reached.args[0], *reached.args)
    finally:
        model.layers[0] = first
    raise ValueError("calibration needs a model that calls its layers in turn")
