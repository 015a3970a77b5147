"""A family from someone else's code."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from typing import Literal

import pytest
import torch
import transformers
from torch import nn

import boostr
import tiny
import zoo
from boostr.models import Config, Decoder, State, layers, registry

SIZES = dict(vocab_size=tiny.VOCAB, hidden_size=16, num_hidden_layers=2)


@pytest.fixture(autouse=True)
def _forgotten_afterwards(monkeypatch):
    monkeypatch.setattr(registry, "_families", dict(registry._families))


@dataclass(eq=False)
class Previous(State):
    token: torch.Tensor


class Shift(nn.Module):
    """Adds a share of the token before. It is made of torch's own parts."""

    replayable = True

    def __init__(self, dim, persistent=True, device=None):
        super().__init__()
        self.out = nn.Linear(dim, dim)
        self.share = nn.Parameter(torch.full((dim,), 0.5))
        self.register_buffer("gain", torch.full((dim,), 2.0, device=device), persistent=persistent)

    def initialize_weights(self, std):
        self.out.bias.zero_()

    def new_state(self, batch, max_length, dtype):
        return Previous(torch.empty(batch, 1, len(self.share), dtype=dtype))

    def forward(self, x, step, state):
        first = torch.zeros_like(x[:, :1]) if state is None else state.token
        before = torch.cat([first, x[:, :-1]], 1)
        if state is not None:
            state.token.copy_(x[:, -1:])
        return self.out(x + before * self.share) * self.gain


def register(**options):
    @boostr.family("shift")
    def shift(config):
        dim = config.hidden_size
        branches = (
            layers.Branch(norm=layers.RMSNorm(dim, 1e-5), mixer=Shift(dim, **options))
            for _ in range(config.num_hidden_layers)
        )
        return Decoder(config, map(layers.Block, branches), layers.RMSNorm(dim, 1e-5))

    return boostr.from_config({"model_type": "shift", **SIZES})


def test_a_mixer_of_ones_own_trains_saves_quantises_and_is_replayed(tmp_path):
    model, ids = register(), tiny.ids(1, 6)
    mixer = model.layers[0].mixer
    assert (mixer.share == 0.5).all() and (mixer.gain == 2).all() and mixer.out.weight.std() > 0.1
    mixer.gain += 1
    losses = boostr.finetune(model, tiny.rows(9), tmp_path, steps=3, lr=1e-2).losses
    assert losses[-1] < losses[0]
    for quant, tolerance in (None, 1e-4), ("int8", 2e-2):
        loaded = boostr.load(tmp_path, quant=quant)
        with torch.no_grad():
            cache = loaded.new_cache(1, 6)
            got = [loaded(part, cache=cache).logits for part in ids.split([3, 1, 1, 1], 1)]
            tiny.assert_matches(torch.cat(got, 1), model(ids).logits, tolerance)
        assert cache.replay.steps == 2


def test_a_buffer_that_is_not_saved_must_be_made_on_the_cpu(tmp_path):
    boostr.save(register(persistent=False), tmp_path)
    with pytest.raises(boostr.CheckpointError, match=r'gain of Shift.*device="cpu"'):
        boostr.load(tmp_path)
    register(persistent=False, device="cpu")
    assert (boostr.load(tmp_path).layers[0].mixer.gain == 2).all()


class Typed(Config):
    width: int
    rate: float = 0.5
    window: int | None = 7
    kinds: tuple[Literal["a", "b"], ...] = ("a",)


def test_a_configs_fields_are_read_by_their_types():
    def read(**values):
        return Typed.from_dict({"model_type": "typed", **SIZES, **values})

    config = read(width=3.0, rate=None, window=None, kinds=["b", "a"], other=1)
    assert (config.width, config.rate, config.window, config.kinds) == (3, 0.5, None, ("b", "a"))
    assert Typed.from_dict(json.loads(json.dumps(config.to_dict()))) == config
    assert read(width=1).window == 7
    for values, key in ({}, "'width' is missing"), ({"width": 1, "kinds": ["c"]}, r"kinds\[0\]"):
        with pytest.raises(boostr.CheckpointError, match=key):
            read(**values)


