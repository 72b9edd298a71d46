"""Our kernels beside stock PyTorch on this machine: are they right, and how fast are they."""

import dataclasses
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .features import LogMelSettings, mel_filters
from .features.resample import resampled_length
from .features.resample_filter import Sinc, find_filter
from .inference.device import autocast, convolution_search, default_precision
from .models import create_model
from .nn import ConvBNReLUPool, conv_chain, fuse
from .ops.backend import kernels_for
from .ops.bn_activation import bn_activation, bn_activation_plain
from .ops.bn_relu_pool import bn_relu_pool, bn_relu_pool_plain
from .ops.conv.conv_matmul import conv_matmul
from .ops.conv.pointwise import pointwise, pointwise_plain
from .ops.foa import foa_features, foa_features_plain
from .ops.gru import gru, gru_plain
from .ops.logmel import logmel
from .ops.logmel_plain import spectrogram_plain
from .ops.mixup_batch import Bank, mixup_batch, mixup_batch_plain, plan_tensor
from .ops.resample import resample, resample_plain
from .training.batches.sampling import Sampler
from .training.settings import BatchSettings

# Of values and of gradients. One ReLU that rounding flips can move a gradient of these sizes by 1e-2.
_TOLERANCES = np.array([1e-4, 2e-2])
# In lower precision, the stock layers' own error sets the scale.
_STOCK_ERRORS_ALLOWED = 3
_TIMED_ROUNDS = 3
_TIMED_FRAMES = 640

Results = tuple[Sequence[Tensor], Sequence[Tensor]]  # values, gradients
Work = Callable[[], Results]


@dataclasses.dataclass(frozen=True)
class _Setting:
    device: torch.device
    clips: int
    frames: int
    mels: int
    precision: str = "fp32"
    fused: bool = True
    dtype: torch.dtype = torch.float32

    def noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(
            self.device, self.dtype
        )

    def place(self, module: torch.nn.Module) -> None:
        module.to(self.device, self.dtype)
        if not self.fused:
            module.to(memory_format=torch.channels_last)

    def work(self, forward: Callable[[], Tensor], inputs: Sequence[Tensor]) -> Work:
        """Runs `forward`, and the backward pass if there are `inputs` to differentiate by."""
        gradient = None

        def run() -> Results:
            nonlocal gradient
            with autocast(self.device, self.precision), torch.set_grad_enabled(bool(inputs)):
                out = forward()
            if not inputs:
                return [out], []
            if gradient is None:
                gradient = torch.empty_like(out).copy_(self.noise(*out.shape))
            return [out], torch.autograd.grad(out, inputs, gradient, materialize_grads=True)

        return run


def _logmel(setting: _Setting, backward: bool = False, **options: Any) -> Work:
    front_end = LogMelSettings.from_dict({"sample_rate": 32000, **options})
    waves = setting.noise(setting.clips, setting.frames * front_end.hop_length).requires_grad_(backward)
    return setting.work(
        lambda: logmel(waves, front_end) if setting.fused else spectrogram_plain(waves, front_end.plan),
        [waves] * backward,
    )


def _foa(setting: _Setting) -> Work:
    front_end = LogMelSettings(32000)
    waves = setting.noise(setting.clips, 4, setting.frames * front_end.hop_length)
    # Intensities are too small beside decibels to count in one norm with them.
    return lambda: ((foa_features if setting.fused else foa_features_plain)(waves, front_end).split(4, 1), [])


def _resample(setting: _Setting, sinc: Sinc | None = None) -> Work:
    rates = 44100, 16000
    waves = setting.noise(setting.clips, setting.frames * 500).requires_grad_()
    if setting.fused:
        return setting.work(lambda: resample(waves, *rates, sinc), [waves])
    fir, length = find_filter(*rates, sinc), resampled_length(waves.shape[1], *rates, sinc)
    assert fir is not None
    return setting.work(lambda: resample_plain(waves, fir, length), [waves])


