"""Log-mel inside the rest of PyTorch: the compiler, tracers, threads and forked workers."""

import copy
import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad

import dcasefast
from dcasefast.features import Plan, make_settings
from dcasefast.ops.logmel import spectrogram

SMALL = {"sample_rate": 8000, "n_fft": 64, "hop_length": 24, "n_mels": 10}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu(mock=False))]
WITH_EVERYTHING = dcasefast.nn.LogMel(**SMALL, top_db=20.0, deltas=True)


def by_keywords(waveform, lengths):
    return dcasefast.logmel(waveform, **SMALL, fmax=3000.0, lengths=lengths)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("function", [WITH_EVERYTHING, by_keywords], ids=["module", "function"])
def test_one_graph_serves_every_length(function, device):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=counter)
    for samples in (500, 333, 1201):
        waveform = torch.randn(3, samples, device=device, requires_grad=True)
        lengths = torch.tensor([samples, 100, 7], device=device)
        with torch.compiler.set_stance("default" if samples == 500 else "fail_on_recompile"):
            results = [run(waveform, lengths) for run in (compiled, function)]
        torch.testing.assert_close(*results)
        torch.testing.assert_close(
            *(torch.autograd.grad(result.square().sum(), waveform) for result in results)
        )
    assert "dcasefast.logmel" in counter.graphs[-1].code


def test_a_compiled_function_notices_other_settings():
    torch.compiler.reset()

    def features(waveform, rate, fmax):
        return dcasefast.logmel(waveform, rate, fmax=fmax)

    compiled, waveform = torch.compile(features, fullgraph=True, backend="eager"), torch.randn(2000)
    for settings in [(32000, 9000.0), (44100, 9000.0), (44100, 7000.0), (48000, 6000.0)]:
        assert torch.equal(compiled(waveform, *settings), features(waveform, *settings))


@pytest.mark.parametrize("device", DEVICES)
def test_opcheck(device):
    arguments = (
        torch.randn(2, 300, device=device, requires_grad=True),
        None,
        make_settings(**SMALL).plan.key,
        True,
    )
    torch.library.opcheck(torch.ops.dcasefast.logmel.default, arguments)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "transform",
    [
        lambda module, example: torch.jit.trace(module, example),
        lambda module, example: torch.export.export(module, (example,)).module(),
        lambda module, example: torch.vmap(module),
    ],
    ids=["trace", "export", "vmap"],
)
def test_tracers_follow_the_twin(transform):
    transformed, waveform = transform(WITH_EVERYTHING, torch.zeros(2, 300)), torch.randn(2, 300)
    torch.testing.assert_close(transformed(waveform), WITH_EVERYTHING(waveform), atol=1e-3, rtol=0)


@pytest.mark.filterwarnings("ignore")
def test_forward_mode_agrees_with_the_kernels_gradient():
    waveform, direction = torch.randn(300, requires_grad=True), torch.randn(300)
    with forward_ad.dual_level():
        total = WITH_EVERYTHING(forward_ad.make_dual(waveform.detach(), direction)).sum()
        slope = forward_ad.unpack_dual(total).tangent
    (gradient,) = torch.autograd.grad(WITH_EVERYTHING(waveform).sum(), waveform)
    torch.testing.assert_close(slope, gradient @ direction, atol=1e-2, rtol=1e-3)


def test_a_device_without_kernels_gets_the_twin():
    assert WITH_EVERYTHING(torch.empty(2, 240, device="meta")).shape == (2, 3, 11, 10)


def test_a_gradient_outlives_the_callers_plan():
    waveform = torch.ones(8, requires_grad=True)
    power = spectrogram(waveform, copy.deepcopy(Plan([1, 1, 1, 1], 4)))
    gc.collect()
    power.sum().backward()
    assert waveform.grad.tolist() == [8] * 8


def test_threads_with_different_settings():
    jobs = [(torch.randn(20000), n_fft) for n_fft in [400, 882, 1024, 1102, 4096] * 8]

    def run(job):
        return dcasefast.logmel(job[0], 32000, n_fft=job[1], n_mels=32)

    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(run, jobs)), list(map(run, jobs)), atol=0, rtol=0)


def in_two_threads(waveform):
    dcasefast.set_num_threads(2)
    return torch.from_numpy(dcasefast.logmel(waveform.numpy(), 32000))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_worker_forked_after_threaded_work_does_not_hang():
    waveform, before = torch.randn(160000), dcasefast.get_num_threads()
    try:
        expected = in_two_threads(waveform)
    finally:
        dcasefast.set_num_threads(before)
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 30}
    (actual,) = torch.utils.data.DataLoader([waveform], None, collate_fn=in_two_threads, **options)
    assert torch.equal(actual, expected)


@pytest.mark.skipif(sys.platform != "linux", reason="only GNU OpenMP hangs")
def test_a_child_that_is_the_first_to_load_the_kernels_does_not_hang():
    program = """
import multiprocessing, numpy, torch
def frames():
    import dcasefast
    return len(dcasefast.logmel(numpy.zeros(320000), 32000))
torch.set_num_threads(2)
torch.zeros(1 << 20).exp()
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.apply_async(frames).get(30) == 641
"""
    subprocess.run([sys.executable, "-c", program], check=True)
