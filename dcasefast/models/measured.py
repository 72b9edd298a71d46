"""Other people's networks as trunks. Their width and time stride are found by running them."""

import contextlib
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import InputError
from ..nn import fuse
from .trunks import Trunk

# Every usual stride divides their difference.
_SHORT_FRAMES, _LONG_FRAMES = 192, 1152
_LONGEST_STRIDE, _LONGEST_ROUNDED_STRIDE = 64, 16  # longer ones could not be told from their neighbours
_CONTRACT = "a trunk maps (batch, channels, frames, mels) to (batch, width, fewer frames, fewer mels)"


@contextlib.contextmanager
def built_on_cpu(is_ours: bool) -> Iterator[None]:
    """Models whose weights are about to be loaded are made on the meta device, but only ours are known to
    hold nothing that the state dict lacks. Others get real tensors, and still leave the generator alone."""
    if is_ours or torch.get_default_device().type != "meta":
        yield
        return
    with torch.device("cpu"), torch.random.fork_rng(devices=[]):
        yield


class MeasuredTrunk(Trunk):
    """Gives exactly one output frame for each `frames_per_step` frames, however the network pads."""

    def __init__(self, name: str, net: object, in_channels: int, n_mels: int, fused: bool) -> None:
        super().__init__()
        if not isinstance(net, nn.Module):
            raise InputError(f"the function of {name} must return a torch.nn.Module, got {net!r:.60}")
        self.net = net.eval()
        short, long = (_shape(name, net, in_channels, size, n_mels) for size in (_SHORT_FRAMES, _LONG_FRAMES))
        self.width, self.frames_per_step = short[1], _stride(name, short, long)
        steps = -(-_SHORT_FRAMES // self.frames_per_step)
        if _SHORT_FRAMES % self.frames_per_step:
            short = _shape(name, net, in_channels, steps * self.frames_per_step, n_mels)
        # Unpadded convolutions lose output frames at both ends, and generous padding adds some.
        lost_frames = max(steps - short[2], 0) * self.frames_per_step
        self._padding = (0, 0, lost_frames // 2, lost_frames - lost_frames // 2)
        self._first_step = max(short[2] - steps, 0) // 2
        for key, value in net.state_dict().items():
            if not isinstance(value, Tensor):
                raise InputError(f"{name} cannot be saved: {key} in its state dict is not a tensor")
        self.train()
        if fused:
            fuse(net, verbose=False)

    def forward(self, features: Tensor) -> Tensor:
        steps = features.shape[2] // self.frames_per_step
        # Networks that join maps of several scales take only whole output frames.
        features = features.narrow(2, 0, steps * self.frames_per_step)
        maps = self.net(F.pad(features, self._padding) if any(self._padding) else features)
        return maps.narrow(2, self._first_step, steps)


def to_channels_last(model: nn.Module) -> None:
    """Stock layers are faster so. Other people's code keeps its layout, which its `view` calls may need."""
    if not any(isinstance(part, MeasuredTrunk) for part in model.modules()):
        model.to(memory_format=torch.channels_last)


def _shape(name: str, net: nn.Module, in_channels: int, frames: int, n_mels: int) -> torch.Size:
    given = (1, in_channels, frames, n_mels)
    device = next((parameter.device for parameter in net.parameters()), None)
    try:
        with torch.no_grad():
            maps = net(torch.zeros(given, device=device))
    except (RuntimeError, AssertionError, ValueError) as error:
        cause = (str(error).splitlines() or [type(error).__name__])[0]
        raise InputError(
            f"{name} fails on features of shape {given}: {cause}; {_CONTRACT}, for any number of frames"
        ) from error
    if not isinstance(maps, Tensor):
        raise InputError(f"{name} returns a {type(maps).__name__}, not one tensor; {_CONTRACT}")
    if maps.ndim != 4 or len(maps) != 1:
        raise InputError(
            f"{name} maps {given} to {tuple(maps.shape)}, but {_CONTRACT}: it must be convolutional, and end "
            "before any global pooling or classifier"
        )
    return maps.shape


def _stride(name: str, short: torch.Size, long: torch.Size) -> int:
    added_frames, added_steps = _LONG_FRAMES - _SHORT_FRAMES, long[2] - short[2]
    if (short[1], short[3]) == (long[1], long[3]) and 0 < added_steps <= added_frames:
        stride = round(added_frames / added_steps)
        is_exact = added_steps * stride == added_frames
        if stride <= (_LONGEST_STRIDE if is_exact else _LONGEST_ROUNDED_STRIDE):
            return stride
    raise InputError(
        f"{name} has no time stride of up to {_LONGEST_STRIDE} frames: it gives {tuple(short)} for "
        f"{_SHORT_FRAMES} frames and {tuple(long)} for {_LONG_FRAMES}, but {_CONTRACT}"
    )
