"""LoRA fine-tuning in plain PyTorch. The model uses its fast kernels in any training loop.

python examples/plain_loop.py weights/tiny-llama some.txt adapter
"""

import argparse
from pathlib import Path

import torch

import boostr


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--length", type=int, default=128)
    args = parser.parse_args()

    torch.manual_seed(0)
    model = boostr.add_lora(boostr.load(args.model)).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-3, fused=True)
    tokens = torch.tensor(model.tokenizer.encode(args.text.read_text(encoding="utf-8")))
    windows = tokens.unfold(0, min(args.length, len(tokens)), 1)

    for step in range(1, args.steps + 1):
        ids = windows[torch.randint(len(windows), (4,))]
        loss = model(ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.3f}")

    boostr.save_adapter(model, args.output)


if __name__ == "__main__":
    main()
