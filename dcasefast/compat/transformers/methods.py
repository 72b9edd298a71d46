"""The methods in which transformers' extractors compute a spectrogram. `self` is the extractor."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from ...features import Log, Plan, make_window
from ...features.plan import MAX_FFT_SIZE, Preparation
from ..peers import Unsupported, drop_in
from ..torchaudio.compliance._tables import NATURAL_LOG, Framing, MelBands, plan_for

_WHISPER_MODULE = "transformers.models.whisper.feature_extraction_whisper"
_WHISPER = "transformers:WhisperFeatureExtractor"
_AST = "transformers:ASTFeatureExtractor"
_SEAMLESS = "transformers:SeamlessM4TFeatureExtractor"
_CLAP = "transformers:ClapFeatureExtractor"

_WHISPER_LOG = Log(scale=1 / 4, bias=1)  # (log10 + 4) / 4
_WHISPER_RANGE = 2  # eight decades
_WHISPER_SILENCE, _CLAP_SILENCE = -1.5, -100.0
_KALDI_FRAME, _KALDI_HOP, _KALDI_FFT = 400, 160, 512
_SCANNED_SAMPLES = 8192
_PLANS_KEPT = 64

_plans: dict[tuple[Any, ...], tuple[Plan, list[np.ndarray]]] = {}


def _plan(make: Callable[..., Plan], tables: list[np.ndarray], *options: Any) -> Plan:
    """`make(*tables, *options)`, made anew if a user has assigned or edited one of the extractor's tables."""
    key = make, *map(id, tables), *options
    if (found := _plans.get(key)) and all(map(np.array_equal, found[1], tables)):
        return found[0]
    if len(_plans) >= _PLANS_KEPT:
        _plans.clear()
    plan = make(*tables, *options)
    _plans[key] = plan, [np.copy(table) for table in tables]
    return plan


