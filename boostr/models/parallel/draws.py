"""Keeps the ranks' random numbers in step, so that they drop the same replicated activations."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from boostr.ops.collectives import Group, stacked
from boostr.runtime.team import Team


def share_generators(team: Team, device: torch.device) -> None:
    """Give the host's generator and the device's the states that they have on the first rank."""
    for generator in filter(None, map(_generator, dict.fromkeys([torch.device("cpu"), device]))):
        generator.set_state(team.broadcast(generator.get_state(), "the random state"))


def agree_on_draws(group: Group, device: torch.device) -> None:
    """Give the device's generator the state that it has on the group's first rank."""
    if (generator := _generator(device)) is not None:
        generator.set_state(stacked(generator.get_state().to(device), group)[0].cpu().clone())


@contextmanager
def own_draws(device: torch.device, stream: int) -> Iterator[None]:
    """Draw from a separate stream. If that is used, the generator moves on by one draw."""
    if (generator := _generator(device)) is None:
        yield
        return
    before = generator.get_state()
    seeded = generator.manual_seed(zlib.crc32(before.numpy().tobytes()) + stream).get_state()
    try:
        yield
    finally:
        has_drawn = not torch.equal(generator.get_state(), seeded)
        generator.set_state(before)
        if has_drawn:
            torch.rand(1, device=device)


def _generator(device: torch.device) -> torch.Generator | None:
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index]
    return torch.default_generator if device.type == "cpu" else None
