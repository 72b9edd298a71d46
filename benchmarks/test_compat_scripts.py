"""Three ordinary scripts on WAV files, run as they are and through `python -m dcasefast.compat`."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr

SCRIPTS = Path(__file__).parent / "scripts"
NEEDS = {
    "librosa_features": ["librosa"],
    "torchaudio_dataset": ["torchaudio", "torchcodec"],
    "huggingface_map": ["librosa", "datasets", "transformers"],
}
FILES = 80


@pytest.fixture
def recordings(real_data, tmp_path):
    """10 s each, 16 bits at 44.1 kHz."""
    clips = sorted((real_data / "esc10" / "audio").iterdir())
    clips = clips[:: len(clips) // (2 * FILES)]
    for index in range(FILES):
        parts, rates = zip(*map(soundfile.read, clips[2 * index : 2 * index + 2]), strict=True)
        samples = soxr.resample(np.concatenate(parts), rates[0], 44100)[:441_000]
        soundfile.write(tmp_path / f"{index:02}.wav", samples.clip(-1, 1), 44100)
    return tmp_path


@pytest.mark.parametrize("script", NEEDS)
def test_script(compare, recordings, script):
    for module in NEEDS[script]:
        pytest.importorskip(module)
    environment = os.environ | dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")

    def run(out, *options):
        command = [sys.executable, *options, SCRIPTS / f"{script}.py", recordings, recordings / out]
        return float(subprocess.run(command, env=environment, capture_output=True, check=True).stdout)

    compare(
        f"{script}, for each file",
        lambda: run("ours.npy", "-m", "dcasefast.compat"),
        {"unpatched": lambda: run("theirs.npy")},
        seconds=0,
        clock=lambda function: function(),
    )
    ours, theirs = (np.load(recordings / name) for name in ("ours.npy", "theirs.npy"))
    assert np.isclose(ours, theirs, rtol=1e-3, atol=1e-2).mean() > 0.99
