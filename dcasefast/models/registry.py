"""Models by name."""

import functools
from collections.abc import Callable

from ..errors import InputError
from .cnn import CNN

_WIDTHS = (64, 128, 256, 512, 1024, 2048)
_TRUNKS = {
    "cnn5": functools.partial(CNN, widths=_WIDTHS[:4], kernel_size=5, units_per_block=1),
    "cnn9": functools.partial(CNN, widths=_WIDTHS[:4], kernel_size=3, units_per_block=2),
    "cnn13": functools.partial(CNN, widths=_WIDTHS, kernel_size=3, units_per_block=2),
}
_MODELS: dict[str, Callable[..., CNN]] = {
    f"{name}-{pool}": functools.partial(trunk, pool=pool)
    for name, trunk in _TRUNKS.items()
    for pool in ("avg", "max")
}


def list_models() -> list[str]:
    return list(_MODELS)


def create_model(
    name: str,
    num_classes: int,
    *,
    in_channels: int = 1,
    head: str = "clip",
    mel_pool: str = "avg",
    fused: bool = True,
) -> CNN:
    """A new model. `fused=False` runs stock layers, with the same state dict and initial weights.

    With `head="clip"` the clip logits come from each feature's maximum over time; with `head="frame"` they
    are the peak of the frame logits. `mel_pool` says how the mel axis is removed: "avg" or "max".
    """
    for setting, value, choices in (
        ("model", name, list_models()),
        ("head", head, ["clip", "frame"]),
        ("mel_pool", mel_pool, ["avg", "max"]),
    ):
        if value not in choices:
            raise InputError(f"unknown {setting} {value!r}; choose from {', '.join(choices)}")
    if num_classes < 1 or in_channels < 1:
        raise InputError(f"num_classes and in_channels must be at least 1, got {num_classes}, {in_channels}")
    return _MODELS[name](num_classes, in_channels=in_channels, head=head, mel_pool=mel_pool, fused=fused)
