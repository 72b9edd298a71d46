"""Models by name."""

from typing import Any

from ..errors import InputError
from .cnn import CNN
from .directions import AccdoaCNN, AngleCNN

_WIDTHS = (64, 128, 256, 512, 1024, 2048)
_TRUNKS: dict[str, dict[str, Any]] = {
    "cnn5": {"widths": _WIDTHS[:4], "kernel_size": 5, "units_per_block": 1},
    "cnn9": {"widths": _WIDTHS[:4], "kernel_size": 3, "units_per_block": 2},
    "cnn13": {"widths": _WIDTHS, "kernel_size": 3, "units_per_block": 2},
}
_MODELS: dict[str, dict[str, Any]] = {
    f"{name}-{pool}": trunk | {"pool": pool} for name, trunk in _TRUNKS.items() for pool in ("avg", "max")
}
_HEADS: dict[str, type[CNN]] = {"clip": CNN, "frame": CNN, "doa": AngleCNN, "accdoa": AccdoaCNN}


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
    are the peak of the frame logits. "doa" and "accdoa" are frame heads that also give directions.
    `mel_pool` says how the mel axis is removed: "avg" or "max".
    """
    for setting, value, choices in (
        ("model", name, list_models()),
        ("head", head, list(_HEADS)),
        ("mel_pool", mel_pool, ["avg", "max"]),
    ):
        if value not in choices:
            raise InputError(f"unknown {setting} {value!r}; choose from {', '.join(choices)}")
    if num_classes < 1 or in_channels < 1:
        raise InputError(f"num_classes and in_channels must be at least 1, got {num_classes}, {in_channels}")
    return _HEADS[head](
        num_classes, **_MODELS[name], in_channels=in_channels, head=head, mel_pool=mel_pool, fused=fused
    )
