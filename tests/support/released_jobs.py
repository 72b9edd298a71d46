"""Small jobs, and the folders that a released version leaves for them. They use documented calls only.

To store a release's folders, run this module with that release first on the path and give it the folder.
"""

import contextlib
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

import dcasefast
from tests.support import dcase_layouts, tiny_runs
from tests.support.pips import write_pips
from tests.support.tones import FRONT_END, write_tones

TINY = {"batch_size": 4, "steps": 4, "device": "cpu", "report": False, "checkpoint_seconds": 0}
CNN = TINY | {"model": "cnn5-avg", "front_end": FRONT_END, "crop_seconds": 0.25}
TASK = TINY | {"model": "cnn5-avg", "n_mels": 8, "crop_seconds": 0.5}


class Stopped(Exception):
    pass


def stop_in(wanted_stage):
    """A progress callback that ends the job half way through that stage."""

    def progress(stage, done, total, figures):
        if stage == wanted_stage and done == 2:
            raise Stopped

    return progress


def write_inputs():
    write_tones(Path("tones"))
    write_pips(Path("pips"), length=0.03)
    dcase_layouts.seld(Path("seld"), recordings=1)
    dcase_layouts.domestic_2018(Path("dcase2018"))


def classifier(out, progress=None):
    return dcasefast.train("tones/audio", "tones/labels.csv", out, valid_fold=3, progress=progress, **CNN)


def detector(out, progress=None):
    """Its front end and most of its settings follow the events."""
    settings = TINY | {"model": "cnn5-avg", "valid_fold": 3}
    return dcasefast.train("pips/audio", "pips/events.csv", out, progress=progress, **settings)


def teacher(out, progress=None):
    settings = CNN | {"valid_fold": 3, "unlabelled": "pips/audio", "mixup_on": "waveforms"}
    return dcasefast.train("tones/audio", "tones/labels.csv", out, progress=progress, **settings)


def fine_tuned(out, progress=None):
    settings = TINY | {"init": "stored/classifier", "valid_fold": 3}
    return dcasefast.train("pips/audio", "pips/events.csv", out, progress=progress, **settings)


def folds(out, progress=None):
    settings = TASK | {"fold": "all", "sample_rate": 8000, "n_fft": 256, "hop_length": 500, "fmax": 4000}
    return dcasefast.train_task("seld", "dcase2019-task3", out, progress=progress, **settings)


def chain(out, progress=None):
    settings = TASK | {"tagger_model": "cnn5-avg", "tagger_folds": 2, "hop_length": [1000, 800]}
    with portable_journals():
        return dcasefast.train_chain("dcase2018", out, progress=progress, **settings)


# Each job, and the stage in which it was stopped.
INTERRUPTED = {
    detector: "Training",
    teacher: "Training",
    fine_tuned: "Training",
    folds: "Fold 2: Training",
    chain: "cnn5-avg-hop800: Training",
}


def predict(out, progress=None):
    predictor = dcasefast.load_model("stored/classifier", device="cpu")
    with portable_journals():
        return predictor.predict_to("tones/audio", out, format="raven", progress=progress)


@contextlib.contextmanager
def portable_journals():
    """A journal knows recordings by their times and their folder's path, which a copy does not keep."""
    assert dcasefast.load_model  # imports the pipeline
    (pipeline,) = (module for name, module in sys.modules.items() if _is_pipeline(name))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "stamp", lambda path: (os.path.getsize(path), 0, 0))
        patch.setattr(pipeline, "_GROUP_FILES", 4)
        patch.setattr(os.path, "realpath", lambda path, **_: os.path.relpath(path))
        yield


def _is_pipeline(module_name):
    return module_name.startswith("dcasefast.inference.") and module_name.endswith(".pipeline")


def outcome(result):
    """The settings and losses of each run in a job's folder, and the job's figures."""
    runs = {}
    for path in sorted(result.run.rglob("training.json")):
        record = json.loads(path.read_text())
        runs[str(path.parent.relative_to(result.run))] = {
            "recipe": record["recipe"],
            "data": record["data"],
            "loss": record["curve"]["loss"],
        }
    return {"runs": runs, "metrics": result.metrics}


def thin_models(monkeypatch):
    monkeypatch.setattr(tiny_runs, "THINNING", 64)
    tiny_runs.thin_models(monkeypatch)


def store_everything():
    stored = Path("stored")
    expected = {"classifier": outcome(classifier(stored / "classifier"))}
    for job, stage in INTERRUPTED.items():
        expected[job.__name__] = outcome(job(job.__name__))
        with contextlib.suppress(Stopped):
            job(stored / job.__name__, stop_in(stage))
    for layout in ("store", "npy"):
        dcasefast.extract("pips/audio", stored / layout, FRONT_END, layout=layout, workers=1)
    dcasefast.tune(stored / "classifier", "tones/audio", "tones/labels.csv", stored / "tuned", fold=3)
    dcasefast.pseudo_label(stored / "classifier", "pips/audio", stored / "pseudo.tsv", threshold=0.1)
    predict(stored / "predictions")
    (stored / "expected.json").write_text(json.dumps(expected, indent=1))
    for picture in stored.rglob("curves.png"):
        picture.unlink()
    for job in (detector, teacher, fine_tuned, chain):  # large, and extracted again as needed
        shutil.rmtree(stored / job.__name__ / ".features")


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        pytest.MonkeyPatch.context() as patch,
    ):
        thin_models(patch)
        write_inputs()
        store_everything()
        shutil.copytree("stored", target)
