"""Feed-forward layers.

With `experts`, each projection is a stack, and `forward` also takes each token's choice of them.
`names` are the projections' in the checkpoint.
"""

from collections.abc import Callable

from torch import Tensor, nn

from boostr import ops
from boostr.models.layers.linear import Linear, StackedLinear


class _FeedForward(nn.Module):
    def __init__(
        self, names: tuple[str, ...], shapes: list[tuple[int, int]], bias: bool, experts: int | None
    ) -> None:
        super().__init__()
        if bias and experts:
            raise ValueError("experts have no biases")
        self._names = names
        for name, shape in zip(names, shapes, strict=True):
            self.add_module(
                name, StackedLinear(experts, *shape) if experts else Linear(*shape, bias)
            )

    def _projections(self) -> list[Callable[..., Tensor]]:
        return [getattr(self, name) for name in self._names]


class GatedMLP(_FeedForward):
    """down(activation(gate(x), up(x)))."""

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
    """SwiGLU, with the gate's rows and then the up projection's in one weight."""

    def __init__(
        self,
        dim: int,
        inner: int,
        *,
        names: tuple[str, str] = ("gate_up_proj", "down_proj"),
        experts: int | None = None,
    ) -> None:
        super().__init__(names, [(dim, 2 * inner), (inner, dim)], False, experts)

    def forward(self, x: Tensor, *chosen: Tensor) -> Tensor:
        gate_up, down = self._projections()
        return down(ops.swiglu(*gate_up(x, *chosen).chunk(2, -1)), *chosen)


class SquaredReluMLP(_FeedForward):
    def __init__(
        self, dim: int, inner: int, *, bias: bool = False, experts: int | None = None
    ) -> None:
        super().__init__(("up_proj", "down_proj"), [(dim, inner), (inner, dim)], bias, experts)

    def forward(self, x: Tensor, *chosen: Tensor) -> Tensor:
        up, down = self._projections()
        positive = up(x, *chosen).relu()
        return down(positive * positive, *chosen)
