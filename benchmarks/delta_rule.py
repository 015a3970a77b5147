"""Checks that the delta rule's cost is flat: times a prompt, and one ten times as long.

The model has only Gated DeltaNet layers, in the shape of Qwen3.5-0.8B's. Its MLPs and vocabulary
are small, so that they hide neither time nor memory. Memory is measured on Linux only.
"""

import argparse
import statistics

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


def peak_of(length: int) -> int:
    """Return the process's peak memory in bytes, after it has read a prompt."""
    speed.prefill_speed(boostr.from_config(CONFIG, dtype="bfloat16"), length, repeats=1)
    return peak_bytes()


def seconds_a_token(lengths: tuple[int, int]) -> list[float]:
    """The lengths take turns of equally many tokens, or noise would favour the shorter."""
    model = boostr.from_config(CONFIG, dtype="bfloat16")

    def mean(length: int) -> float:
        prompts = range(max(lengths) // length)
        return statistics.mean(1 / speed.prefill_speed(model, length, repeats=1) for _ in prompts)

    rounds = [[mean(length) for length in lengths] for _ in range(3)]
    return [min(times) for times in zip(*rounds, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=2048, help="of the shorter prompt")
    lengths = (shorter := parser.parse_args().length), 10 * shorter
    peaks, times = [in_fresh_process(peak_of, n) for n in lengths], seconds_a_token(lengths)
    print("| tokens | µs a token | ratio | peak MB | ratio |\n|--:|--:|--:|--:|--:|")
    for length, seconds, peak in zip(lengths, times, peaks, strict=True):
        time = f"{seconds * 1e6:.0f} | {seconds / times[0]:.2f}x"
        print(f"| {length} | {time} | {peak / 1e6:.0f} | {peak / peaks[0]:.2f}x |")


if __name__ == "__main__":
    main()
