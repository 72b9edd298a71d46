import copy
import importlib
import inspect
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dcasefast import InputError
from dcasefast.compat import torchlibrosa as our_torchlibrosa
from dcasefast.compat.torchaudio import transforms as ours
from tests.support.peers import assert_same, noise

pytestmark = pytest.mark.filterwarnings("ignore:At least one mel", "ignore:Empty filters")
SMALL = {"n_fft": 64, "n_mels": 8}


@pytest.fixture(scope="module")
def theirs():
    return pytest.importorskip("torchaudio").transforms


@pytest.fixture(scope="module")
def torchlibrosa():
    return pytest.importorskip("torchlibrosa")


def assert_same_module(module, peer, input, tolerance=5e-6):
    assert list(module.state_dict()) == list(peer.state_dict())
    for mine, other in zip(module.state_dict().values(), peer.state_dict().values(), strict=True):
        assert_same(mine, other, 1e-4)
    assert_same(module(input), peer(input), tolerance)


@st.composite
def framings(draw):
    n_fft = draw(st.sampled_from([256, 400, 882, 1023]) | st.integers(16, 600))
    options = {
        "win_length": st.integers(8, n_fft),
        "hop_length": st.integers(4, 2 * n_fft),
        "pad": st.integers(0, 300),
        "power": st.sampled_from([1.0, 2, 1.5]),
        "normalized": st.sampled_from([True, "window", "frame_length"]),
        "center": st.booleans(),
        "pad_mode": st.sampled_from(["constant", "replicate", "circular"]),
    }
    window = draw(st.sampled_from([{}, {"window_fn": torch.kaiser_window, "wkwargs": {"periodic": False}}]))
    batch = draw(st.sampled_from([(), (2,), (2, 3)]))
    waveform = noise(*batch, draw(st.integers(n_fft, 6 * n_fft)))
    # One clip is far quieter, so that it matters which clips share a peak.
    waveform[(0,) * len(batch)] *= 1e-4
    return waveform, draw(st.fixed_dictionaries({"n_fft": st.just(n_fft)}, optional=options)) | window


mel_options = st.fixed_dictionaries(
    {},
    optional={
        "f_min": st.floats(0, 300),
        "f_max": st.floats(2000, 12000),
        "n_mels": st.integers(40, 140),
        "norm": st.just("slaney"),
        "mel_scale": st.just("slaney"),
    },
)
sample_rates = st.sampled_from([16000, 11025, 44100])


def parameters(kind):
    return [(p.name, p.kind, p.default) for p in inspect.signature(kind).parameters.values()]


@pytest.mark.parametrize("name", ours.__all__)
def test_signatures_are_torchaudios(theirs, name):
    assert parameters(getattr(ours, name)) == parameters(getattr(theirs, name))


@settings(max_examples=50)
@given(framing=framings(), is_complex=st.booleans(), onesided=st.booleans(), double=st.booleans())
def test_spectrogram(theirs, framing, is_complex, onesided, double):
    waveform, options = framing
    options = options | {"onesided": onesided} | ({"power": None} if is_complex else {})
    waveform = waveform.double() if double else waveform
    assert_same_module(ours.Spectrogram(**options), theirs.Spectrogram(**options), waveform)


@settings(max_examples=50)
@given(framing=framings(), rate=sample_rates, filters=mel_options)
def test_mel_spectrogram(theirs, framing, rate, filters):
    modules = [library.MelSpectrogram(rate, **framing[1], **filters) for library in (ours, theirs)]
    assert_same_module(*modules, framing[0])
    assert torch.equal(modules[0].mel_scale.fb, modules[1].mel_scale.fb)


@settings(max_examples=50)
@given(
    framing=framings(),
    filters=mel_options,
    options=st.tuples(
        sample_rates, st.integers(1, 40), st.just(2), st.sampled_from(["ortho", None]), st.booleans()
    ),
)
def test_mfcc(theirs, framing, filters, options):
    modules = [library.MFCC(*options, framing[1] | filters) for library in (ours, theirs)]
    assert_same_module(*modules, framing[0], 1e-4)


@given(
    shape=st.lists(st.integers(1, 4), min_size=2, max_size=5),
    stype=st.sampled_from(["power", "magnitude"]),
    top_db=st.none() | st.floats(0, 90),
)
def test_amplitude_to_db(theirs, shape, stype, top_db):
    assert_same_module(
        ours.AmplitudeToDB(stype, top_db), theirs.AmplitudeToDB(stype, top_db), noise(*shape) ** 9
    )


