"""Ends a reply's reasoning at a number of tokens, by writing the closing marker for the model."""

from collections import deque

from boostr.generation.reply import Reply


class ReasoningBudget:
    """`forced` holds the tokens that must come next, whatever the model would choose."""

    def __init__(self, tokens: int, reply: Reply, may_call: bool) -> None:
        self.forced: deque[int] = deque()
        self._tokens, self._reply, self._may_call = tokens, reply, may_call
        self.advance()

    def advance(self) -> None:
        """Call this after the reply has read each token."""
        reply = self._reply
        if self.forced:
            self.forced.popleft()
        elif reply.state == "reasoning" and reply.reasoning_length >= self._tokens:
            self.forced += reply.form.closing(reply.markers, self._may_call)
            self._may_call = False  # if gpt-oss reasons again, it is led on to its final channel
