"""What unmerged LoRA adapters cost in decoding and prefill, against the base alone."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

import boostr
from boostr.checkpoint.adapter_serving import with_adapters
from boostr.lora.rows import RowAdapted, sharing_weights
from boostr.models import Decoder

NAMES = ["a", "b", "c", "d"]
CONTEXT, PROMPT = 64, 256  # tokens before the timed steps, and in the timed prefill
Timer = Callable[[], float]


def timer(model: Decoder, names: list[str | None], steps: int) -> Timer:
    """Return a function that gives the seconds for a decode step or, with no steps, a prefill."""
    cache = model.new_cache(len(names), PROMPT + steps)
    ids = torch.randint(model.num_embeddings, (len(names), CONTEXT if steps else PROMPT))
    if isinstance(model, RowAdapted):
        model.select(names)
    model(ids, cache=cache, logits_to_keep=1)
    filled = [cache.snapshot(row) for row in range(len(names))]

    def seconds() -> float:
        if isinstance(model, RowAdapted):
            model.select(names)
        for row, snapshot in enumerate(filled):
            cache.restore(snapshot, row) if steps else cache.reset_row(row)
        times = []
        for tokens in [ids[:, :1]] * steps or [ids]:
            start = time.perf_counter()
            model(tokens, cache=cache, logits_to_keep=0 if steps else 1)
            times.append(time.perf_counter() - start)
            cache.replay.trusted = True  # as between the steps of `generate`
        return statistics.median(times)

    return seconds


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quant")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", default="", help="run the rows whose names contain this")
    args = parser.parse_args()
    base = boostr.load(args.model, quant=args.quant)
    alone = boostr.add_lora(sharing_weights(base), rank=args.rank)
    for name, parameter in alone.named_parameters():
        if name.endswith("lora_B"):
            parameter.normal_(0, 1e-3)
    with tempfile.TemporaryDirectory() as folder:
        boostr.save_adapter(alone, path := Path(folder, "adapter"))
        served = with_adapters(base, dict.fromkeys(NAMES, path))  # each has memory of its own
    cases: dict[str, tuple[Decoder, list[str | None], int]] = {
        "Decode, the model's own adapter": (alone, [None], args.steps),
        "Decode, one served adapter": (served, ["a"], args.steps),
        "Decode, the base beside served adapters": (served, [None], args.steps),
        "Batch of 8, one served adapter": (served, ["a"] * 8, args.steps),
        "Batch of 8, four served adapters": (served, [*NAMES, *NAMES], args.steps),
        "Prefill, the model's own adapter": (alone, [None], 0),
        "Prefill, one served adapter": (served, ["a"], 0),
    }
    print("| | Base, ms | Adapted, ms | Speed lost |\n|---|--:|--:|--:|")
    for name, (model, names, steps) in cases.items():
        if args.only in name:
            plain, adapted = timer(base, names, steps), timer(model, names, steps)
            # The machine's speed drifts, so each ratio is of two runs that follow each other.
            runs = [(plain(), adapted()) for _ in range(args.rounds + 1)][1:]
            rows = [(1e3 * before, 1e3 * after, 1 - before / after) for before, after in runs]
            cells = map(statistics.median, zip(*rows, strict=True))
            print("| {} | {:.2f} | {:.2f} | {:.1%} |".format(name, *cells), flush=True)


if __name__ == "__main__":
    main()
