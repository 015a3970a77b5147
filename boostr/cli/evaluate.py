"""`boostr eval`."""

import dataclasses
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from boostr.cli import flags, scores, split, terminal

if TYPE_CHECKING:
    from boostr.evaluation.held_out import Evaluation
    from boostr.models import Decoder


def _accuracy(help: str, **limits: Any) -> Any:
    return Option(help=help, rich_help_panel="Accuracy", **limits)


@flags.shared(flags.ModelFlags, flags.ParallelFlags, flags.CacheFlags, flags.DataFlags)
@split.on_every_rank
def evaluate(
    data: flags.Data,
    reference: Annotated[
        str | None, Option(help="A model to compare with. Default: --model, unquantised.")
    ] = None,
    as_json: flags.Json = False,
    accuracy: Annotated[bool, _accuracy("Generate each answer, and compare it.")] = True,
    hold_labels: Annotated[
        bool | None, _accuracy("Allow only labels as answers. Default: for a tuned classifier.")
    ] = None,
    max_new_tokens: Annotated[
        int | None, _accuracy("The limit on an answer. Default: from its reference.", min=1)
    ] = None,
    **given: Any,
) -> None:
    """Measure the mean loss, the perplexity and the exact-match accuracy on a file of examples.

    With --quant, --kv-dtype or --reference, also measure the KL divergence from the reference.
    """
    from boostr.evaluation.fidelity import compare
    from boostr.evaluation.held_out import measure, on_same_examples, scored
    from boostr.evaluation.report import weight_bytes
    from boostr.generation.lockstep import preparing
    from boostr.models.generation_config import LABELS
    from boostr.training.data import Examples
    from boostr.training.options import resolve
    from boostr.training.system import system_prompt

    options = resolve(flags.training_options(given))
    how: dict[str, Any] = dict(
        accuracy=accuracy, hold_labels=hold_labels, max_new_tokens=max_new_tokens
    )
    loaded = flags.load_model(given)
    with preparing(loaded), system_prompt(loaded, options):
        examples = Examples(loaded, data, options, preferences=True).all()
    counts = flags.counts(examples)
    read = terminal.counted(counts["examples"], "example")
    terminal.note(f"{read}, {counts['tokens']} tokens, {counts['trained_tokens']} scored")
    if given["quant"] or loaded.kv_dtype or reference:
        other = _reference(reference, given)
        # If either is a classifier, both choose among the same labels.
        if labels := loaded.generation_config.get(LABELS) or other.generation_config.get(LABELS):
            loaded.generation_config[LABELS] = other.generation_config[LABELS] = labels
        windows = ((e.ids.tolist(), e.labels.tolist()) for e in scored(examples))
        base = other if reference else None
        with on_same_examples(loaded, examples, batch_size=options.batch_size, **how):
            apart = compare(loaded, other, windows)
            found = measure(loaded, examples, options, loss=apart.loss, reference=base, **how)
            theirs = measure(other, examples, options, loss=apart.reference_loss, **how)
        sizes = [
            sum(split.gathered(weight_bytes(one), "a model's size")) for one in (loaded, other)
        ]
        report = _as_dict(found) | {
            "weight_bytes": sizes[0],
            "kl_divergence": apart.kl_divergence,
            "top_token_agreement": apart.top_token_agreement,
            "reference": _as_dict(theirs) | {"weight_bytes": sizes[1]},
        }
    else:
        with on_same_examples(loaded, examples, batch_size=options.batch_size, **how):
            report = _as_dict(found := measure(loaded, examples, options, **how))
    if as_json:
        return terminal.show_json(report | counts)
    if "reference" in report:
        _show_comparison(report, scores.shares(found), scores.shares(theirs))
    else:
        terminal.show(f"loss {found.loss:.4f}, perplexity {found.perplexity:.2f}")
        counted = f" ({found.correct} of {found.answers})" * bool(found.answers)
        for name, share in scores.shares(found).items():
            terminal.show(f"{name} {share}{counted}")
    scores.show_details(found)


def _as_dict(found: "Evaluation") -> dict[str, Any]:
    confusions = [confusion._asdict() for confusion in found.confusions]
    return dataclasses.asdict(found) | {"confusions": confusions}


def _reference(name: str | None, given: dict[str, Any]) -> "Decoder":
    from boostr.quant.surgery import format_of

    given = given | {"kv_dtype": None}
    if name:
        return flags.load_model_as(None, given | {"model": name, "adapter": None, "revision": None})
    model = flags.load_model_as(None, given)
    if given["quant"] and (held := format_of(model)):
        name = given["model"]
        raise ValueError(f"{name} is stored in {held}; name one to compare with in --reference")
    return model


def _show_comparison(found: dict[str, Any], ours: dict[str, str], theirs: dict[str, str]) -> None:
    both = found, found["reference"]
    terminal.show_table(
        [
            ("", "model", "reference"),
            ("loss", *(f"{one['loss']:.4f}" for one in both)),
            ("perplexity", *(f"{one['perplexity']:.2f}" for one in both)),
            *((name, share, theirs.get(name, "")) for name, share in ours.items()),
            ("size", *(f"{one['weight_bytes'] / 1e6:,.1f} MB" for one in both)),
            ("KL divergence", f"{found['kl_divergence']:.5f}", ""),
            ("top-token agreement", f"{found['top_token_agreement']:.1%}", ""),
        ]
    )
