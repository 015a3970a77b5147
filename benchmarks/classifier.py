"""Tunes a model to classify questions, with boostr's commands and with transformers and peft.

The data is Xin Li and Dan Roth's, from `nltk.download("qc")`. Both sides get the same rows in the
same order, and the same settings. Each figure comes from a fresh process, on Linux.
docs/evaluating.md has the results.
"""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

NAMES = dict(ABBR="abbreviation", DESC="description", ENTY="entity", HUM="person")
NAMES |= dict(LOC="location", NUM="number")
SYSTEM = "Classify the question."
# An untuned model cannot know the labels, so its prompt names them.
EXPLAINED = (
    "Classify the question by the kind of answer that it asks for. Reply with one word: "
    "abbreviation, description, entity, person, location or number."
)
RANK, ALPHA, BATCH, LR = 16, 32, 8, 5e-4  # all but the last are boostr's defaults


def write_tables(corpus: Path, folder: Path, rows: int, test_rows: int) -> None:
    """Write train.csv and test.csv. No question of the test is among those to train on."""

    def read(name: str) -> list[tuple[str, str]]:
        lines = (corpus / name).read_text("latin-1").splitlines()
        return [(line.split(" ", 1)[1], NAMES[line.split(":")[0]]) for line in lines]

    test = read("test.txt")
    asked = {text.lower() for text, _ in test}
    train = [row for row in read("train.txt") if row[0].lower() not in asked]
    random.Random(0).shuffle(train)
    for name, table in ("train.csv", train[:rows]), ("test.csv", test[:test_rows]):
        with (folder / name).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("text", "label"), *table])


def measured(folder: Path, *arguments: object) -> tuple[Any, float, int]:
    """Run Python, and return the JSON that it prints, its seconds and its peak memory in bytes."""
    start, command = time.perf_counter(), [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{' '.join(command)} failed")
    return json.loads(printed), time.perf_counter() - start, usage.ru_maxrss * 1024


def conversations(name: str) -> list[tuple[list[dict[str, str]], str]]:
    with open(name, newline="", encoding="utf-8") as file:
        system = {"role": "system", "content": SYSTEM}
        rows = csv.DictReader(file)
        return [([system, {"role": "user", "content": row["text"]}], row["label"]) for row in rows]


def peft_train(model_name: str) -> dict[str, Any]:
    """Train as boostr does: on the label and its end token, with the same optimiser's settings."""
    import peft
    import torch
    import transformers

    from boostr.ops.cpu.isa import multiplies_bf16

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(model_name)
    rows = []
    for messages, label in conversations("train.csv"):
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        answer = [*tokenizer.encode(label, add_special_tokens=False), tokenizer.eos_token_id]
        rows.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype="float32")
    config = peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear")
    model: Any = peft.get_peft_model(base, config).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, LR, weight_decay=0, fused=True)
    starts = range(0, len(rows), BATCH)
    cosine: Any = transformers.get_cosine_schedule_with_warmup
    schedule = cosine(optimizer, round(0.05 * len(starts)), len(starts))
    padded, losses = transformers.DataCollatorForSeq2Seq(tokenizer), []
    for start in starts:
        with torch.autocast("cpu", torch.bfloat16, enabled=multiplies_bf16()):
            loss = model(**padded(rows[start : start + BATCH]), use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    model.save_pretrained("peft")
    return {"losses": losses}


def peft_test(model_name: str) -> dict[str, Any]:
    import peft
    import transformers

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(model_name, padding_side="left")
    base = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype="float32")
    tuned: Any = peft.PeftModel.from_pretrained(base, "peft")
    model, rows, correct = tuned.merge_and_unload().eval(), conversations("test.csv"), 0
    for start in range(0, len(rows), 32):
        chats, labels = zip(*rows[start : start + 32], strict=True)
        batch = tokenizer.apply_chat_template(
            list(chats), add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        ids = model.generate(**batch, max_new_tokens=8, do_sample=False)
        new = ids[:, batch["input_ids"].shape[1] :]
        answers = tokenizer.batch_decode(new, skip_special_tokens=True)
        correct += sum(a.strip().lower() == b for a, b in zip(answers, labels, strict=True))
    return {"accuracy": correct / len(rows)}


def compare(model: str, folder: Path, who: list[str]) -> None:
    def boostr(*arguments: object) -> tuple[Any, float, int]:
        return measured(folder, "-m", "boostr", *arguments, "--json")

    def tested(name: str, *flags: str) -> str:
        found = boostr("eval", "--model", name, "--data", "test.csv", *flags)[0]
        commonest = max(found["labels"].values(), default=0) / found["answers"]
        print(f"commonest label: {commonest:.1%};", *found["confusions"][:5], file=sys.stderr)
        return f"{found['accuracy']:.1%}"

    def show(name: str, accuracy: str, run: tuple[Any, float, int] | None = None) -> None:
        costs = "| | |"
        if run:
            costs = f"{len(run[0]['losses'])} | {run[1] / 60:.1f} | {run[2] / 1e9:.2f} |"
        print(f"| {name} | {accuracy} | {costs}", flush=True)

    print("| | accuracy | steps | minutes | peak GB |\n|---|--:|--:|--:|--:|")
    if "before" in who:
        show("before", tested(model, "--system", EXPLAINED))
        show("before, held to the labels", tested(model, "--system", EXPLAINED, "--hold-labels"))
    if "boostr" in who:
        flags = "--system", SYSTEM, "--lr", LR, "--no-shuffle", "--output", "trec", "--overwrite"
        run = boostr("finetune", "--model", model, "--data", "train.csv", *flags)
        show("boostr", tested("trec"), run)
        show("boostr, answering freely", tested("trec", "--no-hold-labels"))
    if "peft" in who:
        script = Path(__file__).resolve(), model, "-", "--part"
        run = measured(folder, *script, "train")
        found = measured(folder, *script, "test")[0]
        show("transformers and peft, answering freely", f"{found['accuracy']:.1%}", run)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("corpus", type=Path, help="the folder with train.txt and test.txt")
    parser.add_argument("--rows", type=int, default=1200, help="to train on, of about 5,400")
    parser.add_argument("--test-rows", type=int, default=500)
    parser.add_argument("--keep", type=Path, help="a folder for the CSV files and the adapters")
    sides = ["before", "boostr", "peft"]
    parser.add_argument("--who", nargs="*", choices=sides, default=sides)
    parser.add_argument("--part", choices=["train", "test"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.part:
        return print(json.dumps((peft_train if args.part == "train" else peft_test)(args.model)))
    with tempfile.TemporaryDirectory() as scratch:
        (folder := args.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        write_tables(args.corpus, folder, args.rows, args.test_rows)
        model = os.path.abspath(args.model) if os.path.exists(args.model) else args.model
        if args.who:
            compare(model, folder, args.who)


if __name__ == "__main__":
    main()
