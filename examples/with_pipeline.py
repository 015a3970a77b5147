"""Runs a boostr model in transformers' text-generation pipeline.

python examples/with_pipeline.py weights/tiny-mamba2 "ROMEO:"
"""

import argparse

import transformers

import boostr

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("prompt")
args = parser.parse_args()

model = boostr.load(args.model, dtype="float32")
pipe = transformers.pipeline(
    "text-generation", boostr.as_transformers(model), tokenizer=model.tokenizer
)
[answer] = pipe(args.prompt, max_new_tokens=40, do_sample=False)
print(answer["generated_text"])
