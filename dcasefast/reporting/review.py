"""The page for accepting, rejecting and renaming detections. Importing this does not import torch."""

import concurrent.futures
import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from .. import _native
from .._core.files import PathLike, atomic_write, whole_digest
from .._core.outputs import check_output_file
from .._core.progress import Progress
from .._core.tables import path_cell, text_cell
from ..data.audio import AudioError, read_sample_rate
from ..data.audio.band import band_settings
from ..data.labels.subsets import other_classes
from ..data.prediction_source import PredictionSource, noted_source
from ..errors import InputError, option, warn
from ..features import LogMelSettings, front_end_from
from ..inference.results import EVENTS_FILE, Event
from . import charts
from .excerpts import Excerpt, longest_excerpt, make_excerpt, slowdown
from .picking import PICKS, TITLES, Candidates
from .rendering import has_title, template

REVIEW_FILE = "review.html"
PER_CLASS, MOST_DETECTIONS = 50, 2000
# With many classes, the default gives each fewer.
_USUAL_DETECTIONS = 1000
# To each side of a detection, an excerpt has half its length, and at least the shorter of these.
_CONTEXT_FRAMES, _CONTEXT_SECONDS = 64, 1.0


class Card(NamedTuple):
    """A detection, cut to what its excerpt holds: nobody can judge the rest."""

    detection: Event
    start: float  # of the excerpt, in seconds
    stop: float
    excerpt: Excerpt
    is_cut: bool

    @property
    def row(self) -> str:
        """Its first cells in the sheet of verdicts."""
        name, onset, offset, label = self.detection
        score = self.detection.score
        cells = path_cell(name), f"{onset:.3f}", f"{offset:.3f}", text_cell(label), f"{score:.4f}"
        csv.writer(text := io.StringIO(), lineterminator="").writerow(cells)
        return text.getvalue()