def _logmel_by_stft(setting: _Setting) -> Work:
    """The reference takes any settings, and is slower for it than what people write."""
    front_end = LogMelSettings(32000)
    n_fft, hop = front_end.n_fft, front_end.hop_length
    waves = setting.noise(setting.clips, setting.frames * hop)
    window = torch.hann_window(n_fft, device=waves.device)
    bands = mel_filters(
        32000, n_fft, front_end.n_mels, front_end.fmin, front_end.highest_frequency, "slaney", "slaney"
    )
    filters = torch.tensor(bands.T).to(waves)

    def stock() -> Tensor:
        bins = torch.stft(waves, n_fft, hop, window=window, return_complex=True).mT
        return ((bins.real.square() + bins.imag.square()) @ filters).clamp_(1e-10).log10_().mul_(10)

    return lambda: ([logmel(waves, front_end) if setting.fused else stock()], [])


def _batch(setting: _Setting) -> Work:
    clips, length = 4 * setting.clips, setting.frames + 9
    spans = torch.stack([torch.arange(clips) * length, torch.full((clips,), length)], 1)
    host = dataclasses.replace(setting, device=torch.device("cpu"))
    features, scaler = host.noise(clips * length, 1, setting.mels), host.noise(2, 1, setting.mels)
    bank = Bank(features, spans, scaler, host.noise(clips, 10), host.noise(clips * length, 10))
    examples = Sampler(bank, BatchSettings(), setting.frames).block(0)[:clips]
    arguments = bank.to(setting.device), plan_tensor(examples).to(setting.device), setting.frames
    return lambda: ((mixup_batch if setting.fused else mixup_batch_plain)(*arguments), [])


def _batch_norm(
    setting: _Setting, ours: Callable[..., Tensor], plain: Callable[..., Tensor], ending: object
) -> Work:
    bn = torch.nn.BatchNorm2d(64)
    setting.place(bn)
    y = setting.noise(setting.clips, setting.frames, setting.mels, 64).permute(0, 3, 1, 2)
    y = y.to({"bf16": torch.bfloat16, "fp16": torch.float16}.get(setting.precision, y.dtype)).requires_grad_()
    forward = functools.partial(ours if setting.fused else plain, y, bn, ending)
    return setting.work(forward, [y, *bn.parameters()])


def _bn_relu_pool(setting: _Setting, pool: str) -> Work:
    return _batch_norm(setting, bn_relu_pool, bn_relu_pool_plain, pool)


def _bn_silu(setting: _Setting) -> Work:
    return _batch_norm(setting, bn_activation, bn_activation_plain, ("SiLU", 0.0))


def _inverted_residual(setting: _Setting, training: bool) -> Work:
    convs = (
        torch.nn.Conv2d(12, 72, 1),
        torch.nn.Conv2d(72, 72, 5, 2, 2, groups=72),
        torch.nn.Conv2d(72, 20, 1),
    )
    block = torch.nn.Sequential()
    for conv in convs:
        block.extend([conv, torch.nn.BatchNorm2d(conv.out_channels), torch.nn.SiLU()])
    setting.place(block.train(training))
    if setting.fused:
        fuse(block, verbose=False)
    x = setting.noise(setting.clips, 12, setting.frames, setting.mels)
    return setting.work(lambda: block(x), [conv.weight for conv in convs] if training else [])


def _units(setting: _Setting, widths: tuple[int, ...], kernel_size: int, training: bool = True) -> Work:
    pairs = itertools.pairwise(widths)
    layers = torch.nn.ModuleList(ConvBNReLUPool(*pair, kernel_size) for pair in pairs).train(training)
    setting.place(layers)
    pools = ["none"] * (len(layers) - 1) + ["avg"]
    units: list = [(layer.conv, layer.bn, pool) for layer, pool in zip(layers, pools, strict=True)]
    x = setting.noise(setting.clips, setting.frames, setting.mels, widths[0]).permute(0, 3, 1, 2)

    def stock() -> Tensor:
        return functools.reduce(lambda y, unit: bn_relu_pool_plain(unit[0](y), *unit[1:]), units, x)

    inputs = list(layers.parameters()) if training else []
    return setting.work(functools.partial(conv_chain, x, units) if setting.fused else stock, inputs)


