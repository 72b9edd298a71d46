"""What a drop-in lacks is the installed peer's."""

import importlib
import pickle

import numpy as np
import pytest

from dcasefast import InputError, compat
from dcasefast.compat import librosa as ours

librosa = pytest.importorskip("librosa")


@pytest.mark.parametrize(
    "path",
    [
        "librosa.util",
        "librosa.__version__",
        "librosa.core.hz_to_mel",
        "librosa.feature.tonnetz",
        "librosa.filters.chroma",
        "torchaudio.save",
        "torchaudio.transforms.TimeMasking",
        "torchlibrosa.SpecAugmentation",
    ],
)
def test_names(path):
    module, _, name = path.rpartition(".")
    theirs = pytest.importorskip(module)
    assert getattr(importlib.import_module(f"dcasefast.compat.{module}"), name) is getattr(theirs, name)


@pytest.mark.parametrize("path", ["librosa.util.exceptions", "librosa.feature.inverse", "torchaudio.models"])
def test_modules(path):
    theirs = pytest.importorskip(path)
    assert importlib.import_module(f"dcasefast.compat.{path}") is theirs
    assert theirs.__spec__.name == path


def test_names_that_nobody_has():
    assert not hasattr(ours, "none_such")
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("dcasefast.compat.librosa.none_such")


def test_arguments():
    y = np.random.default_rng(0).standard_normal(4000, np.float32)
    np.testing.assert_array_equal(
        ours.feature.melspectrogram(y=y, power=-1), librosa.feature.melspectrogram(y=y, power=-1)
    )


def test_an_error_is_both_libraries_and_crosses_processes():
    with pytest.raises(ours.ParameterError, match="hop_length") as caught:
        ours.stft(np.zeros(4000, "f"), hop_length=0)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(copy, InputError) and isinstance(copy, librosa.ParameterError)
    assert pickle.loads(pickle.dumps(caught.type)) is caught.type
    with pytest.raises(ours.ParameterError):
        ours.util.frame(np.zeros(4), frame_length=8, hop_length=1)


def test_without_the_peer_the_error_says_what_to_install(without_peers):
    with pytest.raises(AttributeError, match="pip install librosa"):
        _ = compat.librosa.feature.tonnetz
    with pytest.raises(ModuleNotFoundError, match="pip install librosa"):
        from dcasefast.compat.librosa import segment  # noqa: F401
    assert ours.ParameterError is InputError


@pytest.mark.parametrize(("release", "floor"), [((0, 11), -80), ((1, 0), -100), ((1, 1), -100)])
def test_the_peak_is_taken_as_the_installed_librosa_takes_it(as_librosa, release, floor):
    as_librosa(release)
    power = np.float32([1, 1e-10]).reshape(2, 1, 1)
    np.testing.assert_allclose(ours.power_to_db(power).ravel(), [0, floor], atol=1e-4)
