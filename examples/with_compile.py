"""Compiles a boostr model. The compiled graph calls the same kernels, forward and backward.

python examples/with_compile.py weights/tiny-llama
"""

import argparse

import torch

import boostr

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("--backend", default="inductor")
args = parser.parse_args()

model = boostr.load(args.model, dtype="float32").train()
ids = torch.tensor([model.tokenizer.encode("Shall I compare thee to a summer's day?")])

results = []
for run in model, torch.compile(model, backend=args.backend, fullgraph=True):
    out = run(ids, labels=ids, keep_logits=True)
    gradients = torch.autograd.grad(out.loss, list(model.parameters()))
    results.append((out.logits.detach(), torch.cat([g.flatten() for g in gradients])))

for name, plain, compiled in zip(("logits", "gradients"), *results, strict=True):
    print(f"{name} differ by at most {(plain - compiled).abs().max():.1e}")
