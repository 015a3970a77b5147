"""Times boostr, llama.cpp, ik_llama.cpp and transformers on the same weights, in one run.

Each model is a GGUF file, which all but transformers run. Or it is a checkpoint folder, with its
GGUF file beside it as FOLDER-bf16.gguf, or for --quant as FOLDER-Q8_0.gguf or FOLDER-Q4_0.gguf. The
contestants take turns, and each figure is the best of its rounds. docs/performance.md gives the
method.
"""

import argparse
import json
import sys
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from peers import Measure, Setting, settings

import boostr
from boostr.evaluation import speed
from boostr.evaluation.report import default_threads, machine_report
from boostr.models import Decoder
from boostr.runtime.bandwidth import measure_bandwidth

PEERS = "llama.cpp", "ik_llama.cpp"
PEER_FORMATS = {None: "bf16", "int8": "Q8_0", "int4": "Q4_0"}
MEASURES = {
    "prefill": Measure(prompt=512),
    "decode": Measure(new=128),
    "prefill-256": Measure(prompt=256),
    "decode-32": Measure(new=32),
    "batch-8": Measure(prompt=16, new=64, batch=8),
    "prefill-4096": Measure(prompt=4096),
    "decode-4096": Measure(prompt=4096, new=128),
}


def batch_speed(model: Decoder, batch: int, length: int, tokens: int) -> float:
    """Return the decoded tokens a second over all rows, without the time of the prefill."""
    prompts = [speed.prompt_ids(model, length, seed) for seed in range(batch)]

    def seconds(count: int) -> float:
        options = {**speed.GREEDY, "max_new_tokens": count, "batch_size": batch}
        return speed.best_seconds(lambda: list(boostr.generate_batch(model, prompts, **options)), 1)

    return batch * (tokens - 1) / (seconds(tokens) - seconds(1))  # the first token is the prefill's


def deep_decode_speed(model: Decoder, depth: int, tokens: int) -> float:
    """Return the decoded tokens a second, with `depth` tokens already in the cache."""
    filled = model.new_cache(1, depth + tokens + 1)
    speed.generate_exactly(model, speed.prompt_ids(model, depth), 0, cache=filled)
    cache = filled.fork()
    seconds = speed.best_seconds(lambda: speed.generate_exactly(model, [1], tokens, cache=cache), 1)
    return tokens / seconds


def time_boostr(model: Decoder, measure: Measure) -> float:
    if measure.batch > 1:
        return batch_speed(model, measure.batch, measure.prompt, measure.new)
    if measure.new and measure.prompt:
        return deep_decode_speed(model, measure.prompt, measure.new)
    if measure.new:
        return speed.decode_speed(model, measure.new, repeats=1)
    return speed.prefill_speed(model, measure.prompt, repeats=1)


def time_transformers(model: Any, measure: Measure) -> float:
    ids = torch.randint(model.config.vocab_size, (1, measure.prompt or 1))
    new = measure.new or 1
    options = dict(max_new_tokens=new, min_new_tokens=new, do_sample=False, pad_token_id=0)
    mask = torch.ones_like(ids)
    seconds = speed.best_seconds(lambda: model.generate(ids, attention_mask=mask, **options), 1)
    return (measure.new or measure.prompt) / seconds


