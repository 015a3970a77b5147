"""Several adapters on one base, of which each row of a batch uses one or none.

B rows, K input width, N output width, R the sum of the adapters' ranks.
"""

import copy
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from boostr.lora.layers import FORWARDED, Adapted, Base, move_to_huge_pages
from boostr.models import Cache, Decoder
from boostr.models.cache_pool import CachePool
from boostr.models.layers.heads import HeadProduct, head_product_of, plus_low_rank
from boostr.models.overrides import runs_as
from boostr.ops import InvalidArgument
from boostr.ops.low_rank import add_low_rank
from boostr.quant.layers import QuantizedLayer
from boostr.runtime.foreign import foreign_modules

MOST_ROWS = 1 << 14


class Choices:
    """Each row's adapter, as a number from 1, or 0 for none.

    A recorded step reads `numbers`, so that tensor is changed in place and never replaced.
    """

    _unwatched = ("held",)

    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.numbers = torch.zeros(MOST_ROWS, dtype=torch.int32, device=device)
        self.held: tuple[int, ...] = ()  # the values for the latest pass, one for each of its rows

    def set(self, numbers: tuple[int, ...]) -> None:
        if numbers != self.held:
            self.held = ()
            self.numbers[: len(numbers)] = torch.tensor(numbers, dtype=torch.int32, device="cpu")
            self.held = numbers


