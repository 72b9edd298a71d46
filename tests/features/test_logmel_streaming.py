"""Chunks add up to exactly the whole recording's features."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dcasefast
from dcasefast import InputError
from dcasefast.ops import logmel_stream


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, dtype=np.float32)


def streamed(stream, chunks):
    return [*map(stream.push, chunks), stream.finish()]


@given(
    sizes=st.lists(st.integers(0, 150), min_size=1, max_size=8),
    channels=st.sampled_from([(), (2,)]),
    n_fft=st.sampled_from([32, 45, 64]),
    hop_length=st.integers(8, 80),
    center=st.booleans(),
    pad_mode=st.sampled_from(["reflect", "constant", "edge", "symmetric"]),
    drop_last_frame=st.booleans(),
    deltas=st.booleans(),
    delta_width=st.sampled_from([3, 9]),
)
def test_any_chunks_and_settings(backend, sizes, channels, **options):
    waveform = torch.from_numpy(noise(*channels, sum(sizes))).to(backend.device)
    parts = streamed(dcasefast.LogMelStream(8000, n_mels=5, **options), waveform.split(sizes, dim=-1))
    assert torch.equal(torch.cat(parts, dim=-2), dcasefast.logmel(waveform, 8000, n_mels=5, **options))


@pytest.mark.parametrize("n_fft", [400, 1024, 4096])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int16])
def test_a_microphone_that_reuses_its_buffer(backend, monkeypatch, n_fft, dtype):
    monkeypatch.setattr(logmel_stream, "operations_for", lambda device: logmel_stream.OnDevice())
    waveform = (torch.from_numpy(noise(12 * 800)) * 3000).to(backend.device, dtype)
    options = {"n_fft": n_fft, "n_mels": 40, "deltas": True}
    stream, buffer = dcasefast.LogMelStream(32000, **options), waveform[:800].clone()
    for _ in range(2):  # finish() makes the stream new again
        parts = streamed(stream, (buffer.copy_(chunk) for chunk in waveform.split(800)))
        assert torch.equal(torch.cat(parts, dim=-2), dcasefast.logmel(waveform, 32000, **options))


def test_arrays_give_each_frame_as_soon_as_its_samples_have_come():
    waveform = (noise(3000) * 3000).astype(np.int16)
    parts = streamed(dcasefast.LogMelStream(32000), np.split(waveform, [512, 513, 1011, 1012]))
    assert [len(part) for part in parts] == [0, 1, 0, 1, 3, 2]
    np.testing.assert_array_equal(np.concatenate(parts), dcasefast.logmel(waveform, 32000))


def test_what_cannot_be_streamed_is_refused():
    with pytest.raises(InputError, match="top_db"):
        dcasefast.LogMelStream(16000, preset="whisper")
    with pytest.raises(InputError, match="wrap"):
        dcasefast.LogMelStream(16000, pad_mode="wrap")
    with pytest.raises(InputError, match="transpose"):
        dcasefast.LogMelStream(16000).push(noise(160, 1))
    with pytest.raises(InputError, match="gradient"):
        dcasefast.LogMelStream(16000).push(torch.zeros(9, requires_grad=True))


def test_a_refused_chunk_leaves_the_stream_as_it_was():
    waveform, stream = noise(2, 3000), dcasefast.LogMelStream(32000)
    first = stream.push(waveform[:, :1000])
    with pytest.raises(InputError, match="channels"):
        stream.push(waveform[0])
    parts = [first, *streamed(stream, [waveform[:, 1000:]])]
    np.testing.assert_array_equal(np.concatenate(parts, axis=-2), dcasefast.logmel(waveform, 32000))
