"""Every sample that a file holds is read, whatever its header says, and what is lost is counted."""

import functools
import io
import re
import struct

import numpy as np
import pytest
import soundfile
import soxr

import dcasefast
from dcasefast import InputError, load_audio
from dcasefast.data.audio import AudioReader, read_sample_rate
from dcasefast.data.store import catalog
from tests.support.media_files import encode, read_whole, sweep
from tests.support.wav_files import RATE, noise, pcm16, wav_bytes

pytestmark = pytest.mark.filterwarnings("error")

# Where each format gives the size of its sound: after which name, how far on, and as what.
SIZE_FIELDS = {
    "WAV": (b"data", 4, "<I"),
    "WAVEX": (b"data", 4, "<I"),
    "RF64": (b"ds64", 16, "<Q"),
    "W64": (b"data", 16, "<Q"),
    "AIFF": (b"SSND", 4, ">I"),
    "CAF": (b"data", 4, ">Q"),
    "AU": (b".snd", 8, ">I"),
}


def written(samples, rate, kind, subtype=None, **options):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=kind, **options)
    return file.getvalue()


@functools.cache
def long_noise(kind, subtype):
    return written(noise(12 * 16000) / 2, 16000, kind, subtype)


def decoded(content):
    return soundfile.read(io.BytesIO(content), dtype="float32", always_2d=True)[0]


def read(content, start=0, count=None):
    return read_whole(io.BytesIO(content), start, count)


def with_size(content, kind, change):
    name, offset, form = SIZE_FIELDS[kind]
    content, place = bytearray(content), content.index(name) + offset
    struct.pack_into(form, content, place, change(*struct.unpack_from(form, content, place)))
    return bytes(content)


def seconds_in(remark):
    return sum(map(float, re.findall(r"([\d.]+) s of sound", remark)))


@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "FLOAT", "ULAW"])
@pytest.mark.parametrize("kind", SIZE_FIELDS)
def test_a_stale_size_reads_to_the_end(kind, subtype):
    content = written(noise(9000, 2), RATE, kind, subtype)
    empty = {"W64": 24, "AIFF": 8, "CAF": 4}.get(kind, 0)
    unknown = 256 ** struct.calcsize(SIZE_FIELDS[kind][2]) - 1
    for change in (
        lambda _: 0,
        lambda _: empty,
        lambda _: empty + 2400,
        lambda n: n - 480,
        lambda _: unknown,
    ):
        samples, remark = read(with_size(content, kind, change))
        np.testing.assert_array_equal(samples, decoded(content))
        assert remark is None


@pytest.mark.parametrize("kind", SIZE_FIELDS)
def test_a_recorder_that_stopped_updating_its_header(kind):
    early, whole = (written(noise(9000, 2)[:count], RATE, kind) for count in (2000, 9000))
    samples, remark = read(early + whole[len(early) :])
    np.testing.assert_array_equal(samples, decoded(whole))
    assert remark is None


@pytest.mark.parametrize("kind", ["OGG", "MP3"])
def test_sound_of_another_format_after_the_end_is_counted(kind):
    other = written(noise(5000), RATE, "AU")
    assert f"{len(other)} bytes cannot be decoded" in read(written(sweep(1, RATE), RATE, kind) + other)[1]


