"""A vector for each recording, or for each of its windows, from a run's last layer before the classes."""

import dataclasses
import functools
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch

from .._core.files import PathLike, atomic_write
from .._core.outputs import OutputFolder, check_output_file
from .._core.progress import Progress
from ..data.audio.recordings import Recordings
from ..errors import InputError
from ..models.run import Run
from .results import nothing_readable
from .scores import Collector, Sink
from .streaming.ensemble import Ensemble
from .streaming.pipeline import Group, Pipeline, plan_groups
from .streaming.scoring import Outcome
from .streaming.sources import score_waveforms
from .streaming.windows import Cutter, Piece


@dataclasses.dataclass(eq=False)
class Embeddings:
    """What `Predictor.embed` found.

    Attributes:
        filenames: The recording of each row.
        vectors: A float32 (rows, width) array.
        times: (rows, 2) seconds at which each row's audio begins and ends.
        failed: Why a recording could not be read, by file name.
        remarks: What is wrong with a recording that was read all the same, by file name.
    """

    filenames: list[str]
    vectors: np.ndarray
    times: np.ndarray
    failed: dict[str, str]
    remarks: dict[str, str]

    def save(self, path: PathLike) -> None:
        """Writes a .npz file with an array for each field. Only earlier embeddings are replaced."""
        check_output_file(path, True, _holds_embeddings)
        with atomic_write(path) as file:
            np.savez(
                file,
                filenames=np.array(self.filenames, str),
                vectors=self.vectors,
                times=self.times,
                failed=np.array(list(self.failed.items()), str).reshape(-1, 2),
                remarks=np.array(list(self.remarks.items()), str).reshape(-1, 2),
            )


def _holds_embeddings(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return {"filenames.npy", "vectors.npy", "times.npy", "failed.npy"} <= set(archive.namelist())
    except zipfile.BadZipFile:
        return False


def check_embeddings_file(path: PathLike, overwrite: bool) -> None:
    if Path(path).suffix.lower() != ".npz":
        raise InputError(f"{path}: embeddings are saved as a .npz file")
    check_output_file(path, overwrite, _holds_embeddings)
    OutputFolder(Path(path).parent).make()


class _Embedder(Ensemble):
    def add(self, blocks: Iterable[tuple[int, np.ndarray]], sink: Sink) -> None:
        (batcher,) = self._batchers
        for piece in self._pieces(Cutter(batcher.run, batcher.limit), blocks):
            # For a piece with context, even none, the batcher hands over its steps and not their scores.
            whole = piece._replace(steps=len(piece.features), context_steps=0)
            batcher.add(whole, functools.partial(self._take, batcher.run, piece.steps, sink))

    @staticmethod
    def _pieces(cutter: Cutter, blocks: Iterable[tuple[int, np.ndarray]]) -> Iterator[Piece]:
        for _, features in blocks:
            yield from cutter.push(features)
        yield from cutter.finish()

    @staticmethod
    @torch.no_grad()
    def _take(run: Run, audible_steps: int, sink: Sink, steps: Outcome) -> None:
        assert isinstance(steps, torch.Tensor)
        if run.pad_with_silence and run.model.masks_padding:
            steps = steps[:audible_steps]
        sink.push(run.checked(run.model.clip_embedding(steps).cpu().numpy()))


def embed_files(run: Run, recordings: Recordings, windows: bool, progress: Progress | None) -> Embeddings:
    pipeline = Pipeline([_in_windows(run)], recordings.root, _Embedder)

    def work(group: Group) -> Embeddings:
        return _gather(run, windows, *pipeline.score(group, Collector))

    parts = list(pipeline.map_for_latency(work, plan_groups(recordings), progress))
    found = Embeddings(
        [filename for part in parts for filename in part.filenames],
        np.concatenate([part.vectors for part in parts]),
        np.concatenate([part.times for part in parts]),
        {name: cause for part in parts for name, cause in part.failed.items()},
        {name: remark for part in parts for name, remark in part.remarks.items()},
    )
    if not found.filenames:
        raise nothing_readable(recordings, found.failed)
    return found


def embed_waveforms(
    run: Run, audio: np.ndarray | torch.Tensor, sample_rate: int | None, windows: bool
) -> Embeddings:
    sinks = score_waveforms(_Embedder([_in_windows(run)]), audio, sample_rate, Collector)
    return _gather(run, windows, sinks, {})


def _in_windows(run: Run) -> Run:
    """Centred framing gives a clip one frame more than its length, and that clip is still one window."""
    return dataclasses.replace(run, window_frames=run.window_frames + 1, segment_hop_frames=run.window_frames)


def _gather(run: Run, windows: bool, sinks: list[Collector], failed: dict[str, str]) -> Embeddings:
    filenames, vectors, times = list[str](), list[np.ndarray](), list[tuple[float, float]]()
    seconds = run.window_frames / run.front_end.frame_rate
    for sink in sinks:
        filename, duration, own = sink.filename, sink.duration, sink.pieces
        starts = [seconds * index for index in range(len(own) - 1)] if windows else []
        times += [(start, start + seconds) for start in starts]
        times.append((max(duration - seconds, 0) if starts else 0, duration))
        vectors += own if windows else [np.mean(own, 0)]
        filenames += [filename] * (len(starts) + 1)
    return Embeddings(
        filenames,
        np.array(vectors, np.float32).reshape(-1, run.model.step_width),
        np.array(times, np.float64).reshape(-1, 2),
        failed,
        {one.filename: one.remark for one in sinks if one.remark},
    )
