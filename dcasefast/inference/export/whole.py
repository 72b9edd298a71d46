"""A predictor as one ONNX model: front ends, networks, windows and the mean of several runs."""

import json

import onnx
import torch
from torch import Tensor, nn

from ... import __version__
from ..._core.formats import Format
from ...errors import InputError
from ..predictor import Predictor
from ..streaming.ensemble import front_ends, step_length
from .front_end import FrontEnd
from .graph import Signature, pick, positions, size, trace
from .scorer import Scorer

FORMAT = Format("dcasefast-onnx", 1)
# Protobuf's limit is 2 GiB, and the graph needs a little of it.
_MOST_WEIGHT_BYTES = 2_000_000_000


def to_onnx(predictor: Predictor) -> onnx.ModelProto:
    """The predictor's runs must have stock layers."""
    _check(predictor)
    run = predictor.runs[0]
    channels = [run.audio_channels] if run.audio_channels > 1 else []
    outputs: Signature = {"scores": {0: "batch"}, "step_scores": {0: "batch", 1: "steps"}}
    if predictor.locates:
        outputs["angles"] = outputs["step_scores"]
    example = torch.zeros(2, *channels, run.front_end.n_fft + run.front_end.hop_length)
    model = trace(
        _Whole(predictor), example, {"waveform": {0: "batch", 1 + len(channels): "samples"}}, outputs
    )
    classes = len(predictor.classes)
    shapes = ["batch", classes], ["batch", "steps", classes], ["batch", "steps", 2, classes]
    for output, shape in zip(model.graph.output, shapes, strict=False):
        output.CopyFrom(onnx.helper.make_tensor_value_info(output.name, onnx.TensorProto.FLOAT, shape))  # type: ignore[arg-type]
    model.producer_name, model.producer_version = "dcasefast", __version__
    settings = {
        "classes": predictor.classes,
        "single_label": run.single_label,
        "sample_rate": run.front_end.sample_rate,
        "channels": run.audio_channels,
        "channel": run.channel,
        "step_seconds": predictor.step_seconds,
        "decoding": predictor.decoding.to_dict(),
    }
    onnx.helper.set_model_props(model, {"dcasefast": json.dumps(FORMAT.wrap(settings))})
    return model


def _check(predictor: Predictor) -> None:
    runs = predictor.runs
    if len(rates := sorted({run.front_end.sample_rate for run in runs})) > 1:
        raise InputError(
            f"runs at {rates[0]} and {rates[-1]} Hz cannot share one ONNX file, which does not resample; "
            "export them one by one"
        )
    if predictor.locates and len(runs) > 1:
        raise InputError("the mean of runs that locate sounds cannot be exported; export one of them")
    weights = sum(tensor.nbytes for run in runs for tensor in run.model.state_dict().values())
    if weights > _MOST_WEIGHT_BYTES:
        raise InputError(
            f"the weights take {weights / 1e9:.1f} GB, and one ONNX file holds 2; export fewer runs"
        )


class _Whole(nn.Module):
    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self.runs, self.locates = sorted(predictor.runs, key=step_length), predictor.locates
        kinds = front_ends(self.runs)
        channels = self.runs[0].audio_channels
        self.front_ends = nn.ModuleList(
            FrontEnd(settings, channels, intensity) for settings, intensity in kinds
        )
        self.uses = [kinds.index(front_ends([run])[0]) for run in self.runs]
        self.scorers = nn.ModuleList(map(Scorer, self.runs))

    def forward(self, waveform: Tensor) -> tuple[Tensor, ...]:
        waveform = waveform if waveform.dim() == 3 else waveform.unsqueeze(1)
        features = [front_end(waveform) for front_end in self.front_ends]
        clips, steps = zip(
            *(scorer(features[use]) for scorer, use in zip(self.scorers, self.uses, strict=True)),
            strict=True,
        )
        if len(self.runs) == 1:
            angles = [steps[0][:, :, 1:]] if self.locates else []
            return clips[0], steps[0][:, :, 0], *angles
        # Each of the finest steps takes from every run the step that holds its middle.
        middles, aligned = 2 * positions(size(steps[0], 1)) + 1, []
        for run, own in zip(self.runs, steps, strict=True):
            over, under = (step_length(self.runs[0]) / step_length(run) / 2).as_integer_ratio()
            aligned.append(pick(own[:, :, 0], 1, (middles * over // under).minimum(size(own, 1) - 1)))
        return torch.stack(clips).mean(0), torch.stack(aligned).mean(0)
