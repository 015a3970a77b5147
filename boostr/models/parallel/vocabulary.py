"""Runs an embedding or a head of which each rank holds some tokens' rows, float or quantised."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from boostr.labels import IGNORED_LABEL
from boostr.models.parallel.plan import Plan
from boostr.models.parallel.regions import SplitLayer
from boostr.models.parallel.subclasses import give_subclass
from boostr.ops import context
from boostr.ops.arguments import Dims, as_rows, check_range, has_values, wide_dtype
from boostr.ops.collectives import all_gather, all_reduce, fan_out
from boostr.ops.loss import Reduction, validate_loss

_CPU_LOGITS, _GPU_LOGITS = 1 << 23, 1 << 26  # how many of them the loss holds at a time
_LEAST_ROWS = 256  # in a chunk; each one rereads the weight, and adds to its gradient


class SplitTable(SplitLayer):
    """A layer whose weight is cut by vocabulary. Its attributes still describe the whole."""

    __slots__ = ("sizes", "tokens")

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        share = plan.shares["weight"]
        self.sizes, [self.tokens] = share.lengths, share.ranges

    def attach(self, layer: nn.Module) -> None:
        give_subclass(layer, self)
        for name in {"num_embeddings", "out_features"} & vars(layer).keys():
            setattr(layer, name, sum(self.sizes))

    def own_row(self, token: int | None) -> int | None:
        """Return where this rank holds a token's row, if it does."""
        return None if token is None or token not in self.tokens else token - self.tokens.start

    def _own_rows(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return the nearest of this rank's rows, and whether it is the token's."""
        shifted = ids - self.tokens.start
        rows = shifted.clamp(0, len(self.tokens) - 1)
        return rows, rows == shifted


class SplitEmbedding(SplitTable):
    __slots__ = ()

    def __call__(self, layer: nn.Module, forward: Callable[..., Tensor], ids: Tensor) -> Tensor:
        if context.recording.get() is None:  # the model checks the ids of a recorded step
            check_range("ids", ids, 0, sum(self.sizes) - 1)
        rows, is_own = self._own_rows(ids)
        return all_reduce(forward(rows).masked_fill(~is_own[..., None], 0), self.group)


class SplitHead(SplitTable):
    __slots__ = ()

    def __call__(
        self,
        layer: nn.Module,
        forward: Callable[..., Tensor],
        x: Tensor,
        *,
        labels: Tensor | None = None,
        **loss: Any,
    ) -> Tensor:
        if labels is None:
            return all_gather(forward(fan_out(x, self.group)), self.group, self.sizes)
        return self._loss(forward, x, labels, **loss)

    def _loss(
        self,
        head: Callable[[Tensor], Tensor],
        x: Tensor,
        labels: Tensor,
        *,
        narrow: Tensor | None = None,
        up: Tensor | None = None,
        cap: float | None = None,
        reduction: Reduction = "sum",
    ) -> Tensor:
        """As `ops.linear_cross_entropy`. The ranks exchange only two numbers for each label."""
        dims = Dims()
        dims["N"] = sum(self.sizes)
        validate_loss(dims, x, labels, narrow=narrow, up=up, cap=cap, reduction=reduction)
        targets = labels.flatten()
        rows = torch.arange(len(targets), device=labels.device)
        rows = rows[targets != IGNORED_LABEL] if has_values(labels) else rows
        inputs = [fan_out(as_rows(t)[rows], self.group) for t in (x, narrow) if t is not None]
        own_up = None if up is None else fan_out(up, self.group).split(self.sizes)[self.group.rank]

        def statistics(targets: Tensor, x: Tensor, narrow: Tensor | None = None) -> Tensor:
            """Return [rows, 2]: the log of the sum of exponentials, and the label's logit or 0."""
            logits = head(x)
            if narrow is not None and own_up is not None:
                logits = logits + F.linear(narrow, own_up)
            logits = logits.to(wide_dtype(logits))
            if cap is not None:
                logits = (logits / cap).tanh() * cap
            columns, is_own = self._own_rows(targets[:, None])
            picked = logits.gather(1, columns).masked_fill(~is_own, 0)
            return torch.cat([logits.logsumexp(1, keepdim=True), picked], 1)

        size = max((_CPU_LOGITS if x.is_cpu else _GPU_LOGITS) // max(self.sizes), _LEAST_ROWS)
        chunks = zip(*(t.split(size) for t in (targets[rows], *inputs)), strict=True)
        trains = torch.is_grad_enabled()
        own = [context.recomputed(statistics, *c) if trains else statistics(*c) for c in chunks]
        every = all_gather(torch.cat(own), self.group, [2] * self.group.size)
        losses = every[:, ::2].logsumexp(1) - every[:, 1::2].sum(1)
        losses = losses.masked_fill(targets[rows] == IGNORED_LABEL, 0)
        if reduction == "sum":
            return losses.sum()
        return losses.new_zeros(len(targets)).index_put((rows,), losses).view(labels.shape)
