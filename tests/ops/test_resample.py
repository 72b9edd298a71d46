"""Resampling of tensors: soxr's and torchaudio's numbers, and their gradients."""

import gc

import numpy as np
import pytest
import soxr
import torch
from torch.testing import assert_close

import dcasefast
from dcasefast import InputError
from dcasefast.features import resample_filter
from dcasefast.features.resample_filter import Sinc, find_filter
from dcasefast.ops.resample import resample, resample_plain

PAIRS = [(44100, 16000), (16000, 32000), (16000, 17600), (48000, 8000)]


def noise(*shape, **options):
    return 2 * torch.rand(shape, generator=torch.Generator().manual_seed(0)).to(**options) - 1


def by_soxr(x, orig_sr, target_sr):
    return torch.from_numpy(soxr.resample(x.detach().cpu().numpy().T, orig_sr, target_sr).T)


@pytest.mark.parametrize(("orig_sr", "target_sr"), PAIRS)
def test_the_reference_gives_soxrs_samples(orig_sr, target_sr):
    for samples in (3, 2001):
        x = noise(2, samples, dtype=torch.float64)
        expected = by_soxr(x, orig_sr, target_sr)
        result = resample_plain(x, find_filter(orig_sr, target_sr), expected.shape[1])
        assert_close(result, expected, rtol=0, atol=3e-6)


@pytest.mark.parametrize("sinc", [None, Sinc()])
@pytest.mark.parametrize(("orig_sr", "target_sr"), PAIRS)
def test_values_and_gradients_match_the_reference(backend, orig_sr, target_sr, sinc):
    x = noise(2, 701 if backend.is_cuda_source else 20001, device=backend.device).requires_grad_()
    fir = find_filter(orig_sr, target_sr, sinc)
    with backend.launches("resample_fft" if fir.blocks and not backend.is_cuda_source else "resample_bands"):
        out = resample(x, orig_sr, target_sr, sinc)
    exact_x = x.detach().double().requires_grad_()
    exact = resample_plain(exact_x, fir, out.shape[1])
    weights = noise(*out.shape, device=backend.device)
    assert_close(out.double(), exact, rtol=0, atol=3e-6)
    (gradient,) = torch.autograd.grad(out, x, weights)
    assert_close(
        gradient.double(), torch.autograd.grad(exact, exact_x, weights.double())[0], rtol=0, atol=5e-6
    )


@pytest.mark.parametrize(
    ("orig_sr", "target_sr", "options"),
    [
        (44100, 16000, {}),
        (
            48000,
            16000,
            {"lowpass_filter_width": 64, "rolloff": 0.9475937167399596, "beta": 14.769656459379492},
        ),
        (8000, 44100, {"lowpass_filter_width": 16, "rolloff": 0.85, "beta": 8.555504641634386}),
        (1511, 1600, {}),
    ],
)
def test_gives_torchaudios_samples(backend, orig_sr, target_sr, options):
    torchaudio = pytest.importorskip("torchaudio")
    theirs = options | {
        "resampling_method": "sinc_interp_kaiser" if "beta" in options else "sinc_interp_hann"
    }
    transform = torchaudio.transforms.Resample(orig_sr, target_sr, **theirs)
    for samples in (1, 999 if backend.is_cuda_source else 20001):
        x = noise(2, samples)
        for in_float64, expected in enumerate(
            [torchaudio.functional.resample(x, orig_sr, target_sr, **theirs), transform(x)]
        ):
            with backend.launches("resample_bands"):
                sinc = Sinc(**options, in_float64=bool(in_float64))
                result = resample(x.to(backend.device), orig_sr, target_sr, sinc)
            assert_close(result.cpu(), expected, rtol=0, atol=3e-6)


def test_has_torchaudios_length_where_float32_rounds_it():
    torchaudio = pytest.importorskip("torchaudio")
    x = torch.zeros(441 * 2000 + 328)  # 320,119.002 outputs
    assert len(resample(x, 441, 160, Sinc())) == len(torchaudio.functional.resample(x, 441, 160)) == 320_119


