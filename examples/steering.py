"""Steers a model towards the sea, by adding a vector to one block's output with a forward hook.

python examples/steering.py "Describe a good weekend in two sentences."
"""

import argparse

import torch
from torch import Tensor

import boostr

# The sentences of a pair differ only in their subject, so the rest cancels in the difference.
PAIRS = [
    (
        "I keep thinking about the ocean and its waves",
        "I keep thinking about the day and its plans",
    ),
    ("We talked about ships, sailors and the sea", "We talked about things, people and the time"),
    ("The story is about whales in the deep ocean", "The story is about someone in the same place"),
    ("She loves the beach, the tide and the surf", "She loves the work, the talk and the rest"),
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt", nargs="?", default="Describe a good weekend in two sentences.")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--block", type=int, default=15)
parser.add_argument("--strength", type=float, default=1.0)
args = parser.parse_args()
model = boostr.load(args.model)


@torch.no_grad()
def activation(text: str) -> Tensor:
    """Return the block's output, averaged over the last four tokens."""
    ids = torch.tensor([model.tokenizer.encode(text)])
    states = model(ids, output_hidden_states=True).hidden_states
    return torch.mean(states[args.block + 1][0, -4:], 0)


differences = [activation(sea) - activation(other) for sea, other in PAIRS]
vector = args.strength * torch.stack(differences).mean(0)

print("Plain:", boostr.generate(model, args.prompt, max_new_tokens=50).text)
with model.layers[args.block].register_forward_hook(lambda block, inputs, out: out + vector):
    print("Steered:", boostr.generate(model, args.prompt, max_new_tokens=50).text)
