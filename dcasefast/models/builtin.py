"""Registers the models that come with the package."""

from functools import partial
from typing import Any

from .backbones import FULL_STRIDE, Backbone, Tagger
from .base import Model
from .cnn import CNN
from .committee import Committee
from .compact import COMPACT_MODELS, CompactCNN
from .crnn import CRNN, DesedCRNN
from .directions import AccdoaCNN, AngleCNN
from .panns import Panns
from .registry import register_model
from .trunks import CnnTrunk, DesedTrunk, SmallTrunk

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


def _cnn(name: str, in_channels: int, *, fused: bool, head: str, **options: Any) -> CNN:
    return _CNN_HEADS[head](**_CNNS[name], in_channels=in_channels, fused=fused, head=head, **options)


def _compact(name: str, in_channels: int, *, fused: bool, **options: Any) -> Model:
    layout = dict(COMPACT_MODELS[name])
    count = layout.pop("members", 1)
    members = [CompactCNN(**layout, in_channels=in_channels, fused=fused, **options) for _ in range(count)]
    return Committee(members) if count > 1 else members[0]


def _panns(name: str, in_channels: int, *, fused: bool, **options: Any) -> Panns:
    return Panns(**_PANNS[name], in_channels=in_channels, fused=fused, **options)


for _name in COMPACT_MODELS:
    register_model(_name, heads=("clip", "frame"))(partial(_compact, _name))
for _name in _CNNS:
    register_model(_name, heads=list(_CNN_HEADS))(partial(_cnn, _name))
for _name, _trunk in (
    ("resnet50", partial(Backbone, network="resnet50")),
    ("xception", partial(Backbone, network="xception")),
    ("small", partial(SmallTrunk, widths=(32, 32, 64, 64, 128))),
):
    register_model(f"crnn-{_name}", under=CRNN)(partial(_trunk, frames_per_step=2))
    register_model(f"crnn-{_name}-fine", under=CRNN)(partial(_trunk, frames_per_step=1))
for _name, _layout in _CNNS.items():
    register_model(f"crnn-{_name}", under=CRNN)(partial(CnnTrunk, **_layout))
register_model("crnn-desed", under=DesedCRNN)(DesedTrunk)
register_model("resnext101", under=Tagger)(
    partial(Backbone, network="resnext101", frames_per_step=FULL_STRIDE)
)
for _name in _PANNS:
    register_model(_name, heads=("clip", "frame"))(partial(_panns, _name))
