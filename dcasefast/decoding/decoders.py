"""The decoder that a run's settings call for."""

from .change_points import ChangePointDecoder
from .settings import Decoding
from .thresholding import ThresholdDecoder

Decoder = ChangePointDecoder | ThresholdDecoder


def new_decoder(decoding: Decoding, step_seconds: float) -> Decoder:
    if decoding.change_points is None:
        return ThresholdDecoder(decoding, step_seconds)
    return ChangePointDecoder(decoding, step_seconds)
