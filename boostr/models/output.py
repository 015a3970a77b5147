"""What a forward pass returns."""

from dataclasses import dataclass

from torch import Tensor
from torch.utils import _pytree


@dataclass
class Output:
    """The result of `Decoder.forward`. It is a pytree, so that DDP and FSDP2 find its tensors."""

    last_hidden_state: Tensor  # [B, S, hidden], after the final norm
    loss: Tensor | None = None
    hidden_states: tuple[Tensor, ...] | None = None  # the input of each block, then the last
    kept_logits: Tensor | None = None
    aux_loss: Tensor | None = None  # with labels and experts: the routers' balancing loss
    token_loss: Tensor | None = None  # the cross-entropy alone, without `aux_loss`
    routes: tuple[tuple[Tensor, Tensor], ...] = ()  # each softmax router's logits and choices
    attentions: tuple[Tensor, ...] | None = None  # [B, heads, S, keys] for each attention layer
    token_losses: Tensor | None = None  # with `per_token`, [B, S]: of predicting the next token

    @property
    def logits(self) -> Tensor:
        """[B, S, vocabulary], or only the last `logits_to_keep` positions."""
        if self.kept_logits is None:
            raise RuntimeError(
                "in training mode with labels the logits are not kept; pass keep_logits=True"
            )
        return self.kept_logits


_pytree.register_dataclass(Output, serialized_type_name="boostr.Output")
