"""`boostr eval`."""

import math

from typer import Context

from boostr.cli import flags, terminal


def evaluate(
    context: Context,
    data: flags.Data,
    as_json: flags.Json = False,
    model: flags.Model = flags.DEFAULT_MODEL,
    adapter: flags.Adapter = None,
    dtype: flags.Dtype = None,
    device: flags.Device = "auto",
    revision: flags.Revision = None,
    tokenizer: flags.Tokenizer = None,
    threads: flags.Threads = None,
    batch_size: flags.BatchSize = None,
    max_length: flags.MaxLength = None,
    chat: flags.ChatData = None,
    template_args: flags.DataTemplateArgs = None,
    prompt_column: flags.PromptColumn = None,
    completion_column: flags.CompletionColumn = None,
    messages_column: flags.MessagesColumn = None,
    text_column: flags.TextColumn = None,
) -> None:
    """Give the mean loss on a file of examples, as finetune gives it for --eval-data."""
    from boostr.training.communicators import NoOpCommunicator
    from boostr.training.data import Examples
    from boostr.training.options import resolve
    from boostr.training.packing import held_out_loss

    options = resolve(flags.training_options(context.params))
    loaded = flags.load_model(context.params)
    examples = Examples(loaded, data, options).all()
    counts = flags.counts(examples)
    terminal.note("{examples} examples, {tokens} tokens, {trained_tokens} scored".format(**counts))
    loss = held_out_loss(loaded, examples, loaded.device, options.batch_size, NoOpCommunicator())
    perplexity = math.inf if loss > 700 else math.exp(loss)
    if as_json:
        terminal.show_json({"loss": loss, "perplexity": perplexity, **counts})
    else:
        terminal.show(f"loss {loss:.4f}, perplexity {perplexity:.2f}")
