"""Decoding and LoRA training on a GPU, against transformers and peft, on random weights.

docs/performance.md gives the method.
"""

import argparse
import gc
import time
from collections.abc import Callable
from typing import Any

import peft
import torch
import transformers
from gpu_kernels import CARD, bandwidth

import boostr
from boostr.evaluation import speed

NEW_TOKENS, PROMPT = 128, 4096
RANK, ALPHA, LR, STEPS = 16, 32, 1e-5, 4
CONFIGS: dict[str, dict[str, Any]] = {
    "Llama 8B": dict(
        model_type="llama",
        vocab_size=128256,
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=32,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=8192,
    ),
    "Mamba2 2.7B": dict(
        model_type="mamba2",
        vocab_size=50288,
        hidden_size=2560,
        num_hidden_layers=64,
        num_heads=80,
        n_groups=1,
        tie_word_embeddings=True,
    ),
}
# Without its own kernels, which need a build, transformers' Mamba2 fits no more than this.
BATCHES = {"llama": (4, 1024), "mamba2": (1, 512)}
TARGETS = {"llama": None, "mamba2": ["in_proj"]}  # peft refuses out_proj


def ours(config: dict[str, Any]) -> Any:
    return boostr.from_config(config, dtype="bfloat16", device=CARD)


def theirs(config: dict[str, Any]) -> Any:
    with CARD:
        settings = transformers.AutoConfig.for_model(**config)
        return transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16).eval()


def their_speeds(config: dict[str, Any], **options: Any) -> tuple[float, float]:
    """Of decoding, and of reading a prompt if that fits."""
    model = theirs(config)

    def seconds(prompt: int, count: int) -> float:
        ids = torch.ones(1, prompt, dtype=torch.int64, device=CARD)
        settings = dict(max_new_tokens=count, eos_token_id=None, do_sample=False, **options)
        return speed.best_seconds(lambda: model.generate(ids, **settings).tolist(), 2)

    decode = NEW_TOKENS / seconds(1, NEW_TOKENS)
    try:
        return decode, torch.nan if options else PROMPT / seconds(PROMPT, 1)
    except torch.OutOfMemoryError:
        return decode, torch.nan


def generation(name: str, ceilings: speed.Ceilings, compiled_peer: bool) -> None:
    config = CONFIGS[name]
    peers = {"transformers": their_speeds(config)}
    if compiled_peer and config["model_type"] == "llama":
        peers["transformers, compiled"] = their_speeds(config, cache_implementation="static")
    for peer, (decode, prefill) in peers.items():
        print(f"| {name}, {peer} | {decode:.0f} | | | | {prefill:.0f} |")
    in_bf16 = 0.0
    for quant in None, "fp8", "int8", "int4":
        model = boostr.quantize(ours(config), quant) if quant else ours(config)
        decode = speed.decode_speed(model, NEW_TOKENS, repeats=4)
        in_bf16 = in_bf16 or decode
        cells = [
            f"{name}, {quant or 'bf16'}",
            f"{decode:.0f}",
            f"{decode / ceilings.decode(model, depth=NEW_TOKENS // 2):.0%}",
            f"{decode / peers['transformers'][0]:.1f}x",
            f"{decode / in_bf16:.2f}x",
            f"{speed.prefill_speed(model, PROMPT):.0f}",
        ]
        print(f"| {' | '.join(cells)} |")
        del model


def finetune(config: dict[str, Any], ids: torch.Tensor, **options: Any) -> list[float]:
    model, ends = ours(config), list[float]()
    boostr.finetune(
        boostr.add_lora(model, rank=RANK, alpha=ALPHA, targets=TARGETS[config["model_type"]]),
        [{"input_ids": row} for row in ids],
        None,
        steps=STEPS,
        batch_size=len(ids),
        max_length=ids.shape[1],
        lr=LR,
        progress=False,
        on_step=lambda _: ends.append(now()),
        **options,
    )
    return ends


def peer(config: dict[str, Any], ids: torch.Tensor, *, autocast: bool) -> list[float]:
    targets = TARGETS[config["model_type"]] or "all-linear"
    lora = peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=targets)
    model, ids, ends = peft.get_peft_model(theirs(config), lora).train(), ids.to(CARD), []
    optimizer = torch.optim.AdamW(
        [p for p in model.parameters() if p.requires_grad], LR, fused=True
    )
    for _ in range(STEPS):
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        ends.append(now())
    return ends


def now() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


def training(name: str) -> None:
    config = CONFIGS[name]
    ids = torch.randint(config["vocab_size"], BATCHES[config["model_type"]])
    contestants: dict[str, Callable[[], list[float]]] = {
        "peft under autocast": lambda: peer(config, ids, autocast=True),
        "peft": lambda: peer(config, ids, autocast=False),
        "boostr": lambda: finetune(config, ids),
        "boostr, recomputing": lambda: finetune(config, ids, recompute=True),
    }
    first = None
    for who, run in contestants.items():
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        try:
            rate = ids.numel() / float(torch.tensor(run(), dtype=torch.float64).diff().min())
            peak = torch.cuda.max_memory_allocated() / 1e9
        except torch.OutOfMemoryError:
            rate = peak = torch.nan
        first = first or (rate, peak)
        cells = f"{rate:.0f}", f"{rate / first[0]:.2f}x", f"{peak:.1f}", f"{peak / first[1]:.2f}x"
        print(f"| {name}, {who} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("generation", "training"))
    parser.add_argument("--compiled-peer", action="store_true", help="this adds some minutes")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    if args.only != "training":
        ceilings = speed.Ceilings(bandwidth(), torch.inf)
        print(f"\n{torch.cuda.get_device_name()}: {ceilings.bytes_per_second / 1e9:.0f} GB/s\n")
        print("| | Decoding | Of bandwidth | To transformers | To bf16 | Reading a prompt |")
        print("|---|--:|--:|--:|--:|--:|")
        for name in CONFIGS:
            generation(name, ceilings, args.compiled_peer)
    if args.only != "generation":
        print("\n| LoRA | Tokens/s | Ratio | Peak GB | Ratio |\n|---|--:|--:|--:|--:|")
        for name in CONFIGS:
            training(name)


if __name__ == "__main__":
    main()
