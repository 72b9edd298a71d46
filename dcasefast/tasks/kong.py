"""Kong's checkpoints and scalers as runs. Reading a checkpoint never executes code."""

from pathlib import Path

import numpy as np
import torch

from .._core.files import PathLike, require_empty
from ..errors import InputError
from ..inference.device import choose_device
from ..models.checkpoint_files import check_fit, read_weights
from ..models.run import save_run
from ..training.api import Progress
from ..training.setup import new_run, seeded_model
from .runner import TaskResult, score_runs
from .task_recipe import TaskRecipe


def import_kong(
    checkpoint: PathLike,
    scaler: PathLike,
    recipe: TaskRecipe,
    out: PathLike,
    *,
    root: PathLike | None = None,
    device: str | torch.device | None = None,
    progress: Progress | None = None,
) -> TaskResult | None:
    """Writes a run of the recipe's model with these weights. With the data set's `root`, also scores it."""
    recipe.require_one_model("a checkpoint")
    folder, task, settings = Path(out), recipe.task, recipe.training
    require_empty(folder)
    chosen_device, data = choose_device(device), None if root is None else task.read(Path(root))
    if data and len(data.splits) > 1:
        raise InputError(
            "a checkpoint belongs to one fold: name the one that it held out, as with --set fold=1"
        )
    if (classes := next(iter(data.splits.values())).training.classes if data else task.classes) is None:
        raise InputError(f"the classes of {task.name} come from its data set: give its folder with --root")

    assert settings.objective is not None
    model, weights = (
        seeded_model(settings, settings.objective, len(classes)),
        read_weights(Path(checkpoint), "Kong's"),
    )
    check_fit(weights, model.state_dict(), f"{checkpoint} is not a {settings.model} for {recipe.name}")
    model.load_state_dict(weights)
    frames = settings.crop_frames(np.empty(0), False, model.frames_per_step)
    statistics = _read_scaler(Path(scaler), (settings.input_maps, settings.front_end.n_mels))
    save_run(new_run(model, settings, settings.objective, list(classes), frames, statistics), folder)
    if data is None:
        return None
    return score_runs(recipe, data, dict.fromkeys(data.splits, folder), folder, chosen_device, progress)


def _read_scaler(path: Path, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """The mean and standard deviation of each band, which all the channels share."""
    try:
        import h5py
    except ImportError:
        raise InputError("reading Kong's scaler needs h5py: pip install h5py") from None
    with path.open("rb") as stream:
        try:
            with h5py.File(stream) as file:
                if {file[name].shape for name in ("mean", "std")} == {shape[1:]}:
                    mean, std = (np.tile(file[name][:], (shape[0], 1)) for name in ("mean", "std"))
                    return mean.astype(np.float32), std.astype(np.float32)
        except (OSError, KeyError, AttributeError) as error:
            raise InputError(f"{path} is not an HDF5 file with 'mean' and 'std'") from error
    raise InputError(f"{path}: 'mean' and 'std' must each have {shape[1]} values, one for each mel band")
