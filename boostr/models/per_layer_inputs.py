"""Per-layer embeddings, as in Gemma 4's small models: a token has a short vector for each block.

Shapes: B batch, S tokens, L blocks, P the width of those vectors.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from boostr import ops
from boostr.models.cache import Cache
from boostr.models.config import Config
from boostr.models.decoder import Decoder
from boostr.models.inputs import checked_ids
from boostr.models.layers import Block, Linear, RMSNorm
from boostr.models.layers.embedding import Embedding
from boostr.models.step import Step
from boostr.ops.arguments import InvalidArgument

_INPUTS = "per-layer inputs"


class PerLayerDecoder(Decoder):
    """Before the first block, it prepares what each block's `PerLayerInput` reads.

    That is a token's row of a second table, of `rows` rows, plus a projection of its embedding.
    """

    def __init__(
        self,
        config: Config,
        blocks: Iterable[Block],
        norm: nn.Module,
        *,
        rows: int,
        width: int,
        eps: float,
        **options: Any,
    ) -> None:
        super().__init__(config, blocks, norm, **options)
        total, pad = len(self.layers) * width, config._padding_idx
        self._rows, self._width = rows, width  # a wrapper would hide the table's size
        self.embed_tokens_per_layer = Embedding(rows, total, pad, gain=width**0.5)
        self.per_layer_model_projection = Linear(config.hidden_size, total, bias=False)
        self.per_layer_projection_norm = RMSNorm(width, eps)

    def set_vocab_size(self, size: int) -> None:
        """New tokens get rows of zeros in the second table, which must hold floats."""
        super().set_vocab_size(size)
        table = self.embed_tokens_per_layer
        if (more := size - table.num_embeddings) > 0:
            rows = nn.functional.pad(table.weight.detach(), (0, 0, 0, more))
            table.weight, table.num_embeddings = (
                nn.Parameter(rows, table.weight.requires_grad),
                size,
            )
        self._rows = table.num_embeddings
        grown: dict[str, Any] = {"vocab_size_per_layer_input": table.num_embeddings}
        self.config = dataclasses.replace(self.config, **grown)

    def _embed(self, tokens: Tensor, step: Step) -> Tensor:
        x, shape = super()._embed(tokens, step), (*tokens.shape, -1, self._width)
        projected = self.per_layer_model_projection(x) * x.shape[-1] ** -0.5
        looked_up = self.embed_tokens_per_layer(tokens).view(shape)
        inputs = (self.per_layer_projection_norm(projected.view(shape)) + looked_up) * 0.5**0.5
        step._handover.values[_INPUTS] = inputs.unbind(2)  # [B, S, P] for each block
        return x

    def _check_tokens(
        self, tokens: Tensor, mask: Tensor | None, positions: Tensor | None, cache: Cache | None
    ) -> None:
        if tokens.is_floating_point():
            expected = "input_ids instead, by which this model looks up its per-layer embeddings"
            raise InvalidArgument("inputs_embeds", expected, "embeddings")
        rows = getattr(self.embed_tokens_per_layer, "num_embeddings", self._rows)
        if rows < self.num_embeddings:
            checked_ids(tokens, rows)


class PerLayerInput(nn.Module):
    """Multiplies the tokens' vectors for block `layer` by gelu(gate), where gate is [B, S, P]."""

    def __init__(self, layer: int) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, gate: Tensor, step: Step) -> Tensor:
        # Only the last tokens of the pass may have come this far.
        return ops.geglu(gate, step._handover.values[_INPUTS][self.layer][:, -gate.shape[1] :])
