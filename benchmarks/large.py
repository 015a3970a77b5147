"""Loads an 8B Llama as int4 from bf16 shards, generates, and gives the process's peak memory.

It first writes 16 GB of random weights to a temporary folder. It needs Linux.
"""

import argparse
import functools
import json
import tempfile
import time
from pathlib import Path

import torch
from costs import in_fresh_process, peak_bytes
from safetensors.torch import save_file

import boostr
from boostr.evaluation import speed
from boostr.evaluation.report import weight_bytes

CONFIG = dict(
    model_type="llama",
    vocab_size=128256,
    intermediate_size=14336,
    num_key_value_heads=8,
    dtype="bfloat16",
)


def write_shards(folder: Path) -> None:
    """One for each tensor. Those of a shape have the same values, which saves minutes."""

    @functools.cache
    def values(shape: torch.Size) -> torch.Tensor:
        weight = torch.ones(shape, dtype=torch.bfloat16)
        return weight.normal_(0, 0.02) if len(shape) > 1 else weight

    files: dict[str, str] = {}
    for name, shell in boostr.from_config(CONFIG, device="meta").named_parameters():
        name = name if name == "lm_head.weight" else f"model.{name}"
        files[name] = f"{len(files)}.safetensors"
        save_file({name: values(shell.shape)}, folder / files[name])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps(CONFIG))


def measure(folder: Path) -> str:
    start = time.perf_counter()
    model = boostr.load(folder, quant="int4")
    seconds = time.perf_counter() - start
    prefill, decode = speed.prefill_speed(model, 512, 1), speed.decode_speed(model, 32, repeats=1)
    return (
        f"loaded {weight_bytes(model) / 1e9:.2f} GB in {seconds:.0f} s; prefill {prefill:.1f} and "
        f"decode {decode:.1f} tokens/s; the process peaked at {peak_bytes() / 1e9:.2f} GB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--under", type=Path, help="where to make the temporary folder")
    with tempfile.TemporaryDirectory(dir=parser.parse_args().under) as folder:
        write_shards(Path(folder))
        print(in_fresh_process(measure, Path(folder)))


if __name__ == "__main__":
    main()
