"""`boostr.check` passes right layers, names wrong ones, and leaves the model as it was."""

import random
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import boostr
import tiny
import zoo
from boostr.models import State, layers

DIM = 48


@dataclass(eq=False)
class Sum(State):
    total: torch.Tensor


class Running(layers.Mixer):
    """A running sum behind a gate and a projection that start at zero, with one `flaw` or none."""

    def __init__(self, flaw=None):
        super().__init__()
        self.flaw, self.gate, self.out = flaw, nn.Parameter(torch.zeros(())), nn.Linear(DIM, DIM)
        nn.init.zeros_(self.out.weight)

    def new_state(self, batch, max_length, dtype):
        return Sum(torch.empty(batch, DIM, dtype=dtype))

    def forward(self, x, step, state):
        flaw, sums = self.flaw, []
        total = torch.zeros_like(x[:, 0]) if state is None else state.total
        if flaw == "on the module" and state is not None and step.positions[0, 0] > 0:
            total = self.kept
        ignores_pads = flaw == "pads" or (flaw == "cached pads" and state is not None)
        for t in range(x.shape[1]):
            if step.seq_idx is not None and flaw != "documents":
                total = total * (step.positions[:, t, None] != 0)
            total = total + x[:, t] * (step.mask is None or ignores_pads or step.mask[:, t, None])
            sums.append(total)
        if flaw == "on the module":
            self.kept = total
        elif state is not None and flaw != "forgets":
            state.total.copy_(total)
        out = torch.stack(sums, 1)
        if flaw == "future":
            out = out + 0.01 * x.mean(1, keepdim=True)
        elif flaw == "rows":
            out = out + x.mean(0)
        elif flaw == "first row":
            out = out + step.positions[:1, :, None] * (state is not None and step.mask is None)
            out = out + step.positions[..., None] * (state is None or step.mask is not None)
        elif flaw == "random":
            out = out * random.random()
        elif flaw == "raises" and step.mask is not None:
            raise NotImplementedError("no masks")
        return self.out(out) * self.gate


def with_mixer(mixer, dtype=torch.float32):
    model = tiny.model("llama")
    model.layers[1].self_attn = mixer
    return model.to(dtype)


def broken(model):
    """The layer that `check` names, and the properties that it lists."""
    with pytest.raises(AssertionError) as error:
        boostr.check(model)
    first, *lines = str(error.value).splitlines()
    return first.removesuffix(" breaks:"), [line[2:].partition(":")[0] for line in lines]


@pytest.mark.parametrize("name", ["phi3", "gpt2", "gpt_oss", "falcon_h1", "qwen3_next", "lfm2_moe"])
def test_built_in_families_pass(name):
    assert boostr.check(zoo.model(name).bfloat16()) is None


@pytest.mark.parametrize(
    ("name", "quant"), [("llama", "fp8"), ("deepseek_v3", "int4"), ("gemma4_text", "Q4_K_M")]
)
def test_quantised_and_adapted_models_pass(name, quant):
    model = boostr.add_lora(boostr.quantize(zoo.model(name, hidden_size=64).half(), quant))
    model.kv_dtype = "int8" if name == "llama" else None
    with torch.no_grad():
        want = model(ids := tiny.ids(1, 5)).logits
        boostr.check(model)
        assert torch.equal(model(ids).logits, want)


@pytest.mark.hub
def test_smollm2_passes(smol):
    assert boostr.check(smol) is None


def test_a_right_mixer_passes():
    assert boostr.check(with_mixer(Running(), torch.bfloat16)) is None


@pytest.mark.parametrize(
    ("flaw", "lacked"),
    [
        ("random", "the same input gives the same output"),
        ("future", "causality"),
        ("forgets", "cached equals whole"),
        ("rows", "rows are independent"),
        ("on the module", "snapshot, restore, fork and reset agree"),
        ("first row", "rows of a cache can differ in length"),
        ("documents", "packed equals alone"),
        ("pads", "padding changes nothing"),
        ("raises", "padding changes nothing"),
        ("cached pads", "padding changes nothing in a cache"),
    ],
)
def test_a_flaw_is_named_behind_zero_weights_and_in_bf16(flaw, lacked):
    layer, properties = broken(with_mixer(Running(flaw), torch.bfloat16))
    assert (layer, properties[0]) == ("layers.1.self_attn (Running)", lacked)
    assert len(properties) == 1 or flaw in ("rows", "on the module")


def test_the_first_layer_is_named_whatever_it_lacks():
    model = with_mixer(Running("documents"))
    model.layers.append(layers.Block(layers.Branch(mixer=Running("future"))))
    assert broken(model) == ("layers.1.self_attn (Running)", ["packed equals alone"])


@dataclass(eq=False)
class Inputs(State):
    held: torch.Tensor  # [B, T, DIM]


class Growing(Inputs):
    def resized(self, batch, max_length):
        return self.map(lambda t: t.new_empty(batch, max_length, DIM, device="meta"))

    def used(self, length):
        return self.map(lambda t: t[:, :length])


class BadTrim(Growing):
    def can_trim(self, held):
        return True

    def trim(self, row, held, length):
        pass


