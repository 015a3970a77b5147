"""Fine-tuning with TRL's SFTTrainer, on boostr's kernels.

python examples/with_trl.py weights/tiny-llama some.txt out
"""

import argparse
from pathlib import Path

import datasets
import torch
import trl

import boostr

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("text", type=Path, help="a file with one example on each line")
parser.add_argument("output")
parser.add_argument("--steps", type=int, default=100)
args = parser.parse_args()

model = boostr.load(args.model, dtype="float32")
lines = args.text.read_text(encoding="utf-8").splitlines(keepends=True)

trainer = trl.SFTTrainer(
    boostr.as_transformers(model),
    trl.SFTConfig(
        args.output, max_steps=args.steps, learning_rate=3e-4, use_cpu=not torch.cuda.is_available()
    ),
    train_dataset=datasets.Dataset.from_list([{"text": line} for line in lines if line.strip()]),
    processing_class=model.tokenizer,
)
trainer.train()
trainer.save_model()
