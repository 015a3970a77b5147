"""Feed-forward layers.

Each maps `dim` channels to `inner` and back. `names` are the projections' names in the checkpoint.
With `experts=n`, every projection holds n weights, and `forward` also takes the indices of the
experts chosen for each token.
"""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

from boostr import ops
from boostr.models.layers.linear import Linear, StackedLinear
from boostr.models.parallel import Cut, Plan
from boostr.ops.clamped import clamped_swiglu


class _FeedForward(nn.Module):
    def __init__(
        self, names: tuple[str, ...], shapes: list[tuple[int, int]], bias: bool, experts: int | None
    ) -> None:
        super().__init__()
        self._names = names
        for name, shape in zip(names, shapes, strict=True):
            layer = StackedLinear(experts, *shape, bias) if experts else Linear(*shape, bias)
            self.add_module(name, layer)

    def _projections(self) -> list[Callable[..., Tensor]]:
        return [getattr(self, name) for name in self._names]

    def split_plan(self, plan: Plan) -> None:
        """Cut the inner width, also of experts: then every rank has the same load."""
        *ups, down = self._names
        inner = plan.divide(getattr(self, down).weight.shape[-1])
        plan.outputs(self._up_rows(inner), *ups)
        plan.inputs(inner, down)

    def _up_rows(self, inner: Cut) -> Cut:
        return inner


class GatedMLP(_FeedForward):
    """Computes down(activation(gate(x), up(x))). The default activation makes it SwiGLU."""

    def __init__(
        self,
        dim: int,
        inner: int,
        *,
        bias: bool = False,
        activation: Callable[[Tensor, Tensor], Tensor] = ops.swiglu,
        names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
        experts: int | None = None,
    ) -> None:
        super().__init__(names, [(dim, inner), (dim, inner), (inner, dim)], bias, experts)
        self.activation = activation

    def forward(self, x: Tensor, *chosen: Tensor) -> Tensor:
        gate, up, down = self._projections()
        return down(self.activation(gate(x, *chosen), up(x, *chosen)), *chosen)


class FusedGatedMLP(_FeedForward):
    """A `GatedMLP` whose first weight holds the gate's rows and then the up projection's."""

    def __init__(
        self,
        dim: int,
        inner: int,
        *,
        activation: Callable[[Tensor, Tensor], Tensor] = ops.swiglu,
        names: tuple[str, str] = ("gate_up_proj", "down_proj"),
        experts: int | None = None,
    ) -> None:
        super().__init__(names, [(dim, 2 * inner), (inner, dim)], False, experts)
        self.activation = activation

    def _up_rows(self, inner: Cut) -> Cut:
        return inner + inner

    def forward(self, x: Tensor, *chosen: Tensor) -> Tensor:
        gate_up, down = self._projections()
        return down(self.activation(*gate_up(x, *chosen).chunk(2, -1)), *chosen)


class ClampedGatedMLP(_FeedForward):
    """An MLP with biases around `clamped_swiglu`. Its gate and up rows alternate."""

    def __init__(
        self, dim: int, inner: int, *, alpha: float, limit: float, experts: int | None = None
    ) -> None:
        shapes = [(dim, 2 * inner), (inner, dim)]
        super().__init__(("gate_up_proj", "down_proj"), shapes, True, experts)
        self.alpha, self.limit = alpha, limit

    def _up_rows(self, inner: Cut) -> Cut:
        return inner * 2

    def forward(self, x: Tensor, *chosen: Tensor) -> Tensor:
        gate_up, down = self._projections()
        return down(
            clamped_swiglu(gate_up(x, *chosen), alpha=self.alpha, limit=self.limit), *chosen
        )


class SquaredReluMLP(_FeedForward):
    """Computes down(relu(up(x)) ** 2)."""

    def __init__(
        self, dim: int, inner: int, *, bias: bool = False, experts: int | None = None
    ) -> None:
        super().__init__(("up_proj", "down_proj"), [(dim, inner), (inner, dim)], bias, experts)

    def forward(self, x: Tensor, *chosen: Tensor) -> Tensor:
        up, down = self._projections()
        positive = up(x, *chosen).relu()
        return down(positive * positive, *chosen)


class GeluMLP(_FeedForward):
    """Computes down(gelu(up(x))), with biases and the tanh approximation."""

    def __init__(self, dim: int, inner: int, *, names: tuple[str, str]) -> None:
        super().__init__(names, [(dim, inner), (inner, dim)], True, None)

    def forward(self, x: Tensor) -> Tensor:
        up, down = self._projections()
        return down(F.gelu(up(x), approximate="tanh"))