@pytest.mark.parametrize("subtype", ["IMA_ADPCM", "MS_ADPCM", "GSM610"])
def test_a_stale_size_of_compressed_samples(subtype):
    content = written(noise(32000), RATE, "WAV", subtype)
    samples, remark = read(with_size(content, "WAV", lambda size: size // 8))
    np.testing.assert_array_equal(samples, read(content)[0])
    assert len(samples) >= 32000 and remark is None


@pytest.mark.parametrize("begins", [bytes(4000), b"abcd\x10\0\0\0", b"abcd\0\0\0\0", b"\xff" * 64])
def test_sound_past_a_stale_size_may_look_like_something_else(begins):
    data = pcm16(noise(1000)) + begins + pcm16(noise(8000))
    samples, _ = read(wav_bytes(data, 2000, after=b"LIST\x04\0\0\0INFO"))
    assert pcm16(samples[:, 0]) == data


@pytest.mark.parametrize(
    "after", [bytes(50_000), b"\n", b"LIST\xff\0\0\0INFOcut", b"abcd\4\0\0\0text", b"APETAGEX" + bytes(24)]
)
def test_padding_and_tags_stay_out_of_the_sound(after):
    np.testing.assert_array_equal(read(wav_bytes(pcm16(noise(1000)), after=after))[0][:, 0], noise(1000))


@pytest.mark.parametrize("subtype", ["PCM_S8", "PCM_16", "PCM_24"])
@pytest.mark.parametrize("stated", [0, 1000, 40_960, 89_999, 90_000])
def test_a_flac_file_is_read_past_its_stated_length(stated, subtype):
    content = written(noise(90_000, 2), RATE, "FLAC", subtype)
    samples, remark = read(content[:22] + stated.to_bytes(4) + content[26:])
    np.testing.assert_array_equal(samples, decoded(content))
    assert remark is None


def test_a_flac_file_that_claims_days_takes_no_memory_for_them(tmp_path):
    content = bytearray(written(noise(9000), RATE, "FLAC"))
    content[21:26] = bytes([content[21] | 15, 255, 255, 255, 255])
    (tmp_path / "a.flac").write_bytes(content)
    with pytest.warns(match="s of sound are missing"):
        np.testing.assert_array_equal(load_audio(tmp_path / "a.flac", RATE), noise(9000))


def test_flac_pieces_meet_whatever_their_size():
    samples = np.r_[noise(200_000), np.zeros(5_000_000, np.float32), noise(600_000)]
    content = written(samples, 44100, "FLAC")
    np.testing.assert_array_equal(read(content + b"TAG" + bytes(125))[0][:, 0], samples)
    for start in (1, 150_000, 3_000_000, 5_799_000):
        np.testing.assert_array_equal(read(content, start, 70_000)[0][:, 0], samples[start : start + 70_000])
    np.testing.assert_array_equal(read(content * 2, 6_000_000 - 1000, 9)[0][:, 0], samples[199_000:199_009])


@pytest.mark.parametrize("kind", [*SIZE_FIELDS, "FLAC", "OGG", "MP3", "NIST"])
def test_the_header_gives_the_sample_rate(tmp_path, kind):
    (tmp_path / "a").write_bytes(written(noise(9000), 22050, kind))
    assert read_sample_rate(tmp_path / "a") == 22050


def test_an_extensible_float_file_with_24_valid_bits_holds_floats():
    content = bytearray(written(noise(500, 2), RATE, "WAVEX", "FLOAT"))
    content[38:40] = struct.pack("<H", 24)
    np.testing.assert_array_equal(read(bytes(content))[0], noise(500, 2))


JOINABLE = [("OGG", "VORBIS"), ("OGG", "OPUS"), ("MP3", None), ("FLAC", None), ("WAV", None), ("AIFF", None)]


@pytest.mark.parametrize(("kind", "subtype"), JOINABLE)
def test_joined_files_are_their_parts_one_after_another(kind, subtype):
    parts = [written(sweep(seconds, 16000), 16000, kind, subtype) for seconds in (1, 0.3, 2)]
    parts.append(parts[-1])
    expected = np.concatenate([decoded(part) for part in parts])
    samples, remark = read(b"".join(parts))
    np.testing.assert_allclose(samples, expected, atol=1e-6)
    assert remark is None
    np.testing.assert_allclose(read(b"".join(parts), 15_000, 9000)[0], expected[15_000:24_000], atol=1e-6)


@pytest.mark.parametrize(("kind", "subtype"), JOINABLE)
def test_joined_files_keep_the_highest_rate_and_all_channels(tmp_path, kind, subtype):
    formats = [(16000, 1), (48000, 2), (24000, 2)]
    parts = [written(sweep(1, rate, channels), rate, kind, subtype) for rate, channels in formats]
    (path := tmp_path / "joined").write_bytes(b"".join(parts))
    expected = [
        np.broadcast_to(soxr.resample(decoded(part), rate, 48000), (48000, 2))
        for part, (rate, _) in zip(parts, formats, strict=True)
    ]
    np.testing.assert_allclose(load_audio(path, 48000, mono=False).T, np.concatenate(expected), atol=2e-5)
    assert load_audio(path, 32000).shape == (96000,)


@pytest.mark.parametrize("summaries", [(1, 1), (1, 0), (0, 1), (0, 0)])
@pytest.mark.parametrize("second_rate", [44100, 22050])
def test_joined_mp3_files_with_tags_and_without_summaries(tmp_path, summaries, second_rate):
    cover = b"\xff\xfb\x90\x00" * 2000
    content = b""
    for rate, summary in zip((44100, second_rate), summaries, strict=True):
        options = {"write_xing": str(summary), "id3v2_version": "0"}
        part = encode(tmp_path / "a.mp3", sweep(1, rate), rate, "libmp3lame", options=options).read_bytes()
        content += b"ID3\3\0\0\0\0\x3e\x40" + cover + part + b"TAG" + bytes(125)
    samples, remark = read(content)
    assert 2 <= len(samples) / 44100 < 2.15 and remark is None
    assert np.sum(samples**2) == pytest.approx(np.sum(sweep(2, 44100) ** 2), 0.12)


def test_an_mp3_file_is_read_past_a_stale_summary():
    content = written(sweep(3, 44100), 44100, "MP3")
    place = content.index(b"Xing") + 8
    samples, remark = read(content[:place] + struct.pack(">II", 10, 3000) + content[place + 8 :])
    np.testing.assert_allclose(samples[: 3 * 44100], decoded(content), atol=1e-5)
    assert remark is None


@pytest.mark.parametrize(("kind", "subtype"), JOINABLE[:4])
def test_a_part_that_is_cut_short_does_not_hide_the_next(kind, subtype):
    part = long_noise(kind, subtype)
    samples, remark = read(part[: len(part) * 2 // 3] + part)
    np.testing.assert_allclose(samples[-12 * 16000 :], decoded(part), atol=1e-6)
    assert len(samples) > 18 * 16000 and "cut short" in remark


@pytest.mark.parametrize("kind", [*SIZE_FIELDS, "FLAC", "MP3", "NIST"])
def test_a_cut_file_says_how_much_is_missing(kind):
    content = written(noise(10 * RATE), RATE, kind)
    samples, remark = read(content[: len(content) * 3 // 5])
    np.testing.assert_allclose(samples, decoded(content)[: len(samples)], atol=1e-6)
    assert len(samples) > 5 * RATE
    assert seconds_in(remark) == pytest.approx(10 - len(samples) / RATE, abs=0.1 if kind == "MP3" else 0.01)


@pytest.mark.parametrize("damage", ["zeros", "noise", "removed"])
@pytest.mark.parametrize("share", [0.1, 0.5])
@pytest.mark.parametrize(("kind", "subtype"), JOINABLE[:4])
def test_damage_becomes_silence_and_what_follows_keeps_its_time(kind, subtype, share, damage):
    content = long_noise(kind, subtype)
    first, size = round(share * len(content)), len(content) // 30
    filler = {"zeros": bytes(size), "noise": np.random.default_rng(0).bytes(size), "removed": b""}[damage]
    samples, remark = read(content[:first] + filler + content[first + size :])
    expected, later = decoded(content), slice(10 * 16000, 11 * 16000)
    assert 0.3 < seconds_in(remark) < 2.5 and "read as silence" in remark
    assert len(samples) == pytest.approx(len(expected), abs=1152)
    if subtype == "OPUS":  # decoded at 48 kHz and resampled, which moves it by part of a sample
        assert np.corrcoef(samples[later, 0], expected[later, 0])[0, 1] > 0.7
    else:
        np.testing.assert_allclose(samples[later], expected[later], atol=1e-4)


def test_one_wrong_bit_in_a_flac_frame_is_noticed():
    content = bytearray(written(noise(40_000), RATE, "FLAC"))
    content[30_000] ^= 4
    samples, remark = read(bytes(content))
    wrong = samples[:, 0] != noise(40_000)
    assert not samples[wrong].any() and seconds_in(remark) == pytest.approx(wrong.sum() / RATE, abs=0.01)


@pytest.mark.parametrize("kind", ["WAV", "AIFF", "CAF", "AU", "W64", "FLAC", "OGG", "MP3"])
def test_random_damage_gives_samples_or_a_refusal(kind):
    rng, content = np.random.default_rng(0), written(noise(6000, 2) / 2, RATE, kind)
    for trial in range(40):
        damaged = bytearray(content[: rng.integers(1, 200)] if trial % 4 == 0 else content)
        for place in rng.integers(0, min(len(damaged), 80 if trial % 2 else len(damaged)), 3):
            damaged[place] = rng.choice([0, 255, rng.integers(256)])
        try:
            samples, _ = read(bytes(damaged))
        except InputError:
            continue
        assert np.isfinite(samples).all() and samples.size < 100 * len(content)


def test_features_of_a_partly_read_recording_are_made_again(tmp_path, monkeypatch):
    (path := tmp_path / "a.ogg").write_bytes(written(sweep(1, RATE), RATE, "OGG") * 2)
    with monkeypatch.context() as earlier_version:
        remark = "holds several recordings joined end to end, of which only the first was read"
        earlier_version.setattr(AudioReader, "remark", remark)
        dcasefast.extract(path, tmp_path / "features")
    assert catalog.Catalog(tmp_path / "features").remarks == [remark]
    again = [dcasefast.extract(path, tmp_path / "features") for _ in range(2)]
    assert [(one.extracted, one.seconds, one.remarks) for one in again] == [(1, 2, {}), (0, 2, {})]
