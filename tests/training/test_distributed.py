"""Data-parallel training in two real processes, on gloo."""

import contextlib
import io
import json
import math
import os
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

import boostr
import ranks
import tiny
import zoo
from boostr import cli, ops
from boostr.training import GradientBucketManager, ProcessGroupCommunicator, fitting, weights

ROWS = tiny.rows(4, 61, 9, 30, 17)  # so that one rank has nothing in an epoch's last step
COMMON = dict(precision="fp32", lr=1e-3, epochs=2, eval_data=ROWS[:3], max_grad_norm=0.5)
CASES = {
    f"{family}-{'lora' if lora else 'full'}-{name}": (family, lora, options)
    for family in tiny.CONFIGS
    for lora in (False, True)
    for name, options in {
        "packed": dict(batch_size=2),
        "padded": dict(batch_size=2, packing=False),
        "accumulated": dict(batch_size=1, grad_accum=2),
        "sharded": dict(batch_size=1, grad_accum=2, shard=True, recompute=lora, eval_every=1),
    }.items()
}
for shard in False, True:  # one example at a time, as the routers' loss depends on the batch
    CASES[f"mixtral-{shard}"] = (
        "mixtral",
        False,
        dict(batch_size=1, grad_accum=2, shard=shard, recompute=shard),
    )
# Random tokens from a small set, on which a run soon overfits.
NOISE = torch.randint(3, 11, (8, 12), generator=torch.Generator().manual_seed(0)).tolist()
EARLY = dict(eval_fraction=0.5, keep_best=True, patience=3, steps=30, eval_every=1, lr=2e-2)
PAIRS = [{"prompt": f"{n} + 1?", "chosen": f" {n + 1}", "rejected": " No" * n} for n in range(1, 6)]
DPO = dict(precision="fp32", lr=1e-3, steps=3, eval_data=PAIRS[:1])  # step 2 has a single pair


def model_of(family, lora, seed=0):
    torch.manual_seed(seed)
    model = (zoo if family == "mixtral" else tiny).model(family, tie_word_embeddings=True)
    return boostr.add_lora(model, rank=3) if lora else model


def dpo_losses(lora, **options):
    torch.manual_seed(0)
    model = tiny.talker(template=None)
    model = tiny.randomise_adapter(boostr.add_lora(model, rank=4)) if lora else model
    result = boostr.finetune(model, PAIRS, None, **DPO | options)
    return result.losses + result.eval_losses


def interrupt(metrics):
    if metrics["step"] == 2:
        raise KeyboardInterrupt


def each_rank(folder):
    dist.init_process_group("gloo")
    rank, notes = dist.get_rank(), {}
    weights._BUCKET_BYTES = 4000
    for name, (family, lora, options) in CASES.items():
        model = model_of(family, lora, seed=rank)
        notes[name] = vars(boostr.finetune(model, ROWS, folder / name, **COMMON | options))
        trained = {name: p.detach() for name, p in model.named_parameters()}
        save_file(trained, folder / f"{name}-{rank}.safetensors")

    for shard in False, True:
        options = dict(COMMON, batch_size=2, shard=shard, save_every=2)
        with pytest.raises(KeyboardInterrupt):
            boostr.finetune(
                model_of("llama", False),
                ROWS,
                folder / f"resumed-{shard}",
                on_step=interrupt,
                **options,
            )
        dist.barrier()
        result = boostr.finetune(
            model_of("llama", False), ROWS, folder / f"resumed-{shard}", resume=True, **options
        )
        notes[f"resumed-{shard}"] = result.losses

        options = dict(EARLY, precision="fp32", batch_size=2, shard=shard, resume=True)
        for patience in 1, 3:
            model, options["patience"] = model_of("llama", False), patience
            result = boostr.finetune(model, NOISE, folder / f"best-{shard}", **options)
        notes[f"best-{shard}"] = [result.kept_step, len(result.losses), model.norm.weight.tolist()]

        notes[f"dpo-{shard}"] = [dpo_losses(on, batch_size=2, shard=shard) for on in (False, True)]

        # Only one rank's micro-batch is split, and some passes recompute a block.
        options = dict(COMMON, batch_size=2, shard=shard)
        with mock.patch.multiple(fitting, _MOST_CPU_TOKENS=48, _MODEST_BYTES=3e5):
            result = boostr.finetune(model_of("llama", False), ROWS, None, **options)
        notes[f"split-{shard}"] = result.losses
        with (
            mock.patch("boostr.runtime.memory.free_memory", return_value=1e5 if rank else 1e12),
            pytest.raises(MemoryError, match="free for each rank"),
        ):
            boostr.finetune(model_of("llama", False), ROWS, None, **options)

        options = dict(precision="fp32", batch_size=1, shard=shard)
        boostr.finetune(model_of("llama", False), ROWS[:2], folder / f"step-{shard}", **options)

        model, seen = model_of("llama", False), []

        def spoil(module, args, out, seen=seen):
            return out * (math.inf if rank and len(seen) == 1 else 1)

        model.norm.register_forward_hook(spoil)
        with ops.trace() as calls:
            boostr.finetune(
                model,
                ROWS,
                None,
                steps=3,
                batch_size=1,
                precision="fp16",
                shard=shard,
                on_step=seen.append,
            )
        notes[f"overflow-{shard}"] = [(m["skipped"], m["loss_scale"]) for m in seen]
        notes[f"backends-{shard}"] = sorted({b for op, b in calls if "loss_scale" not in op})

    with pytest.raises(boostr.DataError, match="different data"):
        boostr.finetune(model_of("llama", False), ROWS[rank:], None)

    wrapped = torch.nn.parallel.DistributedDataParallel(
        model_of("llama", True).train(), static_graph=True
    )
    ids = torch.tensor([ROWS[rank]["input_ids"]])
    wrapped(ids, labels=ids).loss.backward()
    notes["ddp"] = wrapped.module.layers[0].mlp.up_proj.lora_B.grad.tolist()
    boostr.save_adapter(wrapped, folder / f"ddp-{rank}")

    manager = GradientBucketManager(
        [(i, 2, torch.float32) for i in range(3)], ProcessGroupCommunicator(), 8
    )
    for i in [0, 1, 2] if rank else [2, 1]:
        manager.mark_grad_ready(i, torch.full((2,), 10.0 * i + 4 * rank))
    notes["means"] = [mean.tolist() for mean in manager.wait_and_unflatten().values()]
    dist.destroy_process_group()
    return notes


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    first, second = ranks.run(2, each_rank, folder)
    assert first == second
    return folder, first


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_reach_the_weights_of_one_on_the_joint_batch(two, name):
    (folder, notes), (family, lora, options) = two, CASES[name]
    model = model_of(family, lora)
    joint = dict(batch_size=1, grad_accum=4) if family == "mixtral" else dict(batch_size=4)
    want = boostr.finetune(
        model, ROWS, None, eval_every=options.get("eval_every"), **joint, **COMMON
    )
    got, want = dict(notes[name]), dict(vars(want))
    assert got.pop("stop_reason") == want.pop("stop_reason")
    tiny.assert_matches(got, want, 1e-5)
    first, second = (load_file(folder / f"{name}-{rank}.safetensors") for rank in range(2))
    tiny.assert_matches(first, second, 0)
    tiny.assert_matches(first, dict(model.named_parameters()), 2e-5)
    tiny.assert_matches(dict(boostr.load(folder / name).named_parameters()), first, 0)


