"""A decoder that adds a learned embedding of each token's position, as GPT-2 does."""

from collections.abc import Iterable
from typing import Any, cast

import torch
from torch import Tensor, nn

from boostr.models.cache import Cache
from boostr.models.config import Config
from boostr.models.decoder import Decoder
from boostr.models.layers import Block
from boostr.models.layers.embedding import Embedding
from boostr.models.step import Step
from boostr.ops.arguments import InvalidArgument, check_range, has_values
from boostr.ops.compiling import checked_indices


class LearnedPositionsDecoder(Decoder):
    """It has a table `wpe` of `positions` rows, so no sequence can be longer than that."""

    def __init__(
        self,
        config: Config,
        blocks: Iterable[Block],
        norm: nn.Module,
        *,
        positions: int,
        dropout: float = 0.0,
        **options: Any,
    ) -> None:
        super().__init__(config, blocks, norm, **options)
        self.positions, self.dropout = positions, dropout
        self.wpe = Embedding(positions, config.hidden_size)

    def _embed(self, tokens: Tensor, step: Step) -> Tensor:
        positions = step.positions
        if torch.compiler.is_compiling():  # where `_check_tokens` cannot read them
            positions = checked_indices("position_ids", positions, 0, self.positions - 1)
        x = cast(Tensor, super()._embed(tokens, step) + self.wpe(positions))
        return nn.functional.dropout(x, self.dropout) if self.training and self.dropout else x

    def _check_tokens(
        self, tokens: Tensor, mask: Tensor | None, positions: Tensor | None, cache: Cache | None
    ) -> None:
        if positions is not None:
            return check_range("position_ids", positions, 0, self.positions - 1, wait=True)
        held = [0] * len(tokens) if cache is None else cache._lengths
        if mask is not None and has_values(mask):
            longest = max(map(sum, zip(held, mask.sum(1).tolist(), strict=True)))
        else:
            longest = max(held) + tokens.shape[1]
        if longest > self.positions:
            expected = f"at most the {self.positions} tokens that the model has positions for"
            raise InvalidArgument("input_ids", expected, longest)
