"""The whole job on synthetic soundscapes: make them, train a detector, score them and draw the result."""

import dataclasses
import shutil
from pathlib import Path

import numpy as np

from .._core.files import PathLike, atomic_path
from .._core.outputs import OutputFolder
from .._core.progress import StageProgress
from ..data.clips import ClipTable
from ..data.labels import read_labels
from ..data.store.file_features import file_features
from ..data.synthetic import write_soundscapes
from ..inference import Predictions, Predictor, load_model
from .api import train
from .recipe import Recipe
from .settings import DEMO_STEPS
from .trainer import TrainingResult

_CLIPS, _FOLD = 120, 4
_RECIPE = Recipe(batch_size=8, crop_seconds=1, mixup=0, time_mask=0, mel_mask=0)
_TRUE_COLOUR, _DETECTED_COLOUR = "0.82", "C1"
_MARKER = ".dcasefast-demo"


@dataclasses.dataclass(frozen=True)
class Demo:
    training: TrainingResult
    predictions: Predictions  # of the held-out soundscapes
    picture: Path


def run_demo(
    out: PathLike, steps: int = DEMO_STEPS, device: str | None = None, progress: StageProgress | None = None
) -> Demo:
    """Makes soundscapes, trains a detector on them and draws what it finds.

    Args:
        out: A new folder, or an earlier demo's to replace. It gets audio/, labels.tsv, run/, predictions/ and
            detections.png.
        steps: Updates of the weights.
        device: As for `train`.
        progress: As for `train`.

    Returns:
        The training's result, the predictions for the held-out soundscapes, and the picture's path.

    Example:
        >>> run_demo("demo").training.metrics
    """
    recipe = _RECIPE.replace(steps=steps)
    output = OutputFolder(out, _MARKER)
    with output.claim("making a demo"), output.rewriting("run", "labels.tsv", "detections.png"):
        return _run(Path(out), recipe, device, progress)


def _run(folder: Path, recipe: Recipe, device: str | None, progress: StageProgress | None) -> Demo:
    shutil.rmtree(folder / "run", ignore_errors=True)
    audio, sheet = folder / "audio", write_soundscapes(folder, _CLIPS)
    result = train(
        audio, sheet, folder / "run", valid_fold=_FOLD, recipe=recipe, device=device, progress=progress
    )
    table = read_labels(sheet, audio)
    held_out = table.select(table.fold_mask(_FOLD))
    predictor = load_model(result, device=device)
    predictions = predictor.predict(
        [audio / name for name in held_out.filenames], folder / "predictions", overwrite=True
    )
    busiest = held_out.select([held_out.targets.sum(1).argmax()])
    picture = folder / "detections.png"
    _draw(picture, audio, busiest, predictor, predictions)
    return Demo(result, predictions, picture)


def _draw(path: Path, audio: Path, clip: ClipTable, predictor: Predictor, predictions: Predictions) -> None:
    """The clip's spectrogram, and below it a lane for each class."""
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch

    assert clip.events is not None
    (filename,), events = clip.filenames, clip.events
    features = file_features(audio / filename, predictor.front_end)
    times = np.arange(len(features)) / predictor.front_end.frame_rate
    steps = predictor.score([features])[0].steps
    scores = steps.take(np.arange(len(features)) // predictor.frames_per_step, 0, mode="clip")

    figure = Figure(figsize=(10, 6), layout="constrained")
    top, *lanes = figure.subplots(
        1 + len(clip.classes), sharex=True, height_ratios=[5] + [1] * len(clip.classes)
    )
    extent = (0, times[-1], 0, features.shape[2])
    top.imshow(features[:, 0].T, origin="lower", aspect="auto", extent=extent, cmap="magma")
    top.set(title=f"{filename}, which the model has not trained on", ylabel="Mel band")
    for label, (lane, name) in enumerate(zip(lanes, clip.classes, strict=True)):
        for onset, offset in np.stack([events.onset, events.offset], 1)[events.label == label]:
            lane.fill_between([onset, offset], 0, 1, color=_TRUE_COLOUR)
        for event in predictions.events:
            if (event.filename, event.label) == (filename, name):
                lane.fill_between([event.onset, event.offset], 0.4, 0.6, color=_DETECTED_COLOUR)
        lane.plot(times, scores[:, label], color="C0", drawstyle="steps-post")
        lane.set(ylim=(-0.08, 1.08), yticks=[0, 1])
        lane.set_ylabel(name, rotation=0, ha="right", va="center")
    lanes[-1].set_xlabel("Seconds")
    keys = [Patch(color=_TRUE_COLOUR), Patch(color=_DETECTED_COLOUR), Line2D([], [], color="C0")]
    figure.legend(
        keys, ["true event", "detected event", "score"], loc="outside lower center", ncols=3, frameon=False
    )
    with atomic_path(path) as partial:
        figure.savefig(partial, dpi=110)
