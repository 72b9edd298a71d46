"""`dcasefast.augment`: the batch kernel on a batch that the user brings."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .._core.settings import refuse_unknown, settings_of
from ..errors import InputError
from ..features import LogMelSettings, front_end_from
from .batches.remix import Remix
from .losses import Examples
from .settings import BatchSettings, InputSettings

_FOR_DRAWING_CLIPS = {
    *settings_of(InputSettings),
    *("batch_size", "balanced", "crop_seconds", "crops", "crop_loudness", "segment_hop_seconds"),
    *("event_share", "noise_share", "background_class", "target_gap_seconds", "neighbours"),
}
_SETTINGS = [name for name in settings_of(BatchSettings) if name not in _FOR_DRAWING_CLIPS]
_DEFAULT_FRONT_END = front_end_from()


def augment(
    inputs: Tensor,
    clip_targets: Tensor,
    frame_targets: Tensor | None = None,
    *,
    mean: ArrayLike | Tensor = 0.0,
    std: ArrayLike | Tensor = 1.0,
    seed: int | None = None,
    single_label: bool = False,
    front_end: LogMelSettings = _DEFAULT_FRONT_END,
    **settings: Any,
) -> Examples:
    """Mixes, scales, shifts and masks a batch in one pass of the batch kernel, on the batch's own device.

    Each example is mixed with the one before it, so the batch should be in random order.

    Args:
        inputs: Features of shape (batch, channels, frames, mels). They are left as they are.
        clip_targets: (batch, classes). For class numbers, use `torch.nn.functional.one_hot`.
        frame_targets: (batch, frames, classes), if there are any.
        mean: Subtracted after mixing: a number, or (channels, mels). Masks then hold zeros.
        std: The features are then divided by this.
        seed: Decides the random draws. By default it is drawn from torch's generator.
        single_label: Whether these are a classifier's targets. With `mixup_on="powers"` they are then mixed
            by their weights; otherwise a mixture has both examples' targets in full.
        front_end: What made the features, for the augmentations that work in decibels.
        **settings: `train`'s settings for augmentation, such as `mixup`, `time_mask` and `mel_mask`.

    Returns:
        New `inputs`, `clip_targets` and `frame_targets`, in float32.

    Example:
        >>> batch = dcasefast.augment(torch.randn(8, 1, 128, 64), torch.eye(8), mixup=1.0, time_mask=0.2)
        >>> batch.inputs.shape, batch.clip_targets.shape
        (torch.Size([8, 1, 128, 64]), torch.Size([8, 8]))
    """
    refuse_unknown(settings, _SETTINGS)
    if settings.get("mixup_on") == "waveforms":
        raise InputError("augment takes features, so it cannot mix waveforms")
    batch = _checked(inputs, clip_targets, frame_targets)
    count, channels, frames, mels = inputs.shape
    scaler = torch.empty(2, channels, mels, device=inputs.device)
    try:
        scaler[0], scaler[1] = torch.as_tensor(mean), 1 / torch.as_tensor(std)
    except RuntimeError as error:
        raise InputError(f"mean and std must be numbers, or of shape ({channels}, {mels})") from error
    seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else seed
    own = BatchSettings(front_end=front_end, seed=seed, **settings)
    return _WithoutRolling(own, frames, scaler, count, count, single_label)(batch)


class _WithoutRolling(Remix):
    """The user has placed the crops."""

    def examples(self, step: int) -> np.ndarray:
        examples = super().examples(step)
        examples["offsets"] = 0
        return examples


def _checked(inputs: Tensor, clip_targets: Tensor, frame_targets: Tensor | None) -> Examples:
    given = [inputs, clip_targets] if frame_targets is None else [inputs, clip_targets, frame_targets]
    if not all(isinstance(tensor, Tensor) and tensor.device == inputs.device for tensor in given):
        raise InputError("augment takes torch tensors on one device")
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in given):
        raise InputError("augment passes no gradient back; detach its arguments")
    if inputs.ndim != 4 or not inputs.numel():
        raise InputError(f"inputs must be (batch, channels, frames, mels), got {tuple(inputs.shape)}")
    count, _, frames, _ = inputs.shape
    if clip_targets.ndim != 2 or len(clip_targets) != count or not clip_targets.numel():
        raise InputError(
            f"clip_targets must be ({count}, classes), got {tuple(clip_targets.shape)}; "
            "torch.nn.functional.one_hot makes that from class numbers"
        )
    classes = clip_targets.shape[1]
    if frame_targets is None:
        frame_targets = clip_targets.new_empty(count, 0, classes)
    if frame_targets.shape not in ((count, frames, classes), (count, 0, classes)):
        raise InputError(f"frame_targets must be {count, frames, classes}, got {tuple(frame_targets.shape)}")
    return Examples(inputs.detach().float(), clip_targets.detach().float(), frame_targets.detach().float())