def review(
    predictions: PathLike,
    out: PathLike | None = None,
    *,
    per_class: int | None = None,
    pick: str = "spread",
    classes: str | Iterable[str] | None = None,
    audio: PathLike | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Path:
    """Writes a web page for accepting, rejecting and renaming detections. It needs no server.

    The page saves the verdicts as a sheet, which `train` and `tune` take as labels.

    Args:
        predictions: The folder that `predict` wrote, or a table like its events.tsv.
        out: The file to write. The default is review.html beside the table.
        per_class: How many detections of each class to show. The default is 50, or fewer if that would be
            over 1,000 in all.
        pick: "spread" takes them evenly from the highest score to the lowest, and "best" takes the highest.
        classes: The only classes to show.
        audio: The folder of recordings. The default is the one that `predict` read.
        overwrite: Whether to replace an earlier page. No other file is ever replaced.
        progress: Called with the number of excerpts done, and their total.

    Returns:
        The page's path.

    Example:
        >>> dcasefast.load_model("run").predict_to("recordings", "found")
        >>> dcasefast.review("found", per_class=20, pick="best")
    """
    if pick not in PICKS:
        raise InputError(f"{option('pick')} must be 'spread' or 'best', got {pick!r}")
    if per_class is not None and not 1 <= per_class <= MOST_DETECTIONS:
        raise InputError(f"{option('per_class')} must be from 1 to {MOST_DETECTIONS}, got {per_class}")
    table = Path(predictions, EVENTS_FILE) if Path(predictions).is_dir() else Path(predictions)
    if not table.is_file():
        raise InputError(f"{table}: no such file; review takes the folder that predict wrote")
    path = table.with_name(REVIEW_FILE) if out is None else Path(out)
    check_output_file(path, overwrite, lambda existing: has_title(existing, "review"))
    noted = noted_source(table.parent)
    root = _audio_folder(table, audio, noted)

    candidates = Candidates(table, pick, per_class or PER_CLASS)
    names = sorted({*candidates.totals, *(noted.classes if noted else ())})
    picked = _picked(candidates, per_class, [] if classes is None else other_classes(classes, names, table))
    detections = [found for own in picked.values() for found in own]
    if not detections:
        raise InputError(f"{table} has no detection to review; predict with a lower {option('threshold')}")
    front_end = noted.front_end if noted else _front_end_for(root / detections[0].filename)
    cards = _cards(detections, PredictionSource(root, names, front_end, noted and noted.channel), progress)
    content = {
        "title": table.resolve().parent.name,
        "key": whole_digest(table)[:16],
        "header": ",".join((*TITLES, "verdict", "corrected_label")),
        "cards": cards,
        "totals": candidates.totals,
        "pick": pick,
        "classes": names,
        "slowdown": slowdown(front_end),
        "frequencies": charts.frequency_ticks(front_end),
        "charts": charts,
    }
    with atomic_write(path, "w") as file:
        file.writelines(template("review.html", "review.js").generate(content))
    return path


def _audio_folder(table: Path, audio: PathLike | None, noted: PredictionSource | None) -> Path:
    remedy = f"name the folder of recordings with {option('audio')}"
    if audio is None and noted is not None:
        if not noted.audio.is_dir():
            raise InputError(f"{table} is about {noted.audio}, which is no longer there; {remedy}")
        return noted.audio
    if audio is None:
        raise InputError(f"{table} does not say where its recordings are; {remedy}")
    if not Path(audio).is_dir():
        raise InputError(f"{audio}: no such folder of recordings")
    return Path(audio)


def _picked(candidates: Candidates, per_class: int | None, left_out: list[str]) -> dict[str, list[Event]]:
    def total(count: int) -> int:
        return sum(min(count, own) for label, own in candidates.totals.items() if label not in left_out)

    if per_class is None:
        per_class = next((count for count in range(PER_CLASS, 1, -1) if total(count) <= _USUAL_DETECTIONS), 1)
    if total(per_class) > MOST_DETECTIONS:
        raise InputError(
            f"a page holds up to {MOST_DETECTIONS} detections, and this one would have {total(per_class)}; "
            f"lower {option('per_class')}, or choose some {option('classes')}"
        )
    return candidates.picked(per_class, left_out)


def _front_end_for(recording: Path) -> LogMelSettings:
    """Where the model is not known, the one that training would choose."""
    return front_end_from(**band_settings(read_sample_rate(recording), {}))


def _cards(detections: Sequence[Event], source: PredictionSource, progress: Progress | None) -> list[Card]:
    """A recording that cannot be read loses its detections, with a warning."""

    def attempt(found: Event) -> Card | AudioError:
        try:
            return _card(found, source)
        except AudioError as error:
            return error

    cards, errors = [], []
    with concurrent.futures.ThreadPoolExecutor(_native.get_num_threads()) as pool:
        for done, outcome in enumerate(pool.map(attempt, detections), 1):
            if isinstance(outcome, Card):
                cards.append(outcome)
            else:
                errors.append(outcome)
            if progress:
                progress(done, len(detections))
    if not cards:
        raise InputError(
            f"{errors[0]}; if the recordings have moved, name their folder with {option('audio')}"
        )
    if errors:
        message = f"{len(errors)} of {len(detections)} detections cannot be shown: {errors[0]}"
        warn(message)
    return cards


def _card(found: Event, source: PredictionSource) -> Card:
    front_end, path = source.front_end, source.audio / found.filename
    longest, length = longest_excerpt(front_end), found.offset - found.onset
    context = max(length / 2, min(_CONTEXT_FRAMES / front_end.frame_rate, _CONTEXT_SECONDS))
    context = min(context, max((longest - length) / 2, longest / 20))
    start = max(found.onset - context, 0.0)
    excerpt = make_excerpt(
        path, start, min(found.offset + context, start + longest), front_end, source.channel
    )
    stop = start + excerpt.seconds
    if stop <= found.onset:
        raise AudioError(path, f"has no samples at {found.onset:.2f} s")
    is_cut = found.offset > start + longest
    return Card(found._replace(offset=stop) if is_cut else found, start, stop, excerpt, is_cut)
