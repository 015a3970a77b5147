"""Learning-rate schedules, under the names that transformers gives them."""

import math
from typing import Literal

Schedule = Literal[
    "cosine", "linear", "constant", "constant_with_warmup", "inverse_sqrt", "warmup_stable_decay"
]
_DECAY_SHARE = 0.2  # of the steps after the warm-up, in warmup_stable_decay


def learning_rate(
    schedule: Schedule, peak: float, done: int, steps: int, warmup: int | None
) -> float:
    """Return the rate for the step after `done`: a linear warm-up, and then the schedule's own."""
    if warmup is None:
        warmup = 0 if schedule == "constant" else steps // 20
    if done < warmup:
        return peak * (done + 1) / (warmup + 1)
    left = (steps - done) / (steps - warmup)
    match schedule:
        case "cosine":
            return peak * (1 + math.cos(math.pi * (done - warmup) / (steps - warmup))) / 2
        case "linear":
            return peak * left
        case "warmup_stable_decay":
            return peak * min(1.0, left / _DECAY_SHARE)
        case "inverse_sqrt":
            timescale = warmup or 10_000  # as in transformers
            return peak * math.sqrt(timescale / (timescale + done - warmup))
        case "constant" | "constant_with_warmup":
            return peak
