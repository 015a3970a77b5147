"""Checks that the delta rule's cost is flat: times a prompt, and one ten times as long.

The model has only Gated DeltaNet layers, in the shape of Qwen3.5-0.8B's. Its MLPs and vocabulary
are small, so that they hide neither time nor memory. Each length runs in a fresh process, on Linux.
"""

import argparse

from costs import in_fresh_process, peak_bytes
from shapes import SHAPES

import boostr
from boostr.evaluation import speed

LAYERS = 6
CONFIG = SHAPES["qwen3.5-0.8b"] | dict(
    num_hidden_layers=LAYERS,
    layer_types=["linear_attention"] * LAYERS,
    intermediate_size=64,
    vocab_size=1024,
)


def read(length: int) -> tuple[float, int]:
    """Return the seconds for each token of a prompt, and the process's peak memory in bytes."""
    model = boostr.from_config(CONFIG, dtype="bfloat16")
    return 1 / speed.prefill_speed(model, length), peak_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=2048, help="of the shorter prompt")
    lengths = (shorter := parser.parse_args().length), 10 * shorter
    found = [in_fresh_process(read, length) for length in lengths]
    print("| tokens | µs a token | ratio | peak MB | ratio |\n|--:|--:|--:|--:|--:|")
    for length, (seconds, peak) in zip(lengths, found, strict=True):
        time = f"{seconds * 1e6:.0f} | {seconds / found[0][0]:.2f}x"
        print(f"| {length} | {time} | {peak / 1e6:.0f} | {peak / found[0][1]:.2f}x |")


if __name__ == "__main__":
    main()
