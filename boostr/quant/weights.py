"""Quantised weights [N, K], and stacks [E, N, K] of them for experts.

Codes and scales are stored as their raw bits in integer buffers, which `.to(dtype)` does not cast.
"""

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from boostr import ops
from boostr.ops import experts, fp8, heads, integer, qlora
from boostr.ops.columns import permute_columns
from boostr.ops.formats import FORMATS, SYMMETRIC
from boostr.quant import search
from boostr.quant.schemes import FP8, Scheme, inverse_of
from boostr.runtime.memory import allocate

if TYPE_CHECKING:
    from boostr.quant.parts import Cut

_BAND = 1 << 18  # values in a band of rows, which is converted at once and fits in cache
_GPU_BAND = 1 << 23  # on a GPU, kernel launches cost more than cache misses
_BITS_DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class QuantizedWeight(nn.Module):
    """Takes the place of a layer's `weight`. It is on the meta device until `give_memory`.

    Rows are read and written in their on-disk form: FP8 values or packed words, and the scales.

    A weight may hold its columns in an `order`, which keeps the columns of each group together.
    Held column k is then the model's column order[k]. The methods that write rows, and `stored`,
    use the held order. Those that compute or return floats use the model's.

    A rank's part of a weight may hold more columns than its `shape` has: see `parts.py`. It is
    filled through `without_margins`.
    """

    _unwatched = ("shape", "scheme", "_layout", "cut")  # they never change
    cut: "Cut | None" = None  # if it is a part of a weight
    _margins = 0, 0  # columns before and after its own, whose inputs are zeros
    codes: Tensor
    order: Tensor | None  # int32 [K], or [E, K] for a stack
    like: Tensor  # a single float that tracks the model's dtype through `.to()`

    def __init__(
        self,
        shape: tuple[int, ...],
        scheme: Scheme,
        scale_dtype: torch.dtype,
        codes: Tensor,
        scale_shape: tuple[int, ...],
    ) -> None:
        super().__init__()
        self.shape, self.scheme, self._scale_dtype = torch.Size(shape), scheme, scale_dtype
        matrix = tuple(shape[-2:])  # what the integer ops need to know about each matrix
        self._layout: dict[str, Any] = {"shape": matrix, "group_size": scheme.block(matrix)[1]}
        # With the dtype in the name, `load_state_dict` cannot mistake bf16 scales for fp16.
        self._scales_name = f"{str(scale_dtype).removeprefix('torch.')}_scales"
        if scheme.format not in ("fp8", *SYMMETRIC):  # several of these have the same shapes
            self._layout["format"] = scheme.format
            self._scales_name = f"{scheme.format}_{self._layout['group_size']}_{self._scales_name}"
        scales = codes.new_empty(scale_shape, dtype=_BITS_DTYPES[scale_dtype.itemsize])
        self.register_buffer("codes", codes)
        self.register_buffer(self._scales_name, scales)
        self.register_buffer("order", None)
        self.register_buffer("like", torch.empty(1, device="meta"), persistent=False)
        self.register_load_state_dict_post_hook(QuantizedWeight._follow_codes)  # type: ignore[no-untyped-call]

    @property
    def scales(self) -> Tensor:
        return self.scale_bits.view(self._scale_dtype)

    @property
    def scale_bits(self) -> Tensor:
        bits: Tensor = getattr(self, self._scales_name)
        return bits

    @property
    def held_shape(self) -> tuple[int, int]:
        """The shape of each matrix, with its margins."""
        return self.shape[-2], self.shape[-1] + sum(self._margins)

    @property
    def dtype(self) -> torch.dtype:
        """The float dtype that the weight dequantises to."""
        return self.like.dtype

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers() if buffer is not self.like)

    def extra_repr(self) -> str:
        return f"{self.scheme.format}, {list(self.shape)}, granularity={self.scheme.granularity}"

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Refuse the codes of another format before copying them, even with `strict=False`."""
        given = sorted(key.removeprefix(prefix) for key in state if key.startswith(prefix))
        if "codes" in given and given != (own := sorted(self.state_dict())):
            errors = rest[-1]
            errors.append(f"{prefix[:-1]} is quantised differently: it holds {own}, not {given}")
        else:
            super()._load_from_state_dict(state, prefix, *rest)

    def _follow_codes(self, incompatible_keys: object) -> None:
        """`load_state_dict(assign=True)` may move the codes to another device, but not `like`."""
        self.like = torch.empty_like(self.like, device=self.device)

    def add_order(self) -> None:
        """Add an `order`, to be filled like the codes."""
        self.order = self.codes.new_empty(*self.shape[:-2], self.shape[-1], dtype=torch.int32)

    def add_margins(self, before: int, after: int) -> None:
        """Leave the first and last columns out of its shape, though it still holds them."""
        self.shape = torch.Size((*self.shape[:-1], self.held_shape[1] - before - after))
        self._margins = before, after

    def without_margins(self) -> Self:
        """Return a view whose shape has all the columns that it holds."""
        view = copy.copy(self)
        view.add_margins(0, 0)
        return view

    def pieces(self) -> list["QuantizedWeight"]:
        """Return the parts that each have one format. Only a JoinedWeight has several."""
        return [self]

    def matrices(self) -> list["QuantizedWeight"]:
        """Return views of the matrices [N, K] that it consists of: one, or one for each expert."""
        return [self]

    def bands(self) -> list[slice]:
        return integer.bands(self.shape, _GPU_BAND if self.codes.is_cuda else _BAND)

    @torch.no_grad()
    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """Return the weight as a float tensor, by default in the model's dtype."""
        dtype = dtype or self.dtype
        [values] = allocate([(self.shape, dtype)], self.device)
        for weight, target in zip(self.matrices(), matrices(values), strict=True):
            for rows in weight.bands():
                target[rows] = weight.float_rows(rows, dtype)
        return values

    def float_rows(self, rows: slice, dtype: torch.dtype) -> Tensor:
        return self.look_up(torch.arange(rows.start, rows.stop, device=self.device), dtype)

    def float_parts(self, dtype: torch.dtype, *, transposed: bool) -> Iterator[Tensor]:
        """Yield the dequantised values in order, a band or a transposed matrix at a time."""
        for weight in self.matrices():
            if transposed:
                yield weight.dequantize(dtype).t()
            else:
                yield from (weight.float_rows(rows, dtype) for rows in weight.bands())

    def round_rows(self, rows: slice, values: Tensor) -> None:
        """Quantise floats into a band of rows. Raises ValueError if a scale would not be finite."""
        if self.scheme.format not in ("fp8", *SYMMETRIC):
            return self.set_rows(rows, *search.rounded(values, self.scheme))
        groups = self.scheme.grouped(values.float())
        scales = self.scheme.scales_for(groups)
        codes = self.scheme.nearest_(groups * inverse_of(scales))
        self.set_rows(rows, codes.flatten(1)[:, : self.shape[1]], scales[..., 0])

    def set_rows(self, rows: slice, codes: Tensor, scales: Tensor, *subscales: Tensor) -> None:
        """Fill a band of rows from unpacked codes, their scales, and a K-quant's integers."""
        if not scales.to(self._scale_dtype).isfinite().all():
            raise ValueError("it holds NaN, an infinity, or a value too large for the scales")
        self.write_codes(rows, self.scheme.stored(codes, *subscales))
        self.write_scales(rows, scales)

    def write_codes(self, rows: slice, stored: Tensor) -> None:
        raise NotImplementedError

    def write_scales(self, rows: slice, scales: Tensor) -> None:
        """`rows` index the grid of scales, which may have fewer rows than the weight."""
        raise NotImplementedError

    def stored(self) -> tuple[Tensor, Tensor]:
        """Return the codes and scales in their on-disk form."""
        raise NotImplementedError

    def project(self, x: Tensor, bias: Tensor | None, *, precise: bool) -> Tensor:
        return self._project(self._in_held_order(x), bias, precise=precise)

    def project_heads(self, x: Tensor, *, rows: heads.Rows, transposed: bool = False) -> Tensor:
        """Compute `ops.heads.head_linear` with this weight."""
        if transposed:
            return self._in_model_order(self._project_heads(x, rows=rows, transposed=True))
        return self._project_heads(self._in_held_order(x), rows=rows)

    def look_up(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        return self._in_model_order(self._look_up(ids, dtype))

    def _in_held_order(self, x: Tensor, chosen: Tensor | None = None) -> Tensor:
        x = F.pad(x, self._margins) if any(self._margins) else x
        return x if self.order is None else permute_columns(x, self.order, chosen)

    def _in_model_order(self, x: Tensor) -> Tensor:
        x = x if self.order is None else permute_columns(x, self.order, inverse=True)
        return x.narrow(-1, self._margins[0], self.shape[-1]) if any(self._margins) else x

    def _project(self, x: Tensor, bias: Tensor | None, *, precise: bool) -> Tensor:
        raise NotImplementedError

    def _project_heads(self, x: Tensor, **part: Any) -> Tensor:
        raise NotImplementedError

    def _look_up(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        raise NotImplementedError


class Fp8Weight(QuantizedWeight):
    def __init__(self, shape: tuple[int, ...], scheme: Scheme) -> None:
        codes = torch.empty(shape, dtype=torch.uint8, device="meta")
        super().__init__(shape, scheme, torch.float32, codes, scheme.grid(shape))

    def write_codes(self, rows: slice, stored: Tensor) -> None:
        self.codes[rows] = stored.view(torch.uint8)

    def write_scales(self, rows: slice, scales: Tensor) -> None:
        self.scales[rows] = scales

    def stored(self) -> tuple[Tensor, Tensor]:
        return self.codes.view(FP8), self.scales

    def _project(self, x: Tensor, bias: Tensor | None, *, precise: bool) -> Tensor:
        return ops.fp8_linear(x, *self.stored(), bias, granularity=self.scheme.granularity)

    def _project_heads(self, x: Tensor, **part: Any) -> Tensor:
        return heads.fp8_head_linear(x, *self.stored(), granularity=self.scheme.granularity, **part)

    def _look_up(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        granularity = self.scheme.granularity
        return fp8.fp8_embedding(ids, *self.stored(), granularity=granularity, dtype=dtype)


class IntWeight(QuantizedWeight):
    """A weight in a format of `ops/formats.py`, in the tiled layout of `ops/integer.py`.

    Its rows are written and read as that format's words and floats.
    """

    def __init__(self, shape: tuple[int, ...], scheme: Scheme, scale_dtype: torch.dtype) -> None:
        held, tiles = FORMATS[scheme.format], -(-shape[0] // integer.TILE)
        tiled = tiles, -(-shape[1] // held.size), held.words, integer.TILE
        codes = torch.empty(tiled, dtype=torch.int32, device="meta")
        floats = scheme.grid(shape)[1] * held.floats
        super().__init__(shape, scheme, scale_dtype, codes, (tiles, floats, integer.TILE))

    def write_codes(self, rows: slice, stored: Tensor) -> None:
        self.codes.flatten(1, 2)[integer.covering(rows)] = integer.tiled(
            stored, self.codes.shape[2]
        )

    def write_scales(self, rows: slice, scales: Tensor) -> None:
        bits = scales.to(self._scale_dtype).view(_BITS_DTYPES[self._scale_dtype.itemsize])
        self.get_buffer(self._scales_name)[integer.covering(rows)] = integer.tiled(bits)

    def stored(self, rows: slice | None = None) -> tuple[Tensor, Tensor]:
        rows = rows or slice(0, self.shape[0])
        count, words = rows.stop - rows.start, None
        if self.scheme.format in SYMMETRIC:  # on disk, their rows are not padded to whole blocks
            words = -(-self.held_shape[1] * self.scheme.bits // 32)
        codes, scales = (t[integer.covering(rows)] for t in (self.codes, self.scales))
        return integer.untiled(codes)[:count, :words], integer.untiled(scales)[:count]

    def _project(self, x: Tensor, bias: Tensor | None, *, precise: bool) -> Tensor:
        return integer.int_linear(x, self.codes, self.scales, bias, precise=precise, **self._layout)

    def project_trained(self, x: Tensor, bias: Tensor | None, *adapter: Any, **how: Any) -> Tensor:
        """Compute `qlora_linear` with this weight. `adapter` is its down, up and scale."""
        down, up, scale = adapter or (None, None, 0.0)
        x, down = self._in_held_order(x), None if down is None else self._in_held_order(down)
        options = self._layout | how
        return qlora.qlora_linear(x, self.codes, self.scales, bias, down, up, scale, **options)

    def cross_entropy(self, x: Tensor, labels: Tensor, bias: Tensor | None, **how: Any) -> Tensor:
        """Compute `qlora_cross_entropy` with this weight."""
        x, options = self._in_held_order(x), self._layout | how
        return qlora.qlora_cross_entropy(x, self.codes, self.scales, labels, bias, **options)

    def _project_heads(self, x: Tensor, **part: Any) -> Tensor:
        return heads.int_head_linear(x, self.codes, self.scales, **self._layout, **part)

    def _look_up(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        return integer.int_embedding(ids, self.codes, self.scales, dtype=dtype, **self._layout)


class StackedWeight(QuantizedWeight):
    """The weights of several experts, stacked along a first dimension of each buffer."""

    def __init__(self, count: int, one: QuantizedWeight) -> None:
        codes, scales = one.codes.new_empty(count, *one.codes.shape), (count, *one.scales.shape)
        super().__init__((count, *one.shape), one.scheme, one._scale_dtype, codes, scales)

    def matrices(self) -> list[QuantizedWeight]:
        parts = [new_weight(self.held_shape, self.scheme, self._scale_dtype) for _ in self.codes]
        for expert, part in enumerate(parts):
            part.add_margins(*self._margins)
            for name, buffer in self.named_buffers():
                setattr(part, name, buffer if name == "like" else buffer[expert])
        return parts

    def stored(self) -> tuple[Tensor, Tensor]:
        codes, scales = zip(*(part.stored() for part in self.matrices()), strict=True)
        return torch.stack(codes), torch.stack(scales)

    def project_chosen(self, x: Tensor, chosen: Tensor, bias: Tensor | None, **how: Any) -> Tensor:
        x = self._in_held_order(x, chosen)
        if self.scheme.format == "fp8":
            held = self.codes.view(FP8), self.scales
            return experts.fp8_expert_linear(
                x, chosen, *held, granularity=self.scheme.granularity, bias=bias
            )
        return experts.int_expert_linear(
            x, chosen, self.codes, self.scales, bias=bias, **self._layout, **how
        )


def matrices(floats: Tensor) -> Sequence[Tensor]:
    """Split a float weight in the way that `QuantizedWeight.matrices` does."""
    return floats.unbind() if floats.dim() == 3 else [floats]


def new_weight(
    shape: tuple[int, ...], scheme: Scheme, scale_dtype: torch.dtype | None = None
) -> QuantizedWeight:
    if len(shape) == 3:
        return StackedWeight(shape[0], new_weight(shape[1:], scheme, scale_dtype))
    if scheme.format == "fp8":
        return Fp8Weight(shape, scheme)
    return IntWeight(shape, scheme, scale_dtype or scheme.scale_dtype)


def give_memory(
    weights: Iterable[QuantizedWeight], dtype: torch.dtype, device: torch.device
) -> None:
    """Allocate the weights' buffers together, so that they share huge pages."""
    places = [(weight, *named) for weight in weights for named in weight.named_buffers()]
    specs = [(shell.shape, dtype if name == "like" else shell.dtype) for _, name, shell in places]
    for (weight, name, _), tensor in zip(places, allocate(specs, device), strict=True):
        setattr(weight, name, tensor)