@given(
    batch=st.sampled_from([(), (3,), (2, 3)]),
    width=st.integers(3, 10),
    mode=st.sampled_from(["replicate", "constant", "reflect", "circular"]),
)
def test_deltas(theirs, batch, width, mode):
    assert_same_module(ours.ComputeDeltas(width, mode), theirs.ComputeDeltas(width, mode), noise(*batch, 7))


CASES = [
    ("Spectrogram", {"n_fft": 64, "power": None}),
    ("Spectrogram", {"n_fft": 60, "power": 1.0}),
    ("MelSpectrogram", SMALL),
    ("MFCC", {"n_mfcc": 5, "melkwargs": SMALL}),
]


def values_and_gradient(module, waveform):
    waveform = waveform.clone().requires_grad_()
    values = module(waveform)
    return values, *torch.autograd.grad(values, waveform, noise(*values.shape).to(values))


@pytest.mark.parametrize(("name", "options"), CASES)
def test_the_kernel_gives_the_stock_values_and_gradient(backend, name, options):
    module, waveform = getattr(ours, name)(**options), noise(2, 200)
    expected = values_and_gradient(copy.deepcopy(module).double(), waveform.double())
    module, waveform = module.to(backend.device), waveform.to(backend.device)
    with backend.launches("logmel_forward", "logmel_backward"):
        actual = values_and_gradient(module, waveform)
    for mine, exact in zip((*actual, module(waveform)), (*expected, expected[0]), strict=True):
        assert_same(mine, exact.to(mine.dtype), 1e-4)
    with torch.autocast(backend.device.type, torch.float16):
        assert_same(module(waveform), actual[0])


@pytest.mark.parametrize(("name", "options"), CASES)
@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
def test_copied_scripted_traced_and_mapped(name, options):
    module, waveform = getattr(ours, name)(**options), noise(1, 300)
    with torch.inference_mode():
        made_for_inference = copy.deepcopy(module)
    traced = torch.jit.trace(module, torch.ones(1, 300))
    for other in (pickle.loads(pickle.dumps(module)), made_for_inference, torch.jit.script(module), traced):
        assert_same(other(waveform), module(waveform), 1e-4)
    assert_same(torch.vmap(copy.deepcopy(module))(waveform), module(waveform), 1e-4)


def test_compiled_modules_follow_their_lengths_and_buffers(backend):
    def features(modules, waveform):
        return torch.cat([module(waveform).abs().flatten() for module in modules])

    first = [getattr(ours, name)(**options) for name, options in CASES]
    first.append(
        torch.nn.Sequential(
            our_torchlibrosa.Spectrogram(64), our_torchlibrosa.LogmelFilterBank(n_fft=64, n_mels=8)
        )
    )
    modules = torch.nn.ModuleList(first).to(backend.device)
    torch.compiler.reset()
    compiled = torch.compile(features, fullgraph=True, dynamic=True, backend="aot_eager")
    for samples in (200, 333):
        waveform = noise(2, samples).to(backend.device)
        with backend.launches("logmel_forward", "logmel_backward"):
            actual = values_and_gradient(lambda x: compiled(modules, x), waveform)
        for pair in zip(actual, values_and_gradient(lambda x: features(modules, x), waveform), strict=True):
            assert_same(*pair, 1e-5)
        modules[2].mel_scale.fb.mul_(3)


def test_edits_to_a_module_take_effect(theirs):
    waveform = noise(2, 300)
    modules = [library.MelSpectrogram(**SMALL) for library in (ours, theirs)]
    for edit in (
        lambda module: None,
        lambda module: module.mel_scale.fb.copy_(noise(33, 8).abs()),
        lambda module: module.mel_scale.fb.data[32, 7].add_(5),
        lambda module: module.spectrogram.window.data.sqrt_(),
        lambda module: module.spectrogram.window.numpy().put(40, 3),
        lambda module: setattr(module.mel_scale, "fb", module.mel_scale.fb[:, :5]),
        lambda module: module.mel_scale.fb.data[32, 4].add_(5),
        lambda module: module.spectrogram.load_state_dict({"window": torch.ones(64)}),
        lambda module: setattr(module.spectrogram, "hop_length", 7),
        lambda module: module.spectrogram.register_forward_hook(lambda *call: call[2] + 1),
    ):
        for module in modules:
            edit(module)
        assert_same_module(*modules, waveform)


