"""The DCASE tasks, and how each is scored. A new task's name and scorer go in TASKS."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from .events import DESED_CLASSES
from .scenes import SCENE_CLASSES, UNKNOWN

Kind = Literal["scenes", "tags", "urban tags", "events", "directions"]


class TaskScoring(NamedTuple):
    kind: Kind
    classes: Sequence[str] = ()  # that a system may name even if the reference has none of them
    by_device: bool = False
    open_set: bool = False


TASKS = {
    "dcase2019-task1a": TaskScoring("scenes", SCENE_CLASSES),
    "dcase2019-task1b": TaskScoring("scenes", SCENE_CLASSES, by_device=True),
    "dcase2019-task1c": TaskScoring("scenes", (*SCENE_CLASSES, UNKNOWN), open_set=True),
    "dcase2019-task2": TaskScoring("tags"),
    "dcase2019-task3": TaskScoring("directions"),
    "dcase2019-task4": TaskScoring("events", DESED_CLASSES),
    "dcase2019-task5": TaskScoring("urban tags"),
    "dcase2018-task4": TaskScoring("events", DESED_CLASSES),
}
