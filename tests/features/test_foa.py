import numpy as np
import pytest
import soundfile
import torch

import dcasefast
from dcasefast import InputError, features
from dcasefast.data.store import FeatureStore
from dcasefast.features import FoaStream, LogMelSettings
from dcasefast.ops.foa import foa_features, foa_features_plain

SMALL = LogMelSettings(8000, n_fft=64, hop_length=40, n_mels=7)


def noise(*shape):
    return np.random.default_rng(0).normal(0, 0.1, shape).astype(np.float32)


@pytest.mark.parametrize(
    ("settings", "shape", "dtype"),
    [
        (SMALL, (2, 4, 750), torch.float32),
        (SMALL, (4, 20), torch.float64),
        (LogMelSettings(8000, n_fft=45, hop_length=50, n_mels=5, power=1), (1, 2, 4, 130), torch.int16),
        (LogMelSettings(32000, periodic=False), (4, 1700), torch.float32),
        (LogMelSettings(32000, n_fft=16384, center=False, n_mels=19), (4, 16384), torch.float32),
    ],
)
def test_the_kernel_equals_the_twin(backend, settings, shape, dtype):
    wave = (torch.from_numpy(noise(*shape)) * (30000 if dtype == torch.int16 else 1)).to(dtype)
    exact = foa_features_plain(wave.double() / (32768 if dtype == torch.int16 else 1), settings)
    interleaved = wave.to(backend.device).mT.contiguous().mT
    for given in (wave.to(backend.device), interleaved):
        with backend.launches("foa_features"):
            maps = foa_features(given, settings).cpu().double()
        torch.testing.assert_close(maps[..., :4, :, :], exact[..., :4, :, :], rtol=0, atol=2e-3)
        scale = settings.plan.filters.sum(1).max()
        torch.testing.assert_close(maps[..., 4:, :, :], exact[..., 4:, :, :], rtol=0, atol=1e-4 * scale)


@pytest.mark.parametrize(("azimuth", "elevation"), [(0, 0), (90, 0), (-130, 40), (170, -20)])
def test_a_plane_wave_gives_its_direction_and_silence_none(backend, azimuth, elevation):
    a, e = np.radians([azimuth, elevation])
    x, y, z = np.cos(e) * np.cos(a), np.cos(e) * np.sin(a), np.sin(e)
    wave = torch.from_numpy(np.outer([1, y, z, x], noise(200))).to(backend.device)
    sound, silence = foa_features(torch.stack([wave, 0 * wave]), SMALL).cpu().numpy()
    vectors = sound[4:] / SMALL.plan.filters.sum(1)
    np.testing.assert_allclose(vectors.T, np.broadcast_to([x, y, z], vectors.T.shape), atol=2e-3)
    assert (silence[:4] == -100).all() and not silence[4:].any()


def test_arrays_streams_and_logmel_agree():
    wave = noise(4, 9000)
    maps = features.foa_features(wave, SMALL)
    np.testing.assert_allclose(maps[:4], features.logmel(wave, SMALL), atol=1e-4)
    np.testing.assert_array_equal(maps, foa_features(torch.from_numpy(wave), SMALL))
    stream = FoaStream(SMALL)
    parts = [stream.push(chunk) for chunk in np.split(wave, [7, 300, 301, 5000], axis=1)]
    np.testing.assert_array_equal(np.concatenate([*parts, stream.finish()], 1), maps)


def test_a_gradient_comes_from_the_twin():
    wave = torch.from_numpy(noise(4, 200)).requires_grad_()
    foa_features(wave, SMALL)[4:].sum().backward()
    assert wave.grad.isfinite().all() and wave.grad.any(1).all()


def test_other_layouts_and_settings_are_refused():
    with pytest.raises(InputError, match=r"\(\.\.\., 4, samples\), got shape \(900, 4\)"):
        features.foa_features(noise(900, 4), SMALL)
    with pytest.raises(InputError, match="deltas"):
        features.foa_features(noise(4, 900), LogMelSettings(16000, deltas=True))


@pytest.mark.parametrize("samples", [900, 300_000])
def test_files_give_the_features_of_their_samples_whole_or_streamed(tmp_path, samples):
    wave = noise(4, samples)
    soundfile.write(tmp_path / "field.wav", wave.T, 8000, "FLOAT")
    soundfile.write(tmp_path / "stereo.wav", wave[:2, :900].T, 8000)
    report = dcasefast.extract(tmp_path, tmp_path / "store", SMALL, intensity=True)
    assert report.failed == {"stereo.wav": "first-order Ambisonics has 4 channels, not 2"}
    stored = FeatureStore(tmp_path / "store")["field.wav"]
    np.testing.assert_array_equal(stored.swapaxes(0, 1), features.foa_features(wave, SMALL))
    with pytest.raises(InputError, match="intensity True"):
        dcasefast.extract(tmp_path, tmp_path / "store", SMALL, mono=False)
