"""Models by name. A run stores such a name, and only the user's own imports decide what it stands for."""

import dataclasses
import difflib
import functools
import inspect
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from ..errors import InputError, UnknownModel, option
from .backbones import Tagger, timm_network
from .base import Model
from .crnn import CRNN
from .measured import MeasuredTrunk, built_on_cpu
from .trunks import Trunk

Builder = TypeVar("Builder", bound=Callable[..., nn.Module])
_CRNN_PREFIX, _TIMM_PREFIX = "crnn-", "timm/"
_USUAL_HEADS = ("clip", "frame")


@dataclasses.dataclass(frozen=True)
class _Entry:
    build: Callable[..., nn.Module]
    under: Callable[..., Model] | None  # what adds the heads; None if `build` makes the whole model
    heads: Sequence[str] = _USUAL_HEADS
    module: str | None = None  # where a user registered it

    def takes(self, keyword: str) -> bool:
        return keyword in inspect.signature(self.build).parameters


_MODELS: dict[str, _Entry] = {}


def register_model(
    name: str, *, under: Callable[..., Model] | None = None, heads: Sequence[str] | None = None
) -> Callable[[Builder], Builder]:
    """A decorator that makes a trunk of your own a model, as `name`, and under a GRU as "crnn-" + `name`.

    The function, or class, takes `in_channels` and returns a module from (batch, channels, frames, mels) to
    (batch, width, fewer frames, fewer mels). Its width and time stride are measured, it goes through `fuse`,
    and the heads are added. The function is also given `n_mels`, `imagenet` and `fused` if it has parameters
    of those names. It is called again whenever a run is loaded, since a run stores only the name and weights.

    Args:
        name: Letters, digits and any of `_.+-`.
        under: The one `Model` class to put the trunk under, as `name` alone.
        heads: For a function that makes a whole `Model`, the heads that it offers, such as ("clip", "frame").
            It then also takes `num_classes`, `head` and `mel_pool`.

    Returns:
        The decorator, which leaves the function as it is.

    Example:
        >>> @dcasefast.register_model("mine")
        ... def mine(in_channels):
        ...     return nn.Sequential(nn.Conv2d(in_channels, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.ReLU())
        >>> dcasefast.train("recordings", "labels.csv", "run", model="mine")
    """
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.+-]*", name):
        raise InputError(
            f'register_model takes a name of letters, digits and _.+-, as in @register_model("mine"), '
            f"got {name!r:.60}"
        )
    module = _importable_name(sys._getframe(1).f_globals)

    def register(build: Builder) -> Builder:
        if isinstance(build, nn.Module) or not callable(build):
            raise InputError(f"register a function that makes a new {name} from in_channels, not an instance")
        if heads is not None:
            entries = {name: _Entry(build, None, heads, module)}
        elif under is not None:
            entries = {name: _Entry(build, under, module=module)}
        else:
            entries = {
                name: _Entry(build, Tagger, module=module),
                _CRNN_PREFIX + name: _Entry(build, CRNN, module=module),
            }
        # A module may register a name again, as a notebook does when a cell is rerun.
        for taken in entries:
            if taken in _MODELS and (owner := _MODELS[taken].module) != module:
                raise InputError(f"{owner or 'dcasefast'} has a model called {taken}; choose another name")
        _MODELS.update(entries)
        return build

    return register


def _importable_name(variables: dict[str, Any]) -> str | None:
    """Of the module that has these globals. None for this package's."""
    module = variables.get("__name__", "__main__")
    if module.partition(".")[0] == "dcasefast":
        return None
    if module in ("__main__", "__mp_main__"):
        if spec := variables.get("__spec__"):
            return spec.name
        return Path(variables.get("__file__") or "__main__").stem
    return module


def list_models() -> list[str]:
    """Lists the registered models. `create_model` and `train` also take "timm/NAME" and "crnn-timm/NAME".

    Returns:
        Their names.

    Example:
        >>> "cnn9-avg" in list_models()
        True
    """
    return list(_MODELS)


