"""timm's subclasses of torch's layers. Each is recognised only while its code uses the names known here.

Nothing here imports timm: a model that has its layers has done so.
"""

import functools
import sys
from typing import Any

from torch import nn

from ..backend import is_defined_in

_NORM_ACT = "timm.layers.norm_act"
_SAME = "timm.layers.conv2d_same"
_PADDING = "timm.layers.padding"
_NAMES_IN_NORM_ACT = """_assert ndim momentum training track_running_stats num_batches_tracked add_ float
    running_mean running_var F batch_norm weight bias eps drop act"""
_NAMES_IN_SAME = (
    "conv2d_same weight bias stride padding dilation groups",
    "pad_same shape F conv2d",
    "size get_same_padding F pad",
    "isinstance torch Tensor clamp ceil max math",
)


def is_norm_act(kind: type) -> bool:
    """Whether it is BatchNormAct2d: nn.BatchNorm2d, then its `drop`, then its `act`."""
    if kind.__module__ != _NORM_ACT or kind.__bases__ != (nn.BatchNorm2d,):
        return False
    return _is_as_known(vars(kind).get("forward"), _NORM_ACT, _NAMES_IN_NORM_ACT)


def norm_alone(bn: Any) -> Any:
    """For a BatchNormAct2d, a plain nn.BatchNorm2d that shares all its state. Others stay as they are."""
    if type(bn) is nn.BatchNorm2d or bn is None:
        return bn
    alone = object.__new__(nn.BatchNorm2d)
    object.__setattr__(alone, "__dict__", bn.__dict__)
    return alone


def pads_same(kind: type) -> bool:
    """Whether it is Conv2dSame, which pads as TensorFlow does: any odd row or column goes at the end."""
    if kind.__module__ != _SAME or kind.__bases__ != (nn.Conv2d,):
        return False
    same, padding = sys.modules[_SAME], sys.modules[_PADDING]
    functions = vars(kind).get("forward"), same.conv2d_same, same.pad_same, padding.get_same_padding
    return all(map(_is_as_known, functions, (_SAME, _SAME, _PADDING, _PADDING), _NAMES_IN_SAME))


def is_convolution(kind: type) -> bool:
    return kind is nn.Conv2d or pads_same(kind)


@functools.lru_cache(16)
def _is_as_known(function: Any, module: str, names: str) -> bool:
    if not hasattr(function, "__code__") or not is_defined_in(function, module):
        return False
    return set(function.__code__.co_names) == set(names.split())
