import csv
import pickle

import numpy as np
import pytest
import soundfile
import soxr

from dcasefast import InputError, load_audio
from dcasefast.data.audio import AudioReader
from dcasefast.data.audio.recordings import find_recordings
from tests.support.wav_files import RATE, noise, pcm16, wav_bytes


@pytest.mark.parametrize(
    ("suffix", "subtype"),
    [("wav", subtype) for subtype in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW")]
    + [("flac", "PCM_24"), ("aiff", "PCM_16"), ("ogg", "VORBIS"), ("mp3", "MPEG_LAYER_III")],
)
def test_blocks_add_up_to_the_whole_file(tmp_path, suffix, subtype):
    path = tmp_path / f"a.{suffix}"
    soundfile.write(path, noise(70_000, 2) / 4, 44100, subtype)
    whole = soundfile.read(path, dtype="float32")[0]
    np.testing.assert_allclose(load_audio(path, 44100, mono=False), whole.T, atol=1e-7)
    resampled = load_audio(path, 32000)
    assert resampled.dtype == np.float32 and len(resampled) == np.ceil(len(whole) * 32000 / 44100)
    expected = soxr.resample(whole.mean(axis=1), 44100, 32000)
    np.testing.assert_allclose(resampled[: len(expected)], expected, atol=1e-6)


@pytest.mark.parametrize("size", [0, 0xFFFFFFFF, 0x7FFFFFFF, 0x7FFFF000, 0x80000000, 0x7FFF0000])
@pytest.mark.filterwarnings("error")
def test_a_placeholder_length_reads_to_the_end(tmp_path, size):
    (tmp_path / "a.wav").write_bytes(wav_bytes(pcm16(noise(5000)), size))
    np.testing.assert_array_equal(load_audio(tmp_path / "a.wav", RATE), noise(5000))


@pytest.mark.filterwarnings("error")
def test_rf64_written_to_a_pipe_reads_to_the_end(tmp_path):
    path = tmp_path / "a.wav"
    soundfile.write(path, noise(5000), RATE, "FLOAT", format="RF64")
    content = bytearray(path.read_bytes())
    content[20:44] = bytes(24)
    path.write_bytes(content)
    np.testing.assert_array_equal(load_audio(path, RATE), noise(5000))


@pytest.mark.parametrize(
    "after", [b"LIST\x04\0\0\0INFO", b"TAG" + bytes(125), b"id3 \0\x20\0\0" + bytes(8192)]
)
@pytest.mark.filterwarnings("error")
def test_tags_after_the_samples_are_not_sound(tmp_path, after):
    (tmp_path / "a.wav").write_bytes(wav_bytes(pcm16(noise(100)), after=after))
    np.testing.assert_array_equal(load_audio(tmp_path / "a.wav", RATE), noise(100))


def test_a_length_that_wrapped_at_4_gib_is_unwrapped(tmp_path):
    with (tmp_path / "a.wav").open("wb") as file:
        file.write(wav_bytes(b"", 200))
        file.seek(2**32, 1)
        file.write(pcm16(noise(100)))
    with AudioReader(tmp_path / "a.wav") as reader:
        np.testing.assert_array_equal(next(reader.source_blocks(2**31))[:, 0], noise(100))


@pytest.mark.parametrize("size", [None, 0])
def test_packed_24_bits_from_an_offset(tmp_path, size):
    values = np.random.default_rng(0).integers(-(2**23), 2**23, 200_001).astype("<i4")
    (tmp_path / "a.wav").write_bytes(
        wav_bytes(values.view("u1").reshape(-1, 4)[:, :3].tobytes(), size, 24, 3)
    )
    with AudioReader(tmp_path / "a.wav") as reader:
        np.testing.assert_array_equal(np.concatenate(list(reader.source_blocks(7)))[:, 0] * 2**23, values[7:])


@pytest.mark.parametrize("shift", [0, 8])
def test_24_bits_in_four_bytes(tmp_path, shift):
    values = np.r_[np.zeros(300_000, int), -96, 23052, 8388607, -8360672]
    (tmp_path / "a.wav").write_bytes(wav_bytes((values << shift).astype("<i4").tobytes(), None, 24, 4))
    np.testing.assert_array_equal(load_audio(tmp_path / "a.wav", RATE) * 2**23, values)


@pytest.mark.parametrize("suffix", ["wav", "aiff", "au", "w64", "ogg", "mp3", "flac"])
def test_a_cut_file_is_never_shortened_silently(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    soundfile.write(path, noise(80_000), RATE)
    with AudioReader(path) as reader:
        assert sum(map(len, reader.blocks())) == 80_000 and reader.remark is None
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.warns(match="cut short"):
        assert 0 < len(load_audio(path, RATE)) < 80_000


@pytest.mark.parametrize("tag", [b"", b"ID3\3\0\0\0\0\1\0" + bytes(128)])
@pytest.mark.filterwarnings("error")
def test_an_mp3_without_a_summary_is_read_past_its_estimated_length(tmp_path, tag):
    path = tmp_path / "a.mp3"
    samples = np.r_[noise(9000), np.zeros(200_000), noise(9000)]
    soundfile.write(path, samples, 44100, bitrate_mode="VARIABLE", compression_level=0.1)
    expected, content = load_audio(path, 44100), path.read_bytes()
    path.write_bytes(tag + content[content.index(b"\xff\xfb", 200) :])
    assert soundfile.info(path).frames < 100_000
    delay = 1105  # of the encoder and decoder, which only the summary states
    np.testing.assert_allclose(load_audio(path, 44100)[delay : delay + len(samples)], expected, atol=1e-6)
    path.write_bytes(path.read_bytes()[:-77])  # as a captured broadcast ends
    assert len(load_audio(path, 44100)) > len(samples) - 1152


@pytest.mark.parametrize("suffix", ["mp3", "ogg"])
@pytest.mark.filterwarnings("error")
def test_joined_files_are_read_whole(tmp_path, suffix):
    parts = [tmp_path / f"{name}.{suffix}" for name in "ab"]
    for part in parts:
        soundfile.write(part, noise(9000), RATE)
    parts[0].write_bytes(b"".join(part.read_bytes() for part in parts))
    np.testing.assert_array_equal(load_audio(parts[0], RATE), np.tile(load_audio(parts[1], RATE), 2))


def test_an_absurd_rate_is_refused(tmp_path):
    soundfile.write(tmp_path / "a.wav", noise(9000), 1)
    with pytest.raises(InputError, match="sample rate of 1 Hz"):
        load_audio(tmp_path / "a.wav", RATE)


@pytest.mark.filterwarnings("error")
def test_sound_past_a_stale_length_is_read(tmp_path):
    (tmp_path / "a.wav").write_bytes(wav_bytes(pcm16(noise(9000)), 2000))
    np.testing.assert_array_equal(load_audio(tmp_path / "a.wav", RATE), noise(9000))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (wav_bytes(b""), "holds no samples"),
        (wav_bytes(b"", after=b"LIST\x04\0\0\0INFO"), "holds no samples"),
        (b"<html>not found</html>", "cannot be decoded"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "a.wav").write_bytes(content)
    with pytest.raises(InputError, match=f"a.wav: {cause}") as error:
        load_audio(tmp_path / "a.wav", RATE)
    assert str(pickle.loads(pickle.dumps(error.value))) == str(error.value)


def test_nan_is_placed_in_time(tmp_path):
    samples = noise(200_000)
    samples[20 * RATE] = np.nan
    soundfile.write(tmp_path / "a.wav", samples, RATE, "FLOAT")
    with pytest.raises(InputError, match=r"NaN or infinite sample at 20\.000 s"):
        load_audio(tmp_path / "a.wav", 16000)


def test_real_files_of_every_format(real_data):
    folder = real_data / "formats"
    # What libsndfile alone fails on or misreads: frames, and RMS.
    corrected = {
        "flac/45_no_total_number_of_samples_set.flac": (336410, 0.099177),
        "hound/pcmwaveformat-24bit-4byte-48kHz-stereo.wav": (2, 0.705932),
        "hound/waveformatextensible-24bit-4byte-48kHz-stereo.wav": (2, 0.705932),
        # As scipy reads them.
        **{f"scipy/test-8000Hz-le-3ch-5S-{bits}bit.wav": (5, 0.577350) for bits in (36, 53, 64)},
    }
    rows = list(csv.DictReader((folder / "soundfile_results.csv").read_text().splitlines()))
    assert find_recordings(folder).filenames == sorted(row["file"] for row in rows)
    for row in rows:
        if row["result"] != "ok" and row["file"] not in corrected:
            with pytest.raises(InputError, match="cannot be decoded"):
                load_audio(folder / row["file"], RATE)
            continue
        with AudioReader(folder / row["file"], mono=False) as reader:
            samples = np.concatenate(list(reader.blocks()), axis=1).astype(np.float64)
        frames, rms = corrected.get(row["file"]) or (int(row["frames"]), float(row["rms"]))
        assert (samples.shape[1], np.sqrt(np.mean(samples**2))) == (frames, pytest.approx(rms, 1e-6, 1e-6))
        assert bool(reader.remark) == ("early-eof" in row["file"])


def test_finding_recordings(tmp_path):
    wanted = ["A.WAV", "phone.m4a", "site 1/ä.flac", "site 2/ä.flac"]
    litter = [
        "._A.WAV",
        ".DS_Store",
        "Thumbs.db",
        "notes.txt",
        "__MACOSX/a.wav",
        ".Trash/a.wav",
        "$RECYCLE.BIN/a.wav",
    ]
    for name in wanted + litter:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "site 1" / "loop").symlink_to(tmp_path)
    assert find_recordings(tmp_path) == (tmp_path, wanted)
    assert find_recordings(tmp_path / "A.WAV") == (tmp_path, ["A.WAV"])
    assert find_recordings(tmp_path / name for name in wanted[2:]) == (tmp_path, wanted[2:])
    for text in (
        "site 1/ä.flac\r\n\r\nsite 2\\ä.flac\r\n",
        "n;File name\n1;site 1/ä.flac\n2;site 2/ä.flac\n",
    ):
        (tmp_path / "list.txt").write_text(text, "utf-8-sig")
        assert find_recordings(tmp_path / "list.txt") == (tmp_path, wanted[2:])
    (tmp_path / "empty").mkdir()
    for name, cause in (("empty", "holds no recordings"), ("absent", "no such file")):
        with pytest.raises(InputError, match=cause):
            find_recordings(tmp_path / name)


def test_a_list_keeps_its_order_and_every_recording(tmp_path):
    names = ["b.wav", "#1 take.wav", "a.wav"]
    for name in names:
        (tmp_path / name).touch()
    (tmp_path / "list.txt").write_text("\n".join(["# a remark", *names, "b.wav"]))
    assert find_recordings(tmp_path / "list.txt").filenames == names
    assert find_recordings([tmp_path / name for name in names]).filenames == names
    (tmp_path / "list.txt").write_text("b.wav\naudio\na.wav")
    assert find_recordings(tmp_path / "list.txt").filenames == ["b.wav", "audio", "a.wav"]
    with pytest.raises(InputError, match="must hold paths, got ndarray"):
        find_recordings([np.zeros(9)])
