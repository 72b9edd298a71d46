"""The events of recordings whose scores are held whole."""

from collections.abc import Iterable

from ..data.clips import Events
from ..decoding.decoders import new_decoder
from ..decoding.settings import Decoding
from .scores import RecordingScores


def decode_events(scores: RecordingScores, decoding: Decoding) -> Events:
    """A whole recording's events, in order of onset."""
    decoder = new_decoder(decoding, scores.step_seconds)
    decoder.push(scores.steps)
    return decoder.finish(scores.duration)


def detect_all(recordings: Iterable[RecordingScores], decoding: Decoding) -> Events:
    """The events of several recordings, each with its recording's position as its clip."""
    found = (decode_events(scores, decoding) for scores in recordings)
    return Events.join([own._replace(clip=own.clip + clip) for clip, own in enumerate(found)])
