"""Modules and functions over the fused operators."""

from .conv import ConvBNReLUPool, conv_chain, conv_unit
from .fusion import fuse, fusion_report
from .logmel import LogMel

__all__ = ["ConvBNReLUPool", "LogMel", "conv_chain", "conv_unit", "fuse", "fusion_report"]
