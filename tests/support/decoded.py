"""Detected events as plain rows, which compare with ==."""

from dcasefast.inference.decoding import decode_events
from dcasefast.inference.scores import RecordingScores


def event_rows(events):
    return list(zip(events.onset.tolist(), events.offset.tolist(), events.label.tolist(), strict=True))


def decoded_rows(steps, step_seconds, duration, decoding):
    scores = RecordingScores(steps.max(0, initial=0), steps, step_seconds, duration)
    return event_rows(decode_events(scores, decoding))