@pytest.mark.parametrize("shard", [False, True])
class TestEitherWay:
    def test_each_token_weighs_the_same(self, two, shard, tmp_path):
        boostr.finetune(model_of("llama", False), ROWS[:2], tmp_path, precision="fp32")
        got = tiny.first_gradients(two[0] / f"step-{shard}")
        tiny.assert_matches(got, tiny.first_gradients(tmp_path), 1e-5)

    def test_a_run_resumes(self, two, shard):
        want = two[1]["llama-full-packed"]["losses"]
        tiny.assert_matches(two[1][f"resumed-{shard}"], want, 1e-5)

    def test_the_ranks_stop_early_together_and_keep_the_best_step(self, two, shard):
        want = boostr.finetune(
            model := model_of("llama", False), NOISE, None, precision="fp32", **EARLY
        )
        kept, taken, norm = two[1][f"best-{shard}"]
        assert kept == want.kept_step == taken - 3 > 0
        tiny.assert_matches(torch.tensor(norm), model.norm.weight)
        assert boostr.load(two[0] / f"best-{shard}").norm.weight.tolist() == norm

    @pytest.mark.parametrize("lora", [False, True])
    def test_preferences_take_the_steps_of_one_rank(self, two, shard, lora):
        want = dpo_losses(lora, batch_size=4)
        assert two[1][f"dpo-{shard}"][lora] == pytest.approx(want, abs=1e-4)

    def test_ranks_may_split_their_micro_batches_differently(self, two, shard):
        want = two[1]["llama-full-packed"]["losses"]
        tiny.assert_matches(two[1][f"split-{shard}"], want, 1e-5)

    def test_one_ranks_overflow_skips_the_step_on_both(self, two, shard):
        assert two[1][f"overflow-{shard}"] == [(False, 1024), (True, 1024), (False, 512)]

    def test_the_kernels_run(self, two, shard):
        assert two[1][f"backends-{shard}"] == ["cpu"]


def test_torchs_own_data_parallel_wrapper_works(two):
    model = model_of("llama", True).train()
    for row in ROWS[:2]:
        ids = torch.tensor([row["input_ids"]])
        (model(ids, labels=ids).loss / 2).backward()
    tiny.assert_matches(torch.tensor(two[1]["ddp"]), model.layers[0].mlp.up_proj.lora_B.grad)


def test_a_gradient_missing_on_one_rank_counts_as_zero(two):
    assert two[1]["means"] == [[2, 2], [12, 12], [22, 22]]


def run_the_command(folder, flags):
    os.chdir(folder)
    sys.argv = ["boostr", *flags]
    with contextlib.redirect_stdout(io.StringIO()) as out, pytest.raises(SystemExit) as ending:
        cli.main()
    assert ending.value.code == 0
    return out.getvalue()


@pytest.mark.parametrize("flags", [[], ["--shard", "--full"]], ids=str)
def test_the_command_on_two_ranks(tmp_path, flags):
    tiny.saved(tmp_path / "base", "llama")
    (tmp_path / "rows.json").write_text(json.dumps(ROWS))
    command = "finetune --model base --data rows.json --output out --batch-size 2 --json"
    first, second = ranks.run(2, run_the_command, tmp_path, [*command.split(), *flags])
    assert len(json.loads(first)["losses"]) == 2 and not second and boostr.load(tmp_path / "out")
