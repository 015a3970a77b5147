"""`boostr eval`."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from boostr.cli import flags, terminal

if TYPE_CHECKING:
    from boostr.models import Decoder
    from boostr.training.examples import Example


@flags.shared(flags.ModelFlags, flags.CacheFlags, flags.DataFlags)
def evaluate(
    data: flags.Data,
    reference: Annotated[
        str | None, Option(help="A model to compare with. Default: --model, unquantised.")
    ] = None,
    as_json: flags.Json = False,
    **given: Any,
) -> None:
    """Measure the mean loss and perplexity on a file of examples, as finetune --eval-data does.

    With --quant, --kv-dtype or --reference, also measure the KL divergence from the reference.
    """
    from boostr.evaluation.fidelity import perplexity_of
    from boostr.training.communicators import NoOpCommunicator
    from boostr.training.data import Examples
    from boostr.training.options import resolve
    from boostr.training.packing import held_out_loss

    options = resolve(flags.training_options(given))
    loaded = flags.load_model(given)
    examples = Examples(loaded, data, options).all()
    counts = flags.counts(examples)
    read = terminal.counted(counts["examples"], "example")
    terminal.note(f"{read}, {counts['tokens']} tokens, {counts['trained_tokens']} scored")
    if given["quant"] or loaded.kv_dtype or reference:
        found = _compared(loaded, _reference(reference, given), examples)
    else:
        comm = NoOpCommunicator()
        loss = held_out_loss(loaded, examples, loaded.device, options.batch_size, comm)
        found = {"loss": loss, "perplexity": perplexity_of(loss)}
    if as_json:
        terminal.show_json(found | counts)
    elif "reference" in found:
        _show_comparison(found)
    else:
        terminal.show("loss {loss:.4f}, perplexity {perplexity:.2f}".format(**found))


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


def _compared(model: "Decoder", reference: "Decoder", examples: "list[Example]") -> dict[str, Any]:
    from boostr.evaluation.fidelity import compare, perplexity_of
    from boostr.evaluation.report import weight_bytes

    def summary(which: "Decoder", loss: float) -> dict[str, Any]:
        return dict(loss=loss, perplexity=perplexity_of(loss), weight_bytes=weight_bytes(which))

    found = compare(model, reference, ((e.ids.tolist(), e.labels.tolist()) for e in examples))
    return {
        **summary(model, found.loss),
        "kl_divergence": found.kl_divergence,
        "top_token_agreement": found.top_token_agreement,
        "reference": summary(reference, found.reference_loss),
    }


def _show_comparison(found: dict[str, Any]) -> None:
    both = found, found["reference"]
    terminal.show_table(
        [
            ("", "model", "reference"),
            ("loss", *(f"{one['loss']:.4f}" for one in both)),
            ("perplexity", *(f"{one['perplexity']:.2f}" for one in both)),
            ("size", *(f"{one['weight_bytes'] / 1e6:,.1f} MB" for one in both)),
            ("KL divergence", f"{found['kl_divergence']:.5f}", ""),
            ("top-token agreement", f"{found['top_token_agreement']:.1%}", ""),
        ]
    )