class RowAdaptedLinear(nn.Module):
    """A projection with its adapters' factors side by side: down [R, K] and up [R, N].

    Args:
        adapters: This layer in each adapter, or None for one that leaves it out.
        may_be_flat: Whether an input [tokens, K] is known to hold all the tokens, row after row.
    """

    down: Tensor
    up: Tensor
    spans: Tensor  # [1 + adapters, 2]: the ranks of each choice
    masks: Tensor  # [1 + adapters, R]: 1 within the span, and 0 elsewhere
    varies_by_row = True

    def __init__(
        self, base: Base, adapters: Sequence[Adapted | None], choices: Choices, may_be_flat: bool
    ) -> None:
        super().__init__()
        self.base_layer, self.choices, self.may_be_flat = base, choices, may_be_flat
        present = [layer for layer in adapters if layer is not None]
        down = torch.cat([layer.lora_A.detach() for layer in present])
        up = torch.cat([layer.lora_B.detach().t() * layer.scale for layer in present])
        ends = itertools.accumulate([0, 0, *(layer.rank if layer else 0 for layer in adapters)])
        spans = torch.tensor([*itertools.pairwise(ends)], dtype=torch.int32, device=down.device)
        # Memory bounds a decode step, and beside a small base, fp32 factors are many bytes.
        is_exact = base.weight.dtype.itemsize > 2 and not isinstance(base, QuantizedLayer)
        dtype = down.dtype if is_exact else torch.bfloat16
        ranks = torch.arange(len(down), device=down.device)
        floats = {"down": down, "up": up, "masks": (spans[:, :1] <= ranks) & (ranks < spans[:, 1:])}
        for name, tensor in {"spans": spans, **{k: t.to(dtype) for k, t in floats.items()}}.items():
            self.register_buffer(name, tensor.contiguous(), persistent=False)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.base_layer, name) if name in FORWARDED else super().__getattr__(name)

    def forward(self, x: Tensor) -> Tensor:
        rows = len(self.choices.held)
        if not (len(x) == rows if x.dim() > 2 else self.may_be_flat):
            expected = f"shape [{rows}, tokens, width], to give each row its own adapter"
            raise InvalidArgument("x", expected, list(x.shape))
        choices = self.choices.numbers[:rows]
        return add_low_rank(self.base_layer(x), x, self.down, self.up.t(), 1.0, choices, self.spans)

    def head_product(self) -> HeadProduct | None:
        """Return latent attention's product, which computes every rank and masks the others'."""
        base, rows = head_product_of(self.base_layer), len(self.choices.held)
        if base is None or not runs_as(self, RowAdaptedLinear.forward):
            return None
        masks, up = F.embedding(self.choices.numbers[:rows], self.masks), self.up.t().contiguous()

        def product(x: Tensor, **part: Any) -> Tensor:
            by_token = masks[:, None].expand(-1, len(x) // rows, -1).contiguous()
            return plus_low_rank(base, self.down, up, by_token.view(len(x), 1, -1))(x, **part)

        return product


class RowAdapted(Decoder):
    """A model whose rows choose their adapters. It is for inference, on one thread at a time."""

    _unwatched = (*Decoder._unwatched, "_selected")  # type: ignore[assignment]
    adapter_names: tuple[str, ...]
    _choices: Choices
    _selected: list[int | tuple[int, ...]]  # one item, since assigning would count as an edit

    def select(self, names: Sequence[str | None] | str | None) -> None:
        """Choose the adapter of each row for the passes that follow, or one for all rows.

        None is the base alone. A row of a cache must keep its adapter for as long as it keeps its
        tokens. Raises ValueError for an unknown name.
        """
        if names is None or isinstance(names, str):
            self._selected[0] = self._number(names)
        else:
            self._selected[0] = tuple(map(self._number, names))

    def _number(self, name: str | None) -> int:
        if name is not None and name not in self.adapter_names:
            known = ", ".join(self.adapter_names)
            raise ValueError(f"there is no adapter named {name!r}; the names are {known}")
        return 0 if name is None else 1 + self.adapter_names.index(name)

    def _check_tokens(
        self, tokens: Tensor, mask: Tensor | None, positions: Tensor | None, cache: Cache | None
    ) -> None:
        """Every pass starts here, even a replayed one, so this is where the choice takes effect."""
        super()._check_tokens(tokens, mask, positions, cache)
        rows, selected = len(tokens), self._selected[0]
        numbers = (selected,) * rows if isinstance(selected, int) else selected
        if rows > MOST_ROWS:
            raise InvalidArgument("input_ids", f"at most {MOST_ROWS:,} rows", rows)
        if len(numbers) != rows:
            raise InvalidArgument("input_ids", f"the {len(numbers)} rows that `select` named", rows)
        self._choices.set(numbers)


def row_adapted(model: Decoder, adapters: Mapping[str, Mapping[str, Adapted]]) -> RowAdapted:
    """Return a model that shares this one's weights, given each adapter's layers by their paths."""
    served, choices = cast(RowAdapted, sharing_weights(model)), Choices(model.device)
    users = tuple(f"{path}." for path in foreign_modules(model, "replayable") if path)
    for path in dict.fromkeys(itertools.chain(*adapters.values())):
        base, own = model.get_submodule(path), [layers.get(path) for layers in adapters.values()]
        assert isinstance(base, Base)
        served.set_submodule(path, RowAdaptedLinear(base, own, choices, not path.startswith(users)))
    layers = (layer for layer in served.modules() if isinstance(layer, RowAdaptedLinear))
    move_to_huge_pages([tensor for layer in layers for tensor in (layer.down, layer.up)])
    kind: type = type(model)
    served.__class__ = _subclass(kind)
    served.adapter_names, served._choices, served._selected = tuple(adapters), choices, [0]
    return served


def sharing_weights(model: Decoder) -> Decoder:
    """Return a copy in which layers can be swapped without changing the model.

    Raises ValueError if a module has a method of its own, which would still call the old layers.
    """
    copies: dict[nn.Module, nn.Module] = {}  # a repeated block stays one block

    def copied(module: Any) -> Any:
        if module is None or isinstance(module, Base) or not module._modules:
            return module
        if module not in copies:
            if "forward" in vars(module):
                raise ValueError(
                    f"adapters cannot vary by row inside a {type(module).__name__} that is "
                    "compiled or has had its forward replaced"
                )
            copies[module] = copy.copy(module)
            children = {name: copied(child) for name, child in module._modules.items()}
            vars(copies[module])["_modules"] = children
        return copies[module]

    other: Decoder = copied(model)
    other.metadata, other.cache_pool = copy.copy(model.metadata), CachePool()
    return other


@functools.cache
def _subclass(kind: type[Decoder]) -> type[RowAdapted]:
    return RowAdapted if kind is Decoder else type(kind.__name__, (RowAdapted, kind), {})
