"""compat.transformers against the installed transformers."""

import pickle
import shutil
import subprocess

import numpy as np
import pytest
import torch

import dcasefast
from dcasefast import compat

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:At least one mel filter")
NAMES = ["Whisper", "AST", "SeamlessM4T", "Clap"]
# Short limits keep the peer's side quick.
SMALL = {"Whisper": {"chunk_length": 2}, "AST": {"max_length": 100}, "Clap": {"max_length_s": 1}}


def noise(*shape):
    return np.random.default_rng(shape[-1]).standard_normal(shape, np.float32) / 10


def extractor(library, name, **options):
    return getattr(library, f"{name}FeatureExtractor")(**SMALL.get(name, {}) | options)


def extract(extractor, audio, **options):
    np.random.seed(0)  # CLAP crops at random
    torch.manual_seed(0)
    return extractor(audio, sampling_rate=extractor.sampling_rate, **options)


def assert_same_features(actual, expected):
    assert type(actual) is type(expected) and list(actual) == list(expected)
    for key in expected:
        assert type(actual[key]) is type(expected[key])
        for ours, theirs in zip(actual[key], expected[key], strict=True):
            np.testing.assert_allclose(np.asarray(ours), np.asarray(theirs), rtol=0, atol=2e-3, strict=True)


def compare(name, audio, made_with=None, **options):
    ours, theirs = (
        extractor(library, name, **made_with or {}) for library in (compat.transformers, transformers)
    )
    assert_same_features(extract(ours, audio, **options), extract(theirs, audio, **options))


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("name", NAMES)
def test_short_and_long_clips(backend, name):
    with backend.launches("logmel_forward"):
        compare(name, [noise(1100), noise(31900), noise(32000), noise(60001)], return_tensors="pt")


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "audio",
    [noise(5000), noise(5000).astype(float), noise(2000).tolist(), noise(2, 4000), np.zeros(3000, "f")],
    ids=["float32", "float64", "list", "batch", "silence"],
)
def test_kinds_of_input(name, audio):
    compare(name, audio)


@pytest.mark.parametrize("length", [0, 1, 199, 200, 201, 360, 31199, 31599, 31799, 31800, 31801, 31999])
def test_whispers_zeros_may_start_anywhere(length):
    compare("Whisper", noise(length), return_attention_mask=True)


@pytest.mark.parametrize(
    ("name", "made_with", "options"),
    [
        ("Whisper", {"feature_size": 128}, {"padding": "longest", "truncation": False}),
        ("Whisper", {}, {"padding": True, "pad_to_multiple_of": 777, "return_attention_mask": True}),
        ("Whisper", {}, {"max_length": 4001, "return_attention_mask": True, "return_tensors": "np"}),
        ("Whisper", {"n_fft": 255, "hop_length": 100}, {"max_length": 6000}),
        ("Whisper", {}, {"do_normalize": True, "return_attention_mask": True}),
        ("Whisper", {"dither": 0.01}, {}),
        ("Whisper", {"padding_value": 0.001, "padding_side": "left"}, {"max_length": 3000}),
        ("Whisper", {"return_attention_mask": True}, {}),
        ("AST", {"num_mel_bins": 64, "sampling_rate": 22050, "do_normalize": False}, {}),
        ("SeamlessM4T", {"padding_value": 1.0}, {"do_normalize_per_mel_bins": False}),
        ("Clap", {"truncation": "rand_trunc", "padding": "pad"}, {"max_length": 40000}),
        ("Clap", {"padding": "repeat"}, {}),
    ],
    ids=str,
)
def test_options(name, made_with, options):
    compare(name, [noise(3333), noise(45001)], made_with, **options)


def test_ast_without_torchaudio(monkeypatch):
    module = transformers.ASTFeatureExtractor.__module__
    monkeypatch.setattr(f"{module}.is_speech_available", lambda: False)
    compare("AST", noise(5000))


@pytest.mark.parametrize("name", ["Whisper", "SeamlessM4T", "Clap"])
def test_an_edit_of_the_filters_takes_effect(name):
    ours, theirs = extractor(compat.transformers, name), extractor(transformers, name)
    extract(ours, noise(4000))
    for each in (ours, theirs):
        each.mel_filters[100, 3] = 5
    assert_same_features(extract(ours, noise(4000)), extract(theirs, noise(4000)))


@pytest.mark.parametrize("name", NAMES)
def test_saving_loading_and_errors_are_transformers_own(tmp_path, name):
    ours, theirs = extractor(compat.transformers, name), extractor(transformers, name)
    extract(ours, noise(4000))
    assert isinstance(ours, type(theirs)) and ours.to_json_string() == theirs.to_json_string()
    theirs.save_pretrained(tmp_path)
    loaded = pickle.loads(pickle.dumps(type(ours).from_pretrained(tmp_path)))
    assert type(loaded) is type(ours)
    with pytest.raises(ValueError, match="sampling rate"):
        loaded(noise(4000), sampling_rate=8000)


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("name", NAMES)
def test_patch_speeds_up_transformers_own(backend, name):
    theirs = extractor(transformers, name)
    expected = extract(theirs, noise(4000))
    compat.patch()
    try:
        with backend.launches("logmel_forward"):
            assert_same_features(extract(theirs, noise(4000)), expected)
    finally:
        compat.unpatch()


def test_without_transformers_the_error_says_what_to_install(without_peers):
    with pytest.raises(AttributeError, match="pip install transformers"):
        compat.transformers.WhisperFeatureExtractor()


def test_whisper_gives_the_same_tokens(tmp_path):
    if not shutil.which("espeak-ng"):
        pytest.skip("espeak-ng is not installed")
    name = "openai/whisper-tiny"
    try:
        model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
        processor = transformers.WhisperProcessor.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be loaded: {error}")
    subprocess.run(
        [
            "espeak-ng",
            "-w",
            tmp_path / "speech.wav",
            "-v",
            "en-us",
            "-s",
            "140",
            "Hello, this is a test. One, two, three.",
        ],
        check=True,
    )
    speech = dcasefast.load_audio(tmp_path / "speech.wav", 16000)
    ours = compat.transformers.WhisperFeatureExtractor.from_pretrained(name)
    features = [
        extract(each, speech, return_tensors="pt").input_features
        for each in (ours, processor.feature_extractor)
    ]
    our_tokens, their_tokens = model.generate(torch.cat(features), language="en", max_new_tokens=20)
    assert torch.equal(our_tokens, their_tokens)
    assert "hello, this is" in processor.decode(our_tokens).lower()