def _pointwise(setting: _Setting) -> Work:
    x, filters = setting.noise(2, 128, 5, 3).requires_grad_(), setting.noise(64, 128, 1, 1).requires_grad_()
    return setting.work(
        functools.partial(pointwise if setting.fused else pointwise_plain, x, filters), [x, filters]
    )


def _strided(setting: _Setting) -> Work:
    conv, x = torch.nn.Conv2d(40, 72, 3, (1, 2), 1, bias=False), setting.noise(2, 40, 9, 7).requires_grad_()
    setting.place(conv)
    return setting.work(lambda: conv_matmul(x, conv) if setting.fused else conv(x), [x, conv.weight])


def _gru(setting: _Setting) -> Work:
    layer = torch.nn.GRU(24, 128, batch_first=True, bidirectional=True).to(setting.device, setting.dtype)
    x = setting.noise(setting.clips, setting.frames, 24).requires_grad_()
    forward = functools.partial(gru if setting.fused else gru_plain, x, layer)
    return setting.work(forward, [x, *layer.parameters()])


def _model(setting: _Setting, name: str, training: bool) -> Work:
    model = create_model(name, 10, n_mels=setting.mels, fused=setting.fused).train(training)
    setting.place(model)
    x = setting.noise(setting.clips, 1, setting.frames, setting.mels)
    learning = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return setting.work(lambda: model(x).clip_logits, learning if training else [])


_FLOAT32_CHECKS: dict[str, Callable[[_Setting], Work]] = {
    "log-mel and its gradient": functools.partial(_logmel, backward=True),
    "log-mel, FFT 400": functools.partial(_logmel, n_fft=400, hop_length=160, n_mels=32),
    "Kaldi's frames and their gradient": functools.partial(
        _logmel, backward=True, win_length=800, framing="kaldi", remove_dc=True, preemphasis=0.5
    ),
    "intensity vectors": _foa,
    "resampling and its gradient": _resample,
    "resampling, torchaudio's filter": functools.partial(_resample, sinc=Sinc()),
    "mixup batch": _batch,
    "GRU": _gru,
}
_LAYER_CHECKS: dict[str, Callable[[_Setting], Work]] = {
    "BN-ReLU-pool, average": functools.partial(_bn_relu_pool, pool="avg"),
    "BN-ReLU-pool, maximum": functools.partial(_bn_relu_pool, pool="max"),
    "BN-SiLU": _bn_silu,
    "first layer": functools.partial(_units, widths=(1, 64), kernel_size=3),
    "3x3 block, training": functools.partial(_units, widths=(64, 64, 128), kernel_size=3),
    "3x3 block, inference": functools.partial(_units, widths=(64, 64, 128), kernel_size=3, training=False),
    "5x5 unit, training": functools.partial(_units, widths=(64, 128), kernel_size=5),
}
_TIMED: dict[str, Callable[[_Setting], Work]] = {
    "log-mel": _logmel_by_stft,
    "mixup batch, 4x the clips": _batch,
    "BN-ReLU-pool, forward and backward": functools.partial(_bn_relu_pool, pool="avg"),
    "first layer, forward and backward": functools.partial(_units, widths=(1, 64), kernel_size=3),
    "CNN9, forward and backward": functools.partial(_model, name="cnn9-avg", training=True),
    "CNN9, inference": functools.partial(_model, name="cnn9-avg", training=False),
}


def _seeded(build: Callable[[_Setting], Work], setting: _Setting, **changes: object) -> Work:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return build(dataclasses.replace(setting, **changes))  # type: ignore[arg-type]


class Check(NamedTuple):
    """One operator's result beside its float64 reference. `verdict` is "ok", "WRONG" or "NO KERNEL RAN"."""

    name: str
    kernels: list[str]  # the ones that ran
    errors: np.ndarray  # of the values and of the gradients, relative to the reference in float64
    tolerances: np.ndarray

    @property
    def verdict(self) -> str:
        if not self.kernels:
            return "NO KERNEL RAN"
        return "ok" if (self.errors <= self.tolerances).all() else "WRONG"


