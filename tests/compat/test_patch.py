"""compat.patch() and `python -m dcasefast.compat`: the peer's program, with our kernels under it."""

import os
import pickle
import pkgutil
import subprocess
import sys

import numpy as np
import pytest
import torch

from dcasefast import compat
from dcasefast.compat import peers
from dcasefast.compat.replacements import REPLACEMENTS
from tests.support.peers import assert_same, noise

librosa = pytest.importorskip("librosa")
torchaudio = pytest.importorskip("torchaudio")
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


@pytest.fixture
def patched():
    compat.patch()
    yield
    compat.unpatch()


def test_every_replacement_is_put_in_and_taken_out():
    paths = [
        f"{module}:{name}"
        for module, names in REPLACEMENTS.items()
        if peers.is_installed(peer := module.partition(".")[0]) and peer != "transformers"
        for name in names
    ]
    originals, environment = list(map(pkgutil.resolve_name, paths)), dict(os.environ)
    compat.patch()
    compat.patch()
    try:
        assert [pkgutil.resolve_name(path).__wrapped__ for path in paths] == originals
        for names in REPLACEMENTS.values():
            assert all(callable(pkgutil.resolve_name(f"dcasefast.compat.{path}")) for path in names.values())
        assert librosa.stft is librosa.core.stft is pickle.loads(pickle.dumps(librosa.core.spectrum.stft))
    finally:
        compat.unpatch()
    assert list(map(pkgutil.resolve_name, paths)) == originals
    assert librosa.stft in originals and dict(os.environ) == environment


@pytest.mark.backends("cpu")
def test_the_peers_other_functions_gain_too(backend):
    y = noise(8000).numpy()
    expected = librosa.onset.onset_strength(y=y)
    compat.patch()
    try:
        with backend.launches("logmel_forward"):
            np.testing.assert_allclose(librosa.onset.onset_strength(y=y), expected, atol=1e-4)
    finally:
        compat.unpatch()


@pytest.mark.filterwarnings("ignore:n_fft=")
def test_constant_q_filters_are_kept_apart_by_their_settings():
    y, settings = (
        noise(8000).numpy(),
        [{"n_bins": 24, "fmin": 500, "tuning": tuning} for tuning in (0, 0.3, 0)],
    )
    expected = [librosa.cqt(y, **options) for options in settings]
    compat.patch()
    try:
        for options, values in zip(settings, expected, strict=True):
            np.testing.assert_allclose(librosa.cqt(y, **options), values, atol=1e-4)
    finally:
        compat.unpatch()


def test_a_module_may_be_compiled_before_its_first_call(patched):
    module, waveform = torchaudio.transforms.Resample(3, 2), noise(500)
    compiled = torch.compile(lambda x: module(x) * 2, backend="eager")
    assert_same(compiled(waveform), 2 * module(waveform), 1e-5)


def test_errors_and_odd_arguments_are_the_peers(patched):
    with pytest.raises(librosa.ParameterError, match="Audio buffer is not finite") as caught:
        librosa.stft(np.full(4000, np.nan, "f"))
    assert not isinstance(caught.value, ValueError) and caught.value.__context__ is None
    with pytest.warns(match="too large"):
        assert librosa.stft(np.zeros((100, 2), "f"), n_fft=16).shape == (100, 9, 1)


def torch_modules():
    transforms, sizes = torchaudio.transforms, {"n_fft": 64, "n_mels": 8}
    return [
        transforms.Spectrogram(64, power=None, onesided=False),
        transforms.MelSpectrogram(**sizes, normalized=True),
        transforms.MFCC(n_mfcc=5, melkwargs=sizes),
    ]


@pytest.mark.backends("cpu")
def test_modules_made_earlier_run_on_the_kernel_and_pickle_as_the_peers(backend):
    modules = [*torch_modules(), pytest.importorskip("torchlibrosa").Spectrogram(64)]
    waveform = noise(2, 500)
    expected = [module(waveform) for module in modules]
    compat.patch()
    try:
        for module, values in zip(modules, expected, strict=True):
            with backend.launches("logmel_forward"):
                assert_same(module(waveform), values, 1e-4)
            assert b"dcasefast" not in pickle.dumps(module)
    finally:
        compat.unpatch()


