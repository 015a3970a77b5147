"""A program that was written against a released interface keeps working.

interface.json has each public name with its parameters. After adding to the interface, run this
file as a script to record that. It refuses to record a break.
"""

import dataclasses
import inspect
import json
from dataclasses import MISSING
from itertools import chain
from operator import attrgetter
from pathlib import Path

import pytest
import typer

import boostr
from boostr import models, ops, training
from boostr.cli.app import app
from boostr.generation import options as generation_options
from boostr.generation.request import Completion
from boostr.interop.lm_eval import BoostrLM
from boostr.models import layers, multimodal, registry
from boostr.training import options as training_options
from boostr.training.loop import Result

PINNED = Path(__file__).with_name("interface.json")
# Their constructors are private, or torch's, so only their members count.
UNCALLED = models.Cache, models.Output, models.Step, models.Config, layers.Mixer
MEMBERS = {
    "model": "forward new_cache config generation_config tokenizer device dtype embed_tokens "
    "layers norm lm_head recompute",
    "model.config": "vocab_size hidden_size num_hidden_layers tie_word_embeddings "
    "initializer_range context_length source",
    "cache": "lengths layers fork select detach replay.steps replay.in_python replay.obstacle "
    "reset_row copy_row can_trim trim snapshot restore",
    "attention_state": "keys values resized used",
    "mamba2_state": "conv ssm",
    "output": "logits loss last_hidden_state hidden_states aux_loss",
    "step": "mask seq_idx positions",
    "completion": "text tokens prompt_tokens finish_reason logprobs error reasoning",
    "result": "losses eval_losses eval_steps",
    "quantized_weight": "shape nbytes dequantize",
    "op": "kernel",
    "invalid_argument": "arg",
    "Branch": "beside",
    "GradientBucketManager": "num_buckets mark_grad_ready wait_and_unflatten reset",
}


def parameters(function):
    """Each as "name", or "name=default". Those after a "*" go by keyword alone."""
    found = []
    for p in inspect.signature(function).parameters.values():
        if p.kind is p.KEYWORD_ONLY and not any(name.startswith("*") for name in found):
            found.append("*")
        default = p.default.__name__ if callable(p.default) and p.default is not p.empty else None
        text = str(p.replace(annotation=p.empty))
        found.append(f"{p.name}={default}" if default else text)
    return [name for name in found if name != "self"]


def exports():
    for module in boostr, ops, models, layers, training:
        for name in module.__all__:
            value = getattr(module, name)
            is_error = inspect.isclass(value) and issubclass(value, Exception)
            plain = is_error or not callable(value) or value in UNCALLED
            yield f"{module.__name__}.{name}", [] if plain else parameters(value)


def members():
    sizes = dict(vocab_size=8, hidden_size=32, num_hidden_layers=1)
    model = boostr.from_config(dict(sizes, model_type="llama", intermediate_size=8, head_dim=2))
    mamba = boostr.from_config(dict(sizes, model_type="mamba2", num_heads=1, n_groups=1))
    model.tokenizer = object()
    owners = {
        "model": model,
        "model.config": model.config,
        "cache": model.new_cache(1, 1),
        "attention_state": model.new_cache(1, 1).layers[0],
        "mamba2_state": mamba.new_cache(1, 1).layers[0],
        "output": models.Output(None, kept_logits=0),
        "step": models.Step.uncached(1, 1, None, None, model.device),
        "completion": Completion([], [], "stop", None, ""),
        "result": Result([], [], []),
        "quantized_weight": boostr.quantize(mamba, "int8").lm_head.weight,
        "op": ops.rms_norm,
        "invalid_argument": ops.InvalidArgument("x", "", ""),
        "Branch": layers.Branch,
        "GradientBucketManager": training.GradientBucketManager,
    }
    for owner, names in MEMBERS.items():
        for name in names.split():
            value = attrgetter(name)(owners[owner])
            yield f"{owner}.{name}", parameters(value) if inspect.isroutine(value) else []


def options():
    for name, kind in ("generation", generation_options), ("training", training_options):
        derived = generation_options._DERIVED
        fields = [f for f in dataclasses.fields(kind.Options) if f.name not in derived]
        defaults = [f.default_factory() if f.default is MISSING else f.default for f in fields]
        pairs = zip(fields, defaults, strict=True)
        yield f"{name} options", ["*", *(f"{field.name}={default!r}" for field, default in pairs)]
    yield "lm-eval model_args", parameters(BoostrLM)


def commands():
    for name, command in typer.main.get_command(app).commands.items():
        words = {"argument": [], "option": []}
        for p in command.params:
            default = "" if p.required else f"={p.default!r}"
            words[p.param_type_name] += [flag + default for flag in (*p.opts, *p.secondary_opts)]
        yield f"boostr {name}", [*words["argument"], "*", *words["option"]]


def families():
    for name, family in registry._families.items():
        if family.config.__module__.startswith("boostr."):
            yield f"model_type {name}", []
    yield from ((f"model_type {name}", []) for name in multimodal.WRAPPERS)


def interface():
    return dict(sorted(chain(exports(), members(), options(), commands(), families())))


def split(names):
    """Those that may go by position, and the others."""
    at = next((i for i, name in enumerate(names) if name.startswith("*")), len(names))
    return names[:at], set(names[at:]) - {"*"}


def still_works(before, now):
    (first, named), (first_now, _) = split(before), split(now)
    added = set(now) - set(before)
    return (
        first_now[: len(first)] == first
        and named <= set(now)
        and all("=" in name or name.startswith("*") for name in added)
    )


def breaks(now):
    pinned = json.loads(PINNED.read_text())
    return [name for name in pinned if name not in now or not still_works(pinned[name], now[name])]


def test_what_was_promised_still_holds():
    assert breaks(interface()) == []


def test_nothing_is_exported_by_accident():
    assert interface() == json.loads(PINNED.read_text())


@pytest.mark.parametrize(
    ("now", "works"),
    [
        ("a b=1 c=2 * d=3 e=4", True),
        ("a b=1 d=3", True),
        ("a * b=1 d=3", False),
        ("a c=2 b=1 * d=3", False),
        ("a b=2 * d=3", False),
        ("a b=1 * d=3 e", False),
        ("a b=1", False),
    ],
)
def test_a_break_is_told_from_an_addition(now, works):
    assert still_works(["a", "b=1", "*", "d=3"], now.split()) is works


if __name__ == "__main__":
    if broken := breaks(now := interface()):
        raise SystemExit(f"programs would break on: {', '.join(broken)}")
    lines = (f"  {json.dumps(name)}: {json.dumps(names)}" for name, names in now.items())
    PINNED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