def check_kernels(device: torch.device) -> Iterator[Check]:
    """Runs each kernel on small maps of odd sizes, beside stock PyTorch in float64.

    Args:
        device: A device that has kernels.

    Yields:
        A `Check` for each operator and precision, as soon as it is done.

    Example:
        >>> {check.verdict for check in check_kernels(torch.device("cpu"))}
        {'ok'}
    """
    kernels = kernels_for(device)
    assert kernels is not None
    cases = [(name, build, "fp32") for name, build in (_FLOAT32_CHECKS | _LAYER_CHECKS).items()]
    if device.type == "cpu":
        cases += [("1x1 convolution", _pointwise, "fp32"), ("strided convolution", _strided, "fp32")]
        for job, training in (("training", True), ("inference", False)):
            cases.append(
                (f"depthwise block, {job}", functools.partial(_inverted_residual, training=training), "fp32")
            )
    for precision in ("bf16", "fp16") if device.type == "cuda" else ():
        cases += [(f"{name}, {precision}", build, precision) for name, build in _LAYER_CHECKS.items()]
    for name, build, precision in cases:
        setting = _Setting(device, 2, 37, 26, precision)
        exact = _seeded(build, setting, fused=False, precision="fp32", dtype=torch.float64)()
        stock_errors = _errors(_seeded(build, setting, fused=False)(), exact)
        before = kernels.launch_counts()
        errors = _errors(_seeded(build, setting)(), exact)
        ran = [kernel for kernel, count in kernels.launch_counts().items() if count > before.get(kernel, 0)]
        yield Check(name, ran, errors, np.maximum(_TOLERANCES, _STOCK_ERRORS_ALLOWED * stock_errors))


def _errors(results: Results, exact: Results) -> np.ndarray:
    def relative(result: Tensor, truth: Tensor) -> float:
        return float(((result - truth).norm() / truth.norm()).detach())

    return np.array([np.max([0, *map(relative, *pair)]) for pair in zip(results, exact, strict=True)])


class Timing(NamedTuple):
    """How long one job takes on our kernels and on stock PyTorch."""

    name: str
    ours: float  # median seconds
    stock: float


def time_kernels(
    device: torch.device, clips: int, seconds: float, model: str | None = None
) -> Iterator[Timing]:
    """Times our kernels beside stock PyTorch, which runs eagerly, channels last, and in 16 bits on a GPU.

    Args:
        device: Where to run.
        clips: How many 10 s clips make a batch.
        seconds: About how long to time each job, on each side.
        model: A name that `create_model` takes. That model is then timed instead of the kernels.

    Yields:
        A `Timing` for each job, as soon as it is done.

    Example:
        >>> for timing in time_kernels(torch.device("cpu"), clips=4, seconds=1):
        ...     print(f"{timing.name}: {timing.stock / timing.ours:.1f}x")
    """
    precision = default_precision(device) if device.type == "cuda" else "fp32"
    setting = _Setting(device, clips, _TIMED_FRAMES, 64, precision)
    jobs = _TIMED
    if model is not None:
        jobs = {
            f"{model}, forward and backward": functools.partial(_model, name=model, training=True),
            f"{model}, inference": functools.partial(_model, name=model, training=False),
        }
    for name, build in jobs.items():
        works = [_seeded(build, setting, fused=fused) for fused in (True, False)]
        with convolution_search(True):
            calls = [max(1, int(seconds / _TIMED_ROUNDS / _time(work, device, 1, 2))) for work in works]
            rounds = [list(map(_time, works, [device] * 2, calls)) for _ in range(_TIMED_ROUNDS)]
        yield Timing(name, *map(statistics.median, zip(*rounds, strict=True)))


def _time(work: Work, device: torch.device, calls: int, warm_up_calls: int = 0) -> float:
    synchronize = torch.get_device_module(device).synchronize
    for _ in range(warm_up_calls):
        work()
    synchronize(device)
    started = time.perf_counter()
    for _ in range(calls):
        work()
    synchronize(device)
    return (time.perf_counter() - started) / calls
