"""Decoding, prefill and LoRA on a GPU, beside transformers and peft, on random weights.

Each result is printed as soon as it is known. docs/performance.md gives the method.
"""

import argparse
import functools
import gc
import sys
from collections.abc import Callable
from typing import Any

import torch
from gpu_timing import (
    CARD,
    PRESENT,
    bandwidth,
    failures,
    machine,
    matmul_rate,
    now,
    print_profile,
    reported,
)

import boostr
from boostr.evaluation import speed

NEW_TOKENS, PROMPT = (128, 4096) if PRESENT else (4, 8)
RANK, ALPHA, LR, STEPS = 16, 32, 1e-5, 4
CONFIGS: dict[str, dict[str, Any]] = {
    "llama-8b": dict(
        model_type="llama",
        vocab_size=128256,
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=32,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=8192,
    ),
    "mamba2-2.7b": dict(
        model_type="mamba2",
        vocab_size=50288,
        hidden_size=2560,
        num_hidden_layers=64,
        num_heads=80,
        n_groups=1,
        tie_word_embeddings=True,
    ),
    "qwen3.5-9b": dict(model_type="qwen3_5_text", hidden_size=4096, num_hidden_layers=32),
}
_TINY = {
    "llama": dict(intermediate_size=64, num_attention_heads=2, num_key_value_heads=1),
    "mamba2": dict(num_heads=1, state_size=16),
    "qwen3_5_text": dict(
        num_hidden_layers=2,
        full_attention_interval=2,
        intermediate_size=64,
        num_attention_heads=1,
        num_key_value_heads=1,
        linear_num_key_heads=1,
        linear_num_value_heads=1,
    ),
}
# Without its own kernels, which need a build, transformers' Mamba2 fits no more than this.
BATCHES = {"llama": (4, 1024), "mamba2": (1, 512), "qwen3_5_text": (1, 1024)}
TARGETS = {"mamba2": ["in_proj"]}  # peft refuses out_proj


def config_of(name: str) -> dict[str, Any]:
    config = CONFIGS[name]
    small = dict(vocab_size=64, hidden_size=32, num_hidden_layers=1) | _TINY[config["model_type"]]
    return config if PRESENT else config | small


def ours(name: str, quant: str | None = None) -> Any:
    model = boostr.from_config(config_of(name), dtype="bfloat16", device=CARD)
    return boostr.quantize(model, quant) if quant else model


def theirs(name: str) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    with CARD:
        settings = transformers.AutoConfig.for_model(**config_of(name))
        return transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16).eval()


