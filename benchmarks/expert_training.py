"""The speed and peak memory of LoRA on a mixture's experts, against transformers and peft.

The models have random weights in a published model's layer shapes, and a few of its layers. The
vocabulary is cut in the same proportion, so that the head keeps its share of the work. Both sides
adapt attention and every expert. Every figure comes from a fresh process, on Linux.
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from costs import in_fresh_process, peak_bytes

import boostr
import training
from boostr.evaluation.report import machine_report
from boostr.ops.cpu.isa import multiplies_bf16
from training import ALPHA, RANK, trained_values

# How many layers to keep, and the published sizes. Granite's layers are Mixtral's but for scaling.
SHAPES: dict[str, tuple[int, dict[str, Any]]] = {
    "Qwen3-30B-A3B": (1, dict(
        model_type="qwen3_moe", num_hidden_layers=48, vocab_size=151936, hidden_size=2048,
        num_attention_heads=32, num_key_value_heads=4, head_dim=128, intermediate_size=6144,
        num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768, norm_topk_prob=True,
    )),
    "Granite-1B-A400M": (2, dict(
        model_type="mixtral", num_hidden_layers=24, vocab_size=49152, hidden_size=1024,
        num_attention_heads=16, num_key_value_heads=8, intermediate_size=512,
        num_local_experts=32, num_experts_per_tok=8,
    )),
}  # fmt: skip


class Case(training.Case):
    def model(self, dtype: str | None = None, device: str | None = None, **options: Any) -> Any:
        model = boostr.load(self.folder, dtype=dtype, device=device, **options)
        return boostr.add_lora(model, rank=RANK, alpha=ALPHA, experts=True)


def write_model(shape: str, layers: int | None, folder: Path) -> None:
    usual, config = SHAPES[shape]
    layers = layers or usual
    vocabulary = config["vocab_size"] * layers // config["num_hidden_layers"]
    torch.manual_seed(0)
    config = config | dict(num_hidden_layers=layers, vocab_size=vocabulary)
    boostr.save(boostr.from_config(config, dtype="bfloat16"), folder)


def peer(implementation: str, dtype: str, case: Case) -> list[float]:
    import peft
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        case.folder, dtype=dtype, experts_implementation=implementation
    )
    config = peft.LoraConfig(
        r=RANK,
        lora_alpha=ALPHA,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )
    model, ours = peft.get_peft_model(model, config), case.model(device="meta")
    if (count := trained_values(model)) != trained_values(ours):
        raise RuntimeError(f"peft trains {count:,} values, and boostr {trained_values(ours):,}")
    autocast = dtype == "float32" and multiplies_bf16()
    return training.plain_loop(model, case, autocast, use_cache=False)


# "batched_mm" is left out: its copy of an expert for every choice of a token does not fit memory.
CONTESTANTS: dict[str, Callable[[Case], list[float]]] = {
    "peft": partial(peer, "grouped_mm", "float32"),
    "peft-eager": partial(peer, "eager", "float32"),
    "peft-bf16": partial(peer, "grouped_mm", "bfloat16"),
    "finetune": training.finetune,
    "int8": partial(training.finetune, quant="int8"),
    "int4": partial(training.finetune, quant="int4"),
}


def measure(name: str, case: Case) -> tuple[float, int]:
    ends = torch.tensor(CONTESTANTS[name](case), dtype=torch.float64)
    return case.batch * case.length / float(ends.diff().min()), peak_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--layers", type=int, help="the default depends on the shape")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--steps", type=int, default=3)
    usual = ["peft", "peft-bf16", "finetune", "int4"]
    parser.add_argument("--who", nargs="+", choices=CONTESTANTS, default=usual)
    args = parser.parse_args()

    print("{processor}, {instruction_set}, {threads} threads\n".format(**machine_report()))
    print("| shape | | tokens/s | ratio | peak GB | ratio |\n|---|---|--:|--:|--:|--:|")
    for shape in args.shapes:
        with tempfile.TemporaryDirectory() as folder:
            in_fresh_process(write_model, shape, args.layers, Path(folder))
            case, found = Case(Path(folder), False, args.batch, args.length, args.steps), {}
            for name in args.who:
                rate, peak = found[name] = in_fresh_process(measure, name, case)
                faster = smaller = ""
                if theirs := found.get("peft"):
                    faster, smaller = f"{rate / theirs[0]:.2f}x", f"{peak / theirs[1]:.2f}x"
                cells = shape, name, f"{rate:.0f}", faster, f"{peak / 1e9:.2f}", smaller
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
