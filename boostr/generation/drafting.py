"""What speculation asks of a drafter, which guesses the next few tokens of one sequence."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor


class Drafter(Protocol):
    """Serves one request, and is dropped with it. A wrong guess costs only time.

    The target is the model that checks the guesses. Methods are called without gradients.
    """

    def observe(self, start: int, hidden: Tensor) -> None:
        """Take the target's last hidden states [S, hidden] at the positions from `start` on.

        Only kept tokens are shown, each once and in order, but there may be gaps: a cached prefix,
        or steps made in a batch. This runs after every pass, so it should only store the tensor.
        """

    def draft(self, tokens: Sequence[int], count: int) -> list[int]:
        """Guess up to `count` tokens that follow `tokens`, the sequence from position 0 on.

        The sequence only grows between calls, and the target has not yet run its last token. The
        drafter must forget its own earlier guesses, unless the sequence has come to hold them.
        """
