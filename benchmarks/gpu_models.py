"""Decoding, prefill, serving and LoRA on a GPU, beside transformers and peft, on random weights.

Each result is printed as soon as it is known. docs/performance.md gives the method.
"""

import argparse
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import gpu_serving
import torch
from gpu_cases import run_cases
from gpu_shapes import CONFIGS, config_of, free_memory, held, ours, theirs
from gpu_timing import CARD, PRESENT, bandwidth, machine, matmul_rate, now, print_profile

import boostr
from boostr.evaluation import speed

NEW_TOKENS, PROMPT = (128, 4096) if PRESENT else (4, 8)
RANK, ALPHA, LR, STEPS = 16, 32, 1e-5, 4
DENSE = "llama-8b", "mamba2-2.7b", "qwen3.5-9b"
EXPERTS = "qwen3-30b-a3b/4", "gpt-oss-20b/2", "deepseek-v2-lite/2"
PIECES = ["generation", "training", "serving", "experts", "speculation", "formats"]
PIECES += "compiled", "transformers"
# Without its own kernels, which need a build, transformers' Mamba2 fits no more than this.
BATCHES = {"mamba2": (1, 512), "qwen3_5_text": (1, 1024)}
TARGETS = {"mamba2": ["in_proj"]}  # peft refuses out_proj


