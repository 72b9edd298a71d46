"""Scoring files in 16 bits: how far from float32, and how fast beside a DataLoader with stock layers."""

import csv
import functools
import os
import time

import numpy as np
import pytest
import soundfile
import torch
from device_timing import HALF_TYPES, needs_gpu

import dcasefast

pytestmark = needs_gpu
DEVICE, FILE_RATE, FILES = "cuda", 44100, 2000


@pytest.mark.parametrize("name", ["compact", "cnn9-avg", "crnn-cnn9-avg"])
def test_agreement_with_float32(record, real_data, tmp_path, name):
    """On all of ESC-10, and its accuracy on the held-out fold. Float32 is without TF32."""
    audio, sheet = real_data / "esc10" / "audio", real_data / "esc10" / "meta.csv"
    run = dcasefast.train(audio, sheet, tmp_path / "run", model=name, valid_fold=4, report=False)
    with sheet.open() as file:
        truth = {row["filename"]: row["category"] for row in csv.DictReader(file) if row["fold"] == "4"}

    def accuracy(found):
        labels = dict(zip(found.filenames, found.labels, strict=True))
        return np.mean([labels[filename] == label for filename, label in truth.items()])

    model = dcasefast.load_model(run, device=DEVICE)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        exact, vectors = model.predict(audio), model.embed(audio).vectors
    for precision in HALF_TYPES:
        model = dcasefast.load_model(run, device=DEVICE, precision=precision)
        start = time.perf_counter()
        found = model.predict(audio)
        record(
            f"{name} on ESC-10, {precision}",
            time.perf_counter() - start,
            largest_difference=float(abs(found.scores - exact.scores).max()),
            points_lost=float(100 * (accuracy(exact) - accuracy(found))),
            embedding_error=float(
                np.linalg.norm(model.embed(audio).vectors - vectors) / np.linalg.norm(vectors)
            ),
        )


class Waveforms(torch.utils.data.Dataset):
    def __init__(self, folder):
        self.paths = sorted(folder.iterdir())

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return soundfile.read(self.paths[index], dtype="float32")[0]


def stock_scores(run, folder, dtype):
    """Workers decode; torchaudio resamples and makes log-mel on the GPU."""
    transforms = pytest.importorskip("torchaudio").transforms
    (run,) = dcasefast.load_model(run, device=DEVICE, fused=False).runs
    model, settings = run.model.to(memory_format=torch.channels_last), run.front_end
    bands = {"f_min": settings.fmin, "f_max": settings.highest_frequency, "n_mels": settings.n_mels}
    frames = {"n_fft": settings.n_fft, "hop_length": settings.hop_length}
    features = torch.nn.Sequential(
        transforms.Resample(FILE_RATE, settings.sample_rate),
        transforms.MelSpectrogram(settings.sample_rate, **frames, **bands, norm="slaney", mel_scale="slaney"),
        transforms.AmplitudeToDB(),
    ).to(DEVICE)
    mean, scale = run.scaler().to(DEVICE)
    workers = len(os.sched_getaffinity(0))
    scores = []
    with torch.inference_mode():
        for batch in torch.utils.data.DataLoader(Waveforms(folder), 50, num_workers=workers, pin_memory=True):
            maps = (features(batch.to(DEVICE, non_blocking=True)).mT.unsqueeze(1) - mean) * scale
            with torch.autocast(DEVICE, dtype):
                scores.append(model(maps).clip_logits.sigmoid())
    return torch.cat(scores).cpu()


def test_files_to_pseudo_labels(compare, tmp_path):
    rng, audio, labelled = np.random.default_rng(0), tmp_path / "unlabelled", tmp_path / "labelled"
    for index in range(FILES + 20):
        folder = audio if index < FILES else labelled / "ab"[index % 2]
        folder.mkdir(parents=True, exist_ok=True)
        soundfile.write(folder / f"{index}.wav", rng.integers(-999, 999, 10 * FILE_RATE, np.int16), FILE_RATE)
    options = {"model": "cnn9-avg", "steps": 2, "report": False, "device": DEVICE}
    run = dcasefast.train(labelled, labelled, tmp_path / "run", **options)

    def ours(precision):
        # A new sheet each time, or the finished one would be returned.
        sheet = tmp_path / f"{time.perf_counter_ns()}.tsv"
        dcasefast.pseudo_label(run, audio, sheet, device=DEVICE, precision=precision)

    peers = {f"dcasefast, {name}": functools.partial(ours, name) for name in ("bf16", "fp32")}
    for name, dtype in HALF_TYPES.items():
        peers[f"stock {name}"] = functools.partial(stock_scores, run, audio, dtype)
    compare("WAV files of 10 s to pseudo-labels, fp16", functools.partial(ours, "fp16"), peers, files=FILES)
