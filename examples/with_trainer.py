"""Full fine-tuning with transformers' Trainer, on boostr's kernels.

python examples/with_trainer.py weights/tiny-llama some.txt out
"""

import argparse
from pathlib import Path

import torch
import transformers

import boostr

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("text", type=Path, help="a file with one example on each line")
parser.add_argument("output")
parser.add_argument("--steps", type=int, default=100)
args = parser.parse_args()

model = boostr.load(args.model, dtype="float32")
tokenizer = model.tokenizer
lines = args.text.read_text(encoding="utf-8").splitlines(keepends=True)

trainer = transformers.Trainer(
    boostr.as_transformers(model),
    transformers.TrainingArguments(
        args.output, max_steps=args.steps, learning_rate=3e-4, use_cpu=not torch.cuda.is_available()
    ),
    data_collator=transformers.DataCollatorWithFlattening(),  # packs a batch into one row
    train_dataset=[tokenizer(line) for line in lines if line.strip()],
    processing_class=tokenizer,
)
trainer.train()
trainer.save_model()  # both boostr.load and transformers can load this
