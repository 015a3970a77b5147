"""TRL's GRPOTrainer on transformers' model and on `as_transformers`: seconds a step, and memory.

Both get the same prompts. The end token is suppressed, so both sample and train on the same number
of tokens, and boostr gains nothing from answers that end early. Neither recomputes activations.
Every figure comes from a fresh process, on Linux.
"""

import argparse
import random
import tempfile
import time
from typing import Any

import torch
from costs import in_fresh_process, peak_bytes

import boostr
from boostr.evaluation.report import machine_report
from boostr.ops.cpu.isa import multiplies_bf16

RANK, ALPHA = 16, 32
CASES = {
    "lora": ["transformers + peft", "boostr + peft", "boostr + add_lora"],
    "full": ["transformers", "boostr"],
}


def model_for(who: str, source: str, dtype: str) -> Any:
    import transformers

    if who.startswith("transformers"):
        return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
    own = boostr.load(source, dtype=dtype)
    if who.endswith("add_lora"):
        boostr.add_lora(own, rank=RANK, alpha=ALPHA)
    return boostr.as_transformers(own)


def question(draw: random.Random) -> list[dict[str, str]]:
    had, more = draw.randrange(10, 100), draw.randrange(10, 100)
    text = f"A shop has {had} apples and gets {more} more. How many apples does it have now?"
    return [{"role": "user", "content": text}]


def measure(who: str, dtype: str, args: argparse.Namespace) -> tuple[float, float, int]:
    """The seconds of the fastest step after the first, those of its sampling, and peak bytes."""
    import datasets
    import peft
    import transformers
    import trl

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    ends: list[float] = []
    sampled: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            ends.append(time.perf_counter())

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        sampled.append(time.perf_counter())
        assert {len(ids) for ids in completion_ids} == {args.tokens}
        return [float(len(set(ids))) for ids in completion_ids]

    tokenizer, draw = transformers.AutoTokenizer.from_pretrained(args.model), random.Random(0)
    rows = [{"prompt": question(draw)} for _ in range(args.prompts * (args.steps + 1))]
    model = model_for(who, args.model, dtype)
    eos = torch.tensor(model.generation_config.eos_token_id or []).flatten().tolist()
    lora = peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear")
    with tempfile.TemporaryDirectory() as folder:
        config = trl.GRPOConfig(
            folder,
            max_steps=args.steps + 1,
            per_device_train_batch_size=args.prompts * args.group,
            num_generations=args.group,
            max_completion_length=args.tokens,
            generation_kwargs={"suppress_tokens": [tokenizer.eos_token_id, *eos]},
            beta=args.beta,
            bf16=multiplies_bf16(),
            activation_checkpointing=False,
            use_cpu=True,
            save_strategy="no",
        )
        trainer = trl.GRPOTrainer(
            model,
            reward,
            config,
            datasets.Dataset.from_list(rows),
            processing_class=tokenizer,
            callbacks=[Clock()],
            peft_config=lora if who.endswith("peft") else None,
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.remove_callback(transformers.ProgressCallback)
        trainer.train()
    steps = zip(ends[:-1], sampled[1:], ends[1:], strict=True)
    return *min((end - start, middle - start) for start, middle, end in steps), peak_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--mode", choices=CASES, default="lora")
    parser.add_argument("--prompts", type=int, default=2, help="in a step")
    parser.add_argument("--group", type=int, default=8, help="answers to each prompt")
    parser.add_argument("--tokens", type=int, default=32, help="in each answer")
    parser.add_argument("--beta", type=float, default=0.0, help="above 0 adds a reference pass")
    parser.add_argument("--steps", type=int, default=3, help="that are timed, after a first")
    args = parser.parse_args()

    # Frozen weights are fastest in bf16 where the processor has it. Trained ones need fp32.
    dtype = "bfloat16" if args.mode == "lora" and multiplies_bf16() else "float32"
    print("{processor}, {instruction_set}, {threads} threads".format(**machine_report()), dtype)
    print("\n| | seconds a step | of which sampling | ratio | peak GB |\n|---|--:|--:|--:|--:|")
    theirs = None
    for who in CASES[args.mode]:
        seconds, sampling, peak = in_fresh_process(measure, who, dtype, args)
        theirs = theirs or seconds
        figures = f"{seconds:.2f} | {sampling:.2f} | {theirs / seconds:.2f}x | {peak / 1e9:.2f}"
        print(f"| {who} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
