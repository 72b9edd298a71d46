"""From files to pseudo-labels with CNN9, beside a script of librosa and stock PyTorch."""

import csv
import itertools

import numpy as np
import pytest
import torch
from test_extraction import MEL, write_noise

import dcasefast
from dcasefast.data.leaks import KnownClips
from dcasefast.models.run import load_run, save_run
from tests.support.plans import untrained_run

CLASSES = [f"class{index}" for index in range(10)]


def with_librosa_and_torch(librosa, folder, audio, out, batch_size):
    run = load_run(folder, fused=False)
    model, paths = run.model.to(memory_format=torch.channels_last), sorted(audio.iterdir(), key=str)

    def features(path):
        y, rate = librosa.load(path, sr=32000, res_type="soxr_hq")
        mels = librosa.feature.melspectrogram(y=y, sr=rate, pad_mode="reflect", **MEL)
        return (librosa.power_to_db(mels, top_db=None).T - run.mean) / run.std

    with out.open("w", newline="") as file, torch.inference_mode():
        writer = csv.writer(file)
        writer.writerow(["filename", "label", "score"])
        for first in range(0, len(paths), batch_size):
            batch = paths[first : first + batch_size]
            inputs = torch.from_numpy(np.stack([features(path) for path in batch]))[:, None]
            best = model(inputs).clip_logits.sigmoid().topk(3)
            for path, scores, labels in zip(batch, best.values.tolist(), best.indices.tolist(), strict=True):
                pairs = zip(labels, scores, strict=True)
                writer.writerows((path.name, CLASSES[label], score) for label, score in pairs if score >= 0.3)
    return out


def scores_in(sheet):
    with open(sheet, newline="") as file:
        return {(row["filename"], row["label"]): float(row["score"]) for row in csv.DictReader(file)}


@pytest.mark.parametrize(("count", "seconds", "batch_sizes"), [(32, 10, (1, 4)), (200, 1, (8, 32))])
def test_files_to_pseudo_labels(compare, threads, tmp_path, count, seconds, batch_sizes):
    librosa = pytest.importorskip("librosa")
    audio, folder = write_noise(tmp_path / "audio", count, seconds), tmp_path / "run"
    recipe, scaler = dcasefast.Recipe(), (np.full((1, 64), -20, np.float32), np.full((1, 64), 9, np.float32))
    save_run(untrained_run(recipe, "tag", CLASSES, 64, scaler), folder)
    KnownClips(str(tmp_path), {f"validation{index}.wav": index for index in range(1000)}, {}).save(folder)
    sheets = (tmp_path / f"{number}.csv" for number in itertools.count())

    def ours():
        return dcasefast.pseudo_label(folder, audio, next(sheets), device="cpu")

    def stock(size):
        return lambda: with_librosa_and_torch(librosa, folder, audio, next(sheets), size)

    threads(2)
    expected = scores_in(stock(batch_sizes[0])())
    assert len(expected) >= count and scores_in(ours()) == pytest.approx(expected, abs=1e-3)
    peers = {f"librosa and stock PyTorch, batches of {size}": stock(size) for size in batch_sizes}
    compare(f"{count} files of {seconds} s at 44.1 kHz, two cores", ours, peers)
