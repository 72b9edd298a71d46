import pytest
import torch

from dcasefast.features import LogMelSettings
from dcasefast.ops.foa import foa_features


def stock_features(settings, device):
    """A function from (..., 4, samples) to log-mels and intensity vectors, in stock operations."""
    window, filters = (
        torch.from_numpy(each).to(device) for each in (settings.plan.window, settings.plan.filters)
    )

    def stock(wave):
        bins = torch.stft(wave.flatten(0, -2), 1024, 500, window=window, return_complex=True)
        bins = bins.unflatten(0, wave.shape[:-1]).mT
        power = bins.real.square() + bins.imag.square()
        omni, others = bins.split([1, 3], -3)
        intensity = (omni.conj() * others).real / (1e-8 + power.sum(-3, keepdim=True) / 2)
        levels = (power @ filters.T).clamp_(1e-10).log10_().mul_(10)
        return torch.cat([levels, (intensity @ filters.T).roll(1, -3)], -3)

    return stock


@pytest.mark.parametrize("seconds", [1, 60])
def test_foa_features(compare, threads, seconds):
    threads(1)
    settings = LogMelSettings(32000)
    wave = 0.1 * torch.randn(4, 32000 * seconds, generator=torch.Generator().manual_seed(0))
    stock = stock_features(settings, "cpu")
    torch.testing.assert_close(foa_features(wave, settings), stock(wave), rtol=0, atol=1e-3)
    peers = {"torch.stft": lambda: stock(wave)}
    compare(f"{seconds} s, one core", lambda: foa_features(wave, settings), peers, seconds=1)