def test_learnt_filters_get_their_gradient():
    module = ours.MelSpectrogram(**SMALL)
    module.mel_scale.fb = torch.nn.Parameter(module.mel_scale.fb)
    module(noise(300)).sum().backward()
    assert_same(module.mel_scale.fb.grad[:, 0], module.spectrogram(noise(300)).sum(1))


@pytest.mark.parametrize(
    "options",
    [
        {"win_length": 500},
        {"hop_length": 0},
        {"pad": -1},
        {"power": None},
        {"power": 0},
        {"normalized": "yes"},
        {"pad_mode": "edge"},
        {"norm": "area"},
        {"mel_scale": "bark"},
        {"f_min": 9000},
        {"n_mels": 0},
    ],
)
def test_a_bad_argument_is_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        ours.MelSpectrogram(**options)


def front_end(library, framing, filters):
    return torch.nn.Sequential(
        library.Spectrogram(**framing), library.LogmelFilterBank(n_fft=framing["n_fft"], **filters)
    )


@given(
    framing=st.fixed_dictionaries(
        {"n_fft": st.integers(64, 300)},
        optional={
            "hop_length": st.integers(4, 400),
            "win_length": st.integers(8, 64),
            "window": st.sampled_from(["hamming", ("kaiser", 4)]),
            "center": st.booleans(),
            "pad_mode": st.just("constant"),
            "power": st.sampled_from([1.0, 3]),
        },
    ),
    filters=st.fixed_dictionaries(
        {},
        optional={
            "sr": sample_rates,
            "n_mels": st.integers(1, 80),
            "fmin": st.floats(0, 300),
            "fmax": st.floats(2000, 12000),
            "is_log": st.booleans(),
            "ref": st.floats(0, 9),
            "amin": st.just(1e-4),
            "top_db": st.none() | st.floats(0, 90),
            "freeze_parameters": st.booleans(),
        },
    ),
)
def test_torchlibrosa(torchlibrosa, framing, filters):
    module, peer = (front_end(library, framing, filters) for library in (our_torchlibrosa, torchlibrosa))
    assert_same_module(module, peer, noise(2, 1000) * torch.tensor([[1], [1e-3]]), 1e-4)
    assert [p.requires_grad for p in module.parameters()] == [p.requires_grad for p in peer.parameters()]


def test_torchlibrosa_checkpoints(torchlibrosa, backend):
    stft = importlib.import_module("dcasefast.compat.torchlibrosa.stft")
    for name in ("Spectrogram", "LogmelFilterBank"):
        assert parameters(getattr(stft, name)) == parameters(getattr(torchlibrosa, name))
    peer = front_end(torchlibrosa, {"n_fft": 64, "window": "hamming"}, {"n_mels": 8, "fmin": 900})
    module = front_end(our_torchlibrosa, {"n_fft": 64}, {"n_mels": 8}).to(backend.device)
    waveform = noise(2, 200)
    module.load_state_dict(peer.state_dict())
    with backend.launches("logmel_forward"):
        assert_same(module(waveform.to(backend.device)), peer(waveform), 1e-4)
    peer[0].stft.conv_imag.weight[5] += 0.1
    module.load_state_dict(peer.state_dict())
    assert_same(module(waveform.to(backend.device)), peer(waveform), 1e-4)
    for library in (our_torchlibrosa, torchlibrosa):
        assert not library.Spectrogram(64, freeze_parameters=False).stft.conv_real.weight.requires_grad


@pytest.mark.parametrize("part", ["conv_real", "conv_imag"])
@pytest.mark.parametrize("where", [..., 16, (..., 20)])
def test_torchlibrosa_notices_edits_through_data(torchlibrosa, part, where):
    modules = [library.Spectrogram(64) for library in (our_torchlibrosa, torchlibrosa)]
    for module in modules:
        module(noise(2, 300))
        getattr(module.stft, part).weight.data[where] *= 2
    assert_same(*(module(noise(2, 300)) for module in modules), 1e-4)
    assert_same(pickle.loads(pickle.dumps(modules[0]))(noise(2, 300)), modules[1](noise(2, 300)), 1e-4)
