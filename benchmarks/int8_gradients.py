"""What eight-bit gradients cost: the held-out loss of LoRA on an integer base, with and without."""

import argparse
from pathlib import Path

import torch

import boostr


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--quant", default="int4")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=4)
    args = parser.parse_args()

    losses = {}
    for name, rounds in ("eight bits", True), ("floats", False):
        torch.manual_seed(0)
        model = boostr.add_lora(boostr.load(args.model, quant=args.quant))
        options = dict(steps=args.steps, batch_size=args.batch, int8_gradients=rounds)
        result = boostr.finetune(model, args.train, None, eval_data=args.test, **options)
        before, losses[name] = result.eval_losses
        print(f"{name}: the held-out loss fell from {before:.4f} to {losses[name]:.4f}", flush=True)
    print(f"difference: {losses['eight bits'] / losses['floats'] - 1:+.2%}")


if __name__ == "__main__":
    main()