def _centred_plan(filters: np.ndarray, n_fft: int, hop_length: int, log: Log) -> Plan:
    if n_fft > MAX_FFT_SIZE:
        raise Unsupported(f"a frame has more than {MAX_FFT_SIZE} samples")
    return Plan(
        make_window("hann", n_fft), hop_length, (n_fft // 2, n_fft // 2), "reflect", filters.T, log=log
    )


def _kaldi_plan(filters: np.ndarray, window: np.ndarray, gain: float) -> Plan:
    """Kaldi's filter bank as transformers computes it, of the samples times `gain`."""
    taps = np.pad(window * gain, (0, _KALDI_FFT - _KALDI_FRAME))
    preparation = Preparation(_KALDI_FRAME, remove_dc=True, preemphasis=0.97)
    return Plan(taps, _KALDI_HOP, filters=filters.T, log=NATURAL_LOG, preparation=preparation)


def _check_clip(samples: np.ndarray, fewest: int) -> None:
    if samples.dtype not in (np.float32, np.float64):
        raise Unsupported(f"the samples are {samples.dtype}")
    if samples.ndim != 1 or len(samples) < fewest:
        raise Unsupported("a clip is not mono, or is shorter than a frame")


def _without_last_zeros(samples: np.ndarray) -> np.ndarray:
    """Up to `_SCANNED_SAMPLES` of them may stay."""
    end = len(samples)
    while end > 0 and not samples[max(end - _SCANNED_SAMPLES, 0) : end].any():
        end -= _SCANNED_SAMPLES
    return samples[: max(end, 0)]


def _fill_sounding(out: np.ndarray, samples: np.ndarray, padded_length: int, plan: Plan) -> int:
    """Writes (frames, mels) as far as a clip reaches into the zeros after it. Returns how many frames."""
    frames = min(len(out), (len(samples) + plan.n_fft) // plan.hop_length + 1)
    if len(samples) < padded_length:
        zeros = np.zeros(min(padded_length - len(samples), 2 * plan.n_fft), samples.dtype)
        samples = np.concatenate([samples, zeros])
    plan.fill(out[:frames], samples, -plan.padding[0])
    return frames


def _whisper_levels(self: Any, clips: list[np.ndarray], padded_length: int) -> np.ndarray:
    """(clips, mels, frames) of clips that zeros follow."""
    if self.dither != 0:
        raise Unsupported("dither is on")
    if padded_length <= max(self.n_fft, self.hop_length):
        raise Unsupported("the clips are shorter than a frame")
    plan = _plan(_centred_plan, [self.mel_filters], self.n_fft, self.hop_length, _WHISPER_LOG)
    out = np.empty((len(clips), plan.width, plan.frame_count(padded_length) - 1), np.float32)
    for levels, samples in zip(out, clips, strict=True):
        frames = _fill_sounding(levels.T, samples, padded_length, plan)
        sounding = levels[:, :frames]
        floor = np.maximum(sounding.max() - _WHISPER_RANGE, np.float32(_WHISPER_SILENCE))
        np.maximum(sounding, floor, out=sounding)
        levels[:, frames:] = floor
    return out


@drop_in(f"{_WHISPER}._torch_extract_fbank_features")
def whisper_features(self: Any, waveform: np.ndarray, device: Any = "cpu") -> np.ndarray:
    if device != "cpu":
        raise Unsupported(f"the device is {device}")
    clips = np.atleast_2d(waveform)
    _check_clip(clips[0], 1)
    levels = _whisper_levels(self, [_without_last_zeros(clip) for clip in clips], clips.shape[1])
    return levels if waveform.ndim == 2 else levels[0]


def _as_clips(raw_speech: Any) -> list[np.ndarray]:
    is_listed = isinstance(raw_speech, list | tuple) and isinstance(raw_speech[0], np.ndarray | list | tuple)
    is_batch = is_listed or (isinstance(raw_speech, np.ndarray) and raw_speech.ndim > 1)
    clips = [np.asarray(clip, np.float32) for clip in (raw_speech if is_batch else [raw_speech])]
    if not clips or any(clip.ndim != 1 for clip in clips):
        raise Unsupported("the clips are not mono")
    return clips


def _rounded_up(length: int, multiple: int | None) -> int:
    return length if multiple is None else length + -length % multiple


@drop_in(f"{_WHISPER}.__call__")
def whisper_call(
    self: Any,
    raw_speech: Any,
    truncation: bool = True,
    pad_to_multiple_of: int | None = None,
    return_tensors: Any = None,
    return_attention_mask: bool | None = None,
    padding: Any = "max_length",
    max_length: int | None = None,
    sampling_rate: int | None = None,
    do_normalize: bool | None = None,
    device: Any = "cpu",
    **kwargs: Any,
) -> Any:
    """Padding the samples to 30 s takes ten times as long as transforming them, so this never does."""
    from transformers import BatchFeature

    if type(self).__name__ != "WhisperFeatureExtractor":
        raise Unsupported("a subclass may have steps of its own")
    if sampling_rate not in (None, self.sampling_rate) or device != "cpu" or do_normalize:
        raise Unsupported("another sampling_rate or device, or do_normalize")
    if self.padding_side != "right" or self.padding_value != 0 or self.feature_size < 2:
        raise Unsupported("the padding is not zeros on the right")
    if self.return_attention_mask and not return_attention_mask:
        raise Unsupported("a mask of samples is asked for")
    if kwargs.get("return_token_timestamps") is not None:  # transformers 4 has it
        raise Unsupported("return_token_timestamps is set")
    if padding is not True and padding not in ("max_length", "longest"):
        raise Unsupported(f"padding is {padding!r}")

    limit = _rounded_up(max_length or self.n_samples, pad_to_multiple_of)
    clips = [clip[:limit] if truncation else clip for clip in _as_clips(raw_speech)]
    longest = max(map(len, clips))
    padded_length = limit if padding == "max_length" else _rounded_up(longest, pad_to_multiple_of)
    if longest > padded_length:
        raise Unsupported("a clip is longer than max_length")
    features = {"input_features": _whisper_levels(self, clips, padded_length)}
    if return_attention_mask:
        starts = np.arange(padded_length // self.hop_length) * self.hop_length
        features["attention_mask"] = np.array([starts < len(clip) for clip in clips], np.int32)
    if sampling_rate is None:
        logging.getLogger(_WHISPER_MODULE).warning(
            "Pass `sampling_rate` to WhisperFeatureExtractor: another rate silently gives wrong features."
        )
    return BatchFeature(features, return_tensors)


@drop_in(f"{_AST}._extract_fbank_features")
def ast_features(self: Any, waveform: np.ndarray, max_length: int) -> np.ndarray:
    if hasattr(self, "mel_filters"):  # it has them only where torchaudio is missing
        plan = _plan(_kaldi_plan, [self.mel_filters, self.window], 1.0)
    else:
        plan = plan_for(Framing(self.sampling_rate, window_type="hanning"), MelBands(self.num_mel_bins))
    _check_clip(waveform, plan.frame_length)
    out = np.empty((max_length, plan.width), np.float32)
    frames = min(plan.frame_count(len(waveform)), max_length)
    plan.fill(out[:frames], waveform, 0)
    out[frames:] = 0
    return out


@drop_in(f"{_SEAMLESS}._extract_fbank_features")
def seamless_features(self: Any, waveform: np.ndarray) -> np.ndarray:
    samples = waveform[0] if waveform.ndim == 2 else waveform
    _check_clip(samples, _KALDI_FRAME)
    return _plan(_kaldi_plan, [self.mel_filters, self.window], 2.0**15)(samples)


@drop_in(f"{_CLAP}._np_extract_fbank_features")
def clap_features(self: Any, waveform: np.ndarray, mel_filters: np.ndarray | None = None) -> np.ndarray:
    if mel_filters is None:
        raise Unsupported("there are no mel filters")
    _check_clip(waveform, self.fft_window_size)
    plan = _plan(_centred_plan, [mel_filters], self.fft_window_size, self.hop_length, Log())
    out = np.empty((plan.frame_count(len(waveform)), plan.width), np.float32)
    frames = _fill_sounding(out, _without_last_zeros(waveform), len(waveform), plan)
    out[frames:] = _CLAP_SILENCE
    return out
