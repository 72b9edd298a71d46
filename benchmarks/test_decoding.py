"""Loading compressed files at 16 kHz, and the decoders that could do it."""

import numpy as np
import pytest
import soundfile

import dcasefast
from dcasefast.data.audio import AudioReader

RATE = 44100


def write_sound(path, seconds, channels):
    """Tones over red noise, which FLAC packs to about half, as it does field recordings."""
    rng, time = np.random.default_rng(0), np.arange(seconds * RATE)[:, None] / RATE
    noise = rng.normal(0, 0.002, (len(time) + 16, channels)).cumsum(0)
    tones = 0.2 * np.sin(2 * np.pi * (440 + 220 * np.arange(channels)) * time) * np.sin(3 * time)
    soundfile.write(path, tones + noise[16:] - noise[:-16], RATE)
    return str(path)


@pytest.mark.parametrize(("seconds", "channels"), [(1, 1), (10, 1), (10, 2), (120, 2)])
@pytest.mark.parametrize("suffix", ["flac", "mp3"])
def test_loading_at_16_khz(compare, threads, tmp_path, suffix, seconds, channels):
    asrfront = pytest.importorskip("asrfront")
    path = write_sound(tmp_path / f"a.{suffix}", seconds, channels)
    threads(1)
    # Its resampler has another filter.
    assert np.corrcoef(dcasefast.load_audio(path, 16000), asrfront.load(path))[0, 1] > 0.999
    compare(
        f"{seconds} s, {channels} channels, {suffix} to 16 kHz",
        lambda: dcasefast.load_audio(path, 16000),
        {"asrfront": lambda: asrfront.load(path)},
        seconds=1,
    )


@pytest.mark.parametrize("suffix", ["flac", "mp3"])
def test_decoders(compare, threads, tmp_path, suffix):
    import av
    import miniaudio

    path = write_sound(tmp_path / f"a.{suffix}", 10, 2)
    with_miniaudio = miniaudio.flac_read_file_s16 if suffix == "flac" else miniaudio.mp3_read_file_f32

    def ours():
        with AudioReader(path, mono=False) as reader:
            return sum(map(len, reader.raw_blocks()))

    def with_pyav():
        with av.open(path) as file:
            return list(file.decode(audio=0))

    assert ours() == 10 * RATE
    threads(1)
    compare(
        f"decoding 10 s of stereo {suffix}",
        ours,
        {
            "libsndfile": lambda: soundfile.read(path, dtype="int16" if suffix == "flac" else "float32"),
            "PyAV": with_pyav,
            "miniaudio": lambda: with_miniaudio(path),
        },
    )
