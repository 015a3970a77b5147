"""The speed and peak memory of fine-tuning, against transformers and peft on equal tokens.

Every figure comes from a fresh process, on Linux. docs/performance.md gives the method.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from costs import in_fresh_process, peak_bytes

import boostr
from boostr.evaluation import speed
from boostr.evaluation.report import machine_report
from boostr.lora.surgery import adapted_layers
from boostr.models.registry import find_family
from boostr.ops.cpu.isa import multiplies_bf16

RANK, ALPHA, LR = 16, 32, 1e-5


@dataclass(frozen=True)
class Case:
    folder: Path
    full: bool
    batch: int
    length: int
    steps: int  # that are timed, after one that warms up

    def rows(self, vocabulary: int) -> torch.Tensor:
        generator = torch.Generator().manual_seed(0)
        return torch.randint(vocabulary, (self.batch, self.length), generator=generator)

    def model(self, dtype: str | None = None, device: str | None = None, **options: Any) -> Any:
        model = boostr.load(self.folder, dtype=dtype, device=device, **options)
        return model if self.full else boostr.add_lora(model, rank=RANK, alpha=ALPHA)


def trained_values(model: Any) -> int:
    return sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)


def finetune(case: Case, quant: str | None = None, **options: Any) -> list[float]:
    model, ends = case.model(quant=quant) if quant else case.model(), list[float]()
    boostr.finetune(
        model,
        [{"input_ids": row} for row in case.rows(model.config.vocab_size)],
        None,
        steps=case.steps + 1,
        batch_size=case.batch,
        max_length=case.length,
        lr=LR,
        progress=False,
        on_step=lambda _: ends.append(time.perf_counter()),
        **options,
    )
    return ends


def plain_loop(model: Any, case: Case, autocast: bool, **arguments: Any) -> list[float]:
    trained = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer, ids = torch.optim.AdamW(trained, LR, fused=True), case.rows(model.config.vocab_size)
    ends = []
    for _ in range(case.steps + 1):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = model(ids, labels=ids, **arguments).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        ends.append(time.perf_counter())
    return ends


def own_loop(case: Case) -> list[float]:
    """Trained weights are fp32 here too, so in full training the whole model is."""
    model = case.model("float32" if case.full else None)
    return plain_loop(model, case, autocast=case.full and multiplies_bf16())


def peer(case: Case) -> list[float]:
    import peft
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(case.folder, dtype="float32")
    if not case.full:  # adapt the very projections that boostr does
        ours = case.model(device="meta")
        family = find_family(ours.config.model_type)
        names = (family.checkpoint_name(f"{path}.weight") for path in adapted_layers(ours))
        targets = [family.adapter_name(name).removesuffix(".weight") for name in names]
        config = peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=targets)
        model = peft.get_peft_model(model, config)
        if (count := trained_values(model)) != trained_values(ours):
            raise RuntimeError(f"peft trains {count:,} values, and boostr {trained_values(ours):,}")
    return plain_loop(model, case, autocast=multiplies_bf16(), use_cache=False)


CONTESTANTS: dict[str, Callable[[Case], list[float]]] = {
    "transformers": peer,
    "finetune": finetune,
    "int8": lambda case: finetune(case, "int8"),
    "int4": lambda case: finetune(case, "int4"),
    "int4-float-gradients": lambda case: finetune(case, "int4", int8_gradients=False),
    "recompute": lambda case: finetune(case, recompute=True),
    "fp32": lambda case: finetune(case, precision="fp32"),
    "own-loop": own_loop,
}


def measure(name: str, case: Case) -> tuple[float, int]:
    ends = torch.tensor(CONTESTANTS[name](case), dtype=torch.float64)
    return case.batch * case.length / float(ends.diff().min()), peak_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--full", action="store_true", help="train every weight, not an adapter")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--who", nargs="+", choices=CONTESTANTS)
    args = parser.parse_args()
    args.who = args.who or [name for name in CONTESTANTS if not (args.full and "int" in name)]
    case = Case(args.model, args.full, args.batch, args.length, args.steps)

    found, flops = {}, 0.0
    for name in args.who:
        flops = max(flops, speed.Ceilings.measure(torch.device("cpu")).flops)
        found[name] = in_fresh_process(measure, name, case)
    ceiling = speed.Ceilings(0, flops).training(boostr.load(case.folder, device="meta"), case.full)
    print("{processor}, {instruction_set}, {threads} threads;".format(**machine_report()), end=" ")
    print(f"ceiling {flops / 1e9:.0f} GFLOP/s\n")
    print("| | tokens/s | ratio | of ceiling | peak GB | ratio |\n|---|--:|--:|--:|--:|--:|")
    for name, (rate, peak) in found.items():
        faster = smaller = ""
        if theirs := found.get("transformers"):
            faster, smaller = f"{rate / theirs[0]:.2f}x", f"{peak / theirs[1]:.2f}x"
        cells = name, f"{rate:.0f}", faster, f"{rate / ceiling:.0%}", f"{peak / 1e9:.2f}", smaller
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
