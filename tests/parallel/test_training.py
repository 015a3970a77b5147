"""`finetune` takes the same steps on a split model as in one process."""

import contextlib
import functools
import io
import json
import math
import os
import signal
import sys
import warnings
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import boostr
import ranks
import tiny
import zoo
from boostr import cli, ops
from boostr.errors import RankError
from boostr.models.parallel import shares
from boostr.quant.surgery import format_of
from boostr.runtime.ranks import rank as own_rank
from boostr.training import copies, fitting, sharding, weights
from boostr.training.fitting import Plan
from boostr.training.optimizer import Optimizer

ROWS = tiny.rows(4, 31, 9, 20, 17)  # so that one replica has nothing in an epoch's last step
PAIRS = [{"prompt": f"{n} + 1?", "chosen": f" {n + 1}", "rejected": " No" * n} for n in range(1, 4)]
# Random tokens from a small set, on which a run soon overfits.
NOISE = torch.randint(3, 11, (8, 12), generator=torch.Generator().manual_seed(0)).tolist()
COMMON = dict(precision="fp32", lr=1e-3, steps=3, eval_data=ROWS[:2], max_grad_norm=0.5)
FAMILIES = {
    "llama": dict(num_hidden_layers=1),
    "bamba": dict(tie_word_embeddings=True),
    "gemma4_text": {},
    "qwen3_moe": dict(num_hidden_layers=1, mlp_only_layers=[]),
}
# The ranks, the ranks in a group, and whether FSDP2 shards over the groups.
LAYOUTS = {"2": (2, 2, False), "4": (4, 4, False), "2x2": (4, 2, False), "2x2-fsdp": (4, 2, True)}
CASES = [
    ("2", "llama", "full"),
    ("2", "llama", "int4"),
    ("2", "bamba", "full"),
    ("2", "qwen3_moe", "lora"),
    ("4", "qwen3_moe", "full"),
    ("2x2", "llama", "lora"),
    ("2x2-fsdp", "llama", "full"),
    ("2x2-fsdp", "llama", "int4"),
    ("2x2-fsdp", "gemma4_text", "lora"),  # whose blocks have buffers
]


