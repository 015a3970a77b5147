"""The speed and peak memory of DPO with LoRA, against TRL and peft on the same pairs.

Every figure comes from a fresh process, on Linux. Each pair is new, so on both sides every step
includes the reference's pass. A first step on short pairs warms up, and is not timed.
"""

import argparse
import math
import random
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from costs import in_fresh_process, peak_bytes

import boostr
from boostr.evaluation.report import machine_report
from boostr.ops.cpu.isa import multiplies_bf16

RANK, ALPHA, LR = 16, 32, 2e-5
SPREAD = 0.4  # the standard deviation of a length's logarithm
Pairs = list[dict[str, str]]


@dataclass(frozen=True)
class Case:
    folder: Path
    pairs: Pairs
    batch: int  # pairs in a step
    at_once: int  # pairs in a forward pass
    recompute: bool


def made_pairs(folder: Path, count: int, prompt: int, answer: int) -> Pairs:
    """Return random words, each of them one token, with log-normal lengths of these means."""
    tokenizer, draw = boostr.load(folder, device="meta").tokenizer, random.Random(0)
    pieces = (tokenizer.decode([token]) for token in range(len(tokenizer)))
    words = [word for word in pieces if word[:1] == " " and word[1:].isalpha()] or [" a", " b"]

    def text(mean: int) -> str:
        length = draw.lognormvariate(math.log(mean) - SPREAD**2 / 2, SPREAD)
        return "".join(draw.choices(words, k=max(round(length), 2)))

    return [
        dict(prompt=text(prompt), chosen=text(answer), rejected=text(answer)) for _ in range(count)
    ]


def ours(case: Case) -> tuple[list[float], list[float]]:
    """Return the time at which each step ended, and its loss."""
    model, ends = boostr.add_lora(boostr.load(case.folder), rank=RANK, alpha=ALPHA), list[float]()
    result = boostr.finetune(
        model,
        case.pairs,
        None,
        batch_size=case.at_once,
        grad_accum=case.batch // case.at_once,
        recompute=case.recompute or None,
        lr=LR,
        chat=False,
        shuffle=False,
        progress=False,
        on_step=lambda _: ends.append(time.perf_counter()),
    )
    return ends, result.losses


def peer(case: Case) -> tuple[list[float], list[float]]:
    import datasets
    import peft
    import transformers
    import trl

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    ends = list[float]()

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        config = trl.DPOConfig(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=case.at_once,
            gradient_accumulation_steps=case.batch // case.at_once,
            activation_checkpointing=case.recompute,
            learning_rate=LR,
            train_sampling_strategy="sequential",
            bf16=multiplies_bf16(),
            use_cpu=True,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        trainer = trl.DPOTrainer(
            transformers.AutoModelForCausalLM.from_pretrained(case.folder, dtype="float32"),
            args=config,
            train_dataset=datasets.Dataset.from_list(case.pairs),
            peft_config=peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear"),
            callbacks=[Clock()],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return ends, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def measure(who: str, case: Case) -> tuple[float, int, float]:
    """Return the pairs a second, the peak bytes and the first loss."""
    ends, losses = (peer if who == "trl" else ours)(case)
    return case.batch * (len(ends) - 1) / (ends[-1] - ends[0]), peak_bytes(), losses[0]


# Whether a whole step's pairs share a forward pass, and whether blocks are recomputed.
SETTINGS = {"batched": (True, False), "single": (False, False), "recompute": (True, True)}
CONTESTANTS = [f"{who}-{setting}" for who in ("trl", "boostr") for setting in SETTINGS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--batch", type=int, default=4, help="pairs in a step")
    parser.add_argument("--prompt", type=int, default=160, help="its mean length in tokens")
    parser.add_argument("--answer", type=int, default=160, help="its mean length in tokens")
    parser.add_argument("--steps", type=int, default=1, help="that are timed")
    parser.add_argument("--who", nargs="+", choices=CONTESTANTS, default=CONTESTANTS)
    args = parser.parse_args()
    pairs = made_pairs(args.model, args.batch, 8, 8)
    pairs += made_pairs(args.model, args.batch * args.steps, args.prompt, args.answer)

    found = {}
    for name in args.who:
        who, setting = name.split("-")
        is_batched, recompute = SETTINGS[setting]
        case = Case(args.model, pairs, args.batch, args.batch if is_batched else 1, recompute)
        found[name] = in_fresh_process(measure, who, case)
    print("{processor}, {instruction_set}, {threads} threads".format(**machine_report()))
    rates = [rate for name, (rate, _, _) in found.items() if name.startswith("trl")]
    fastest = max(rates, default=math.nan)
    print("\n| | pairs/s | of TRL's fastest | peak GB | of TRL's at that setting | first loss |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, (rate, peak, loss) in found.items():
        theirs = found.get(name.replace("boostr", "trl"), [math.nan] * 3)[1]
        speed, memory = f"{rate:.3f} | {rate / fastest:.2f}x", f"{peak / 1e9:.2f}"
        print(f"| {name} | {speed} | {memory} | {peak / theirs:.2f}x | {loss:.4f} |")


if __name__ == "__main__":
    main()
