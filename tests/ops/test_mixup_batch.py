import functools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dcasefast.ops.mixup_batch import (
    AUGMENTED_EXAMPLE,
    EXAMPLE,
    KNOTS,
    TICKS_PER_FRAME,
    Bank,
    mixup_batch,
    mixup_batch_plain,
    plan_tensor,
)
from tests.support.banks import scattered


def make_case(lengths, channels=1, mels=8, classes=3, batch=3, frames=20, framed=True, seed=0):
    rng = np.random.default_rng(seed)
    lengths = np.array(lengths)

    def floats(*shape):
        return torch.from_numpy(rng.random(shape, np.float32))

    bank = Bank(
        floats(lengths.sum(), channels, mels) * 60 - 80,
        torch.from_numpy(np.stack([lengths.cumsum() - lengths, lengths], 1)),
        torch.stack([floats(channels, mels) - 50, floats(channels, mels) * 0.1 + 0.05]),
        floats(len(lengths), classes),
        floats(lengths.sum(), classes) if framed else None,
    )
    examples = np.zeros(batch, EXAMPLE)
    examples["clips"] = rng.integers(len(lengths), size=(batch, 2))
    examples["offsets"] = rng.integers(lengths[examples["clips"]])
    examples["weight"], examples["level"] = rng.random(batch), rng.normal(size=batch)
    for name, size in (("time_masks", frames), ("mel_masks", mels)):
        begin = rng.integers(size, size=(batch, 2))
        examples[name] = np.stack([begin, begin + rng.integers(size // 3 + 1, size=(batch, 2))], -1)
    return bank, examples


def by_definition(bank, examples, frames):
    """One example at a time, in float64 NumPy."""
    features, spans, (mean, scale), clip_targets = (tensor.double().numpy() for tensor in bank[:4])
    inputs, clip_mixes, frame_mixes = [], [], []
    for example in examples:
        shares = np.array([example["weight"], 1 - example["weight"]], np.float64)
        rows = [
            np.resize(np.roll(np.arange(start, start + length), -offset), frames)
            for (start, length), offset in zip(
                spans[example["clips"]].astype(int), example["offsets"], strict=True
            )
        ]
        mixed = np.tensordot(shares, (features[rows] - mean) * scale, 1) + example["level"]
        for begin, end in example["time_masks"]:
            mixed[begin:end] = 0
        for begin, end in example["mel_masks"]:
            mixed[..., begin:end] = 0
        inputs.append(mixed.transpose(1, 0, 2))
        clip_mixes.append(shares @ clip_targets[example["clips"]])
        if bank.frame_targets is None:
            frame_mixes.append(np.empty((0, clip_targets.shape[1])))
        else:
            frame_mixes.append(np.tensordot(shares, bank.frame_targets.numpy()[rows], 1))
    return [np.stack(part) for part in (inputs, clip_mixes, frame_mixes)]


def widened(examples):
    wide = np.zeros(len(examples), AUGMENTED_EXAMPLE)
    wide[list(EXAMPLE.names)] = examples
    return wide


def with_augmentation(bank, examples, seed=0):
    """For features in decibels. Every few examples leave out one thing or another."""
    rng, wide, count = np.random.default_rng(seed), widened(examples), len(examples)
    wide["background_clip"] = rng.integers(len(bank.spans), size=count)
    wide["background_offset"] = rng.integers(bank.spans.numpy()[wide["background_clip"], 1])
    wide["background_weight"] = rng.random(count) * (np.arange(count) % 3 > 0)
    wide["most_matching"] = np.resize([0, 30, 30, 2, 0.01], count)
    wide["log2_per_unit"] = np.log2(10) / 10
    wide["mixes_powers"], wide["unites_targets"] = np.arange(count) % 2, np.arange(count) // 2 % 2
    wide["weight"][3::4], wide["weight"][5::7] = 1, 0
    alterations, mels = wide["alterations"], bank.features.shape[2]
    alterations["speed"] = rng.integers(-TICKS_PER_FRAME // 2, TICKS_PER_FRAME, (count, 3))
    alterations["shift"] = rng.uniform(-mels, mels, (count, 3)) * rng.choice([0, 0.1, 1], (count, 3))
    alterations["equaliser"] = rng.uniform(-6, 6, (count, 3, KNOTS))
    return wide


def augmented_by_definition(bank, examples, frames):
    """With NumPy's interpolation, and with powers rather than their logarithms."""
    features, _, (mean, scale), clip_targets, frame_targets = (part.double().numpy() for part in bank[:5])
    bands, results = np.arange(features.shape[2]), []
    for example in examples:
        crops, of_frames, peaks = [], [], []
        clips = [*example["clips"], example["background_clip"]]
        offsets = [*example["offsets"], example["background_offset"]]
        for clip, offset, change in zip(clips, offsets, example["alterations"], strict=True):
            start, length = bank.spans[clip].tolist()
            times = offset + np.arange(frames) * (1 + int(change["speed"]) / TICKS_PER_FRAME)
            stretch = functools.partial(np.interp, times, np.arange(length), period=length)
            shift = functools.partial(np.interp, bands - float(change["shift"]), bands)
            crop = np.apply_along_axis(stretch, 0, features[start : start + length])
            curve = np.interp(np.linspace(0, KNOTS - 1, len(bands)), np.arange(KNOTS), change["equaliser"])
            peaks.append(features[start + (offset + np.arange(frames)) % length].max())
            gain = np.clip(peaks[0] - peaks[-1], -example["most_matching"], example["most_matching"])
            crops.append(np.apply_along_axis(shift, 2, crop) + curve + gain)
            of_frames.append(frame_targets[start + np.floor(times + 0.5).astype(int) % length])
        shares, crops = np.array([example["weight"], 1 - example["weight"]], np.float64), np.stack(crops)
        if example["mixes_powers"]:
            power = np.tensordot(shares, 10 ** (crops[:2] / 10), 1)
        else:
            power = 10 ** (np.tensordot(shares, crops[:2], 1) / 10)
        power += example["background_weight"] * 10 ** (crops[2] / 10)
        mixed = (10 * np.log10(power) - mean) * scale + example["level"]
        for begin, end in example["time_masks"]:
            mixed[begin:end] = 0
        for begin, end in example["mel_masks"]:
            mixed[..., begin:end] = 0
        targets = [
            np.max(pair, 0) if example["unites_targets"] else np.tensordot(shares, pair, 1)
            for pair in (clip_targets[example["clips"]], of_frames[:2])
        ]
        results.append([mixed.transpose(1, 0, 2), *targets])
    return [np.stack(part) for part in zip(*results, strict=True)]


def run(backend, bank, examples, frames):
    with backend.launches("mixup_batch"):
        return mixup_batch(bank.to(backend.device), plan_tensor(examples).to(backend.device), frames)


def assert_batch(batch, expected):
    for got, wanted in zip(batch, expected, strict=True):
        assert got.is_contiguous() and got.shape == wanted.shape
        np.testing.assert_allclose(got.cpu(), wanted, atol=1e-5)


@settings(max_examples=15)
@given(
    lengths=st.lists(st.integers(1, 90), min_size=1, max_size=4),
    channels=st.integers(1, 3),
    mels=st.sampled_from([1, 7, 16, 40, 64, 65]),
    classes=st.sampled_from([1, 10, 300]),
    frames=st.sampled_from([1, 31, 33, 65, 130]),
    framed=st.booleans(),
)
def test_kernel_and_twin_follow_the_definition(backend, lengths, channels, mels, classes, frames, framed):
    bank, examples = make_case(lengths, channels, mels, classes, 2, frames, framed)
    expected = by_definition(bank, examples, frames)
    assert_batch(run(backend, bank, examples, frames), expected)
    assert_batch(mixup_batch_plain(bank, plan_tensor(examples), frames), expected)


@pytest.mark.parametrize(("channels", "mels", "frames"), [(1, 64, 70), (3, 7, 33)])
def test_places_padding_and_runs_stand_for_the_rows(backend, channels, mels, frames):
    bank, examples = make_case([3, 90, 41, 1], channels, mels, batch=6, frames=frames)
    dense, compact = scattered(bank, 60)
    expected = by_definition(dense, examples, frames)
    assert_batch(run(backend, compact, examples, frames), expected)
    assert_batch(mixup_batch_plain(compact, plan_tensor(examples), frames), expected)
    with_runs = dense._replace(frame_targets=compact.frame_targets, run_starts=compact.run_starts)
    assert_batch(run(backend, with_runs, examples, frames), expected)
    assert torch.equal(compact.features_of(torch.arange(compact.rows)), dense.features)


@pytest.mark.parametrize(
    ("channels", "mels", "frames"), [(1, 64, 70), (3, 7, 33), (1, 1, 1), (2, 16, 31), (1, 19, 261)]
)
def test_augmented_examples_follow_the_definition(backend, channels, mels, frames):
    bank, examples = make_case([3, 90, 41, 1], channels, mels, batch=8, frames=frames)
    bank.features.add_(torch.linspace(-10, 10, len(bank.features))[:, None, None])  # crops peak differently
    dense, compact = scattered(bank, 60)
    examples = with_augmentation(dense, examples)
    expected = augmented_by_definition(dense, examples, frames)
    for form in (dense, compact):
        assert_batch(run(backend, form, examples, frames), expected)
        assert_batch(mixup_batch_plain(form, plan_tensor(examples), frames), expected)


def test_augmentation_of_zeros_changes_nothing(backend):
    bank, examples = make_case([30, 40], mels=20)
    expected = by_definition(bank, examples, 50)
    assert_batch(run(backend, bank, widened(examples), 50), expected)
    assert_batch(mixup_batch_plain(bank, plan_tensor(widened(examples)), 50), expected)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[("background_clip", 2), ("background_offset", -1), ("weight", np.nan), ("speed", -(2**31))],
        *[("shift", 1e30), ("shift", np.nan)],
    ],
)
def test_a_bad_augmentation_is_nan_and_spoils_no_other(backend, field, value):
    bank, examples = make_case([30, 40])
    examples = with_augmentation(bank, examples)
    expected = augmented_by_definition(bank, examples, 20)
    (examples if field in examples.dtype.names else examples["alterations"])[field][0] = value
    batch = run(backend, bank, examples, 20)
    assert all(part[0].isnan().any() for part in batch)
    assert_batch([part[1:] for part in batch], [part[1:] for part in expected])


@pytest.mark.parametrize("place", [(-1, 30), (8, 30), (2**62, 30), (0, 2**62), (0, 29)])
def test_a_place_past_the_features_or_short_of_its_span_is_not_read(backend, place):
    bank, examples = make_case([30])
    assert run(backend, bank._replace(places=torch.tensor([place])), examples, 20).clip_targets.isnan().all()


@pytest.mark.backends("cpu")
def test_threads_that_split_an_example_agree(backend):
    bank, examples = make_case([700, 90, 641], mels=64, batch=3, frames=640)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert_batch(run(backend, bank, examples, 640), by_definition(bank, examples, 640))
        examples = with_augmentation(bank, examples)
        assert_batch(run(backend, bank, examples, 640), augmented_by_definition(bank, examples, 640))
    finally:
        torch.set_num_threads(threads)


def test_a_weight_of_one_gives_exact_targets(backend):
    bank, examples = make_case([30, 40])
    examples["weight"] = 1
    assert torch.equal(
        run(backend, bank, examples, 20).clip_targets.cpu(), bank.clip_targets[examples["clips"][:, 0]]
    )


def test_a_bank_off_the_vector_boundary(backend):
    bank, examples = make_case([30, 40])
    shifted = torch.empty(bank.features.numel() + 1, device=backend.device)[1:].view_as(bank.features)
    batch = run(backend, bank._replace(features=shifted.copy_(bank.features)), examples, 20)
    assert_batch(batch, by_definition(bank, examples, 20))


@pytest.mark.parametrize(("field", "value"), [("clips", 2), ("clips", -1), ("offsets", 40), ("offsets", -1)])
def test_an_example_outside_the_bank_is_nan_and_spoils_no_other(backend, field, value):
    bank, examples = make_case([30, 40])
    expected = by_definition(bank, examples, 20)
    examples[field][0, 1] = value
    batch = run(backend, bank, examples, 20)
    assert batch.clip_targets[0].isnan().all() and batch.inputs[0].isnan().any()
    assert_batch([part[1:] for part in batch], [part[1:] for part in expected])


def test_a_span_past_the_bank_is_not_read(backend):
    bank, examples = make_case([30])
    bank.spans[0, 0] = 1
    assert run(backend, bank, examples, 20).clip_targets.isnan().all()


def test_wrong_arrays_are_refused(backend):
    bank, examples = make_case([30, 40])
    for name in ("scaler", "clip_targets", "frame_targets"):
        with pytest.raises(ValueError, match=name):
            run(backend, bank._replace(**{name: getattr(bank, name)[1:]}), examples, 20)
    with pytest.raises(ValueError, match="features"):
        run(backend, bank._replace(features=bank.features.double()), examples, 20)


def test_the_operator_is_well_registered_and_compiles_whole():
    bank, examples = make_case([30, 40])
    plan = plan_tensor(examples)
    torch.library.opcheck(torch.ops.dcasefast.mixup_batch, (*bank, plan, 20))
    compiled = torch.compile(mixup_batch, fullgraph=True, backend="aot_eager")
    assert_batch(compiled(bank, plan, 20), by_definition(bank, examples, 20))


@pytest.mark.gpu(mock=False)
def test_a_batch_is_one_launch():
    bank, examples = make_case([30, 40], mels=64)
    bank, plan = bank.to(torch.device("cuda")), plan_tensor(examples).cuda()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        mixup_batch(bank, plan, 20)
        torch.cuda.synchronize()
    (name,) = (event.name for event in profile.events() if event.device_type.name == "CUDA")
    assert "mixup_batch" in name


@pytest.mark.gpu(mock=False)
def test_the_end_of_a_bank_past_two_to_the_31_values():
    small, examples = make_case([30, 40], mels=64, framed=False)
    features = torch.empty(2**25 + 70, 1, 64, device="cuda")
    features[-70:] = small.features
    bank = small._replace(features=features, spans=small.spans + torch.tensor([2**25, 0]))
    batch = mixup_batch(bank.to(features.device), plan_tensor(examples).cuda(), 20)
    assert_batch(batch, by_definition(small, examples, 20))
