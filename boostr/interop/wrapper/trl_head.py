"""A faster form, for the CPU, of the `forward` that TRL's trainers put on a model.

With `fused_lm_head=True`, that returns each label's log-probability instead of the logits. Without
Triton, TRL's own runs the head on every position, in dozens of passes over its logits. This one
runs it only where there is a label. It also leaves out the pads, and reads once a prompt that
several rows share. B rows, S columns, N labelled positions.
"""

import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any, cast

import torch
from torch import Tensor

from boostr.interop.wrapper.observers import has_hooks
from boostr.labels import IGNORED_LABEL
from boostr.lora.token_rows import TokenRowsHead
from boostr.models import Decoder
from boostr.models.layers.linear import Head
from boostr.models.overrides import may_pack, runs_as
from boostr.ops.arguments import wide_dtype
from boostr.ops.context import recomputed
from boostr.quant.layers import QuantizedHead

# What TRL's function reads from its enclosing scope. A version that reads more is left alone.
_SETTINGS = {
    *("backbone_attr", "cast_lm_head_to_fp32", "final_logit_softcapping", "logit_scale"),
    *("original_forward", "outputs", "temperature", "text_config"),
}
_ARGUMENTS = {
    *("input_ids", "attention_mask", "position_ids", "use_cache"),
    *("fused_lm_head", "labels", "num_items_in_batch"),
}
# Each maps the logits and their log-softmax [N, vocabulary], and the labels [N], to a score [N].
_SCORES: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "log_probs": lambda _, logs, labels: logs.gather(1, labels[:, None])[:, 0],
    "entropy": lambda _, logs, labels: -(logs.exp() * logs).sum(1),  # autocast would round a dot
    "mean_logits": lambda logits, _, labels: logits.detach().mean(1),
    "is_top1": lambda logits, _, labels: logits.argmax(1) == labels,
}


def accelerated(patch: Any) -> Any:
    """Return a method to use instead of TRL's `patch`. It calls that for whatever it cannot do."""
    function: Any = getattr(patch, "__func__", None)
    if not inspect.isfunction(function) or set(function.__code__.co_freevars) != _SETTINGS:
        return patch
    settings = inspect.getclosurevars(function).nonlocals
    names, temperature = {"log_probs", *settings["outputs"]}, settings["temperature"]
    if settings["cast_lm_head_to_fp32"] or names - _SCORES.keys():
        return patch

    @functools.wraps(function)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = {name: value for name, value in kwargs.items() if value is not None}
        is_scoring = given.get("fused_lm_head") and {"input_ids", "labels"} <= given.keys()
        if args or not is_scoring or given.keys() - _ARGUMENTS or not _is_plain(self):
            return function(self, *args, **kwargs)
        from trl.trainer.utils import FusedCausalLMOutput

        labels, items = given["labels"][:, 1:], given.get("num_items_in_batch")
        labelled = labels != IGNORED_LABEL
        inputs: Any = map(given.get, ("input_ids", "attention_mask", "position_ids"))
        hidden = _hidden(self, labelled, *inputs)
        scores = _scores(self._decoder, hidden, labels[labelled], temperature, names)
        fields = {
            name: values.new_zeros(labels.shape).masked_scatter(labelled, values)
            for name, values in scores.items()
        }
        loss = -fields["log_probs"].sum() / (max(len(hidden), 1) if items is None else items)
        return FusedCausalLMOutput(loss=loss, label_mask=labelled, **fields)

    return MethodType(forward, patch.__self__)


def _is_plain(wrapper: Any) -> bool:
    head = wrapper._decoder.lm_head
    return (
        wrapper._decoder.device.type == "cpu"
        and any(runs_as(head, kind.forward) for kind in (Head, QuantizedHead, TokenRowsHead))
        and not getattr(wrapper.config, "output_router_logits", False)
        and not torch.compiler.is_compiling()
    )


def _hidden(
    wrapper: Any, labelled: Tensor, ids: Tensor, mask: Tensor | None, positions: Tensor | None
) -> Tensor:
    """Return the last hidden states [N, hidden] at the positions `labelled` [B, S - 1]."""
    real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask != 0
    is_plain = positions is None and ids.dim() == 2 and real.shape == ids.shape
    can_pack = is_plain and labelled.any() and real[:, :-1][labelled].all()
    if not can_pack or has_hooks(wrapper) or not may_pack(wrapper._decoder):
        out = wrapper.base_model(ids, mask, positions, use_cache=False).last_hidden_state
        return cast(Tensor, out[:, :-1][labelled])
    # TRL shuffles the rows. Sorted, those with the same prompt are neighbours in the packed row.
    rows = [row[keep].tolist() for row, keep in zip(ids, real, strict=True)]
    order = torch.tensor(sorted(range(len(rows)), key=rows.__getitem__), device=ids.device)
    kept = real[order]
    packed, positions = ids[order][kept][None], (kept.cumsum(1) - 1)[kept][None]
    places = (kept.flatten().cumsum(0) - 1).view_as(kept)[order.argsort()]  # [B, S], in that row
    out = wrapper.base_model(packed, None, positions, share_prefixes=True).last_hidden_state
    return cast(Tensor, out[0, places[:, :-1][labelled]])


def _scores(
    decoder: Decoder, hidden: Tensor, labels: Tensor, temperature: float, names: set[str]
) -> dict[str, Tensor]:
    """Return the named scores [N]. Only the last chunk's logits are kept for the backward pass."""

    def score(rows: Tensor, targets: Tensor) -> list[Tensor]:
        logits = decoder.compute_logits(rows)
        logits = logits.to(wide_dtype(logits))
        logits = logits if temperature == 1 else logits / temperature
        logs = logits.log_softmax(1)
        return [_SCORES[name](logits, logs, targets) for name in names]

    size = decoder.head_chunk_size
    *earlier, last = reversed([*zip(hidden.split(size), labels.split(size), strict=True)])
    run: Any = functools.partial(recomputed, score) if torch.is_grad_enabled() else score
    chunks = [*(run(*chunk) for chunk in earlier), score(*last)]
    return {name: torch.cat(parts[::-1]) for name, *parts in zip(names, *chunks, strict=True)}
