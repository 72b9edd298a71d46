"""The batch kernel, the whole training loop and `fuse` on a GPU."""

import copy
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from comparison import OURS
from device_timing import HALF_TYPES, Eager, Graphed, device_clock, needs_gpu, note_memory_share
from test_mixup_batch import SHAPES, contenders, moved_bytes

import dcasefast
from dcasefast.data.labels import read_labels
from dcasefast.data.store import FeatureStore
from dcasefast.data.synthetic import write_soundscapes
from tests.support.plans import run_and_step

pytestmark = needs_gpu


@pytest.mark.parametrize("calls", [Eager, Graphed])
@pytest.mark.parametrize(("batch", "frames", "timed"), SHAPES[:2])
def test_batch(compare, batch, frames, timed, calls):
    case, work = contenders("cuda", batch, frames, timed)
    runs = {name: calls(function, inputs[:64]) for name, (function, inputs) in work.items()}
    case = f"batch kernel, {case}, {calls.__name__.lower()}"
    comparison = compare(case, runs.pop(OURS), runs, clock=device_clock)
    note_memory_share(comparison, moved_bytes(batch, frames, timed))


def progress_of_training(*arguments, **options):
    """The steps done and the time, at each report."""
    reported = []

    def progress(stage, done, *_):
        if stage == "Training":
            reported.append((done, time.perf_counter()))

    dcasefast.train(*arguments, **options, valid_fold=4, report=False, progress=progress)
    return reported


def test_training_loop(compare, tmp_path):
    """Validations count. Start-up is the time to the first report of progress, less its steps' own."""
    sheet, audio, features = (
        write_soundscapes(tmp_path, 128, seconds=10),
        tmp_path / "audio",
        tmp_path / "store",
    )
    # Given, so that `train` derives nothing from the events and its step is the bare one below.
    fixed = {"collar": 0.4, "frames_per_step": 8, "event_share": 0, "noise_share": 0, "tune_on": "nothing"}
    recipe = dcasefast.Recipe(batch_size=32, crop_seconds=10, steps=3000, **fixed)
    # A new process, like the command's, has yet to load cuDNN and to time the convolutions.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        job = process.submit(
            progress_of_training, audio, sheet, tmp_path / "run", recipe=recipe, features=features
        )
        reported = job.result()
    table, device = read_labels(sheet, audio), torch.device("cuda")
    _, step = run_and_step(recipe, table, FeatureStore(features), device)
    bare = Eager(lambda index: step(index, 1e-3), range(50))
    comparison = compare("cnn9-avg step with its batch, batch 32", bare, clock=device_clock)
    step_seconds = comparison.seconds[OURS]
    (_, began), (first_steps, warm), (_, ended) = *reported[:2], reported[-1]
    comparison.columns.update(
        loop_steps=recipe.steps,
        start_up_seconds=warm - began - first_steps * step_seconds,
        share_after_start_up=step_seconds * (recipe.steps - first_steps) / (ended - warm),
        share_in_a_new_process=step_seconds * recipe.steps / (ended - began),
    )


@pytest.mark.parametrize("keeps_time", [False, True])
def test_fused_resnet50(compare, monkeypatch, keeps_time):
    """Without its strides in time, and on log-mel with deltas, it is the trunk of Wang et al.'s CRNN."""
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    shape = (32, 3, 240, 64) if keeps_time else (32, 1, 640, 64)
    stock = pytest.importorskip("timm").create_model("resnet50", in_chans=shape[1], num_classes=10)
    for layer in stock.modules():
        if keeps_time and getattr(layer, "stride", None) in (2, (2, 2)):
            layer.stride = (1, 2)
    stock.to("cuda", memory_format=torch.channels_last)
    batches = [torch.randn(shape, device="cuda") for _ in range(4)]

    def passes(model, dtype):
        def run(x):
            model.zero_grad()
            with torch.autocast("cuda", dtype, cache_enabled=False):
                model(x).float().square().mean().backward()

        return run

    for calls in (Eager, Graphed):
        ours = calls(passes(dcasefast.nn.fuse(copy.deepcopy(stock), verbose=False), torch.bfloat16), batches)
        peers = {
            f"stock {label}": calls(passes(copy.deepcopy(stock), dtype), batches)
            for label, dtype in HALF_TYPES.items()
        }
        case = f"resnet50{' without time strides' * keeps_time}, {shape}, forward and backward"
        compare(f"{case}, {calls.__name__.lower()}", ours, peers, clock=device_clock)
