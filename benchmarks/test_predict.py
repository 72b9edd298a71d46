"""From files to the tables, beside the model alone; and the command's memory at ten times the audio."""

import concurrent.futures
import itertools
import subprocess
import sys

import numpy as np
import pytest
import soundfile
import torch
from test_extraction import write_noise

import dcasefast
from dcasefast.decoding.settings import Decoding
from dcasefast.features import LogMelSettings
from dcasefast.inference import Predictor
from dcasefast.inference.device import choose_device
from dcasefast.inference.streaming.scoring import _BATCH_FRAMES
from dcasefast.models.run import Run, save_run

CLASSES = [f"class {index}" for index in range(10)]


def new_run(name, front_end):
    torch.manual_seed(0)
    model = dcasefast.create_model(name, len(CLASSES), head="frame").eval()
    mean, std = (np.full((1, front_end.n_mels), value, np.float32) for value in (-10, 5))
    return Run(name, model, front_end, mean, std, CLASSES, False, 64, 640, Decoding.uniform(len(CLASSES)))


def model_alone(model, clips, frames, device):
    """Ways to take `clips` inputs that are already on the device through the model, in full batches."""
    inputs = torch.randn(_BATCH_FRAMES[device.type] // frames, 1, frames, 64, device=device)
    batches = [inputs[: clips - first] for first in range(0, clips, len(inputs))]

    @torch.no_grad()
    def forward(batch):
        return model(batch).clip_logits

    def one_core():
        torch.get_num_threads()
        dcasefast.set_num_threads(1)

    def apart():
        with concurrent.futures.ThreadPoolExecutor(dcasefast.get_num_threads(), initializer=one_core) as pool:
            return list(pool.map(forward, batches))

    ways = {"the model alone": lambda: list(map(forward, batches))[-1].cpu()}
    return ways | ({"the model alone, a batch on each core": apart} if device.type == "cpu" else {})


@pytest.mark.parametrize(
    ("name", "count", "seconds", "rate"),
    [
        ("cnn9-avg", 72, 10, 32000),
        ("cnn9-avg", 1, 720, 32000),
        ("cnn9-avg", 1512, 1, 32000),
        ("cnn9-avg", 1008, 1, 44100),
        ("crnn-resnet50", 12, 10, 32000),
        ("crnn-small", 200, 10, 32000),
    ],
)
def test_rate(compare, tmp_path, name, count, seconds, rate):
    """The speed-up over the model alone is the share of its rate. The model hears at `rate`."""
    device, run = choose_device(None), new_run(name, LogMelSettings(rate, hop_length=rate // 64))
    count *= 20 if device.type == "cuda" else 1
    audio, numbers = write_noise(tmp_path / "audio", count, seconds), itertools.count()
    run.model.to(device)
    frames = run.front_end.frame_count(rate * seconds) if seconds <= 10 else 640
    compare(
        f"{name}, {count} files of {seconds} s at 44.1 kHz" + ", not resampled" * (rate == 44100),
        lambda: Predictor([run]).predict_to(audio, tmp_path / f"out{next(numbers)}"),
        model_alone(run.model, count * max(seconds // 10, 1), frames, device),
        seconds=0,
    )


# A child's ru_maxrss starts at its parent's.
MEASURED_COMMAND = """
import atexit, pathlib, re, time
from dcasefast.cli import main
status = pathlib.Path("/proc/self/status")
atexit.register(lambda: print(time.process_time(), re.search(r"VmHWM:\\s*(\\d+)", status.read_text())[1]))
main()
"""


def measure_command(*arguments):
    """Seconds of processor time, and the peak of resident memory in MB."""
    output = subprocess.check_output([sys.executable, "-c", MEASURED_COMMAND, *map(str, arguments)])
    seconds, peak = map(float, output.split()[-2:])
    return seconds, peak * 1024 / 1e6


@pytest.mark.parametrize(("count", "seconds"), [(1, 5400), (1, 54000), (10_000, 1), (100_000, 1)])
def test_memory(record, tmp_path, count, seconds):
    """A small model, so that its own memory hides as little as possible."""
    save_run(new_run("crnn-small", LogMelSettings(8000, 512, 500, 16)), tmp_path / "run")
    (audio := tmp_path / "audio").mkdir()
    noise = np.random.default_rng(0).integers(-9000, 9000, 8000 * min(seconds, 60), np.int16)
    for index in range(count):
        path = audio / f"{index:06d}.wav"
        if index % 1000:
            path.hardlink_to(audio / f"{index - 1:06d}.wav")
            continue
        with soundfile.SoundFile(path, "w", 8000, 1, "PCM_U8") as file:
            for _ in range(max(seconds // 60, 1)):
                file.write(noise)
    spent, peak = measure_command("predict", tmp_path / "run", audio, "--out", tmp_path / "out")
    with (tmp_path / "out" / "events.tsv").open() as file:
        events = sum(1 for _ in file) - 1
    record(f"the command on {count} files of {seconds} s, processor time", spent, peak_mb=peak, events=events)
