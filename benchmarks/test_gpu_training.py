"""The batch kernel, the whole training loop and `fuse` on a GPU."""

import copy
import functools
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch
from comparison import OURS
from device_timing import HALF_TYPES, Eager, Graphed, device_clock, needs_gpu, note_memory_share, passes
from test_mixup_batch import SHAPES, contenders, host_bank, moved_bytes

import dcasefast
from dcasefast.data.labels import read_labels
from dcasefast.data.store import FeatureStore
from dcasefast.data.synthetic import write_soundscapes
from dcasefast.ops.mixup_batch import AUGMENTED_EXAMPLE, EXAMPLE, mixup_batch, mixup_batch_plain, plan_tensor
from dcasefast.training.batches.sampling import Sampler
from dcasefast.training.settings import BatchSettings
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


def test_augmented_batch(compare):
    """Stretched, shifted and equalised crops, mixed as powers over a background, beside plain ones."""
    bank = host_bank()
    plain = Sampler(bank, BatchSettings(batch_size=32), 640).block(0).reshape(-1, 32)[:64]
    examples = np.zeros(plain.shape, AUGMENTED_EXAMPLE)
    for name in EXAMPLE.names:
        examples[name] = plain[name]
    examples["background_weight"], examples["log2_per_unit"], examples["mixes_powers"] = 0.1, 0.3, 1
    for name, value in {"speed": 3000, "shift": 1.5, "equaliser": 0.1}.items():
        examples["alterations"][name] = value
    bank = bank.to("cuda")
    make = functools.partial(mixup_batch, bank, frames=640)
    plans, plain_plans = ([plan_tensor(step).cuda() for step in steps] for steps in (examples, plain))
    torch.testing.assert_close(make(plans[0]), mixup_batch_plain(bank, plans[0], 640), rtol=1e-3, atol=1e-3)
    peers = {
        "reference": Eager(functools.partial(mixup_batch_plain, bank, frames=640), plans),
        "dcasefast, not augmented": Graphed(make, plain_plans),
    }
    compare("batch kernel, 32 x 640 frames, augmented", Graphed(make, plans), peers, clock=device_clock)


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
    recipe = dcasefast.Recipe(model="cnn9-avg", batch_size=32, crop_seconds=10, steps=3000, **fixed)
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


@pytest.mark.parametrize("fused", [True, False])
def test_default_recipe(record, tmp_path, fused):
    """A detector with all that `train` chooses for it, but for the number of steps. Validations count."""
    sheet, steps = write_soundscapes(tmp_path, 128, seconds=10), 1000
    reported = progress_of_training(tmp_path / "audio", sheet, tmp_path / "run", steps=steps, fused=fused)
    (first_steps, warm), (_, ended) = reported[1], reported[-1]
    case = f"default recipe's step with its batch, {'fused' if fused else 'stock'}"
    record(case, (ended - warm) / (steps - first_steps))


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

    for calls in (Eager, Graphed):
        ours = calls(passes(dcasefast.nn.fuse(copy.deepcopy(stock), verbose=False), torch.bfloat16), batches)
        peers = {
            f"stock {label}": calls(passes(copy.deepcopy(stock), dtype), batches)
            for label, dtype in HALF_TYPES.items()
        }
        case = f"resnet50{' without time strides' * keeps_time}, {shape}, forward and backward"
        compare(f"{case}, {calls.__name__.lower()}", ours, peers, clock=device_clock)
