"""Run this to write the tables of reference/settings.md from the declarations of the settings."""

from collections.abc import Iterable
from pathlib import Path

from dcasefast._core.settings import Setting, settings_of
from dcasefast.features import FRONT_END_SETTINGS
from dcasefast.tasks.task_recipe import TASKS
from dcasefast.tasks.wang.chain import Chain
from dcasefast.training import settings as training

PAGE = Path(__file__).parent / "reference" / "settings.md"
GROUPS = {
    "Model": training.ModelSettings,
    "Batches and augmentation": training.BatchSettings,
    "Optimiser and device": training.StepSettings,
    "From scores to events": training.DecodingSettings,
    "Several kinds of label, and unlabelled audio": training.PoolSettings,
    "Defaults": training.TrainingSettings,
}


def literal(value: object) -> str:
    if isinstance(value, str):
        return f"`{value}`"
    return f"{value:g}" if isinstance(value, float) else str(value).lower()


def row(setting: Setting) -> str:
    default = setting.default_text or literal(setting.default)
    values = ", ".join(map(literal, setting.choices)) or setting.limits
    flag = f"`--{setting.name.replace('_', '-')}`" if setting.flag else ""
    return f"| `{setting.name}` | {default} | {values} | {flag} | {setting.help} |"


def table(settings: Iterable[Setting]) -> str:
    return "\n".join(
        ["| Setting | Default | Values | Flag | Meaning |", "|---|---|---|---|---|", *map(row, settings)]
    )


def training_tables() -> str:
    sections, listed = [], set()
    for title, group in GROUPS.items():
        own = [setting for name, setting in settings_of(group).items() if name not in listed]
        listed.update(settings_of(group))
        sections.append(f"### {title}\n\n{table(own)}")
    return "\n\n".join(sections)


def task_tables() -> str:
    owners = {name: Chain if name == "dcase2018-task4" else task for name, task in TASKS.items()}
    sections = [
        f"### {name}\n\n{table(settings_of(owner).values())}"
        for name, owner in owners.items()
        if settings_of(owner)
    ]
    return "\n\n".join(sections)


def filled(page: str) -> str:
    tables = {
        "training": training_tables(),
        "front end": table(FRONT_END_SETTINGS.values()),
        "tasks": task_tables(),
    }
    for name, text in tables.items():
        before, _, rest = page.partition(f"<!-- {name} -->")
        _, end, after = rest.partition(f"<!-- /{name} -->")
        page = f"{before}<!-- {name} -->\n\n{text}\n\n{end}{after}"
    return page


if __name__ == "__main__":
    PAGE.write_text(filled(PAGE.read_text("utf-8")), "utf-8")
