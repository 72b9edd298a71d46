"""Modules and functions over the fused operators."""

from .conv import ConvBNReLUPool, conv_chain, conv_unit

__all__ = ["ConvBNReLUPool", "conv_chain", "conv_unit"]
