"""Rewrites a recorded step to take fewer launches: five for a Llama block instead of eighteen.

A fused call reads its inputs earlier or later than the calls that it replaces. So those inputs, and
the tensors passed between the calls, must not be written in place anywhere in the step.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from boostr.ops.activation import swiglu
from boostr.ops.arguments import tensors_in
from boostr.ops.attention import attention, write_cache
from boostr.ops.cuda import one_row, weights
from boostr.ops.cuda.fused import attend_step, project_row, ssd_step_from_log
from boostr.ops.fp8 import fp8_linear
from boostr.ops.integer import int_linear
from boostr.ops.linear import linear
from boostr.ops.norm import gated_rms_norm, rms_norm
from boostr.ops.rope import apply_rope
from boostr.ops.ssd import ssd_step
from boostr.runtime.cuda.call import Call
from boostr.runtime.tape import storage_id

aten = torch.ops.aten
_WEIGHTS: dict[Any, Any] = {
    linear: weights.of_floats,
    fp8_linear: weights.of_fp8,
    int_linear: weights.of_integers,
}


def fused(calls: Sequence[Call], outputs: Sequence[Tensor]) -> list[Call]:
    for rule in _projection, _norm_before, _swiglu_after, _residual_after, _mixer, _merge_siblings:
        step = _Step(calls, outputs)
        for call in calls:
            rule(step, call)
        calls = step.needed()
    return list(calls)


class _Step:
    def __init__(self, calls: Sequence[Call], outputs: Sequence[Tensor]) -> None:
        self._now: dict[Call, Call | None] = {call: call for call in calls}
        self._outputs = set(map(storage_id, outputs))
        self._written = {written for call in calls for written in call.writes}
        self.producers = {made: call for call in calls for made in call.makes}
        self.readers: dict[int, list[Call]] = defaultdict(list)
        for call in calls:
            for read in call.reads:
                self.readers[read].append(call)

    def now(self, call: Call) -> Call | None:
        return self._now[call]

    def unmodified(self, *values: object) -> bool:
        return self._written.isdisjoint(map(storage_id, tensors_in(values)))

    def producer(self, tensor: Tensor, *targets: object, only_use: bool = False) -> Call | None:
        """Return the call to one of `targets` whose whole result is `tensor`, or None.

        With `only_use`, nothing else may read that result.
        """
        call = self.producers.get(storage_id(tensor))
        if call is None or call.target not in targets or len(call.results) != 1:
            return None
        if only_use and (
            len(self.readers[storage_id(tensor)]) > 1 or storage_id(tensor) in self._outputs
        ):
            return None
        [result] = call.results
        alike = (tensor.dtype, tensor.numel()) == (result.dtype, result.numel())
        dense = tensor.is_contiguous() and result.is_contiguous()
        unmodified = self._written.isdisjoint(call.reads + call.makes)
        return call if alike and dense and unmodified else None

    def substitute(self, old: Call, new: Call, *absorbed: Call) -> None:
        """Replace `old` by `new` and drop the `absorbed` calls, if a kernel takes `new`."""
        if new.target.choose(*new.target.bind(new.args, new.kwargs), "cuda", False):
            self._now |= {old: new} | dict.fromkeys(absorbed)

    def needed(self) -> list[Call]:
        wanted, kept = set(self._outputs), []
        for call in filter(None, reversed(self._now.values())):
            if call.writes or not wanted.isdisjoint(call.makes):
                wanted.update(call.reads)
                kept.append(call)
        return kept[::-1]


def _same(*tensors: Tensor) -> bool:
    places = {(storage_id(t), t.storage_offset(), t.shape, t.stride(), t.dtype) for t in tensors}
    return len(places) == 1


def _same_input(one: Call, other: Call, *, paired: bool = False) -> bool:
    """Return whether two `project_row` calls have the same input and can share a launch."""
    if one.kwargs.keys() != other.kwargs.keys() or {"paired", "residual"} & one.kwargs.keys():
        return False
    pairs = [(one.args[0], other.args[0]), *((v, other.kwargs[n]) for n, v in one.kwargs.items())]
    same = all(_same(a, b) if isinstance(a, Tensor) else a == b for a, b in pairs)
    return same and one_row.share_a_launch(one.args[1] + other.args[1], paired=paired)


def _projection(step: _Step, call: Call) -> None:
    if call.target not in _WEIGHTS:
        return
    x, *parts = call.args
    # Such a weight consists of views of the model's own tensors, which exist before the step.
    held = all(t.is_contiguous() and storage_id(t) not in step.producers for t in tensors_in(parts))
    if held and x.numel() == x.shape[-1] and step.unmodified(call.inputs):
        weight = _WEIGHTS[call.target](*parts, **call.kwargs)
        options = {"dtype": x.dtype, "settled": True}
        step.substitute(call, Call(project_row, (x, [weight]), options, call.results))


def _norm_before(step: _Step, call: Call) -> None:
    norm = call.target is project_row and step.producer(call.args[0], rms_norm, gated_rms_norm)
    if not norm or norm.kwargs.get("groups", 1) != 1:
        return
    x, *gate, gain, eps = norm.args
    if x.shape != call.args[0].shape or x.dtype != call.args[0].dtype:
        return
    options = call.kwargs | {"gain": gain, "eps": eps}
    options |= {"gate": gate[0]} if gate else {"offset": norm.kwargs["offset"]}
    if (cast := step.producer(x, aten._to_copy.default)) and cast.args[0].shape == x.shape:
        x = cast.args[0] if cast.args[0].is_floating_point() else x
    step.substitute(call, replace(call, args=(x, call.args[1]), kwargs=options))


def _swiglu_after(step: _Step, call: Call) -> None:
    if call.target is not swiglu:
        return
    gate, up = (step.producer(tensor, project_row, only_use=True) for tensor in call.args)
    joins = gate and up and _same_input(gate, up, paired=True)
    if gate and up and joins and gate.results[0].shape == call.results[0].shape:
        args = gate.args[0], gate.args[1] + up.args[1]
        step.substitute(call, Call(project_row, args, gate.kwargs | {"paired": True}, call.results))


def _residual_after(step: _Step, call: Call) -> None:
    if call.target is not aten.add.Tensor or call.kwargs or len(call.inputs) != 2:
        return
    for term, residual in call.args[::-1], call.args:
        made = step.producer(term, project_row, only_use=True)
        fits = made and term.shape == residual.shape == made.results[0].shape
        if made and fits and residual.is_floating_point():
            options = made.kwargs | {"residual": residual}
            return step.substitute(call, Call(project_row, made.args, options, call.results))


def _merge_siblings(step: _Step, call: Call) -> None:
    """Merge a projection into an earlier one of the same input."""
    if call.target is not project_row:
        return
    for earlier in step.readers[storage_id(call.args[0])]:
        first = step.now(earlier)
        if earlier is call:
            return
        if first and first.target is project_row and _same_input(first, call):
            args = first.args[0], first.args[1] + call.args[1]
            results = first.results + call.results
            return step.substitute(earlier, replace(first, args=args, results=results), call)


def _mixer(step: _Step, call: Call) -> None:
    if call.target is attention:
        _attention(step, call)
    elif call.target is ssd_step:
        _ssd_from_log(step, call)


def _attention(step: _Step, call: Call) -> None:
    (q, k, v), spans, writes = call.args, call.kwargs["spans"], []
    for cache in k, v:
        write, *later = step.readers[storage_id(cache)]
        if later != [call] or write.target is not write_cache or not _same(write.args[0], cache):
            return
        writes.append(write)
    (_, new_k, slots), (_, new_v, other_slots) = (write.args for write in writes)
    fits = q.shape[2] == new_k.shape[2] == 1 and q.dtype == new_k.dtype == new_v.dtype
    fits = fits and v.shape[3] == k.shape[3]
    if not fits or spans is None or call.kwargs["dropout"] or not _same(slots, other_slots):
        return
    if not step.unmodified(new_k, new_v, slots):
        return
    rope, rotations = None, [step.producer(tensor, apply_rope) for tensor in (q, new_k)]
    if rotations[0] and rotations[1]:
        (plain_q, *ours), (plain_k, *theirs) = rotations[0].inputs, rotations[1].inputs
        alike = len(ours) == len(theirs) == 3 and all(map(_same, ours, theirs))
        if alike and (plain_q.shape, plain_k.shape) == (q.shape, new_k.shape):
            q, new_k, rope = plain_q, plain_k, tuple(ours)
    args = q, new_k, new_v, k, v, slots, spans, call.kwargs["scale"], rope, call.kwargs["sinks"]
    step.substitute(
        call, Call(attend_step, args, {}, call.results, {storage_id(k), storage_id(v)}), *writes
    )


def _ssd_from_log(step: _Step, call: Call) -> None:
    x, dt, a, *others = call.args
    negation = step.producer(a, aten.neg.default)
    power = negation and step.producer(negation.args[0], aten.exp.default)
    if power is None or a.dtype != torch.float32:
        return
    cast = step.producer(power.args[0], aten._to_copy.default)
    if (a_log := (cast or power).args[0]).shape == a.shape and a_log.is_floating_point():
        args = x, dt, a_log, *others, call.kwargs
        step.substitute(call, replace(call, target=ssd_step_from_log, args=args, kwargs={}))
