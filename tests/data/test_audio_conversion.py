"""Recordings of any rate, depth and level become the same samples."""

import struct
import subprocess
import sys

import numpy as np
import pytest
import soundfile

import dcasefast
from dcasefast import load_audio
from dcasefast.data.store import FeatureStore
from tests.support.wav_files import RATE, noise, pcm16, wav_bytes

PEAK_MEMORY = """
import re, sys
from dcasefast.data.audio import AudioReader
for path in sys.argv[1:]:
    with AudioReader(path, 32000) as reader:
        samples = sum(map(len, reader.blocks()))
    print(samples, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def tone(hertz, rate):
    return 0.25 * np.sin(2 * np.pi * hertz * np.arange(rate // 2) / rate)


def test_a_mixed_folder_is_converted_file_by_file_without_aliasing(tmp_path):
    kinds = [(32000, 1, "PCM_16"), (44102, 2, "PCM_24"), (48000, 6, "FLOAT"), (384000, 1, "PCM_16")]
    for rate, channels, subtype in kinds:
        # Without a low-pass filter, 21 kHz would come back as 11 kHz.
        wave = tone(1000, rate) + tone(21000, rate) * (rate > 42000)
        soundfile.write(tmp_path / f"{rate}.wav", np.tile(wave[:, None], channels), rate, subtype)
        samples = load_audio(tmp_path / f"{rate}.wav", 32000)
        np.testing.assert_allclose(samples[500:15500], tone(1000, 32000)[500:15500], rtol=0, atol=1e-4)
    report = dcasefast.extract(tmp_path, tmp_path / "features")
    assert report.formats == {(rate, channels): 1 for rate, channels, _ in kinds}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_odd_and_ultrasonic_rates_take_bounded_memory(tmp_path):
    lengths = {44100: 1, 44102: 300, 384000: 60, 383999: 60}
    for rate, seconds in lengths.items():
        header = bytearray(wav_bytes(b"", 2 * rate * seconds))
        header[24:32] = struct.pack("<II", rate, 2 * rate)
        with open(tmp_path / f"{rate}.wav", "wb") as file:
            file.write(header)
            file.truncate(len(header) + 2 * rate * seconds)
    paths = [tmp_path / f"{rate}.wav" for rate in lengths]
    printed = subprocess.run([sys.executable, "-c", PEAK_MEMORY, *paths], capture_output=True, check=True)
    samples, kilobytes = np.array(printed.stdout.split(), int).reshape(-1, 2).T
    np.testing.assert_allclose(samples, [32000 * seconds for seconds in lengths.values()], rtol=0, atol=1)
    assert kilobytes[-1] - kilobytes[0] < 20_000


@pytest.mark.filterwarnings("error")
def test_a_recorders_metadata_before_and_after_the_samples(tmp_path):
    def chunk(name, size):
        return name + struct.pack("<I", size) + b"x" * size + bytes(size % 2)

    plain = wav_bytes(pcm16(noise(5000)))
    body = (
        b"WAVE"
        + chunk(b"JUNK", 28)
        + plain[12:36]
        + chunk(b"iXML", 70_001)
        + plain[36:]
        + chunk(b"guan", 9001)
    )
    (tmp_path / "a.wav").write_bytes(b"RIFF" + struct.pack("<I", len(body)) + body)
    np.testing.assert_array_equal(load_audio(tmp_path / "a.wav", RATE), noise(5000))


def test_an_mp3_lasts_as_long_as_it_decodes(tmp_path):
    soundfile.write(path := tmp_path / "a.mp3", noise(80_000), RATE)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.warns(match="cut short"):
        seconds = len(load_audio(path, RATE)) / RATE
    assert soundfile.info(path).duration == 10 and 4 < seconds < 6
    dcasefast.extract(path, tmp_path / "features")
    assert (
        FeatureStore(tmp_path / "features").durations(["a.mp3"])[0]
        == seconds
        == dcasefast.check(path).seconds
    )


@pytest.mark.parametrize("gain", [1e-6, 4])
def test_float_samples_keep_their_level_in_every_store(tmp_path, gain):
    soundfile.write(path := tmp_path / "a.wav", wave := noise(4000) * np.float32(gain), 32000, "FLOAT")
    np.testing.assert_array_equal(load_audio(path, 32000), wave)
    dcasefast.extract(path, tmp_path / "samples", layout="samples")
    np.testing.assert_array_equal(FeatureStore(tmp_path / "samples")["a.wav"].ravel()[:4000], wave)
