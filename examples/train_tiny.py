"""Trains one of the models in weights/ from scratch, on a file of plain text.

python examples/train_tiny.py llama shakespeare.txt weights/tiny-llama
"""

import argparse
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import boostr

END, LENGTH = "<|endoftext|>", 256
SHARED = dict(
    vocab_size=257,
    hidden_size=128,
    tie_word_embeddings=True,
    initializer_range=0.02,
    bos_token_id=None,
    pad_token_id=None,
    eos_token_id=256,
)
CONFIGS = {
    "llama": dict(
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        intermediate_size=384,
        max_position_embeddings=LENGTH,
    ),
    "mamba2": dict(num_hidden_layers=6, num_heads=8, head_dim=32, n_groups=1, state_size=32),
}


def byte_tokenizer() -> PreTrainedTokenizerFast:
    """Build a tokenizer with a token for each byte, and one for the end of a text."""
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), END]
    core = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, merges=[]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=END)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=CONFIGS)
    parser.add_argument("text", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--steps", type=int, default=1200)
    args = parser.parse_args()

    torch.manual_seed(0)
    config = {"model_type": args.family, **SHARED, **CONFIGS[args.family]}
    model = boostr.from_config(config, tokenizer=byte_tokenizer())
    text = args.text.read_text(encoding="utf-8")
    cut = len(text) * 19 // 20  # the last twentieth is held out
    result = boostr.finetune(
        model,
        [text[:cut]],
        None,
        eval_data=[text[cut:]],
        steps=args.steps,
        batch_size=16,
        max_length=LENGTH,
        lr=3e-3,
        weight_decay=0.1,
        progress=True,
    )
    boostr.save(model.bfloat16(), args.output)
    print(f"held-out loss: {result.eval_losses[-1]:.3f} nats per byte\n")
    done = boostr.generate(model, "ROMEO:\n", temperature=0.7, max_new_tokens=200, seed=0)
    print(f"ROMEO:\n{done.text}")


if __name__ == "__main__":
    main()
