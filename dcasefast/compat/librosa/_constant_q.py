"""Under `patch`, librosa keeps its constant-Q filters. Building them is most of the time of a `cqt`."""

import copy
import numbers
import sys
from collections.abc import Hashable
from typing import Any

import numpy as np

from ..peers import Unsupported

# An octave is one entry of some kilobytes, and an estimated tuning takes one of a hundred values.
_OCTAVES_KEPT = 1024
_MOST_WEIGHTS_KEPT = 10_000
_kept: dict[Hashable, Any] = {}


def _key(value: Any) -> Hashable:
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, tuple):
        return tuple(map(_key, value))
    if value is None or isinstance(value, numbers.Number | str | type | np.dtype):
        return type(value), value
    raise Unsupported(f"an argument is a {type(value).__name__}")


def octave_filters(*args: Any, **kwargs: Any) -> Any:
    key = _key((args, tuple(kwargs.items())))
    found = _kept.get(key)
    if found is None:
        found = vars(sys.modules["librosa.core.constantq"])["__vqt_filter_fft"].__wrapped__(*args, **kwargs)
        if len(_kept) >= _OCTAVES_KEPT:
            _kept.clear()
        if found[0].size <= _MOST_WEIGHTS_KEPT:
            _kept[key] = found
    return copy.deepcopy(found)  # librosa scales them in place
