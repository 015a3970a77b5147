"""Times work on many prompts, made from GSM8K: answering, scoring in lm-eval, and JSON schemas.

TRAIN and TEST are JSONL files with the keys `question` and `answer`.
"""

import argparse
import json
import random
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

import boostr

T = TypeVar("T")
SCHEMA = {
    "type": "object",
    "properties": {
        "topic": {"type": "string", "maxLength": 40},
        "steps": {"type": "array", "items": {"type": "string"}, "minItems": 2},
        "answer": {"type": "number"},
    },
    "required": ["topic", "steps", "answer"],
    "additionalProperties": False,
}


def timed(work: Callable[[], T]) -> tuple[float, T]:
    start, result = time.perf_counter(), work()
    return time.perf_counter() - start, result


def rows_of(path: Path, count: int) -> list[dict[str, str]]:
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()[:count]]


def answering(args: Any) -> None:
    """Greedy, for at most 128 tokens, behind five examples."""
    import transformers

    asked = "Question: {question}\nAnswer:"
    examples = "".join((asked + " {answer}\n\n").format(**row) for row in rows_of(args.train, 5))
    prompts = [examples + asked.format(**row) for row in rows_of(args.test, args.count)]
    model = boostr.load(args.model)

    def ours(size: int | None) -> int:
        options = dict(chat=False, temperature=0, max_new_tokens=128, batch_size=size)
        options["speculate"] = False
        return sum(len(done.tokens) for done in boostr.generate_batch(model, prompts, **options))

    for size in None, 32:
        seconds, tokens = timed(partial(ours, size))
        print(f"boostr, batch {size or 'default'}: {seconds:.1f} s, {tokens} tokens", flush=True)
    if not args.batch_sizes:
        return
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model, padding_side="left")
    peer: Any = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=args.peer_dtype)
    prompts.sort(key=len)  # for the least padding

    def theirs(some: list[str], size: int) -> None:
        for at in range(0, len(some), size):
            inputs = tokenizer(some[at : at + size], padding=True, return_tensors="pt")
            peer.generate(**inputs, do_sample=False, max_new_tokens=128)

    best, *others = args.batch_sizes
    if others:
        each = {n: timed(partial(theirs, prompts[:n], n))[0] / n for n in args.batch_sizes}
        print(
            "transformers, seconds a prompt in one batch:",
            {n: round(s, 2) for n, s in each.items()},
        )
        best = min(each, key=each.__getitem__)
    print(f"transformers, batch {best}: {timed(partial(theirs, prompts, best))[0]:.1f} s")


def _choices(row: dict[str, str], letters: bool) -> dict[str, Any]:
    right = int(row["answer"].rpartition("#### ")[2].replace(",", ""))
    values = [right, right + 1, 2 * right + 2, 10 * right + 5]
    random.Random(row["question"]).shuffle(values)
    listed = "".join(f"{a}. {value}\n" for a, value in zip("ABCD", values, strict=True)) * letters
    return {
        "text": f"Question: {row['question']}\n{listed}Answer:",
        "choices": [*"ABCD"] if letters else [*map(str, values)],
        "gold": values.index(right),
    }


def scoring(args: Any) -> None:
    """Four numbers to choose from, bare or by letter, in fp32. All of the harness is timed."""
    import datasets
    import lm_eval
    from lm_eval.api.registry import get_model
    from lm_eval.tasks import TaskManager

    import boostr.interop.lm_eval  # noqa: F401

    def evaluate(lm: Any, letters: bool, shots: int) -> tuple[float, torch.Tensor]:
        splits = {"train": rows_of(args.train, 5), "test": rows_of(args.test, args.count)}
        data = {
            name: datasets.Dataset.from_list([_choices(row, letters) for row in rows])
            for name, rows in splits.items()
        }
        task = dict(
            task="sums",
            custom_dataset=lambda **_: datasets.DatasetDict(data),
            test_split="test",
            fewshot_split="train",
            fewshot_config={"sampler": "first_n"},
            output_type="multiple_choice",
            doc_to_text="text",
            doc_to_choice="choices",
            doc_to_target="gold",
        )
        manager = TaskManager(include_defaults=False)
        report = lm_eval.simple_evaluate(lm, tasks=[task], num_fewshot=shots, task_manager=manager)
        scores = [[p for p, _ in row["filtered_resps"]] for row in report["samples"]["sums"]]
        return report["results"]["sums"]["acc,none"], torch.tensor(scores)

    def make(kind: str, size: int) -> Any:
        return get_model(kind)(args.model, dtype="float32", device="cpu", batch_size=size)

    ours, peers = make("boostr", 1), {size: make("hf", size) for size in args.batch_sizes}
    for letters, shots in (False, 0), (True, 0), (True, 5):
        seconds, (accuracy, scores) = timed(partial(evaluate, ours, letters, shots))
        print(
            f"{'letters' if letters else 'numbers'}, {shots} examples: {seconds:.1f} s, {accuracy}"
        )
        for size, peer in peers.items():
            theirs, (accuracy, exact) = timed(partial(evaluate, peer, letters, shots))
            print(
                f"  hf, batch {size}: {theirs:.1f} s, {theirs / seconds:.2f}x, {accuracy}, "
                f"differing by at most {(scores - exact).abs().max():.1e}",
                flush=True,
            )


def schema(args: Any) -> None:
    """Against free answers of the same length, in turns, less the time to the first token."""
    questions = [f"Answer in JSON. {row['question']}" for row in rows_of(args.test, 8)]
    for quant in None, "int4":
        model = boostr.load(args.model, quant=quant)
        answer = partial(boostr.generate, model, temperature=0, ignore_eos=True, speculate=False)
        setup = timed(partial(answer, "Hi", json_schema=SCHEMA, max_new_tokens=0))[0]
        totals = torch.zeros(3)  # seconds to the first token, held, and free
        tokens = 0
        for question in questions:
            count = len(answer(question, json_schema=SCHEMA, max_new_tokens=96).tokens)
            ways = (None, 1), (SCHEMA, count), (None, count)
            runs = [partial(answer, question, json_schema=s, max_new_tokens=n) for s, n in ways]
            totals += torch.tensor([[timed(run)[0] for run in runs] for _ in range(3)]).amin(0)
            tokens += count - 1
        held, free = (tokens / (totals[1:] - totals[0])).tolist()
        print(
            f"{quant or 'as stored'}: {held:.0f} tokens/s against {free:.0f}, "
            f"{1 - held / free:.1%} fewer; {setup:.1f} s to set up"
        )


def main() -> None:
    measures = {measure.__name__: measure for measure in (answering, scoring, schema)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--count", type=int, default=200, help="of questions")
    parser.add_argument("--batch-sizes", type=int, nargs="*", default=[1, 8, 32], help="the peer's")
    parser.add_argument("--peer-dtype", default="bfloat16", help="for answering")
    args = parser.parse_args()
    measures[args.measure](args)


if __name__ == "__main__":
    main()
