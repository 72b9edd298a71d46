"""Scores of long recordings, against the definition in docs/guides/predict.md worked out on whole arrays."""

import dataclasses

import numpy as np
import pytest
import torch

from dcasefast.data.store.file_features import silent_frame
from dcasefast.inference.streaming import scoring
from tests.support.scoring import noise_features, random_run


@torch.no_grad()
def by_definition(run, features):
    model, stride = run.model, run.model.frames_per_step
    inputs = torch.from_numpy((features - run.mean) / run.std).transpose(0, 1)[None]
    count = len(features) // stride
    size = min(run.window_frames // stride, count)
    hop = max(size // 2, 1)
    total, weight, heard, clips = np.zeros((count, 3)), np.zeros((count, 1)), np.zeros((count, 3)), []
    taper = np.array([[min(place + 1, size - place)] for place in range(size)])
    whole = model.embed(inputs)
    for start in sorted({min(start, count - size) for start in range(0, count, hop)}):
        own = slice(start, start + size)
        steps = whole[:, own]
        if model.context_frames is None and size < count:
            steps = model.embed(inputs[:, :, start * stride : (start + size) * stride])
        clip, local = (
            (logits.softmax(-1) if run.single_label else logits.sigmoid())[0].numpy()
            for logits in (model.clip_logits(steps), model.step_logits(steps))
        )
        total[own] += taper * local
        weight[own] += taper
        heard[own] = np.maximum(heard[own], clip)
        clips.append(clip)
    return np.mean(clips, 0) if run.single_label else np.max(clips, 0), np.minimum(total / weight, heard)


@pytest.mark.parametrize(
    ("name", "single_label", "window_frames"),
    [("crnn-small", False, 43), ("crnn-small", True, 16), ("cnn5-avg", False, 40), ("cnn5-max", True, 200)],
)
def test_any_length_in_any_blocks_follows_the_definition(monkeypatch, name, single_label, window_frames):
    monkeypatch.setitem(scoring._BATCH_FRAMES, "cpu", 128)
    run, rng = random_run(0, name, "clip", single_label, window_frames), np.random.default_rng(0)
    for length in (16, 42, 43, 44, 63, 64, 128, 129, 135, 136, 160, 301):
        features = noise_features(length, length)
        (scores,) = scoring.score_features(run, [features])
        clip, steps = by_definition(run, features)
        np.testing.assert_allclose(scores.clip, clip, atol=1e-5)
        np.testing.assert_allclose(scores.steps, steps, atol=1e-5)

        batcher, sink = scoring.Batcher(run), scoring.Collector()
        stream = scoring.ScoreStream(batcher, sink)
        for block in np.split(features, np.sort(rng.integers(1, length, 9))):
            stream.push(block)
        stream.finish()
        batcher.drain()
        assert np.array_equal(sink.scores(1).steps, scores.steps) and np.array_equal(sink.clip, scores.clip)


@torch.no_grad()
def test_padding_stays_out_of_a_crnns_clip_scores():
    run = dataclasses.replace(random_run(name="crnn-small"), min_frames=32, pad_with_silence=True)
    recordings = [noise_features(length, length) for length in (7, 32, 20)]
    filled = np.tile(silent_frame(run.front_end, 1, False), (3, 32, 1, 1))
    for row, features in zip(filled, recordings, strict=True):
        row[: len(features)] = features
    inputs = torch.from_numpy((filled - run.mean) / run.std).transpose(1, 2)
    expected = run.model(inputs, torch.tensor([7, 32, 20])).clip_logits.sigmoid()
    scores = scoring.score_features(run, recordings)
    np.testing.assert_allclose([one.clip for one in scores], expected, atol=1e-5)
    assert [len(one.steps) for one in scores] == [4, 16, 10]
