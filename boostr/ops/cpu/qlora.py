"""The Python side of training through an integer weight. K input width, N output width."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from boostr.ops import qlora
from boostr.ops.cpu import forward, quantized
from boostr.ops.cpu.attaching import attach_op
from boostr.ops.cpu.launch import empty, launch
from boostr.ops.cpu.projections import linear_cross_entropy, trained
from boostr.ops.projection import Frozen

_FEW_ROWS = 16  # up to here, int_linear streams the weight and takes no adapter


def attach() -> None:
    for op, kernel in (qlora.qlora_linear, _linear), (qlora.qlora_cross_entropy, _cross_entropy):
        attach_op(op, None, kernel, also=quantized.tiles_fit, reads=quantized.reads_codes)


def _linear(x: Tensor, codes: Tensor, scales: Tensor, *others: Any, **options: Any) -> Any:
    return trained.lora_linear(x, _Codes(codes, scales, options).frozen(), *others)


def _cross_entropy(x: Tensor, codes: Tensor, scales: Tensor, *others: Any, **options: Any) -> Any:
    layout = {name: options.pop(name) for name in qlora.WEIGHT_OPTIONS}
    return linear_cross_entropy(x, _Codes(codes, scales, layout).frozen(), *others, **options)


@dataclass(eq=False)
class _Codes:
    codes: Tensor
    scales: Tensor
    options: dict[str, Any]

    def __post_init__(self) -> None:
        self._layout = quantized.native_layout(self.codes, self.scales, self.options)
        self._held = self.codes, quantized.native_scales(self.scales)

    def frozen(self) -> Frozen:
        return Frozen(self.options["shape"], self._project, self._transposed)

    def _project(
        self, x: Tensor, bias: Any, down: Any, up: Any, scale: float, out: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        out = empty((*x.shape[:-1], self.options["shape"][0]), x.dtype) if out is None else out
        fuses = math.prod(x.shape[:-1]) > _FEW_ROWS and quantized.has_whole_chunks(self.options)
        if down is None or not fuses:
            quantized.int_linear_into(out, x, self.codes, self.scales, bias, self.options)
            return out, trained.add_adapter(out, x, down, up, scale)
        adapter = forward.adapter_for(x, down, up)
        scalars = *self._layout, self.options["precise"], scale
        launch("int_lora_linear", (out, x, *self._held, bias, *adapter), scalars)
        return out, adapter[0]

    def _transposed(
        self, grad: Tensor, down: Any, up: Any, scale: float
    ) -> tuple[Tensor, Tensor | None]:
        shape = self.options["shape"]
        if not self.options["int8_gradient"] or forward.torch_is_faster(grad.dtype):
            bands = partial(quantized.int_bands, self.codes, self.scales, shape, self._layout)
            return trained.by_bands(bands, grad, down, up, scale)
        d_x = empty((*grad.shape[:-1], shape[1]), grad.dtype)
        adapter = (None,) * 3 if down is None else forward.adapter_for(grad, down, up)
        launch("int_backward", (d_x, grad, *self._held, *adapter), (*self._layout, scale))
        return d_x, adapter[0]