@pytest.mark.parametrize(
    "kind", [list[int], int | float, tuple[int, str], Literal[2, 4], dict], ids=str
)
def test_a_field_of_an_unreadable_type_is_refused(kind):
    config = type("Odd", (Config,), {"__annotations__": {"odd": kind}, "odd": None})
    with pytest.raises(TypeError, match=r"cannot read Odd\.odd"):
        boostr.family("odd", config=config)(lambda config: None)


class Wrapped(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.inner = layers.MixtureOfExperts(
            layers.Router(dim, 4, 2), layers.GatedMLP(dim, 8, experts=4)
        )

    def forward(self, x, step):
        return 2 * self.inner(x, step)


def test_experts_inside_a_layer_of_ones_own_are_balanced():
    class Balanced(Config):
        router_aux_loss_coef: float = 0
        output_router_logits: bool = True

    @boostr.family("wrapped")
    def wrapped(config: Balanced):
        return Decoder(
            config, [layers.Block(layers.Branch(mlp=Wrapped(16)))], layers.RMSNorm(16, 1e-5)
        )

    ids = tiny.ids(1, 9)
    model = boostr.from_config({"model_type": "wrapped", "router_aux_loss_coef": 3, **SIZES})
    out = model(ids, labels=ids)
    plain = nn.functional.cross_entropy(out.logits[0, :-1], ids[0, 1:])
    assert out.aux_loss > 1
    tiny.assert_matches(out.loss, plain + 3 * out.aux_loss)


@pytest.mark.parametrize(
    ("unknown", "nearest"),
    [
        ("gemma3n", "gemma3"),
        ("qwen2_moe", "qwen3_moe"),
        ("dots1", "deepseek_v3"),  # by its keys
        ("ernie4_5", "llama"),
    ],
)
def test_an_unknown_model_type_is_refused_before_its_weights(unknown, nearest, tmp_path):
    transformers.AutoConfig.for_model(unknown).save_pretrained(tmp_path)
    expected = f"'{unknown}'.*nearest family is {nearest}\\..*docs/families.md"
    with pytest.raises(boostr.CheckpointError, match=expected) as caught:
        boostr.load(tmp_path)
    assert all(name in str(caught.value) for name in zoo.FAMILIES)


def test_the_command_line_finds_a_family_in_an_installed_package(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text((tiny.ROOT / "examples/new_hybrid.py").read_text())
    (package := tmp_path / "mine-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[boostr.plugins]\nbroken = absent\nmine = mine\n")
    monkeypatch.syspath_prepend(tmp_path)
    __import__("mine")
    boostr.save(boostr.from_config({"model_type": "tandem", **SIZES}), tmp_path / "model")
    command = [sys.executable, "-m", "boostr", "info", "--json", "--model", tmp_path / "model"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    found = json.loads(done.stdout)["model"]
    assert (found["model_type"], found["replay_obstacle"]) == ("tandem", None)
    assert "the plugin broken does not load" in done.stderr


@pytest.mark.parametrize("adapted", [False, True])
def test_buffers_that_training_changes_are_saved_and_resumed(tmp_path, adapted):
    def start():
        torch.manual_seed(0)
        model = boostr.load(tmp_path / "base")
        model.layers[0].mixer.register_forward_pre_hook(drift)
        return boostr.add_lora(model) if adapted else model

    def drift(layer, _):
        layer.gain += 0.1

    boostr.save(register(), tmp_path / "base")
    rows, options = tiny.rows(9), dict(lr=0.0)
    want = boostr.finetune(start(), rows, None, steps=3, **options).losses
    boostr.finetune(start(), rows, tmp_path / "out", steps=2, **options)
    assert (
        boostr.finetune(start(), rows, tmp_path / "out", steps=3, resume=True, **options).losses
        == want
    )
    assert boostr.load(tmp_path / "out").layers[0].mixer.gain.tolist() == pytest.approx([2.3] * 16)
