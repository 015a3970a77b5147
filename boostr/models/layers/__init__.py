"""The parts that families are assembled from."""

from boostr.models.layers.attention import Attention, FusedAttention, GatedAttention, SinkAttention
from boostr.models.layers.block import Block, Branch, Mixer
from boostr.models.layers.delta import GatedDeltaNet
from boostr.models.layers.experts import MixtureOfExperts, Router
from boostr.models.layers.linear import Linear
from boostr.models.layers.mamba2 import Mamba2Mixer
from boostr.models.layers.mlp import FusedGatedMLP, GatedMLP, SquaredReluMLP
from boostr.models.layers.norm import LayerNorm, OffsetRMSNorm, RMSNorm
from boostr.models.layers.rope import Rope, RopeConfig
from boostr.models.layers.short_conv import ShortConv

__all__ = [
    "Attention",
    "Block",
    "Branch",
    "FusedAttention",
    "FusedGatedMLP",
    "GatedAttention",
    "GatedDeltaNet",
    "GatedMLP",
    "LayerNorm",
    "Linear",
    "Mamba2Mixer",
    "Mixer",
    "MixtureOfExperts",
    "OffsetRMSNorm",
    "RMSNorm",
    "Rope",
    "RopeConfig",
    "Router",
    "ShortConv",
    "SinkAttention",
    "SquaredReluMLP",
]
