"""Image networks from timm, as trunks. Time is the image's height."""

import contextlib
import difflib
import math
import re
from typing import Any

from torch import Tensor, nn

from ..errors import InputError, UnknownModel
from ..nn import fuse
from ..ops.batch_norm import channels_last
from .base import Model, without_padding
from .trunks import Trunk

# timm's name for each network and its ImageNet weights.
_TIMM_NAMES = {
    "resnet50": "resnet50.a1_in1k",
    "xception": "legacy_xception.tf_in1k",
    "resnext101": "resnext101_32x4d.gluon_in1k",
}
FULL_STRIDE = 32


class Backbone(Trunk):
    """With `frames_per_step` 2 only the first convolution strides over time, and with 1 nothing does."""

    def __init__(
        self, in_channels: int, fused: bool, network: str, frames_per_step: int, imagenet: bool = False
    ) -> None:
        super().__init__()
        self.net = _create(network, in_channels, imagenet)
        self.width, self.frames_per_step, self.fused = self.net.num_features, frames_per_step, fused
        strided = []
        for layer in self.net.modules():
            if isinstance(layer, nn.Conv2d):
                # Xception's first two have none, which would lose frames and shift the rest.
                layer.padding = (layer.kernel_size[0] // 2, layer.kernel_size[1] // 2)
            if isinstance(layer, nn.Conv2d | nn.MaxPool2d) and layer.stride in (2, (2, 2)):
                strided.append(layer)
        if frames_per_step < FULL_STRIDE:
            for layer in strided[int(math.log2(frames_per_step)) :]:
                layer.stride = (1, 2)
        if fused:
            fuse(self.net, verbose=False)

    def forward(self, features: Tensor) -> Tensor:
        maps = self.net(channels_last(features) if self.fused else features)
        return maps[:, :, : features.shape[2] // self.frames_per_step]


class Tagger(Model):
    """An image classifier as it is: the mean of the last map, and one linear layer."""

    def __init__(self, num_classes: int, trunk: Trunk, *, head: str, mel_pool: str, fused: bool) -> None:
        super().__init__(head=head, mel_pool=mel_pool, fused=fused)
        self.trunk, self.frames_per_step = trunk, trunk.frames_per_step
        self.fc = nn.Linear(trunk.width, num_classes)

    def _embed(self, features: Tensor) -> Tensor:
        return self.pool_mels(self.trunk(features))

    def step_logits(self, steps: Tensor) -> Tensor:
        return self.fc(steps)

    def pool_clip(self, steps: Tensor, padding: Tensor | None) -> Tensor:
        if padding is None:
            return self.fc(steps.mean(-2))
        return self.fc(without_padding(steps, padding, 0).sum(-2) / (~padding).sum(-2))


class _LastMap(nn.Module):
    def __init__(self, stages: nn.Module) -> None:
        super().__init__()
        self.stages = stages

    def forward(self, features: Tensor) -> Tensor:
        return self.stages(features)[-1]


def _create(network: str, in_channels: int, imagenet: bool) -> Any:
    return timm_network(_TIMM_NAMES[network], in_channels, imagenet)


def timm_network(name: str, in_channels: int, imagenet: bool = False) -> Any:
    """A network of timm's own list, without its pooling and classifier."""
    try:
        import timm
    except ImportError as error:
        raise InputError(f"timm/{name} needs timm: pip install 'dcasefast[backbones]' ({error})") from error
    # timm also takes addresses and folders, which a run must not be able to name.
    if not re.fullmatch(r"\w+(\.[\w-]+)?", name) or not timm.is_model(name):
        similar = difflib.get_close_matches(name, timm.list_models()) or ["timm.list_models()"]
        raise UnknownModel(f"timm has no model {name!r}; try {' or '.join(similar)}")
    if "." in name and name not in (tagged := timm.list_pretrained(name.partition(".")[0])):
        raise UnknownModel(
            f"timm has no weights {name!r}; it has {', '.join(tagged) or 'none for that model'}"
        )
    try:
        # VGG's head resizes its input, and some others cannot do without their pooling.
        if not name.startswith("vgg"):
            with contextlib.suppress(AssertionError):
                return timm.create_model(name, imagenet, in_chans=in_channels, num_classes=0, global_pool="")
        return _LastMap(timm.create_model(name, imagenet, in_chans=in_channels, features_only=True))
    except Exception as error:  # the hub's client and its HTTP library have no base class in common
        cause = (str(error).splitlines() or [type(error).__name__])[0]
        if imagenet:
            raise InputError(f"imagenet: the weights timm/{name} cannot be downloaded: {cause}") from error
        raise InputError(f"timm/{name} cannot be made without its pooling and classifier: {cause}") from error
