"""torchaudio's load and resampling, as drop-ins and under patch()."""

import inspect
import io

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st

from dcasefast import compat
from dcasefast.compat import torchaudio as ours
from tests.support.peers import assert_same, noise

torchaudio = pytest.importorskip("torchaudio")
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")

rates = st.sampled_from([(44100, 16000), (48000, 16000), (8000, 22050), (7, 7)])
filters = st.fixed_dictionaries(
    {},
    optional={
        "lowpass_filter_width": st.sampled_from([1, 16]),
        "rolloff": st.just(0.85),
        "resampling_method": st.just("sinc_interp_kaiser"),
        "beta": st.just(8.0),
    },
)


def test_signatures():
    for get in (lambda x: x.load, lambda x: x.functional.resample, lambda x: x.transforms.Resample):
        found = (inspect.signature(get(library)).parameters.values() for library in (ours, torchaudio))
        mine, theirs = ([(p.name, p.kind, p.default) for p in parameters] for parameters in found)
        assert mine == theirs


@given(rates, filters, st.integers(20, 3000), st.sampled_from([None, torch.float32]))
def test_resampling(rates, options, samples, dtype):
    waveform = noise(2, 1, samples)
    expected = torchaudio.functional.resample(waveform, *rates, **options)
    assert_same(ours.functional.resample.without_peer(waveform, *rates, **options), expected, 1e-5)
    module, peer = (each.transforms.Resample(*rates, **options, dtype=dtype) for each in (ours, torchaudio))
    torch.testing.assert_close(module.state_dict(), peer.state_dict(), rtol=0, atol=1e-6)
    assert_same(module(waveform), peer(waveform), 1e-5)
    assert_same(module.double()(waveform.double()), peer.double()(waveform.double()), 1e-5)


@pytest.mark.backends("cpu")
def test_resample_modules_use_the_kernel_until_their_weights_are_edited(backend):
    waveform, early = noise(2000), torchaudio.transforms.Resample(44100, 16000)
    expected = early(waveform)
    compat.patch()
    try:
        for module in (early, *(each.transforms.Resample(44100, 16000) for each in (ours, torchaudio))):
            with backend.launches("resample_bands"):
                assert_same(module(waveform), expected, 1e-5)
            module.kernel.data *= 2
            assert_same(module(waveform), 2 * expected, 1e-5)
    finally:
        compat.unpatch()


def test_resampling_scripts_and_takes_what_only_torchaudio_does():
    waveform = noise(500)
    expected = torchaudio.functional.resample(waveform, 3, 2)
    compat.patch()
    try:
        for library in (ours, torchaudio):
            assert_same(torch.jit.script(library.functional.resample)(waveform, 3, 2), expected)
            assert_same(torch.jit.script(library.transforms.Resample(3, 2))(waveform), expected)
            precise = library.transforms.Resample(3, 2, dtype=torch.float64)(waveform.double())
            assert_same(library.functional.resample(waveform.double(), 3, 2), precise, 1e-12)
    finally:
        compat.unpatch()


@pytest.mark.parametrize(
    ("name", "subtype"), [("a.wav", "PCM_16"), ("b.flac", "PCM_24"), ("c.ogg", "VORBIS")]
)
def test_load(tmp_path, name, subtype):
    path = tmp_path / name
    soundfile.write(path, noise(90_000, 2).numpy() / 9, 8000, subtype)
    expected = torch.from_numpy(soundfile.read(path, dtype="float32")[0])
    waveform, rate = ours.load(path)
    assert rate == 8000 and waveform.is_contiguous()
    assert_same(waveform, expected.T)
    assert_same(ours.load(io.BytesIO(path.read_bytes()), 700, 50, channels_first=False)[0], expected[700:750])
    assert ours.load(path, 99_000)[0].shape == ours.load(path, num_frames=0)[0].shape == (2, 0)
    with pytest.raises(RuntimeError, match="absent"):
        ours.load(tmp_path / "absent.wav")


def test_patched_librosa_reads_a_file_with_a_stale_header_as_it_did(tmp_path):
    librosa = pytest.importorskip("librosa")
    whole = io.BytesIO()
    soundfile.write(whole, noise(9000).numpy() / 9, 8000, format="WAV")
    stale = bytearray(whole.getvalue())
    stale[4:8], stale[40:44] = (2036).to_bytes(4, "little"), (2000).to_bytes(4, "little")
    for content in (whole.getvalue(), stale, whole.getvalue()[:5000]):
        expected, _ = librosa.load(io.BytesIO(content))
        compat.patch()
        try:
            np.testing.assert_allclose(librosa.load(io.BytesIO(content))[0], expected, atol=1e-5)
        finally:
            compat.unpatch()