class Keeping(Running):
    """The same sum, from a cache of all its inputs."""

    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def new_state(self, batch, max_length, dtype):
        return self.kind(torch.empty(batch, max_length, DIM, dtype=dtype))

    def forward(self, x, step, state):
        if state is None:
            return super().forward(x, step, None)
        out = super().forward(x, step, Sum(state.held.sum(1)))
        real = torch.ones_like(step.positions, dtype=torch.bool) if step.mask is None else step.mask
        state.held[real.nonzero()[:, 0], step.positions[real]] = x[real]
        return out


def test_a_state_that_grows():
    layer = "layers.1.self_attn (Keeping)"
    boostr.check(with_mixer(Keeping(Growing)))
    assert broken(with_mixer(Keeping(BadTrim))) == (layer, ["trimming undoes tokens"])
    assert broken(with_mixer(Keeping(Inputs))) == (layer, ["a cache can grow"])


class Twice(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x, step, state):
        return self.inner(self.inner(x, step, state), step, state)


def test_wrappers_hooks_and_patches_are_named():
    def smear(x):
        return x + 0.01 * x.cumsum(1)

    model = tiny.model("llama", num_hidden_layers=1).bfloat16()
    block = model.layers[0]
    with block.register_forward_hook(lambda _, __, out: out + 1):
        boostr.check(model)
    with block.register_forward_pre_hook(lambda _, given: (smear(given[0]), *given[1:])):
        assert broken(model)[0] == "layers.0 (Block, with a hook)"
    with block.mlp.up_proj.register_forward_hook(lambda _, __, out: smear(out)):
        assert broken(model)[0] == "layers.0.mlp.up_proj (Linear, with a hook)"
    with model.lm_head.register_forward_hook(lambda _, __, out: smear(out)):
        assert broken(model)[0] == "lm_head (Head, with a hook)"
    model.layers[0] = Twice(block)
    assert broken(model) == ("layers.0 (Twice)", ["cached equals whole"])
    model.layers[0], block.mlp.forward = block, smear
    assert broken(model)[0] == "layers.0.mlp (GatedMLP, with its forward replaced)"


def test_code_that_needs_its_own_dtype_or_values_is_still_checked():
    class Logged(nn.Module):
        def __init__(self):
            super().__init__()
            self.positive = nn.Parameter(torch.ones(DIM, DIM))

        def forward(self, x):
            return x @ self.positive.log() + x @ matrix

    matrix = torch.randn(DIM, DIM).bfloat16()
    model = with_mixer(Logged(), torch.bfloat16)
    boostr.check(model)
    model.layers[0].mlp.forward = lambda x: x.cumsum(1)
    assert broken(model)[0].startswith("layers.0.mlp")


def test_a_layer_marked_replayable_must_be():
    class Logging(nn.Module):
        def forward(self, x):
            log.append(1)
            return x * 2

    class Doubling(nn.Module):
        def forward(self, x):
            return x * 2

    log, lacked = [], ["replayed steps equal the others"]
    boostr.check(model := with_mixer(Logging()))
    Logging.replayable = Doubling.replayable = True
    assert broken(model) == ("layers.1.self_attn (Logging)", lacked)
    boostr.check(with_mixer(Doubling()))


def test_a_replay_that_differs_is_traced_to_its_layer():
    class Clock:
        now = 0

    class Timed(nn.Module):
        """It reads the position from an object that a hook on the model sets before each pass."""

        replayable = True

        def forward(self, x, step):
            is_step = x.shape[:2] == (2, 1) and Clock.is_even and step.mask is None
            return x * (Clock.now if is_step else step.positions[..., None])

    def wind(_, __, given):
        lengths = given["cache"].lengths.tolist() if given["cache"] else [0]
        Clock.now, Clock.is_even = lengths[0], len(set(lengths)) == 1

    model = with_mixer(Timed())
    model.register_forward_pre_hook(wind, with_kwargs=True)
    assert broken(model) == ("layers.1.self_attn (Timed)", ["replayed steps equal the others"])


@pytest.mark.parametrize("flaw", [None, "on the module"])
def test_the_model_is_left_as_it_was(flaw):
    def described():
        modules = [{k: repr(v) for k, v in vars(m).items()} for m in model.modules()]
        tensors = [*model.parameters(), *model.buffers()]
        held = [(t.data_ptr(), t.dtype, t._version, t.tolist()) for t in tensors]
        return modules, held, torch.get_rng_state().tolist()

    model = with_mixer(Running(flaw), torch.bfloat16).train()
    model.layers[0].eval()
    model.layers[0].register_forward_hook(lambda _, __, out: out + 0 * torch.rand(()))
    model.kv_dtype = "int8"
    before = described()
    broken(model) if flaw else boostr.check(model)
    assert described() == before


def test_what_cannot_be_checked():
    with pytest.raises(TypeError, match=r"boostr\.load"):
        boostr.check(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="meta device"):
        boostr.check(tiny.model("llama").to("meta"))
    model = tiny.model("llama")
    model.layers[1].register_forward_hook(lambda _, __, out: (out,))
    with pytest.raises(AssertionError, match=r"(?s)layers\.1 .*does not return one tensor"):
        boostr.check(model)