def test_patched_modules_script_compile_and_differentiate_twice(patched):
    module, waveform = torch_modules()[2], noise(500)
    assert_same(torch.jit.script(module)(waveform), module(waveform), 1e-4)
    compiled = torch.compile(module, backend="eager", fullgraph=True)
    assert_same(compiled(waveform), module(waveform), 1e-4)
    waveform.requires_grad_()
    # This goes to torchaudio, whose own code does not compile whole.
    compiled = torch.compile(module, backend="eager")
    assert_same(compiled(waveform), module(waveform), 1e-4)
    (slope,) = torch.autograd.grad(module(waveform).sum(), waveform, create_graph=True)
    assert torch.autograd.grad(slope.square().sum(), waveform)[0].any()


def test_what_only_torchaudio_takes_goes_to_it(patched):
    waveform = noise(500)
    assert torchaudio.transforms.Spectrogram(64, power=0.0)(waveform).eq(1).all()
    assert torchaudio.transforms.Spectrogram(64)(waveform.double()).dtype == torch.float64
    with torch.autocast("cpu", torch.bfloat16):
        assert torch_modules()[1](waveform).dtype == torch.bfloat16


def test_patched_torchaudio_does_not_wait_for_the_compiler_to_import():
    program = (
        "import sys, torch, torchaudio.transforms as t;"
        "t.MFCC(melkwargs={'n_mels': 40})(t.Resample(3, 2)(torch.ones(900)));"
        "assert 'dcasefast.ops.resample' in sys.modules and 'torch._dynamo' not in sys.modules"
    )
    subprocess.run([sys.executable, "-m", "dcasefast.compat", "-c", program], check=True)


# A stand-in for librosa, which takes seconds to import in each process.
SMALL_PEER = {
    "librosa/core/__init__.py": "",
    "librosa/core/spectrum.py": "def stft(y, **options):\n    return 'original'\n",
    "sitecustomize.py": "import os\nos.environ['CUSTOMIZED'] = 'yes'\n",
}
PROGRAM = """
import multiprocessing, os, sys
assert not {"librosa", "numpy", "torch"} & set(sys.modules) and os.environ.pop("CUSTOMIZED")
import librosa, numpy

def work(dtype):
    return type(librosa.stft(numpy.ones(4000, dtype))).__name__

if __name__ == "__main__":
    print(sys.argv[1:], work("float32"))
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(pool.map(work, ["float32", "int16"]))
    assert not {"torch", "torchaudio", "transformers"} & set(sys.modules)
    sys.exit(3)
"""


def run_program(folder, version):
    files = SMALL_PEER | {
        "librosa/__init__.py": f"__version__ = {version!r}\nfrom .core.spectrum import stft\n",
        "program.py": PROGRAM,
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    python_path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "dcasefast.compat", "--report", "program.py", "--report", "a b"]
    environment = os.environ | {"PYTHONPATH": python_path, "TMPDIR": str(folder)}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 3, done.stderr
    assert not list(folder.glob("dcasefast-report*"))
    return done.stdout.splitlines(), done.stderr.splitlines()


def test_an_unedited_program_and_its_workers_with_a_report(tmp_path):
    printed, report = run_program(tmp_path, "0.11.0")
    assert printed == ["['--report', 'a b'] ndarray", "['ndarray', 'str']", "['ndarray', 'str']"]
    assert report[1].split() == ["librosa", "stft", "3", "2"]
    assert report[2].startswith("    2 x ") and "int16" in report[2]


def test_an_unknown_version_is_left_alone_with_one_line(tmp_path):
    printed, remarks = run_program(tmp_path, "7.0.0")
    assert printed == ["['--report', 'a b'] str", "['str', 'str']", "['str', 'str']"]
    assert sum("librosa 7.0 is left unpatched" in line for line in remarks) == 1
