"""Refuses settings whose step cannot fit in memory, before the system kills the process for it."""

import copy
import os
import resource
from collections.abc import Iterator
from pathlib import Path

import torch

from ..errors import InputError, option
from ..models import Model
from .batches.feeding import own_count
from .settings import BatchSettings

# With fewer input values than this, the step of any of our models takes under 2 GB.
_VALUES_THAT_FIT = 1 << 19
_TRIAL_EXAMPLES, _TRIAL_FRAMES = 2, 128
# The backward pass holds gradients of the largest maps beside what the forward pass saved.
_PEAK_PER_SAVED = 1.3
_COPIES_OF_WEIGHTS = 4  # with their gradients and Adam's two moments
_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By a control group's controller: it has none in version 2.
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}


def refuse_too_large(model: Model, settings: BatchSettings, frames: int, device: torch.device) -> None:
    """A GPU's allocator raises an error of its own at the first step, so only the host is checked."""
    examples = own_count(settings.batch_size) * int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    values = examples * frames * settings.input_maps * settings.front_end.n_mels
    if device.type != "cpu" or values < _VALUES_THAT_FIT:
        return
    weights = sum(parameter.nbytes for parameter in model.parameters())
    needed = _COPIES_OF_WEIGHTS * weights + _PEAK_PER_SAVED * examples * frames * _saved_per_frame(
        model, settings
    )
    if needed > (limit := memory_limit()):
        raise InputError(
            f"a step of {settings.batch_size} examples of {frames / settings.front_end.frame_rate:g} s needs "
            f"about {needed / 1e9:.0f} GB, but there are {limit / 1e9:.0f} GB of memory; lower "
            f"{option('batch_size')} or {option('crop_seconds')}"
        )


def _saved_per_frame(model: Model, settings: BatchSettings) -> float:
    """The bytes that the forward pass keeps for each frame of an example: the growth between two trials."""
    trial = copy.deepcopy(model).train()

    def saved_bytes(frames: int) -> int:
        sizes = {}

        def note(tensor: torch.Tensor) -> torch.Tensor:
            sizes[tensor.data_ptr()] = tensor.nbytes
            return tensor.detach()

        inputs = torch.zeros(_TRIAL_EXAMPLES, settings.input_maps, frames, settings.front_end.n_mels)
        with (
            torch.random.fork_rng(devices=[]),
            torch.enable_grad(),
            torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor),
        ):
            trial(inputs)
        return sum(sizes.values())

    return (saved_bytes(2 * _TRIAL_FRAMES) - saved_bytes(_TRIAL_FRAMES)) / (_TRIAL_EXAMPLES * _TRIAL_FRAMES)


def memory_limit() -> int:
    """The bytes that this process may use: the machine's, unless a control group or ulimit allows fewer."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    if (of_process := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        limits.append(of_process)
    for path in _limit_files():
        if path.exists() and (text := path.read_text().strip()).isdecimal():
            limits.append(int(text))
    return min(limits)


def _limit_files() -> Iterator[Path]:
    """A container's limit is on the root group. Slurm and systemd put theirs on one further down."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else []:
        _, controller, path = line.split(":", 2)
        if controller in _LIMIT_FILES:
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                yield _GROUPS / controller / group / _LIMIT_FILES[controller]
