"""Trains a peft LoRA adapter on a boostr model, which may be quantised.

python examples/with_peft.py weights/tiny-llama some.txt adapter --quant int8
"""

import argparse
from pathlib import Path

import peft
import torch

import boostr

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("text", type=Path)
parser.add_argument("output")
parser.add_argument("--quant")
parser.add_argument("--steps", type=int, default=100)
args = parser.parse_args()

base = boostr.load(args.model, quant=args.quant)
config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", lora_alpha=32)
model = peft.get_peft_model(boostr.as_transformers(base), config).train()
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
tokens = torch.tensor(base.tokenizer.encode(args.text.read_text(encoding="utf-8")))
windows = tokens.unfold(0, min(128, len(tokens)), 1)

for step in range(1, args.steps + 1):
    ids = windows[torch.randint(len(windows), (2,))]
    loss = model(ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}")

model.save_pretrained(args.output)  # both boostr.load and peft can load this