def decoding(model: Any, label: str, profile: bool) -> None:
    """Time `generate` after a prompt of one token, and after a long one without its prefill."""
    ceilings = speed.Ceilings(bandwidth(), torch.inf)

    def seconds(prompt: list[int], tokens: int) -> float:
        return speed.best_seconds(lambda: speed.generate_exactly(model, prompt, tokens), 3)

    long = speed.prompt_ids(model, PROMPT)
    rates = {
        0: NEW_TOKENS / seconds([1], NEW_TOKENS),
        PROMPT: NEW_TOKENS / (seconds(long, 2 * NEW_TOKENS) - seconds(long, NEW_TOKENS)),
    }
    for depth, rate in rates.items():
        share = rate / ceilings.decode(model, depth=depth + NEW_TOKENS * (3 if depth else 1) // 2)
        limit = f"{ceilings.bytes_per_second / 1e9:.0f} GB/s"
        print(f"{label}, decode after {depth}: {rate:.1f} tokens/s, {share:.1%} of {limit}")
    if profile:
        print_profile(lambda: speed.generate_exactly(model, [1], NEW_TOKENS), NEW_TOKENS)


def prefill(model: Any, label: str, profile: bool) -> None:
    rate, shares = speed.prefill_speed(model, PROMPT, repeats=5), []
    for products in 1, 64:  # the second takes about as long as the prefill
        flops = matmul_rate(products)
        share = rate / speed.Ceilings(torch.inf, flops).prefill(model, PROMPT, attention=True)
        shares.append(f"{share:.1%} of {flops / 1e12:.0f} TFLOP/s over {products} products")
    print(f"{label}, prefill: {rate:.0f} tokens/s, {', '.join(shares)}")
    if profile:
        print_profile(lambda: speed.prefill_speed(model, PROMPT, repeats=1))


def their_generation(model: Any, label: str, compiled: bool) -> None:
    """With a static cache, transformers compiles its decode step."""
    options = {"cache_implementation": "static"} if compiled else {}

    def seconds(prompt: int, count: int) -> float:
        ids = torch.ones(1, prompt, dtype=torch.int64, device=CARD)
        settings = dict(max_new_tokens=count, eos_token_id=None, do_sample=False, **options)
        return speed.best_seconds(lambda: model.generate(ids, **settings).tolist(), 2 + compiled)

    print(f"{label}, decode after 0: {NEW_TOKENS / seconds(1, NEW_TOKENS):.1f} tokens/s")
    if not compiled:
        print(f"{label}, prefill: {PROMPT / seconds(PROMPT, 1):.0f} tokens/s")


def finetune(name: str, ids: torch.Tensor, **options: Any) -> list[float]:
    targets, ends = TARGETS.get(CONFIGS[name]["model_type"]), list[float]()
    boostr.finetune(
        boostr.add_lora(ours(name), rank=RANK, alpha=ALPHA, targets=targets),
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


def their_finetune(name: str, ids: torch.Tensor, *, autocast: bool) -> list[float]:
    import peft

    targets = TARGETS.get(CONFIGS[name]["model_type"], "all-linear")
    lora = peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=targets)
    model, ids, ends = peft.get_peft_model(theirs(name), lora).train(), ids.to(CARD), []
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, LR, fused=True)
    for _ in range(STEPS):
        with torch.autocast(CARD.type, torch.bfloat16, enabled=autocast):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        ends.append(now())
    return ends


TRAINERS: dict[str, Callable[..., list[float]]] = {
    "boostr": finetune,
    "boostr, recomputing": functools.partial(finetune, recompute=True),
    "peft under autocast": functools.partial(their_finetune, autocast=True),
    "peft": functools.partial(their_finetune, autocast=False),
}


def training(name: str, who: str, profile: bool) -> None:
    config = config_of(name)
    ids = torch.randint(config["vocab_size"], BATCHES[config["model_type"]] if PRESENT else (2, 8))
    gc.collect()
    if PRESENT:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    step = float(torch.tensor(TRAINERS[who](name, ids), dtype=torch.float64).diff().min())
    peak = torch.cuda.max_memory_allocated() / 1e9 if PRESENT else torch.nan
    print(f"{name}, LoRA with {who}: {ids.numel() / step:.0f} tokens/s, {peak:.1f} GB at the peak")
    if profile and who == "boostr":
        print_profile(lambda: finetune(name, ids), STEPS, 36)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("piece", choices=("generation", "training", "transformers", "compiled"))
    parser.add_argument("--models", nargs="+", choices=CONFIGS, default=[*CONFIGS])
    parser.add_argument("--quants", nargs="+", default=["bf16", "int4"], help="or fp8, or int8")
    parser.add_argument("--profile", action="store_true", help="also print the time by kernel")
    args = parser.parse_args()
    print(machine())
    for name in args.models:
        if args.piece == "generation":
            for quant in args.quants:
                with reported(label := f"{name} in {quant}"):
                    model = ours(name, None if quant == "bf16" else quant)
                    decoding(model, label, args.profile)
                    prefill(model, label, args.profile)
        elif args.piece == "training":
            for who in TRAINERS:
                with reported(f"{name}, LoRA with {who}"):
                    training(name, who, args.profile)
        else:
            compiled = args.piece == "compiled"
            with reported(label := f"{name} in transformers{', compiled' * compiled}"):
                their_generation(theirs(name), label, compiled)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