def loaded(folder, family, kind, group=False):
    """The adapter's first values depend on the rank, so only the first rank's may count."""
    quant = kind if kind == "int4" else None
    model = boostr.load(folder / family, dtype="float32", quant=quant, tensor_parallel=group)
    torch.manual_seed(own_rank() // max(group, 1))
    more = dict(experts=True) if family == "qwen3_moe" else {}
    return model if kind == "full" else boostr.add_lora(model, rank=3, **more)


def trained(model, output, replicas=1, data=ROWS, **options):
    """A step has two micro-batches of one example, since the routers' loss depends on the batch."""
    steps = []
    options = dict(COMMON, batch_size=1, grad_accum=2 // replicas, on_step=steps.append) | options
    # The integer kernels round their inputs in blocks, which a cut through so narrow a layer moves.
    with ops.use_backend("reference" if format_of(model.layers) else "cpu"):
        result = boostr.finetune(model, data, output, **options)
    return vars(result) | {"norms": [step["grad_norm"] for step in steps]}


@contextlib.contextmanager
def rounding_by_rank(place):
    """Let the ranks of a group round their gradients differently, as kernels with atomics would."""

    def clipped(grads, *args, exact=weights.clipped_together):
        return exact({name: grad * (1 + 1e-6 * place) for name, grad in grads.items()}, *args)

    with (
        mock.patch.object(weights, "clipped_together", clipped),
        mock.patch.object(sharding, "clipped_together", clipped),
        mock.patch.object(copies, "_BUCKET_ELEMENTS", 300),
    ):
        yield


def run_case(folder, layout, family, kind):
    world, group, shard = LAYOUTS[layout]
    model, output = loaded(folder, family, kind, group), folder / f"{layout}-{family}-{kind}"
    with (
        rounding_by_rank(own_rank() % group),
        mock.patch.object(Optimizer, "step", autospec=True, side_effect=Optimizer.step) as step,
    ):
        result = trained(model, output, world // group, shard=shard, recompute=kind != "full")
    # Every copy equals the output to the bit, and so each other.
    whole, parts = tiny.training_state(output), shares(model)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            saved = whole[f"weight/{name}"]
            assert parameter.equal(parts[name].take(saved) if name in parts else saved), name
    optimizer = step.call_args.args[0]
    return result, count(model.parameters()), count(optimizer.exp_avg.values())


def count(tensors):
    return sum(tensor.numel() for tensor in tensors)


def stop_at_2(metrics):
    if metrics["step"] == 2:
        raise KeyboardInterrupt


def signal_the_last_rank(metrics):
    if metrics["step"] == 2 and own_rank() == int(os.environ["WORLD_SIZE"]) - 1:
        os.kill(os.getpid(), signal.SIGINT)


def resumed(folder, layout, kind):
    """Stop a run at a step that is not due to be saved. Continue it, and one process's too."""
    world, group, shard = LAYOUTS[layout]
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def run(name, **options):
        model = loaded(folder, "llama", kind, group)
        with rounding_by_rank(own_rank() % group):
            return trained(model, folder / name, world // group, shard=shard, **options)

    recomputes = dict(recompute=kind != "full")
    with pytest.raises(KeyboardInterrupt):
        run(f"{layout}-stopped", on_step=signal_the_last_rank if shard else stop_at_2, **recomputes)
    own = run(f"{layout}-stopped", resume=True, **recomputes)
    return own, run(f"{layout}-from-one", resume=True)


def best(folder, name, group=False):
    options = dict(eval_fraction=0.5, eval_data=None, keep_best=True, eval_every=1, lr=5e-2)
    options |= dict(steps=30, warmup_steps=0, batch_size=4, grad_accum=1, resume=True)
    for patience in 1, 2:
        model = loaded(folder, "llama", "full", group)
        result = trained(model, folder / name, data=NOISE, patience=patience, **options)
    return result["kept_step"], len(result["losses"]), model.norm.weight.detach()


def preferences(folder, kind, group=False, replicas=1, shard=False):
    model = loaded(folder, "talker", kind, group)
    result = trained(model, None, replicas, PAIRS, eval_data=PAIRS[:1], shard=shard, lr=3e-3)
    return result["losses"] + result["eval_losses"]


def with_dropout(folder):
    """Return the losses without dropout, with it, and with it in blocks that are run again."""
    losses = []
    for dropout, recompute in (0.0, False), (0.5, False), (0.5, True):
        model = loaded(folder, "llama", "full", 2)
        boostr.add_lora(model, rank=3, dropout=dropout)
        options = dict(steps=2, eval_data=None, lr=3e-2, recompute=recompute)
        losses.append(trained(model, None, **options)["losses"])
    return losses


def with_new_tokens(folder, name, group=False):
    model = loaded(folder, "talker", "lora", group)
    boostr.add_tokens(model, ["<a>", "<b>"])
    rows = [{"text": f"{n} <a> {n + 1} <b>"} for n in range(4)]
    return trained(model, folder / name, data=rows, eval_data=rows[:1])


def command(folder, name, flags):
    """Return what `boostr finetune` prints."""
    os.chdir(folder)
    common = "--model talker --data rows.json --samples 1 --threads 1 --json"
    sys.argv = f"boostr finetune {common} --output {name} {flags}".split()
    with (
        mock.patch("boostr.cli.before_after._ANSWER_TOKENS", 3),
        contextlib.redirect_stdout(io.StringIO()) as out,
        pytest.raises(SystemExit) as ending,
    ):
        cli.main()
    assert ending.value.code == 0
    return out.getvalue()


def on_two_ranks(folder):
    notes = {case: run_case(folder, *case) for case in CASES if case[0] == "2"}
    notes["resumed", "2"], notes["best"] = resumed(folder, "2", "int4"), best(folder, "b2", 2)
    notes["dpo", "2"] = preferences(folder, "full", 2)
    notes["dropout"], notes["tokens"] = with_dropout(folder), with_new_tokens(folder, "t2", 2)
    notes["fp8"] = trained(loaded(folder, "llama", "full", 2), None, precision="fp8")["losses"]

    model, seen = loaded(folder, "llama", "full", 2), []
    spoil = lambda grad: grad * (math.inf if own_rank() and len(seen) == 1 else 1)  # noqa: E731
    model.layers[0].mlp.up_proj.weight.register_hook(spoil)
    trained(model, None, precision="fp16", on_step=seen.append)
    notes["overflow"] = [(step["skipped"], step["loss_scale"]) for step in seen]

    # The ranks would split and recompute differently if each went by its own memory.
    limits = dict(_MOST_CPU_TOKENS=32, _MODEST_BYTES=1e9 if own_rank() else 2e5)
    with (
        mock.patch.multiple(fitting, **limits),
        mock.patch.object(Plan, "check", autospec=True, side_effect=Plan.check) as check,
    ):
        model = loaded(folder, "llama", "full", 2)
        torch.manual_seed(own_rank())  # which must not look like dropout, and so prevent a split
        notes["fitted"] = trained(model, None, batch_size=2, grad_accum=1)["losses"]
    assert not check.call_args.args[0]._footprint.is_random

    def refusal(kind, model=model, output=None, data=ROWS, **options):
        with pytest.raises(kind) as caught:
            trained(model, output, data=data, **options)
        return str(caught.value)

    with mock.patch("boostr.runtime.memory.free_memory", return_value=1e5 if own_rank() else 1e12):
        notes["memory"] = refusal(MemoryError)
    notes["shard"] = refusal(ValueError, shard=True)
    notes["data"] = refusal(boostr.DataError, data=ROWS[own_rank() :])
    notes["held out"] = refusal(boostr.DataError, eval_data=ROWS[own_rank() :])
    notes["stream"] = refusal(boostr.DataError, data=iter(ROWS[: 2 + 3 * own_rank()]))
    notes["options"] = refusal(ValueError, lr=1e-3 * (1 + own_rank()))
    notes["output"] = refusal(ValueError, output=None if own_rank() else folder / "unused")
    with warnings.catch_warnings(action="ignore"):
        unshared = folder / ("unused" if own_rank() else "2-llama-full")
        notes["unshared"] = refusal(boostr.CheckpointError, output=unshared, resume=True)
    with mock.patch("boostr.training.state.write_json", side_effect=OSError(28, "No space left")):
        notes["disk"] = refusal(
            boostr.CheckpointError, output=folder / "2-llama-full", overwrite=True
        )
    notes["diverged"] = refusal(FloatingPointError, model.half(), steps=1, lr=1e6)
    with pytest.raises(ValueError) as caught:
        boostr.as_transformers(model)
    notes["wrapper"] = str(caught.value)
    return notes | {("command", 2): command(folder, "c2", "--tensor-parallel --quant int8")}


def on_four_ranks(folder):
    notes = {case: run_case(folder, *case) for case in CASES if case[0] != "2"}
    notes["resumed", "2x2-fsdp"] = resumed(folder, "2x2-fsdp", "full")
    notes["dpo", "2x2-fsdp"] = preferences(folder, "lora", 2, 2, shard=True)
    return notes | {
        ("command", 4): command(folder, "c4", "--tensor-parallel-size 2 --shard --full")
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    torch.manual_seed(0)
    for family, changes in FAMILIES.items():
        boostr.save(zoo.model(family, **changes), folder / family)
    boostr.save(tiny.talker(template=None, num_hidden_layers=1), folder / "talker")
    rows = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in PAIRS]
    (folder / "rows.json").write_text(json.dumps(rows))
    for layout, kind in ("2", "int4"), ("2x2-fsdp", "full"):
        with pytest.raises(KeyboardInterrupt):
            trained(loaded(folder, "llama", kind), folder / f"{layout}-from-one", on_step=stop_at_2)
    return folder


@pytest.fixture(scope="module")
def notes(folder):
    """What each rank has noted, by its key."""
    found = {}
    for each in ranks.run(2, on_two_ranks, folder), ranks.run(4, on_four_ranks, folder):
        found |= {key: [own[key] for own in each] for key in each[0]}
    return found


@functools.cache
def alone(folder, family, kind):
    model = loaded(folder, family, kind)
    return trained(model, output := folder / f"1-{family}-{kind}"), model, output


def assert_same_steps(got, want):
    assert (got["eval_steps"], got["stop_reason"]) == (want["eval_steps"], want["stop_reason"])
    for name in "losses", "eval_losses":
        assert got[name] == pytest.approx(want[name], rel=1e-5)


def assert_same_files(got, want, tolerance):
    assert {path.name for path in got.iterdir()} == {path.name for path in want.iterdir()}
    for path in want.glob("*.safetensors"):
        tiny.assert_matches(load_file(got / path.name), load_file(path), tolerance)


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_the_ranks_take_the_steps_of_one_process(folder, notes, case):
    want, _, output = alone(folder, *case[1:])
    first, *others = (result for result, *_ in notes[case])
    assert all(other == first for other in others)
    assert_same_steps(first, want)
    assert first["norms"] == pytest.approx(want["norms"], rel=2e-5)
    assert_same_files(folder / "-".join(case), output, 5e-5)


@pytest.mark.parametrize("case", [case for case in CASES if case[2] == "full"], ids="-".join)
def test_each_rank_holds_about_its_share(folder, notes, case):
    world, group, shard = LAYOUTS[case[0]]
    whole = count(alone(folder, *case[1:])[1].parameters())
    for _, held, in_optimizer in notes[case]:  # in so small a model, much is copied
        assert held < 1.5 * whole / group
        assert in_optimizer < 1.5 * whole / (world if shard else group)


@pytest.mark.parametrize(("layout", "kind"), [("2", "int4"), ("2x2-fsdp", "full")])
def test_a_stopped_run_resumes_to_the_bit_and_in_another_layout(folder, notes, layout, kind):
    (own, other), straight = notes["resumed", layout][0], notes[layout, "llama", kind][0][0]
    assert own == straight | {"norms": straight["norms"][2:]}
    assert_same_files(folder / f"{layout}-stopped", folder / f"{layout}-llama-{kind}", 0)
    assert len(other["norms"]) == 1
    assert_same_steps(other, straight)
    longer = trained(
        loaded(folder, "llama", kind), folder / f"{layout}-stopped", steps=4, resume=True
    )
    assert longer["losses"][:3] == own["losses"] and len(longer["norms"]) == 1


def test_the_ranks_stop_early_together_and_keep_the_best_step(folder, notes):
    with pytest.warns(UserWarning, match="no run"):
        want = best(folder, "b1")
    assert want[0] == want[1] - 2 > 0
    for got in notes["best"]:
        tiny.assert_matches(got, want)
    assert_same_files(folder / "b2", folder / "b1", 2e-3)


@pytest.mark.parametrize(("layout", "kind"), [("2", "full"), ("2x2-fsdp", "lora")])
def test_preferences_take_the_steps_of_one_process(folder, notes, layout, kind):
    want = preferences(folder, kind)
    assert all(got == pytest.approx(want, abs=1e-4) for got in notes["dpo", layout])


def test_the_ranks_drop_alike_and_recomputation_drops_the_same_again(notes):
    first, second = notes["dropout"]
    without, dropped, recomputed = first
    assert first == second and dropped == recomputed != without


def test_new_tokens_train_as_in_one_process(folder, notes):
    assert_same_steps(got := notes["tokens"][0], want := with_new_tokens(folder, "t1"))
    assert got["norms"] == pytest.approx(want["norms"], rel=2e-5)
    assert_same_files(folder / "t2", folder / "t1", 5e-5)


def test_one_ranks_overflow_skips_the_step_on_both(notes):
    assert notes["overflow"] == [[(False, 1024), (True, 1024), (False, 512)]] * 2


def test_the_ranks_split_and_recompute_alike(folder, notes):
    assert notes["fitted"] == [pytest.approx(alone(folder, "llama", "full")[0]["losses"], 1e-5)] * 2


def test_fp8_only_rounds_the_losses(folder, notes):
    first, second = notes["fp8"]
    assert first == second == pytest.approx(alone(folder, "llama", "full")[0]["losses"], rel=0.02)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("memory", "free for each rank"),
        ("shard", "several tensor-parallel groups"),
        ("data", "different data"),
        ("held out", "different data"),
        ("stream", "different data"),
        ("options", "lr must be the same on every rank"),
        ("output", "an output must be the same on every rank"),
        ("unshared", "only some of the ranks find the run"),
        ("disk", "No space left"),
        ("diverged", "not finite in torch.float16"),
        ("wrapper", "boostr.finetune"),
    ],
)
def test_every_rank_gets_the_same_error(notes, key, message):
    first, second = notes[key]
    assert first == second and message in first


def die_in_the_second_step(folder, group):
    def die(metrics):
        if own_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(RankError, match="rank"):
        trained(loaded(folder, "llama", "full", group), folder / f"dead-{group}", on_step=die)
    return json.loads((folder / f"dead-{group}/training_state.json").read_text())["step"]


@pytest.mark.parametrize(("group", "saved"), [(2, 0), (False, 1)])
def test_a_dead_rank_ends_the_run_and_a_whole_model_is_saved(folder, group, saved):
    first, second = ranks.outcomes(2, die_in_the_second_step, folder, group, timeout=60)
    assert (first.error, first.result, second.exit_code) == (None, saved, -signal.SIGKILL)


@pytest.mark.parametrize("world", [2, 4])
def test_the_command_prints_one_report(folder, notes, world):
    first, *others = notes["command", world]
    report = json.loads(first)
    want = boostr.finetune(boostr.load(folder / "talker"), folder / "rows.json", None).losses
    assert report["losses"] == pytest.approx(want, rel=0.02) and not any(others)
    assert report["samples"][0]["after"] is not None and boostr.load(folder / f"c{world}")
