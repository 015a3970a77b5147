"""Where attention keeps its keys and values, and which of them each query sees.

B batch, S new tokens, G key heads, T cache slots, D head width. A window W lets a query see W keys,
its own among them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from boostr import ops
from boostr.models.journal import MOST_TOKENS, Entry, Rewind
from boostr.models.state import State
from boostr.models.step import Step
from boostr.ops.int8_cache import write_int8_cache


class Turns(NamedTuple):
    """The tokens of a tentative pass, which attend one at a time. A ring takes each in its turn."""

    new: tuple[Tensor, ...] = ()  # the keys and the values [B, G, S, D], and their slots [B, S]
    saved: tuple[Tensor, ...] = ()  # what the ring held where they go, and those slots


class Visible(NamedTuple):
    """What the queries of a pass attend to."""

    stored: tuple[Tensor, ...]  # the keys and the values, then their scales if they are int8
    spans: Tensor | None
    turns: Turns | None = None  # if any, attend through `in_turns`


@dataclass(eq=False)
class AttentionState(State):
    keys: Tensor  # [B, G, T, D], after RoPE; a row's tokens lie at the front
    values: Tensor  # [B, G, T, D]
    window: int | None = None  # if any, T is at most that, and token t lies in slot t % window

    def resized(self, batch: int, max_length: int) -> Self:
        front = batch, self.keys.shape[1], min(max_length, self.window or max_length)
        return self.map(lambda t: t.new_empty(*front, *t.shape[3:], device="meta"))

    def used(self, length: int) -> Self:
        return self.map(lambda tensor: tensor[:, :, :length])

    def can_trim(self, held: int) -> bool:
        return self.window is None or held <= self.window  # until the ring buffer wraps

    def trim(self, row: int, held: int, length: int) -> None:
        for tensor in self.tensors():
            tensor[row, :, length:held] = 0

    def _windows(self) -> set[int]:
        return set() if self.window is None else {self.window}

    def _by_slot(self) -> list[Tensor]:
        return [tensor if tensor.dim() == 4 else tensor[..., None] for tensor in self.tensors()]

    def _in_int8(self) -> State:
        if type(self) is not AttentionState:
            raise ValueError(f'kv_dtype="int8" does not support {type(self).__name__}')
        k, v = (torch.empty_like(t, dtype=torch.int8) for t in (self.keys, self.values))
        k_scales, v_scales = (t.new_empty(t.shape[:3], dtype=torch.float32) for t in (k, v))
        return Int8AttentionState(k, v, self.window, key_scales=k_scales, value_scales=v_scales)

    def _write(self, k: Tensor, v: Tensor, slots: Tensor) -> tuple[Tensor, ...]:
        return ops.write_cache(self.keys, k, slots), ops.write_cache(self.values, v, slots)


@dataclass(eq=False, kw_only=True)
class Int8AttentionState(AttentionState):
    """Its keys and values are int8 codes, as `ops/int8_cache.py` defines them."""

    key_scales: Tensor  # [B, G, T]
    value_scales: Tensor  # [B, G, T]

    def _write(self, k: Tensor, v: Tensor, slots: Tensor) -> tuple[Tensor, ...]:
        k, k_scales = write_int8_cache(self.keys, self.key_scales, k.detach(), slots)
        v, v_scales = write_int8_cache(self.values, self.value_scales, v.detach(), slots)
        return k, v, k_scales, v_scales


def visible(
    k: Tensor, v: Tensor, step: Step, state: AttentionState | None, window: int | None
) -> Visible:
    """Store the new keys and values [B, G, S, D], and return what the queries attend to."""
    if state is None:
        k, v = step._repeated(k, 2), step._repeated(v, 2)
        if step.slots is not None:  # move the real tokens together, leaving out the pads
            k, v = AttentionState(torch.zeros_like(k), torch.zeros_like(v))._write(k, v, step.slots)
        if window is None or k.shape[2] <= window:
            return Visible((k, v), step.spans)
        return Visible((k, v), step.once(("spans", window), lambda: _narrowed(step, window)))
    if window != state.window:
        raise ops.InvalidArgument(
            "cache", f"one for a window of {window}", f"one for {state.window}"
        )
    assert step.slots is not None
    if step._journal is not None:
        return _tentative(k, v, step, state)
    if window is None or (step._longest is not None and step._longest <= window):
        return Visible(state._write(k, v, step.slots), step.spans)
    if k.shape[2] == 1:  # attention does not care in what order the keys lie
        slots, spans = step._rings[window]
        return Visible(state._write(k, v, slots), spans)
    # In the ring, later tokens would overwrite keys that earlier ones still see. So the old and
    # the new keys are laid out in order in a temporary, wider row.
    old, new, kept, spans = step.once(("ring", window), lambda: _unrolled(step, window))
    wide = state.map(lambda t: t.new_zeros(*t.shape[:2], window + k.shape[2], *t.shape[3:]))
    for target, ring in zip(wide._by_slot(), state._by_slot(), strict=True):
        ops.write_cache(target, ring, old)
    state._write(k, v, kept)
    return Visible(wide._write(k, v, new), spans)


def in_turns(q: Tensor, keys: Visible) -> Iterator[tuple[Tensor, Visible]]:
    """Yield each token's queries [B, heads, 1, D], and the cache as its decode step would see it.

    The order of the keys in a ring decides how their sum is rounded.
    """
    assert keys.spans is not None and keys.turns is not None
    (new, saved), state = keys.turns, _state_of(keys.stored)
    if saved:  # a layer that shares these keys may have taken its turns already
        _put_back(state, saved[:-1], saved[-1])
    for token in (slice(s, s + 1) for s in range(q.shape[2])):
        if new:
            state._write(new[0][:, :, token], new[1][:, :, token], new[2][:, token])
        yield q[:, :, token], Visible(keys.stored, keys.spans[:, token])


def _tentative(k: Tensor, v: Tensor, step: Step, state: AttentionState) -> Visible:
    """As `visible`. For a ring that has wrapped, note the new keys and the ones they replace."""
    assert step._journal is not None and step.slots is not None
    if state.window is None or state.window not in step._saved_slots:
        # The CUDA kernel that can be replayed takes one query a row.
        turns = None if k.is_cpu else Turns()
        return Visible(state._write(k, v, step.slots), step.spans, turns)
    table, (slots, spans) = step._saved_slots[state.window], step._rings[state.window]
    rings = state._by_slot()
    specs = [((*t.shape[:2], MOST_TOKENS, t.shape[3]), t.dtype) for t in (*rings, k, v)]
    *saved, new_k, new_v = copies = step._journal.copies_for(state.keys, specs)
    for copy, ring in zip(saved, rings, strict=True):
        ops.write_cache(copy, ring, table[:, MOST_TOKENS:])
    new_k[:, :, : k.shape[2]].copy_(k)
    new_v[:, :, : v.shape[2]].copy_(v)
    step._journal.note(Entry(_rewind_ring, state.tensors(), copies, ()))
    turns = Turns((k, v, slots), (*saved, table[:, :MOST_TOKENS]))
    return Visible(tuple(state.tensors()), spans, turns)


def _rewind_ring(rewind: Rewind, tensors: Sequence[Tensor], constants: object) -> None:
    *stored, k, v = tensors
    state, saved = _state_of(stored[: len(stored) // 2]), stored[len(stored) // 2 :]
    saved_slots, kept_slots = rewind.rings[state.keys.shape[2]]
    _put_back(state, saved, saved_slots)
    state._write(k, v, kept_slots)


def _put_back(state: AttentionState, saved: Sequence[Tensor], slots: Tensor) -> None:
    for ring, values in zip(state._by_slot(), saved, strict=True):
        ops.write_cache(ring, values, slots)


def _state_of(stored: Sequence[Tensor]) -> AttentionState:
    k, v, *scales = stored
    if not scales:
        return AttentionState(k, v)
    return Int8AttentionState(k, v, key_scales=scales[0], value_scales=scales[1])


def _narrowed(step: Step, window: int) -> Tensor:
    """Return the step's spans, each cut to its last `window` keys."""
    if step.spans is None:
        starts, ends = torch.zeros_like(step.positions), step.positions + 1
    else:
        starts, ends = step.spans.unbind(-1)
    return torch.stack([starts.maximum(ends - window), ends], -1)


def _unrolled(step: Step, window: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the wider row's slots for the ring's tokens and for the new tokens, the ring's slots
    for the new tokens that stay in it, and the new tokens' spans in the wider row.
    """
    assert step.slots is not None
    slots, real = step.slots, step.slots >= 0
    after = slots.amax(1, keepdim=True) + 1  # both 0 for a row of pads, which needs no keys
    before = after - real.sum(1, keepdim=True)
    first, ring = (before - window).clamp(min=0), torch.arange(window, device=slots.device)
    return (
        torch.where(ring < before, (ring - first) % window, -1),
        torch.where(real, slots - first, -1),
        torch.where(real & (slots >= after - window), slots % window, -1),
        (_narrowed(step, window) - first[..., None]).clamp(min=0),
    )
