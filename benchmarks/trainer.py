"""transformers' Trainer on its own model and on `as_transformers`: speed and peak memory.

Both get fp32 weights, the same rows and Trainer's defaults, under bf16 autocast where the processor
has bf16. Every figure comes from a fresh process, on Linux.
"""

import argparse
import tempfile
import time
from typing import Any

import torch
from costs import in_fresh_process, peak_bytes

import boostr
from boostr.evaluation.report import machine_report
from boostr.ops.cpu.isa import multiplies_bf16

RANK, ALPHA, LR = 16, 32, 1e-5
CASES = [
    ("full", "transformers"),
    ("full", "boostr"),
    ("LoRA", "transformers + peft"),
    ("LoRA", "boostr + peft"),
    ("LoRA", "boostr + add_lora"),
]


def model_for(who: str, source: str) -> Any:
    import peft
    import transformers

    model: Any
    if who.startswith("transformers"):
        model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float32")
    else:
        own = boostr.load(source, dtype="float32")
        if who.endswith("add_lora"):
            boostr.add_lora(own, rank=RANK, alpha=ALPHA)
        model = boostr.as_transformers(own)
    if who.endswith("peft"):
        config = peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear")
        return peft.get_peft_model(model, config)
    return model


def measure(who: str, args: argparse.Namespace) -> tuple[float, int, float]:
    """Tokens a second in the fastest step after the first, peak bytes, and the mean loss."""
    import datasets
    import transformers
    import trl

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    ends: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            ends.append(time.perf_counter())

    torch.manual_seed(0)
    ids = torch.randint(1000, (args.batch, args.length)).tolist()
    kinds: Any = trl.SFTTrainer, trl.SFTConfig
    kind, settings = kinds if args.trl else (transformers.Trainer, transformers.TrainingArguments)
    with tempfile.TemporaryDirectory() as folder:
        trainer = kind(
            model_for(who, args.model),
            settings(
                folder,
                max_steps=args.steps + 1,
                per_device_train_batch_size=args.batch,
                learning_rate=LR,
                bf16=multiplies_bf16(),
                use_cpu=True,
                save_strategy="no",
            ),
            train_dataset=datasets.Dataset.from_dict({"input_ids": ids, "labels": ids}),
            callbacks=[Clock()],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.remove_callback(transformers.ProgressCallback)
        loss = trainer.train().training_loss
    seconds = float(torch.tensor(ends, dtype=torch.float64).diff().min())
    return args.batch * args.length / seconds, peak_bytes(), loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--trl", action="store_true", help="use SFTTrainer, with its defaults")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--steps", type=int, default=3, help="that are timed, after a first")
    args = parser.parse_args()

    print("{processor}, {instruction_set}, {threads} threads\n".format(**machine_report()))
    print("| | | tokens/s | ratio | peak GB | ratio | loss |\n|---|---|--:|--:|--:|--:|--:|")
    peers: dict[str, tuple[float, int]] = {}
    for mode, who in CASES:
        rate, peak, loss = in_fresh_process(measure, who, args)
        their_rate, their_peak = peers.setdefault(mode, (rate, peak))
        speed = f"{rate:.0f} | {rate / their_rate:.2f}x"
        memory = f"{peak / 1e9:.2f} | {peak / their_peak:.2f}x"
        print(f"| {mode} | {who} | {speed} | {memory} | {loss:.3f} |", flush=True)


if __name__ == "__main__":
    main()