def test_a_second_derivative():
    def penalty_gradient(x):
        (gradient,) = torch.autograd.grad(resample(x, 44100, 16000).square().sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), x)[0]

    exact = penalty_gradient(noise(900, dtype=torch.float64).requires_grad_())
    assert_close(penalty_gradient(noise(900).requires_grad_()).double(), exact, rtol=0, atol=1e-5)


def test_dtypes_shapes_and_strides(backend):
    whole_numbers = (noise(2, 3, 300, device=backend.device) * 32767).short()
    x = whole_numbers / 32768
    expected = dcasefast.resample(x, 48000, 32000)
    assert_close(expected[1].cpu(), by_soxr(x[1], 48000, 32000), rtol=0, atol=3e-6)
    for same in (whole_numbers, x.mT.contiguous().mT, x.mT.contiguous().mT.requires_grad_()):
        assert torch.equal(dcasefast.resample(same, 48000, 32000), expected)
    for dtype in (torch.float64, torch.float16, torch.bfloat16):
        assert_close(dcasefast.resample(x.to(dtype), 48000, 32000), expected.to(dtype), rtol=0, atol=2e-2)
    for shape in [(0, 300), (2, 0)]:
        empty = torch.zeros(shape, device=backend.device, requires_grad=True)
        dcasefast.resample(empty, 48000, 32000).sum().backward()
        assert empty.grad.shape == shape


def test_compiled_exported_and_mapped_calls_agree():
    class Module(torch.nn.Module):
        def forward(self, x):
            return dcasefast.resample(x, 48000, 32000), resample(x, 48000, 32000, Sinc())

    x = noise(2, 500).requires_grad_()
    expected = Module()(x)
    compiled = torch.compile(Module(), backend="aot_eager", fullgraph=True)
    exported = torch.export.export(Module(), (x,))
    assert "dcasefast" not in exported.graph_module.code
    for function in (compiled, exported.module(), torch.vmap(Module())):
        results = function(x)
        assert_close(results, expected)
        assert_close(
            *(
                torch.autograd.grad(torch.cat(pair, 1).sum(), x, retain_graph=True)
                for pair in (results, expected)
            )
        )
    assert_close(compiled(noise(2, 701)), Module()(noise(2, 701)))


def test_a_ratio_without_a_filter_has_values_but_refuses_a_gradient():
    x = noise(2, 500)
    assert torch.equal(dcasefast.resample(x, 44101, 16000), by_soxr(x, 44101, 16000))
    with pytest.raises(InputError, match="44101 to 16000 Hz"):
        dcasefast.resample(x.requires_grad_(), 44101, 16000)
    with pytest.raises(InputError, match="too large a filter"):
        resample(x.detach(), 9_999_991, 9_999_973, Sinc())


def test_only_a_few_filters_are_kept():
    for rate in range(50, 90):
        resample(torch.zeros(9), 7, rate, Sinc())
    gc.collect()
    assert sum(type(each) is resample_filter.Filter for each in gc.get_objects()) <= 2 * 16 + 8


@pytest.mark.gpu
def test_on_a_gpu_and_in_its_graphs():
    x = noise(2, 600).cuda()
    expected = by_soxr(x, 44100, 16000)
    assert_close(dcasefast.resample(x, 44100, 16000).cpu(), expected, rtol=0, atol=3e-6)
    np.testing.assert_array_equal(dcasefast.resample(x, 44101, 16000).cpu(), by_soxr(x, 44101, 16000))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = dcasefast.resample(x, 44100, 16000)
    resample_filter._find_filter.cache_clear()
    x.neg_()
    graph.replay()
    assert_close(out.cpu(), -expected, rtol=0, atol=3e-6)


@pytest.mark.gpu
def test_on_a_gpu_without_kernels(gpu_without_kernels):
    x = noise(2, 600).cuda()
    assert_close(dcasefast.resample(x, 44100, 16000).cpu(), by_soxr(x, 44100, 16000), rtol=0, atol=3e-6)
