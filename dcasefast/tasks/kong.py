"""Kong's checkpoints and scalers as runs. Reading a checkpoint never executes code."""

from pathlib import Path

import numpy as np
import torch

from .._core.files import PathLike
from .._core.outputs import OutputFolder
from .._core.progress import StageProgress
from ..errors import InputError, option
from ..models.checkpoint_files import check_fit, read_weights
from ..models.run import save_run
from ..training.plan import plan_of
from ..training.runtime import Runtime
from ..training.setup import new_run, seeded_model
from .results import TaskResult
from .runner import score_runs
from .task_recipe import TaskRecipe


def import_kong(
    checkpoint: PathLike,
    scaler: PathLike,
    recipe: TaskRecipe,
    out: PathLike,
    *,
    root: PathLike | None = None,
    device: str | torch.device | None = None,
    progress: StageProgress | None = None,
) -> TaskResult | None:
    """Makes a run from a checkpoint of Kong's DCASE 2019 code.

    Args:
        checkpoint: A .pth file that his code saved.
        scaler: The HDF5 file with its features' mean and std.
        recipe: From `load_recipe`, with the checkpoint's `model`.
        out: A new folder for the run.
        root: The data set, to score the run on. Tasks 2 and 5 need it for their classes.
        device: As for `train`.
        progress: As for `train`.

    Returns:
        With `root`, the official figures and the submissions. Otherwise None.

    Example:
        >>> import_kong("cnn9.pth", "scaler.h5", load_recipe("dcase2019-task1a", model="cnn9-avg"), "kong")
    """
    recipe.require_one_model("a checkpoint")
    folder, task, plan = Path(out), recipe.task, plan_of(recipe.training.with_defaults(steps=1))
    OutputFolder(folder).check()
    runtime = Runtime.of(device, progress=progress, report=False)
    data = None if root is None else task.read(Path(root))
    if data and len(data.splits) > 1:
        raise InputError(
            f"a checkpoint belongs to one fold: name the one that it held out, as with {option('fold', 1)}"
        )
    if (classes := next(iter(data.splits.values())).training.classes if data else task.classes) is None:
        raise InputError(
            f"the classes of {task.name} come from its data set: give its folder with {option('root')}"
        )

    model = seeded_model(plan, plan.objective, len(classes))
    weights = read_weights(Path(checkpoint), "Kong's")
    check_fit(weights, model.state_dict(), f"{checkpoint} is not a {plan.model} for {recipe.name}")
    model.load_state_dict(weights)
    statistics = _read_scaler(Path(scaler), (plan.input_maps, plan.front_end.n_mels))
    save_run(new_run(model, plan, list(classes), plan.crop_frames(model.frames_per_step), statistics), folder)
    if data is None:
        return None
    return score_runs(recipe, data, dict.fromkeys(data.splits, folder), folder, runtime, {})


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
