"""The files that the docs' examples speak of. Each is made in the current folder when an example names it."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

import dcasefast
from dcasefast._core.tables import write_table
from dcasefast.data.synthetic import soundscape
from tests.support import dcase_layouts as layouts
from tests.support import panns_checkpoints
from tests.support.tiny_runs import THINNING

RATE = 16000
CLIPS = {f"site {index // 3 + 1}/{index:02d}.wav": index for index in range(24)}
MAKERS = {}


def make(name):
    if name in MAKERS and not Path(name).exists():
        MAKERS[name](Path(name))


def makes(*names):
    def register(maker):
        MAKERS.update(dict.fromkeys(names, maker))
        return maker

    return register


def sound(index):
    """A second of audio, and its (onset, offset, class) events."""
    return soundscape(np.random.default_rng(index), 1, RATE)


def fold(index):
    return index // 6 + 1


@makes("dog.wav", "a.flac")
def recording(path, index=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, sound(index)[0], RATE)


@makes("recordings", "audio")
def labelled_recordings(folder):
    for name, index in CLIPS.items():
        recording(folder / name, index)


@makes("new-recordings", "unlabelled")
def other_recordings(folder):
    for index in range(100, 106):
        recording(folder / f"{index}.wav", index)


@makes("list.txt")
def list_of_recordings(path):
    make("audio")
    path.write_text("".join(f"audio/{name}\n" for name in CLIPS))


@makes("labels.csv")
def one_label_each(path):
    rows = ((name, sound(index)[1][0][2], fold(index), Path(name).parent) for name, index in CLIPS.items())
    write_table(path, [("filename", "label", "fold", "site"), *rows])


@makes("weak.tsv")
def tags(path):
    rows = (
        (name, ",".join(label for *_, label in sound(index)[1]), fold(index)) for name, index in CLIPS.items()
    )
    write_table(path, [("filename", "event_labels", "fold"), *rows], "\t")


@makes("events.tsv")
def events(path):
    rows = ((name, *event, fold(index)) for name, index in CLIPS.items() for event in sound(index)[1])
    write_table(path, [("filename", "onset", "offset", "event_label", "fold"), *rows], "\t")


@makes("audacity")
def label_tracks(folder):
    for name, index in CLIPS.items():
        write_table(folder / f"{Path(name).stem}.txt", sound(index)[1], "\t")


@makes("raven")
def selection_tables(folder):
    header = "Selection", "View", "Channel", "Begin Time (s)", "End Time (s)", "Annotation"
    for name, index in CLIPS.items():
        rows = ((number, "Spectrogram 1", 1, *event) for number, event in enumerate(sound(index)[1], 1))
        write_table(folder / f"{Path(name).stem}.Table.1.selections.txt", [header, *rows], "\t")


@makes("run", "run1", "run2", "run3", "detector")
def trained_run(folder):
    sheet = "events.tsv" if folder.name == "detector" else "labels.csv"
    make("recordings"), make(sheet)
    dcasefast.train("recordings", sheet, folder, valid_fold=4, report=False)


@makes("validation.tsv", "detections.tsv")
def domestic_events(path):
    rows = ((f"{index}.wav", index, index + 2, label) for index, label in enumerate(layouts.DESED_CLASSES))
    write_table(path, [("filename", "onset", "offset", "event_label"), *rows], "\t")


@makes("operating_points")
def operating_points(folder):
    for threshold in (0.3, 0.7):
        domestic_events(folder / f"{threshold}.tsv")


@makes("durations.tsv")
def durations(path):
    rows = ((f"{index}.wav", 12) for index in range(len(layouts.DESED_CLASSES)))
    write_table(path, [("filename", "duration"), *rows], "\t")


@makes("TAU-urban-acoustic-scenes-2019-development", "TAU-urban-acoustic-scenes-2019-mobile-development")
def scenes(folder):
    layouts.scenes(Path(), "b" if "mobile" in folder.name else "a")


@makes("TAU")
def renamed_scenes(folder):
    make("TAU-urban-acoustic-scenes-2019-development")
    shutil.copytree("TAU-urban-acoustic-scenes-2019-development", folder)


makes("FSDKaggle2019")(layouts.freesound)
makes("TAU-spatial")(lambda folder: layouts.seld(folder, 1))
makes("DESED")(layouts.domestic)
makes("DCASE2019_task4")(lambda folder: layouts.domestic(folder / "dataset"))
makes("SONYC-UST")(layouts.urban)


@makes("5000_iterations.pth")
def kongs_checkpoint(path):
    torch.save({"model": dcasefast.create_model("cnn9-avg", 10).state_dict()}, path)


@makes("Cnn14_mAP=0.431.pth")
def panns_checkpoint(path):
    panns_checkpoints.save_checkpoint(path, panns_checkpoints.random_weights("Cnn14", thinning=THINNING))


@makes("class_labels_indices.csv")
def audioset_classes(path):
    write_table(path, [("index", "display_name"), *((index, f"Sound {index}") for index in range(527))])


@makes("scaler.h5")
def kongs_scaler(path):
    with pytest.importorskip("h5py").File(path, "w") as file:
        file["mean"], file["std"] = np.zeros(64), np.ones(64)
