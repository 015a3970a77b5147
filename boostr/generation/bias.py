"""What `logit_bias` and the presence and frequency penalties add to a request's logits."""

from array import array

from boostr.generation.options import Options


class Bias:
    """Distinct token ids and what to add to each one's logit, in arrays that torch takes whole."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self.ids = array("q", options.logit_bias)
        self.values = array("f", options.logit_bias.values())
        self._places = {token: place for place, token in enumerate(self.ids)}
        self._counts: dict[int, int] = {}

    def count(self, token: int) -> None:
        """Penalise a generated token. As in OpenAI's API, the prompt's tokens do not count."""
        options = self._options
        if not (options.presence_penalty or options.frequency_penalty):
            return
        count = self._counts[token] = self._counts.get(token, 0) + 1
        if token not in self._places:
            self._places[token] = len(self.ids)
            self.ids.append(token)
            self.values.append(0)
        penalty = options.presence_penalty + count * options.frequency_penalty
        self.values[self._places[token]] = options.logit_bias.get(token, 0) - penalty