def decoding(name: str, quant: str, profile: bool) -> None:
    """Time `generate` after a prompt of one token, and after a long one without its prefill."""
    model, label = held(name, quant), f"{name} in {quant}"
    ceilings = speed.Ceilings(bandwidth(), torch.inf)

    def seconds(prompt: list[int], tokens: int) -> float:
        return speed.best_seconds(lambda: speed.generate_exactly(model, prompt, tokens), 3)

    long = speed.prompt_ids(model, PROMPT)
    for depth in 0, PROMPT:
        with gpu_serving.captures():
            if depth:
                rate = NEW_TOKENS / (seconds(long, 2 * NEW_TOKENS) - seconds(long, NEW_TOKENS))
            else:
                rate = NEW_TOKENS / seconds([1], NEW_TOKENS)
        share = rate / ceilings.decode(model, depth=depth + NEW_TOKENS * (3 if depth else 1) // 2)
        limit = f"{ceilings.bytes_per_second / 1e9:.0f} GB/s"
        print(f"{label}, decode after {depth}: {rate:.1f} tokens/s, {share:.1%} of {limit}")
    if profile:
        print_profile(lambda: speed.generate_exactly(model, [1], NEW_TOKENS), NEW_TOKENS)


def prefill(name: str, quant: str, profile: bool) -> None:
    model, label = held(name, quant), f"{name} in {quant}"
    rate, shares = speed.prefill_speed(model, PROMPT, repeats=5), []
    for products in 1, 64:  # the second takes about as long as the prefill
        flops = matmul_rate(products)
        share = rate / speed.Ceilings(torch.inf, flops).prefill(model, PROMPT, attention=True)
        shares.append(f"{share:.1%} of {flops / 1e12:.0f} TFLOP/s over {products} products")
    print(f"{label}, prefill: {rate:.0f} tokens/s, {', '.join(shares)}")
    if profile:
        print_profile(lambda: speed.prefill_speed(model, PROMPT, repeats=1))


def their_generation(name: str, compiled: bool) -> None:
    """With a static cache, transformers compiles its decode step."""
    model, label = theirs(name), f"{name} in transformers{', compiled' * compiled}"
    options = {"cache_implementation": "static"} if compiled else {}

    def seconds(prompt: int, count: int) -> float:
        ids = torch.ones(1, prompt, dtype=torch.int64, device=CARD)
        settings = dict(max_new_tokens=count, eos_token_id=None, do_sample=False, **options)
        return speed.best_seconds(lambda: model.generate(ids, **settings).tolist(), 2 + compiled)

    print(f"{label}, decode after 0: {NEW_TOKENS / seconds(1, NEW_TOKENS):.1f} tokens/s")
    if not compiled:
        print(f"{label}, prefill: {PROMPT / seconds(PROMPT, 1):.0f} tokens/s")


def finetune(name: str, ids: torch.Tensor, quant: str = "bf16", **options: Any) -> list[float]:
    targets, ends = TARGETS.get(CONFIGS[name]["model_type"]), list[float]()
    boostr.finetune(
        boostr.add_lora(ours(name, quant), rank=RANK, alpha=ALPHA, targets=targets),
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
    "boostr, a full batch": finetune,
    "boostr, int4": functools.partial(finetune, quant="int4"),
    "boostr, recomputing": functools.partial(finetune, recompute=True),
    "peft under autocast": functools.partial(their_finetune, autocast=True),
    "peft": functools.partial(their_finetune, autocast=False),
}


def training(name: str, who: str, profile: bool) -> None:
    config, shape = config_of(name), (4, 1024)
    if who.startswith("peft") or who == "boostr":  # these are compared, so their batches are equal
        shape = BATCHES.get(config["model_type"], shape)
    ids = torch.randint(config["vocab_size"], shape if PRESENT else (2, 8))
    free_memory()
    step = float(torch.tensor(TRAINERS[who](name, ids), dtype=torch.float64).diff().min())
    peak = torch.cuda.max_memory_allocated() / 1e9 if PRESENT else torch.nan
    rate = f"{ids.numel() / step:.0f} tokens/s in batches of {list(ids.shape)}"
    print(f"{name}, LoRA with {who}: {rate}, {peak:.1f} GB at the peak")
    if profile and who == "boostr":
        print_profile(lambda: finetune(name, ids), STEPS, 36)


def calls_of(piece: str, profile: bool) -> Iterator[tuple[Any, ...]]:
    """Yield each case as a function and its arguments, the most informative first."""
    product = itertools.product
    if piece == "generation":
        first = [(DENSE[0], "bf16"), (DENSE[0], "int4"), *product(DENSE[1:], ["bf16"])]
        for pair, run in product([*first, *product(DENSE[1:], ["int4"])], (decoding, prefill)):
            yield run, *pair, profile
    elif piece == "training":
        pairs = [*product(DENSE, ("boostr", "peft under autocast"))]
        pairs += product(DENSE[1:], ["boostr, a full batch"])
        pairs += product(DENSE[:1], ("boostr, int4", "boostr, recomputing", "peft"))
        yield from ((training, *pair, profile) for pair in pairs)
    elif piece == "serving":
        for name in DENSE:
            yield gpu_serving.engine, name
            for rows in (4, 16, 64) if name == DENSE[0] else (16,):
                yield gpu_serving.batch, name, "bf16", rows, profile and rows == 16
        yield gpu_serving.batch, DENSE[0], "int4", 16, profile
    elif piece == "experts":
        for name in EXPERTS:
            yield from ((run, name, "bf16", profile) for run in (decoding, prefill))
            yield gpu_serving.batch, name, "bf16", 16, False
        yield from ((training, name, "boostr", profile) for name in EXPERTS)
        yield from ((decoding, name, "int4", False) for name in EXPERTS)
    elif piece == "speculation":
        for name in DENSE:
            yield gpu_serving.verifying, name, "bf16"
            yield gpu_serving.speculating, name, None
        yield gpu_serving.speculating, DENSE[0], "llama-1b"
        yield gpu_serving.verifying, DENSE[0], "int4"
    elif piece == "formats":
        for quant, run in product(("Q4_K_M", "fp8", "int8", "Q6_K"), (decoding, prefill)):
            yield run, DENSE[0], quant, profile
    else:
        yield from ((their_generation, name, piece == "compiled") for name in DENSE)


def cases(args: argparse.Namespace) -> Iterator[tuple[str, Callable[[], None]]]:
    for run, *given in calls_of(args.piece, args.profile):
        label = " ".join([run.__name__, *(str(v) for v in given if not isinstance(v, bool))])
        if all(word in label for word in args.only):
            yield label, functools.partial(run, *given)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("piece", choices=PIECES)
    parser.add_argument("only", nargs="*", help="words that a case must have, such as llama int4")
    parser.add_argument("--profile", action="store_true", help="also print the time by kernel")
    args = parser.parse_args()
    print(machine())
    run_cases(functools.partial(cases, args))


if __name__ == "__main__":
    main()
