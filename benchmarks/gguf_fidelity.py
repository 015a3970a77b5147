"""The KL divergence of GGUF files from their float model, in boostr and in llama.cpp.

The model is a checkpoint folder, with FOLDER-bf16.gguf and FOLDER-TYPE.gguf beside it.
docs/performance.md gives the method.
"""

import argparse
from pathlib import Path

import torch
from quantization import WINDOW, WINDOWS, llama_perplexity, their_divergence

import boostr
from boostr.data.encoding import encode_text
from boostr.evaluation.report import default_threads


@torch.inference_mode()
def log_probabilities(path: Path, ids: list[int], dtype: str | None = None) -> torch.Tensor:
    """Return [tokens, vocab] where llama-perplexity scores: past the middle of each window."""
    model, windows = boostr.load(path, dtype=dtype), torch.tensor(ids).view(WINDOWS, 1, WINDOW)
    parts = [model(w).logits[0, WINDOW // 2 : -1].float().log_softmax(-1) for w in windows]
    return torch.cat(parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("types", nargs="+", help="such as Q4_K_M")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--llama-cpp", type=Path, metavar="BIN", help="its folder of programs")
    parser.add_argument(
        "--logits", type=Path, help="llama.cpp's reference; it is written if missing"
    )
    parser.add_argument("--threads", type=int, default=default_threads())
    args = parser.parse_args()
    if args.llama_cpp and not args.logits:
        parser.error("--llama-cpp needs --logits")
    torch.set_num_threads(args.threads)

    def gguf(kind: str) -> Path:
        return Path(f"{args.model}-{kind}.gguf")

    tokenizer, text = boostr.load(args.model, device="meta").tokenizer, args.text.read_text("utf-8")
    ids = encode_text(tokenizer, text[: 10 * WINDOWS * WINDOW], start=True)[: WINDOWS * WINDOW]
    exact = log_probabilities(args.model, ids, "float32")
    if args.llama_cpp and not args.logits.exists():
        llama_perplexity(gguf("bf16"), args.logits, args)
    for kind in args.types:
        ours = float((exact.exp() * (exact - log_probabilities(gguf(kind), ids))).sum(1).mean())
        line = f"{args.model.name} {kind}: boostr {ours:.5f}"
        if args.llama_cpp:
            theirs = their_divergence(gguf(kind), args.logits, args)["kl"]
            line += f", llama.cpp {theirs:.5f}, {ours / theirs:.2f}x"
        print(line, flush=True)


if __name__ == "__main__":
    main()