def load_transformers(folder: Path, dtype: str) -> Callable[[Measure], float]:
    """In the weights' dtype or in fp32, whichever is the faster here for the measure."""
    import transformers

    transformers.logging.set_verbosity_error()
    load = transformers.AutoModelForCausalLM.from_pretrained
    models = [load(folder, dtype=name) for name in dict.fromkeys((dtype, "float32"))]

    def best(measure: Measure) -> float:
        brief = Measure(measure.prompt // 32, measure.new // 32)  # also warms up
        model = max(models, key=lambda one: max(time_transformers(one, brief) for _ in range(2)))
        return time_transformers(model, measure)

    return best


def fastest(choices: list[Setting], gguf: Path, measure: Measure) -> Callable[[], float]:
    """Try a peer's settings, on at most 512 tokens, and return a timer of the fastest."""
    brief = replace(measure, prompt=min(measure.prompt, 512))
    rates = {setting: setting.time(gguf, brief) for setting in choices}
    best = max(choices, key=rates.__getitem__)
    return lambda: max(best.time(gguf, measure), rates[best] * (brief == measure))


def compare(path: Path, name: str, model: Decoder, theirs: Any, args: Any) -> dict[str, Any]:
    measure = MEASURES[name]
    gguf = path if path.is_file() else Path(f"{path}-{PEER_FORMATS[args.quant]}.gguf")
    contestants: list[tuple[str, Callable[[], float]]] = [
        ("boostr", lambda: time_boostr(model, measure))
    ]
    for who, programs in zip(PEERS, (args.llama_cpp, args.ik_llama_cpp), strict=True):
        if programs:
            choices = settings(programs, fork=who != "llama.cpp")
            contestants.append((who, fastest(choices, gguf, measure)))
    if theirs and name in ("prefill", "decode"):
        contestants.append(("transformers", lambda: theirs(measure)))
    if measure.new:  # in every round, since a virtual machine's bandwidth can halve in a moment
        contestants.append(("bytes_per_second", measure_bandwidth))
    best = asdict(speed.Ceilings.measure(model.device))
    for _ in range(args.rounds):
        for who, time_it in contestants:
            best[who] = max(best.get(who, 0), time_it())
    limit = ceiling(speed.Ceilings(best["bytes_per_second"], best["flops"]), model, measure)
    return {"model": path.name.removesuffix(".gguf"), "measure": name, **best, "ceiling": limit}


def ceiling(ceilings: speed.Ceilings, model: Decoder, measure: Measure) -> float:
    if not measure.new:
        return ceilings.prefill(model, measure.prompt, attention=measure.prompt > 512)
    depth = measure.prompt + measure.new // 2
    return ceilings.decode(model, batch=measure.batch, depth=depth)


def table(rows: list[dict[str, Any]]) -> str:
    """The ratio is to the faster peer."""
    names = [who for who in ("boostr", *PEERS, "transformers") if any(who in row for row in rows)]
    lines = [f"| model | measure | {' | '.join(names)} | ratio | of ceiling |"]
    lines.append("|---|---|" + "--:|" * (len(names) + 2))
    for row in rows:
        ours, peer = row["boostr"], max(row.get(who, 0) for who in PEERS)
        cells = [row["model"], row["measure"]]
        cells += [f"{row[who]:.{int(row[who] < 100)}f}" if who in row else "" for who in names]
        cells += [f"{ours / peer:.2f}x" if peer else "", f"{ours / row['ceiling']:.0%}"]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--llama-cpp", type=Path, metavar="BIN", help="its folder of programs")
    parser.add_argument("--ik-llama-cpp", type=Path, metavar="BIN", help="the same for the fork")
    parser.add_argument("--measures", nargs="+", choices=MEASURES, default=["prefill", "decode"])
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--quant", choices=["int8", "int4"])
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-transformers", action="store_true")
    parser.add_argument("--json", type=Path, help="also write the figures here, for plot.py")
    args = parser.parse_args()
    if args.llama_cpp and args.dtype != "bfloat16":
        parser.error("llama.cpp is compared on bf16 weights only")
    torch.set_num_threads(args.threads)

    rows = []
    for path in args.models:
        model = boostr.load(path, dtype=None if path.is_file() else args.dtype, quant=args.quant)
        is_alone = args.no_transformers or args.quant or path.is_file()
        theirs = None if is_alone else load_transformers(path, args.dtype)
        speed.prefill_speed(model, 512, repeats=1)  # warms up
        for name in args.measures:
            print(f"{path.name}: {name}", file=sys.stderr)
            rows.append(compare(path, name, model, theirs, args))
            print(rows[-1], file=sys.stderr)
        del model, theirs  # or two models would be in memory while the next one loads

    machine = machine_report()
    flops = [row["flops"] / 1e9 for row in rows]
    decoding = [row for row in rows if MEASURES[row["measure"]].new] or rows
    bandwidth = [row["bytes_per_second"] / 1e9 for row in decoding]
    print("{processor}, {instruction_set}, {threads} threads;".format(**machine), end=" ")
    print(f"ceilings {min(flops):.0f} to {max(flops):.0f} GFLOP/s", end=" ")
    print(
        f"and {min(bandwidth):.0f} to {max(bandwidth):.0f} GB/s. Tokens a second:\n\n{table(rows)}"
    )
    if args.json:
        args.json.write_text(json.dumps({"machine": machine, "rows": rows}, indent=1))


if __name__ == "__main__":
    main()
