"""M4A, AAC and the sound of videos, from local files only."""

import select
import socket
import struct
import subprocess
import sys

import numpy as np
import pytest
import soundfile

import dcasefast
from dcasefast import InputError, load_audio
from dcasefast.data.audio import read_sample_rate
from tests.support.media_files import encode, read_whole, sweep

pytestmark = pytest.mark.filterwarnings("error")

RATE = 48000
FAST_START = {"options": {"movflags": "faststart"}}
FRAGMENTED = {"options": {"movflags": "empty_moov", "frag_duration": "300000"}}
# The codec, how the file is written, and the encoder's delay where the file does not state it.
FILES = {
    "memo.m4a": ("aac", FAST_START, 0),
    "lossless.m4a": ("alac", FAST_START, 0),
    "fragmented.mp4": ("aac", FRAGMENTED, 1024),
    "bare.aac": ("aac", {}, 1024),
    "camera.mp4": ("aac", {"video": "mpeg4", "video_seconds": 4, **FAST_START}, 0),
    "browser.webm": ("libopus", {"options": {"live": "1", "cluster_time_limit": "300"}}, 0),
    "video.mkv": ("flac", {"video": "mpeg4", "video_seconds": 4}, 0),
    "camcorder.ts": ("aac", {"video": "mpeg2video"}, 1024),
    "archive.wv": ("wavpack", {}, 0),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    for name, (codec, options, _) in FILES.items():
        encode(folder / name, sweep(3, RATE, 2), RATE, codec, **options)
    return folder


@pytest.mark.parametrize("name", FILES)
def test_the_sound_is_what_was_encoded(folder, name):
    samples, delay = load_audio(folder / name, RATE, mono=False).T, FILES[name][2]
    assert 0 <= len(samples) - delay - 3 * RATE < 1024 and read_sample_rate(folder / name) == RATE
    assert np.sqrt(np.mean((samples[delay : delay + 3 * RATE] - sweep(3, RATE, 2)) ** 2)) < 0.02


def test_all_are_found_and_none_is_passed_over(folder, tmp_path):
    for name in ("meter.w4v", "meter.wac", "page.mp4", "samples.raw"):
        (tmp_path / name).write_bytes(bytes(range(256)) * 20)
    encode(tmp_path / "mute.MOV", None, RATE, None, video="mpeg4", video_seconds=0.2)
    whole = encode(tmp_path / "interrupted.m4a", sweep(1, RATE), RATE, "aac").read_bytes()
    (tmp_path / "interrupted.m4a").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "misnamed.mp3").write_bytes(whole)
    (tmp_path / "media").symlink_to(folder)
    report = dcasefast.extract(tmp_path, tmp_path / "features")
    assert (report.extracted, len(report.failed), report.remarks) == (len(FILES) + 1, 6, {})
    assert report.failed["mute.MOV"] == "has no sound track"
    assert "index is missing" in report.failed["interrupted.m4a"]


