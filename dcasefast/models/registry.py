"""Models by name."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..errors import InputError
from .backbones import FULL_STRIDE, Backbone, Tagger
from .base import Model
from .cnn import CNN
from .crnn import CRNN, DesedCRNN
from .directions import AccdoaCNN, AngleCNN
from .panns import Panns
from .trunks import CnnTrunk, DesedTrunk, SmallTrunk, Trunk

_WIDTHS = (64, 128, 256, 512, 1024, 2048)
_LAYOUTS: dict[str, dict[str, Any]] = {
    "cnn5": {"widths": _WIDTHS[:4], "kernel_size": 5, "units_per_block": 1},
    "cnn9": {"widths": _WIDTHS[:4], "kernel_size": 3, "units_per_block": 2},
    "cnn13": {"widths": _WIDTHS, "kernel_size": 3, "units_per_block": 2},
}
_CNNS: dict[str, dict[str, Any]] = {
    f"{name}-{pool}": layout | {"pool": pool} for name, layout in _LAYOUTS.items() for pool in ("avg", "max")
}
_PANNS: dict[str, dict[str, Any]] = {
    "panns-cnn6": _CNNS["cnn5-avg"] | {"pools_last": True, "decision_level": False},
    "panns-cnn10": _CNNS["cnn9-avg"] | {"pools_last": True, "decision_level": False},
    "panns-cnn14": _CNNS["cnn13-avg"] | {"decision_level": False},
    "panns-cnn14-decision": _CNNS["cnn13-avg"] | {"decision_level": True},
}
_CNN_HEADS: dict[str, type[CNN]] = {"clip": CNN, "frame": CNN, "doa": AngleCNN, "accdoa": AccdoaCNN}


class _OnTrunk(NamedTuple):
    model: Callable[..., Model]
    trunk: Callable[..., Trunk]
    options: dict[str, Any]


_ON_TRUNKS = {
    **{
        f"crnn-{name}{suffix}": _OnTrunk(CRNN, trunk, options | {"frames_per_step": frames_per_step})
        for name, trunk, options in (
            ("resnet50", Backbone, dict[str, Any](network="resnet50")),
            ("xception", Backbone, {"network": "xception"}),
            ("small", SmallTrunk, {"widths": (32, 32, 64, 64, 128)}),
        )
        for suffix, frames_per_step in (("", 2), ("-fine", 1))
    },
    **{f"crnn-{name}": _OnTrunk(CRNN, CnnTrunk, layout) for name, layout in _CNNS.items()},
    "crnn-desed": _OnTrunk(DesedCRNN, DesedTrunk, {}),
    "resnext101": _OnTrunk(Tagger, Backbone, {"network": "resnext101", "frames_per_step": FULL_STRIDE}),
}


def list_models() -> list[str]:
    """Lists the models that `create_model` and `train` know.

    Returns:
        Their names.

    Example:
        >>> "cnn9-avg" in list_models()
        True
    """
    return [*_CNNS, *_ON_TRUNKS, *_PANNS]


def create_model(
    name: str,
    num_classes: int,
    *,
    in_channels: int = 1,
    head: str = "clip",
    mel_pool: str = "avg",
    fused: bool = True,
    imagenet: bool = False,
    frames_per_step: int | None = None,
) -> Model:
    """Builds a new model that takes log-mel features of shape (batch, channels, frames, mels).

    Args:
        name: One of `list_models()`.
        num_classes: How many classes it scores.
        in_channels: The features' channels.
        head: With "clip", the clip logits come from pooling over time: each feature's maximum in a CNN,
            attention in a CRNN. With "frame", they are the peak of the frame logits. "doa" and "accdoa" are
            frame heads of the CNNs that also give directions.
        mel_pool: How the mel axis is removed: "avg" or "max".
        fused: Whether to run on our kernels. Stock layers have the same state dict and initial weights.
        imagenet: Whether a backbone from timm starts from its ImageNet weights, which timm downloads.
        frames_per_step: Input frames to an output frame, for a finer time resolution than the model's own.

    Returns:
        The model, in training mode. Calling it gives `clip_logits` and `frame_logits`.

    Example:
        >>> model = create_model("cnn9-avg", num_classes=10)
        >>> model(torch.randn(2, 1, 640, 64)).clip_logits.shape
        torch.Size([2, 10])
    """
    for setting, value, choices in (
        ("model", name, list_models()),
        (f"head for {name}:", head, list(_CNN_HEADS) if name in list(_CNNS) else ["clip", "frame"]),
        ("mel_pool", mel_pool, ["avg", "max"]),
    ):
        if value not in choices:
            raise InputError(f"unknown {setting} {value!r}; choose from {', '.join(choices)}")
    if num_classes < 1 or in_channels < 1:
        raise InputError(f"num_classes and in_channels must be at least 1, got {num_classes}, {in_channels}")
    backbones = [other for other, entry in _ON_TRUNKS.items() if entry.trunk is Backbone]
    if imagenet and name not in backbones:
        raise InputError(f"{name} has no imagenet weights; these do: {', '.join(backbones)}")
    shared: dict[str, Any] = {"head": head, "mel_pool": mel_pool, "fused": fused}
    model: Model
    if name in _CNNS:
        model = _CNN_HEADS[head](num_classes, **_CNNS[name], in_channels=in_channels, **shared)
    elif name in _PANNS:
        model = Panns(num_classes, **_PANNS[name], in_channels=in_channels, **shared)
    else:
        build, trunk, options = _ON_TRUNKS[name]
        weights = {"imagenet": True} if imagenet else {}
        model = build(num_classes, trunk(in_channels, fused, **options, **weights), **shared)
    if frames_per_step is not None:
        if head not in ("clip", "frame"):
            raise InputError(f"the {head} head has no frames_per_step to choose")
        model.unfold(frames_per_step)
    return model
