"""Learning from rewards with TRL's GRPOTrainer, which samples on boostr's engine.

The model must pick the one word of four that is of a given kind. It is never shown an answer, only
rewarded for a right one. The held-out questions use words that training never does.

python examples/with_grpo.py HuggingFaceTB/SmolLM2-135M-Instruct out
"""

import argparse
import random
import re
from typing import Any

import datasets
import torch
import trl

import boostr

KINDS = {
    "an animal": "dog horse tiger sheep rabbit wolf cat cow lion goat monkey bear",
    "a fruit": "apple pear mango cherry lemon plum banana grape peach melon apricot lime",
    "a color": "red green purple black pink brown blue yellow white gray violet beige",
    "a tool": "hammer drill wrench axe chisel rake shovel saw pliers spade knife screwdriver",
    "a vehicle": "car train boat van bicycle taxi bus truck ship tram plane scooter",
    "a job": "nurse pilot farmer lawyer baker judge doctor teacher chef dentist actor plumber",
}
TOKENS = 12  # in an answer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("output")
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--held-out", type=int, default=200, help="how many questions to score")
args = parser.parse_args()
random.seed(0)
torch.manual_seed(0)


def question(half: int) -> dict[str, Any]:
    """Make a question from the first or the second half of each kind's words."""
    kinds = random.sample([*KINDS], 4)
    words = [random.choice(KINDS[kind].split()[6 * half :][:6]) for kind in kinds]
    right = random.randrange(4)
    text = f"Which of these is {kinds[right]}: {', '.join(words)}?"
    return {"prompt": [{"role": "user", "content": text}], "words": words, "answer": words[right]}


def is_right(text: str, words: list[str], answer: str) -> bool:
    """An answer may be worded in any way, but must name the right word and none of the others."""
    return set(re.findall("[a-z]+", text.lower())) & set(words) == {answer}


def reward(completions: Any, words: Any, answer: Any, **_: Any) -> list[float]:
    """TRL passes a list of each: the model's replies, and the dataset's other columns."""
    texts = [completion[0]["content"] for completion in completions]
    return [float(right) for right in map(is_right, texts, words, answer)]


def report(when: str) -> None:
    prompts = [row["prompt"] for row in held_out]
    done = [*boostr.generate_batch(model, prompts, max_new_tokens=TOKENS, temperature=0)]
    pairs = zip(done, held_out, strict=True)
    right = sum(is_right(reply.text, row["words"], row["answer"]) for reply, row in pairs)
    print(f"{when}: {right} of {len(held_out)} held-out answers are right, such as:")
    for reply, [message] in zip(done[:3], prompts, strict=False):
        print(f"  {message['content']} {reply.text!r}")


held_out = [question(1) for _ in range(args.held_out)]
model = boostr.add_lora(boostr.load(args.model))
config = trl.GRPOConfig(
    args.output,
    max_steps=args.steps,
    per_device_train_batch_size=16,  # two questions, with eight answers to each
    num_generations=8,
    max_completion_length=TOKENS,
    learning_rate=5e-4,
    bf16=False,  # the frozen weights keep their own dtype, so autocast is not needed
    activation_checkpointing=False,
    use_cpu=not torch.cuda.is_available(),
)
rows = datasets.Dataset.from_list([question(0) for _ in range(2 * args.steps)])
report("Before")
trainer = trl.GRPOTrainer(boostr.as_transformers(model), reward, config, rows)
trainer.train()
model.eval()
report("After")
trainer.save_model()
