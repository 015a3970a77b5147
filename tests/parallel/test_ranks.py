"""Joining ranks, agreeing on values, and what a dead rank does to the others."""

import os
import signal
import sys
import time

import pytest
import torch
import torch.distributed as dist

import ranks as launcher
from boostr.errors import RankError
from boostr.runtime import lifelines, ranks


def test_one_process_needs_no_group():
    assert ranks.join("cpu") is ranks.ALONE and ranks.mesh(True, "cpu") is None
    assert ranks.ALONE.gather("x") == ["x"] and not dist.is_initialized()
    with pytest.raises(ValueError, match="needs a multiple of 2 ranks, not 1"):
        ranks.mesh(2, "cpu")
    with pytest.raises(ValueError, match="must be True, False or a number"):
        ranks.mesh(0, "cpu")


@pytest.mark.parametrize(("local", "cards", "index"), [(0, 8, 0), (3, 8, 3), (3, 1, 0)])
def test_each_rank_takes_its_own_card(monkeypatch, local, cards, index):
    for name, value in {"WORLD_SIZE": 8, "MASTER_ADDR": "localhost", "LOCAL_RANK": local}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: cards)
    assert ranks.own_device("cuda") == torch.device("cuda", index)
    assert ranks.own_device("cuda:1") == torch.device("cuda:1")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("LOCAL_RANK", "2")
    with pytest.raises(ValueError, match="local rank 2 has no card of its own"):
        ranks.own_device("cuda")


def agreeing():
    rank, hook = ranks.rank(), sys.excepthook
    for _ in range(2):
        with ranks.joined("cpu") as everyone:
            assert everyone.gather(rank) == [0, 1, 2, 3]
        assert not dist.is_initialized() and sys.excepthook is hook
    dist.init_process_group("gloo")
    with ranks.joined("cpu") as everyone:
        sizes = [0, 230, 5000, 300]
        assert everyone.gather("x" * sizes[rank]) == ["x" * size for size in sizes]
    assert dist.is_initialized()

    mesh = ranks.mesh(2, "cpu")
    assert mesh is ranks.mesh(2, "cpu") and mesh.mesh.tolist() == [[0, 1], [2, 3]]
    team = ranks.team(mesh)
    assert team is ranks.team(mesh["tp"]) and team.broadcast(rank) == rank // 2 * 2
    assert ranks.team(mesh, "dp").gather(rank) == [rank % 2, rank % 2 + 2]
    with pytest.raises(ValueError, match="the seed must be the same on every rank, but rank"):
        team.same(rank, "the seed")
    with pytest.raises(RankError, match=r"out of step: rank . is at 'save', and rank . at 'load'"):
        team.gather(None, ["save", "load"][team.rank])
    with pytest.raises(KeyError, match="only here"), team.all_or_none():
        if team.rank == 1:
            raise KeyError("only here")
    with pytest.raises(ValueError, match="everywhere"), team.together():
        raise ValueError("everywhere")
    return team.same(7, "seven")


def test_ranks_agree_and_leave_the_group_as_it_was():
    assert launcher.run(4, agreeing) == [7] * 4


def losing_a_rank(how, folder):
    """Rank 1 goes. Rank 0 is in a collective, and rank 2 never hears of it, as under NCCL."""
    lifelines.GRACE_SECONDS = lifelines.PATIENCE_SECONDS = 0.5
    sys.stderr = (folder / str(ranks.rank())).open("w")
    team = ranks.join("cpu")
    team.gather(None)
    if team.rank == 1 and how == "killed":
        if not os.fork():  # as a data loader's worker, which outlives its parent
            time.sleep(5)
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)
    if team.rank == 1 and how == "uncaught":
        sys.excepthook(KeyError, KeyError("oops"), None)
    if team.rank == 1 and how == "caught":
        with pytest.raises(KeyError), team.together():
            raise KeyError("oops")
    if team.rank == 1 and how == "exited":
        return
    team.count_pass()
    if team.rank == 0:
        with team.together():
            dist.all_reduce(torch.zeros(1))
    time.sleep(600)


@pytest.mark.parametrize(
    ("how", "reason"),
    [
        ("killed", "rank 1 was killed"),
        ("uncaught", "rank 1 raised KeyError: 'oops'"),
        ("caught", "rank 1 raised KeyError: 'oops'"),
        ("exited", "rank 1 has exited while the others still need it"),
    ],
)
def test_a_lost_rank_ends_the_others(how, reason, tmp_path):
    ends = launcher.outcomes(3, losing_a_rank, how, tmp_path, timeout=120)
    for rank in 0, 2:
        assert ends[rank].exit_code == 1
        assert f"rank {rank} is ending, because {reason}" in (tmp_path / str(rank)).read_text()


def finishing_late():
    lifelines.GRACE_SECONDS = 0
    team = ranks.join("cpu")
    team.count_pass()
    time.sleep(1.5 * team.rank)
    return team.lifelines.failure


def test_a_rank_may_outlive_one_that_has_finished():
    assert launcher.run(2, finishing_late) == [None, None]
