"""`evaluate`: a model's loss and accuracy on rows of the kinds that `finetune` takes."""

import warnings
import zlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from boostr.data.sources import Data
from boostr.errors import CheckpointError
from boostr.evaluation.accuracy import Accuracy, accuracy_of
from boostr.evaluation.fidelity import perplexity_of
from boostr.generation.lockstep import checksum, in_step, preparing
from boostr.keywords import Flag, Size, validated_options
from boostr.lora.surgery import adapted_layers
from boostr.models import Decoder
from boostr.models.decoder import unwrapped
from boostr.models.modes import evaluating
from boostr.training.communicators import NoOpCommunicator
from boostr.training.data import Examples
from boostr.training.dpo import pair_log_probs
from boostr.training.examples import Example, PreferencePair
from boostr.training.options import Options
from boostr.training.packing import held_out_loss
from boostr.training.system import system_prompt

_READING = (
    *("batch_size", "max_length", "chat", "template_args", "system", "ignore_columns"),
    *(f"{kind}_column" for kind in ("prompt", "completion", "messages", "text", "label")),
)
_ANSWERING: dict[str, Any] = {"accuracy": Flag, "hold_labels": Flag, "max_new_tokens": Size}


@dataclass(frozen=True, kw_only=True)
class Evaluation(Accuracy):
    """What `evaluate` found. A share is between 0 and 1, or None where it does not apply."""

    loss: float  # the mean over the tokens that training would learn; of a pair, the chosen answer
    perplexity: float
    accuracy: float | None = field(init=False)  # the share of answers that are correct
    # The share of pairs whose chosen answer is the likelier, and of those in which it has gained
    # more than the rejected one since the reference. A tie counts as half.
    chosen_likelier: float | None = None
    chosen_gained: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "accuracy", self.correct / self.answers if self.answers else None)


def evaluate(model: Decoder, data: Data, **options: Any) -> Evaluation:
    """Measure the loss on held-out rows, and how often the model's greedy answer is the row's.

    Args:
        model: A model from `load` or `from_config`. It is not changed.
        data: Rows in any form that `finetune` takes.
        **options: `finetune`'s options for reading rows, such as `system` and `prompt_column`.
            `accuracy=False` generates nothing. `hold_labels` says whether the model can answer only
            with a label; by default, only a classifier from `finetune` is so held. `max_new_tokens`
            replaces the limit on an answer, which is twice its reference's tokens and 16 more.

    Raises:
        TypeError, ValueError: An option is unknown or invalid.
        DataError: A row is bad, or there is none.
    """
    kinds = {name: Options.__annotations__[name] for name in _READING} | _ANSWERING
    with ExitStack() as stack:
        with preparing(model := unwrapped(model)):
            values = validated_options("evaluation", options, kinds)
            answering = {name: values.pop(name) for name in _ANSWERING if name in values}
            stack.enter_context(system_prompt(model, settings := Options(**values)))
            examples = Examples(model, data, settings, preferences=True).all()
        with on_same_examples(model, examples, batch_size=settings.batch_size, **answering):
            return measure(model, examples, settings, **answering)


def on_same_examples(
    model: Decoder, examples: Sequence[Example], **options: object
) -> AbstractContextManager[None]:
    """Surround an evaluation. A split model's ranks first compare their examples and options."""

    def given() -> dict[str, object]:
        sums = [(zlib.crc32(e.ids.tobytes()), zlib.crc32(e.labels.tobytes())) for e in examples]
        return {"the data's checksum": checksum(sums), "the options": options}

    return in_step(model, given)


def measure(
    model: Decoder,
    examples: Sequence[Example],
    options: Options,
    *,
    loss: float | None = None,
    reference: Decoder | None = None,
    accuracy: bool = True,
    **answering: Any,
) -> Evaluation:
    """Evaluate encoded examples. Pass the `loss` if it is known.

    The `reference` for preference pairs is by default the model without its adapter, if it has one.
    """
    if loss is None:
        size, comm = options.batch_size, NoOpCommunicator()
        loss = held_out_loss(model, scored(examples), model.device, size, comm)
    found: dict[str, Any] = {}
    if pairs := [example for example in examples if isinstance(example, PreferencePair)]:
        margins = _margins(model, pairs, options.batch_size)
        found["chosen_likelier"] = _share_positive(margins)
        if reference or adapted_layers(model):
            with _adapter_off(None if reference else model):
                before = _margins(reference or model, pairs, options.batch_size)
            found["chosen_gained"] = _share_positive(margins - before)
    elif accuracy:
        try:
            found = vars(accuracy_of(model, examples, options, **answering))
        except CheckpointError as error:  # the loss needs neither a tokenizer nor a way to decode
            warnings.warn(f"the accuracy cannot be measured: {error}", stacklevel=3)
    return Evaluation(loss=loss, perplexity=perplexity_of(loss), **found)


def scored(examples: Sequence[Example]) -> list[Example]:
    """Return the examples whose loss counts: of each preference pair, the chosen side."""
    return [e.sides()[0] if isinstance(e, PreferencePair) else e for e in examples]


def _margins(model: Decoder, pairs: Sequence[PreferencePair], size: int) -> Tensor:
    """Return [pairs]: the log-probability of each chosen answer, less that of the rejected."""
    with evaluating(model):
        batches = (pairs[start : start + size] for start in range(0, len(pairs), size))
        both = torch.cat([pair_log_probs(model, batch, model.device).cpu() for batch in batches])
    return both[:, 0] - both[:, 1]


def _share_positive(margins: Tensor) -> float:
    if margins.isnan().any():
        raise FloatingPointError("the model's log-probabilities are NaN; check its weights")
    return float((margins.double().sign().mean() + 1) / 2)


@contextmanager
def _adapter_off(model: Decoder | None) -> Iterator[None]:
    scales = {layer: layer.scale for layer in (adapted_layers(model) if model else {}).values()}
    try:
        for layer in scales:
            layer.scale = 0.0
        yield
    finally:
        for layer, scale in scales.items():
            layer.scale = scale
