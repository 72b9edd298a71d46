import pytest
import torch

from dcasefast.features import LogMelSettings
from dcasefast.ops.foa import foa_features


@pytest.mark.parametrize("seconds", [1, 60])
def test_foa_features(compare, threads, seconds):
    threads(1)
    settings = LogMelSettings(32000)
    wave = 0.1 * torch.randn(4, 32000 * seconds, generator=torch.Generator().manual_seed(0))
    window, filters = torch.from_numpy(settings.plan.window), torch.from_numpy(settings.plan.filters).T

    def stock():
        bins = torch.stft(wave, 1024, 500, window=window, return_complex=True).mT
        power = bins.real.square() + bins.imag.square()
        intensity = (bins[0].conj() * bins[1:]).real / (1e-8 + power.sum(0) / 2)
        return torch.cat(
            [(power @ filters).clamp_(1e-10).log10_().mul_(10), (intensity @ filters)[[2, 0, 1]]]
        )

    torch.testing.assert_close(foa_features(wave, settings), stock(), rtol=0, atol=1e-3)
    compare(f"{seconds} s, one core", lambda: foa_features(wave, settings), {"torch.stft": stock}, seconds=1)