@pytest.mark.parametrize("name", [name for name in FILES if name != "archive.wv"])
def test_damage_becomes_silence_and_what_follows_keeps_its_time(folder, tmp_path, name):
    content, (expected, _) = bytearray((folder / name).read_bytes()), read_whole(folder / name)
    first, size = len(content) * 2 // 5, len(content) // 10
    content[first : first + size] = bytes(size)
    (tmp_path / name).write_bytes(content)
    samples, remark = read_whole(tmp_path / name)
    assert len(samples) == len(expected) and "read as silence" in remark
    np.testing.assert_allclose(samples[-RATE // 4 :], expected[-RATE // 4 :], atol=0.01)


@pytest.mark.parametrize("name", ["memo.m4a", "lossless.m4a", "camera.mp4", "archive.wv"])
def test_a_cut_file_says_how_much_is_missing(folder, tmp_path, name):
    content = (folder / name).read_bytes()
    (tmp_path / name).write_bytes(content[: len(content) // 2])
    samples, remark = read_whole(tmp_path / name)
    assert len(samples) >= RATE and f"{3 - len(samples) / RATE:.2f} s of sound are missing" in remark


def test_an_avi_file_that_lost_sound_says_so(tmp_path):
    path = encode(tmp_path / "a.avi", sweep(3, RATE), RATE, "pcm_s16le", video="mpeg4")
    content = path.read_bytes()
    assert read_whole(path)[1] is None
    path.write_bytes(content[:100_000] + bytes(50_000) + content[150_000:])
    samples, remark = read_whole(path)
    assert f"{3 - len(samples) / RATE:.2f} s of sound are missing" in remark


@pytest.mark.parametrize("suffix", ["aac", "m4a", "ts"])
def test_joined_files_of_two_formats(tmp_path, suffix):
    formats = [(48000, 2), (16000, 1)]
    parts = [encode(tmp_path / f"{one[0]}.{suffix}", sweep(1, *one), one[0], "aac") for one in formats]
    (tmp_path / "joined").write_bytes(b"".join(part.read_bytes() for part in parts))
    expected = np.concatenate([load_audio(part, RATE) for part in parts])
    np.testing.assert_allclose(load_audio(tmp_path / "joined", RATE), expected, atol=0.01)


@pytest.mark.parametrize(("name", "codec"), [("a.m4a", "alac"), ("a.mka", "flac")])
def test_an_excerpt_late_in_a_recording(tmp_path, name, codec):
    path = encode(tmp_path / name, sweep(40, 8000), 8000, codec)
    np.testing.assert_array_equal(read_whole(path, 250_001, 900)[0], read_whole(path)[0][250_001:250_901])


def with_external_data(content, path):
    """An MP4 file whose track says that its data lies in the file at `path`."""
    name = str(path).encode()
    name += bytes(len(name) % 2)
    record = bytearray(150)
    record[130:134] = struct.pack(">hh", 1, 1)
    entry = b"alis" + bytes(4) + record + struct.pack(">hH", 2, len(name)) + name + b"\xff\xff\0\0"
    place = content.rindex(b"url ") - 4
    content = bytearray(content[:place] + struct.pack(">I", 4 + len(entry)) + entry + content[place + 12 :])
    for box in (b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref"):
        start = content.rindex(box, 0, place) - 4
        struct.pack_into(">I", content, start, int.from_bytes(content[start : start + 4]) + len(entry) - 8)
    return content


def test_a_file_that_names_other_sound_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    other = encode(tmp_path / "other.m4a", sweep(1, RATE), RATE, "aac")
    encode(tmp_path / "other.ts", sweep(1, RATE), RATE, "aac")
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}/other.ts"
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
        texts = [playlist.format(name) for name in ("other.ts", tmp_path / "other.ts", address)]
        texts += [f"ffconcat version 1.0\nfile {name}\n" for name in ("other.ts", address)]
        for content in (*map(str.encode, texts), with_external_data(other.read_bytes(), other)):
            for name in ("a.m3u8", "a.mp4", "a.wav"):
                (tmp_path / name).write_bytes(content)
                with pytest.raises(InputError, match="cannot be decoded"):
                    load_audio(name, RATE)
        for name in (address, "concat:other.ts|other.ts", "file:other.ts"):
            with pytest.raises(InputError, match="No such file"):
                load_audio(name, RATE)
        assert not select.select([server], [], [], 0)[0]
    other.rename("http:take 1.m4a")
    assert len(load_audio("http:take 1.m4a", RATE)) == RATE


def test_usual_files_are_read_without_importing_pyav(tmp_path):
    paths = [tmp_path / f"a.{suffix}" for suffix in ("wav", "flac", "ogg", "mp3", "aiff")]
    for path in paths:
        soundfile.write(path, sweep(0.5, RATE), RATE)
    script = "import sys, dcasefast; [dcasefast.load_audio(path, 8000) for path in sys.argv[1:]]"
    script += "; print('av' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script, *paths], text=True) == "False\n"
