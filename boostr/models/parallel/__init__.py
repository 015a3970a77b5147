"""Tensor parallelism: `split` divides a model's layers among ranks, by head.

    cuts.py        which indices of a dimension each rank holds
    shares.py      a rank's part of a tensor
    plan.py        how a layer states its split, in a method `split_plan`
    splitting.py   finds the plans of a model and carries them out
    regions.py     runs a split mixer, MLP or mixture between two collectives
    vocabulary.py  runs a split embedding or head
    subclasses.py  puts those around a layer's `forward`
    passes.py      checks that the ranks start a pass alike, and end it alike
    draws.py       keeps the ranks' random numbers in step

A split layer holds plain local tensors, and takes and returns whole ones.
"""

from boostr.models.parallel.cuts import Cut, joined
from boostr.models.parallel.plan import CannotSplit, Plan
from boostr.models.parallel.shares import Share
from boostr.models.parallel.splitting import carry_split, group_of, shares, split
from boostr.ops.collectives import Group

__all__ = [
    "CannotSplit",
    "Cut",
    "Group",
    "Plan",
    "Share",
    "carry_split",
    "group_of",
    "joined",
    "shares",
    "split",
]
