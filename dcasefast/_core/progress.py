"""The callbacks through which a long job tells how far it is."""

from collections.abc import Callable

Progress = Callable[[float, int], None]  # done, total
StageProgress = Callable[[str, float, int, dict[str, float]], None]  # stage, done, total, figures


def staged(progress: StageProgress | None, prefix: str) -> StageProgress | None:
    """For a part of a larger job: puts `prefix` before the name of each of its stages."""
    if progress is None:
        return None
    return lambda stage, done, total, figures: progress(prefix + stage, done, total, figures)


def one_stage(progress: StageProgress | None, stage: str) -> Progress | None:
    """For a job without stages of its own, as the `stage` of a larger one."""
    if progress is None:
        return None
    return lambda done, total: progress(stage, done, total, {})
