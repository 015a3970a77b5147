"""Quantised weights: their layers, and the rounding of a finished model into them."""

from boostr.quant.quantizing import quantize

__all__ = ["quantize"]
