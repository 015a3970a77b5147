"""Attention layers that share one cache of keys and values, as Gemma 4's do.

Shapes: B batch, S new tokens, D head width.
"""

from collections.abc import Sequence
from typing import Any, cast

from torch import Tensor, nn

from boostr.models.layers.attention import Attention, attend, plan_head_norm, split_heads
from boostr.models.layers.keys import Visible
from boostr.models.layers.linear import Linear
from boostr.models.layers.rope import Rope
from boostr.models.parallel import CannotSplit, Cut, Plan
from boostr.models.step import Step


class LendingAttention(Attention):
    """`Attention` with a norm on each head of the values, whose keys later layers may borrow.

    Args:
        v_norm: As wide as one head.
        lends: The name under which a `BorrowingAttention` finds this layer's keys and values.
        keys_are_values: There is no `v_proj`, and both come from `k_proj`, through their norms.
    """

    def __init__(
        self,
        *args: Any,
        v_norm: nn.Module,
        lends: str | None = None,
        keys_are_values: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(*args, **options)
        self.v_norm, self.lends, self.keys_are_values = v_norm, lends, keys_are_values
        if keys_are_values:
            del self.v_proj

    def _plan_projections(self, plan: Plan, heads: Cut, q: Cut, kv: Cut) -> None:
        plan.outputs(q, "q_proj")
        plan.outputs(kv, "k_proj", *([] if self.keys_are_values else ["v_proj"]))
        if self.lends is not None:
            plan.together_with(*_sharers(plan, self.lends))

    def _project(self, x: Tensor) -> Sequence[Tensor]:
        q, k = self.q_proj(x), self.k_proj(x)
        v = k if self.keys_are_values else self.v_proj(x)
        return q, k, self.v_norm(v.unflatten(-1, (-1, self.head_dim)))

    def _mix(self, q: Tensor, keys: Visible, step: Step, **options: Any) -> Tensor:
        if self.lends is not None:
            step._handover.values[self.lends] = keys
        return super()._mix(q, keys, step, **options)


class BorrowingAttention(nn.Module):
    """Attends with its own queries to what an earlier `LendingAttention` saw. It has no cache.

    `borrows` is that layer's `lends`. The other arguments are those of `Attention`.
    """

    def __init__(
        self,
        dim: int,
        heads: int,
        head_dim: int,
        rope: Rope,
        *,
        borrows: str,
        q_norm: nn.Module | None = None,
        scale: float | None = None,
        bias: bool = False,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.head_dim, self.borrows, self.scale, self.dropout = head_dim, borrows, scale, dropout
        self.q_proj = Linear(dim, heads * head_dim, bias)
        self.o_proj = Linear(heads * head_dim, dim, bias)
        self.q_norm, self.rope = q_norm, rope

    def split_plan(self, plan: Plan) -> None:
        """Take the heads whose keys the lender holds on this rank."""
        sharers = _sharers(plan, self.borrows)
        lenders = [layer for layer in sharers if isinstance(layer, LendingAttention)]
        heads = self.q_proj.out_features // self.head_dim
        if {(lender.heads, lender.head_dim) for lender in lenders} != {(heads, self.head_dim)}:
            raise CannotSplit
        plan.heads, _ = plan.divide_groups(heads, lenders[0].kv_heads, self.head_dim)
        plan.outputs(q := plan.heads * self.head_dim, "q_proj")
        plan.inputs(q, "o_proj")
        plan_head_norm(plan, q, self, "q_norm")
        plan.together_with(*sharers)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        q = self.rope.rotate(split_heads(self.q_proj(x), self.head_dim, self.q_norm), step)
        if self.borrows not in step._handover.values:
            raise ValueError(
                f"a layer borrows the keys of {self.borrows}, but no earlier layer lends them; "
                "keep the block that does, and keep it before those that borrow"
            )
        keys: Visible = step._handover.values[self.borrows]
        if keys.spans is not None:  # only the last of the lender's tokens may have come this far
            keys = keys._replace(spans=keys.spans[:, -x.shape[1] :])
        heads = attend(q, keys, step, scale=self.scale, dropout=self.dropout * self.training)
        return cast(Tensor, self.o_proj(heads.flatten(2)))


def _sharers(plan: Plan, name: str) -> list[nn.Module]:
    """Return the model's layers that lend or borrow the keys of that name."""
    layers = plan.model.modules()
    return [layer for layer in layers if name in map(vars(layer).get, ("lends", "borrows"))]
