"""The parts that families are assembled from."""

from boostr.models.layers.attention import Attention, AttentionState
from boostr.models.layers.block import Block, Mixer
from boostr.models.layers.linear import Embedding, Head, Linear
from boostr.models.layers.mamba2 import Mamba2Mixer, Mamba2State
from boostr.models.layers.mlp import GatedMLP
from boostr.models.layers.norm import GatedRMSNorm, RMSNorm
from boostr.models.layers.rope import Rope
from boostr.models.layers.rope_config import RopeConfig

__all__ = [
    "Attention",
    "AttentionState",
    "Block",
    "Embedding",
    "GatedMLP",
    "GatedRMSNorm",
    "Head",
    "Linear",
    "Mamba2Mixer",
    "Mamba2State",
    "Mixer",
    "RMSNorm",
    "Rope",
    "RopeConfig",
]