def is_model(name: str) -> bool:
    return name in _MODELS or name.removeprefix(_CRNN_PREFIX).startswith(_TIMM_PREFIX)


def registering_module(name: str) -> str | None:
    """What to import for a user's model."""
    return _MODELS[name].module if name in _MODELS else None


def _find(name: str) -> _Entry:
    if not isinstance(name, str) or not is_model(name):
        known = difflib.get_close_matches(str(name), _MODELS, len(_MODELS), cutoff=0)
        raise UnknownModel(
            f"unknown model {name!r}; a model of your own needs its module imported first (--import in a "
            f"command). Otherwise choose timm/NAME or one of {', '.join(known)}"
        )
    if name in _MODELS:
        return _MODELS[name]
    build = functools.partial(timm_network, name.partition(_TIMM_PREFIX)[2])
    return _Entry(build, CRNN if name.startswith(_CRNN_PREFIX) else Tagger)


def create_model(
    name: str,
    num_classes: int,
    *,
    in_channels: int = 1,
    n_mels: int = 64,
    head: str = "clip",
    mel_pool: str = "avg",
    fused: bool = True,
    imagenet: bool = False,
    frames_per_step: int | None = None,
) -> Model:
    """Builds a new model that takes log-mel features of shape (batch, channels, frames, mels).

    Args:
        name: One of `list_models()`, or "timm/NAME" or "crnn-timm/NAME" for a convolutional network of timm.
        num_classes: How many classes it scores.
        in_channels: The features' channels.
        n_mels: The features' mel bands. Only a trunk of your own may depend on them.
        head: With "clip", the clip logits come from pooling over time: each feature's maximum in a CNN,
            attention in a CRNN, and otherwise the mean. With "frame", they are the peak of the frame logits.
            "doa" and "accdoa" are frame heads of the CNNs that also give directions.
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
    entry = _find(name)
    for setting, value, choices in (
        (f"head for {name}:", head, entry.heads),
        ("mel_pool", mel_pool, ["avg", "max"]),
    ):
        if value not in choices:
            raise InputError(f"unknown {setting} {value!r}; choose from {', '.join(choices)}")
    if num_classes < 1 or in_channels < 1:
        raise InputError(f"num_classes and in_channels must be at least 1, got {num_classes}, {in_channels}")
    if imagenet and not entry.takes("imagenet"):
        others = [other for other in _MODELS if _MODELS[other].takes("imagenet")]
        raise InputError(
            f"{name} has no imagenet weights; {option('imagenet', True)} suits timm/NAME, {', '.join(others)}"
        )
    offered = {"n_mels": n_mels, "imagenet": imagenet, "fused": fused}
    keywords = {keyword: value for keyword, value in offered.items() if entry.takes(keyword)}
    with built_on_cpu(is_ours=entry.module is None and name in _MODELS):
        if entry.under is None:
            whole = {"num_classes": num_classes, "head": head, "mel_pool": mel_pool}
            built = entry.build(in_channels, **keywords, **whole)
        else:
            built = entry.build(in_channels, **keywords)
            if not isinstance(built, Trunk):
                built = MeasuredTrunk(name, built, in_channels, n_mels, fused)
    if entry.under is not None:
        model = entry.under(num_classes, built, head=head, mel_pool=mel_pool, fused=fused)
        if isinstance(built, MeasuredTrunk):
            model.min_mels = 1  # it has shown that it takes these
    elif isinstance(built, Model):
        model = built
    else:
        raise InputError(f"{name} is registered with heads, so it must be a dcasefast.models.Model")
    if frames_per_step is not None:
        if head not in _USUAL_HEADS:
            raise InputError(f"the {head} head has no frames_per_step to choose")
        model.unfold(frames_per_step)
    return model
