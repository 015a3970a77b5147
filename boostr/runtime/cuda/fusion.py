"""Rewrites a recorded step so that it takes fewer launches: five for a Llama block, not eighteen.

A fused call reads its inputs earlier or later than the calls that it stands for. So none of those
inputs, and nothing that passed between the calls, may be written in place anywhere in the step.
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
from boostr.ops.cuda.fused import attend_step, project_row, ssd_step_from_logarithm
from boostr.ops.fp8 import fp8_linear
from boostr.ops.integer import int_linear
from boostr.ops.linear import linear
from boostr.ops.norm import gated_rms_norm, rms_norm
from boostr.ops.rope import apply_rope
from boostr.ops.ssd import ssd_step
from boostr.runtime.cuda.tape import Call, key

aten = torch.ops.aten
_WEIGHTS: dict[Any, Any] = {
    linear: weights.of_floats,
    fp8_linear: weights.of_fp8,
    int_linear: weights.of_integers,
}


def fused(calls: Sequence[Call], outputs: Sequence[Tensor]) -> list[Call]:
    for rule in _projection, _norm_before, _swiglu_after, _residual_after, _mixer, _sibling:
        step = _Step(calls, outputs)
        for call in calls:
            rule(step, call)
        calls = step.needed()
    return list(calls)


class _Step:
    def __init__(self, calls: Sequence[Call], outputs: Sequence[Tensor]) -> None:
        self._now: dict[Call, Call | None] = {call: call for call in calls}
        self._outputs = set(map(key, outputs))
        self._written = {written for call in calls for written in call.writes}
        self.makers = {made: call for call in calls for made in call.makes}
        self.readers: dict[int, list[Call]] = defaultdict(list)
        for call in calls:
            for read in call.reads:
                self.readers[read].append(call)

    def now(self, call: Call) -> Call | None:
        return self._now[call]

    def steady(self, *values: object) -> bool:
        return self._written.isdisjoint(map(key, tensors_in(values)))

    def maker(self, tensor: Tensor, *targets: object, sole: bool = False) -> Call | None:
        """The call whose whole result this is, value for value. If `sole`, it has no other use."""
        call = self.makers.get(key(tensor))
        if call is None or call.target not in targets or len(call.results) != 1:
            return None
        if sole and (len(self.readers[key(tensor)]) > 1 or key(tensor) in self._outputs):
            return None
        [result] = call.results
        alike = (tensor.dtype, tensor.numel()) == (result.dtype, result.numel())
        dense = tensor.is_contiguous() and result.is_contiguous()
        steady = self._written.isdisjoint(call.reads + call.makes)
        return call if alike and dense and steady else None

    def put(self, old: Call, new: Call, *absorbed: Call) -> None:
        """If a kernel takes the new call."""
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
    places = {(key(t), t.storage_offset(), t.shape, t.stride(), t.dtype) for t in tensors}
    return len(places) == 1


def _same_input(one: Call, other: Call) -> bool:
    """Of two `project_row`s, whose weights can also share a launch."""
    if one.kwargs.keys() != other.kwargs.keys() or {"paired", "residual"} & one.kwargs.keys():
        return False
    pairs = [(one.args[0], other.args[0]), *((v, other.kwargs[n]) for n, v in one.kwargs.items())]
    same = all(_same(a, b) if isinstance(a, Tensor) else a == b for a, b in pairs)
    return same and one_row.kind(one.args[1][0]) == one_row.kind(other.args[1][0])


def _projection(step: _Step, call: Call) -> None:
    if call.target not in _WEIGHTS:
        return
    x, *parts = call.args
    # The weight is then views of the model's own tensors, which are there from the start.
    held = all(t.is_contiguous() and key(t) not in step.makers for t in tensors_in(parts))
    if held and x.numel() == x.shape[-1] and step.steady(call.inputs):
        weight = _WEIGHTS[call.target](*parts, **call.kwargs)
        step.put(call, Call(project_row, (x, [weight]), {"dtype": x.dtype}, call.results))


def _norm_before(step: _Step, call: Call) -> None:
    norm = call.target is project_row and step.maker(call.args[0], rms_norm, gated_rms_norm)
    if not norm or norm.kwargs.get("groups", 1) != 1 or norm.kwargs.get("offset"):
        return
    x, *gate, gain, eps = norm.args
    if x.shape != call.args[0].shape or x.dtype != call.args[0].dtype:
        return
    options = call.kwargs | {"gain": gain, "eps": eps} | ({"gate": gate[0]} if gate else {})
    if (cast := step.maker(x, aten._to_copy.default)) and cast.args[0].shape == x.shape:
        x = cast.args[0] if cast.args[0].is_floating_point() else x
    step.put(call, replace(call, args=(x, call.args[1]), kwargs=options))


def _swiglu_after(step: _Step, call: Call) -> None:
    if call.target is not swiglu:
        return
    gate, up = (step.maker(tensor, project_row, sole=True) for tensor in call.args)
    if gate and up and _same_input(gate, up) and gate.results[0].shape == call.results[0].shape:
        args = gate.args[0], gate.args[1] + up.args[1]
        step.put(call, Call(project_row, args, gate.kwargs | {"paired": True}, call.results))


def _residual_after(step: _Step, call: Call) -> None:
    if call.target is not aten.add.Tensor or call.kwargs or len(call.inputs) != 2:
        return
    for term, residual in call.args[::-1], call.args:
        made = step.maker(term, project_row, sole=True)
        fits = made and term.shape == residual.shape == made.results[0].shape
        if made and fits and residual.is_floating_point():
            options = made.kwargs | {"residual": residual}
            return step.put(call, Call(project_row, made.args, options, call.results))


def _sibling(step: _Step, call: Call) -> None:
    """Projections of one input join the first of them."""
    if call.target is not project_row:
        return
    for earlier in step.readers[key(call.args[0])]:
        first = step.now(earlier)
        if earlier is call:
            return
        joins = first and first.target is project_row and _same_input(first, call)
        if first and joins and len(first.args[1]) < one_row.MOST_WEIGHTS:
            args, results = (
                (first.args[0], first.args[1] + call.args[1]),
                first.results + call.results,
            )
            return step.put(earlier, replace(first, args=args, results=results), call)


def _mixer(step: _Step, call: Call) -> None:
    if call.target is attention:
        _attention(step, call)
    elif call.target is ssd_step:
        _logarithm(step, call)


def _attention(step: _Step, call: Call) -> None:
    (q, k, v), spans, writes = call.args, call.kwargs["spans"], []
    for cache in k, v:
        write, *later = step.readers[key(cache)]
        if later != [call] or write.target is not write_cache or not _same(write.args[0], cache):
            return
        writes.append(write)
    (_, new_k, slots), (_, new_v, other_slots) = (write.args for write in writes)
    fits = q.shape[2] == new_k.shape[2] == 1 and q.dtype == new_k.dtype == new_v.dtype
    if not fits or spans is None or call.kwargs["dropout"] or not _same(slots, other_slots):
        return
    if not step.steady(new_k, new_v, slots):
        return
    rope, turns = None, [step.maker(tensor, apply_rope) for tensor in (q, new_k)]
    if turns[0] and turns[1]:
        (plain_q, *ours), (plain_k, *theirs) = turns[0].inputs, turns[1].inputs
        alike = len(ours) == len(theirs) == 3 and all(map(_same, ours, theirs))
        if alike and (plain_q.shape, plain_k.shape) == (q.shape, new_k.shape):
            q, new_k, rope = plain_q, plain_k, tuple(ours)
    args = q, new_k, new_v, k, v, slots, spans, call.kwargs["scale"], rope
    step.put(call, Call(attend_step, args, {}, call.results, {key(k), key(v)}), *writes)


def _logarithm(step: _Step, call: Call) -> None:
    x, dt, a, *others = call.args
    negation = step.maker(a, aten.neg.default)
    power = negation and step.maker(negation.args[0], aten.exp.default)
    if power is None or a.dtype != torch.float32:
        return
    cast = step.maker(power.args[0], aten._to_copy.default)
    if (a_log := (cast or power).args[0]).shape == a.shape and a_log.is_floating_point():
        args = x, dt, a_log, *others, call.kwargs
        step.put(call, replace(call, target=ssd_step_from_logarithm, args=args, kwargs={}))
