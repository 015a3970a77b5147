"""Multi-token prediction (MTP): a head that some checkpoints carry, for drafting tokens.

From the model's last hidden state at position i and the embedding of token i + 1, the head computes
a hidden state from which the model's LM head predicts token i + 2.
"""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from boostr.models.config import Config
from boostr.models.decoder import Decoder
from boostr.models.layers import Linear
from boostr.models.step import Step

GGUF_NAMES = {
    **{name: f"nextn.{name}" for name in ("enorm", "hnorm", "eh_proj")},
    "norm": "nextn.shared_head_norm",
}


@dataclass(frozen=True)
class Mtp:
    """How a family builds its head, and where checkpoints store it.

    Args:
        changes: To the config's fields, so that the family builds just the head's blocks.
        names: A folder's name for each module of `MtpHead`. "{n}" is the model's number of layers.
        gguf: The names inside the file's extra block, where the family's own table does not apply.
        fits: Whether the checkpoint's head is of this kind, given the config.
    """

    changes: Mapping[str, Any]
    names: Mapping[str, str]
    gguf: Mapping[str, str] = field(default_factory=lambda: GGUF_NAMES)
    fits: Callable[[Any], bool] = lambda config: True

    def stored_names(self, config: Config) -> dict[str, str]:
        """Return the start of the stored names, by the start of the `state_dict`'s keys."""
        count = config.num_hidden_layers
        return {f"{own}.": f"{name.format(n=count)}." for own, name in self.names.items()}


MTP: dict[str, Mtp] = {}  # by model_type; each family that has a head adds its own


class MtpHead(Decoder):
    """Takes `inputs_embeds` [B, S, 2 * hidden]: each token's embedding, then the hidden state
    before that token. The caller applies the model's own embedding and LM head.
    """

    def __init__(self, body: Decoder) -> None:
        """Take over the blocks and the final norm of `body`, which is on the meta device."""
        dim = body.config.hidden_size
        config = replace(body.config, hidden_size=2 * dim, vocab_size=1)
        blocks: Any = body.layers
        with torch.device("meta"):
            super().__init__(config, blocks, body.norm)
            self.eh_proj = Linear(2 * dim, dim, bias=False)
        self.enorm, self.hnorm = copy.deepcopy(body.norm), copy.deepcopy(body.norm)
        for name in "embed_tokens", "lm_head":
            self.register_module(name, nn.Identity())

    def _embed(self, tokens: Tensor, step: Step) -> Tensor:
        embedded, hidden = tokens.chunk(2, -1)
        x: Tensor = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(hidden)], -1))
        return x
