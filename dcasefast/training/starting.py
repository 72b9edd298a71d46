"""Training that starts from the weights of another run."""

import dataclasses
from pathlib import Path
from typing import Any

import torch

from .._core.files import whole_digest
from ..errors import InputError
from ..models import Model, create_model
from ..models.run import WEIGHTS_FILE, Run, load_run
from .recipe import WHOLE_FRONT_ENDS, Recipe

_LEARNING_RATE = 3e-4


@dataclasses.dataclass(frozen=True)
class Start:
    folder: Path
    run: Run

    @classmethod
    def of(cls, recipe: Recipe) -> "Start | None":
        if recipe.init is None:
            return None
        if Path(recipe.init).is_file():
            raise InputError(f"{recipe.init} is not a run folder; import-panns makes one from a checkpoint")
        return cls(Path(recipe.init), load_run(recipe.init))

    def fingerprint(self) -> str:
        return whole_digest(self.folder / WEIGHTS_FILE)

    def settings_for(self, recipe: Recipe) -> dict[str, Any]:
        """This run's model and features, which `recipe` must not contradict: the weights need them."""
        run = self.run
        fixed = {"model": run.model_name, "audio_channels": run.audio_channels, "intensity": run.intensity}
        asked = dict(recipe.asked)
        if asked.keys() & WHOLE_FRONT_ENDS:
            asked |= dataclasses.asdict(recipe.front_end)
        for name, value in (fixed | dataclasses.asdict(run.front_end)).items():
            if asked.get(name, value) != value:
                raise InputError(
                    f"{self.folder} has {name} {value!s:.60}, not {asked[name]!s:.60}: "
                    "leave the model and the front end to the run that training starts from"
                )
        if "preset" not in asked:
            fixed["front_end"] = run.front_end
        return {
            **fixed,
            "channel": run.channel,
            "mel_pool": run.model.mel_pool,
            "learning_rate": _LEARNING_RATE,
        }

    @torch.no_grad()
    def copy_to(self, model: Model, classes: list[str]) -> None:
        """Copies what `model` shares with this run's: all but the head, and there the classes of one name."""
        old, new = self.run.model.state_dict(), model.state_dict()
        places = {name.casefold(): place for place, name in enumerate(self.run.classes)}
        exact = {name: place for place, name in enumerate(self.run.classes)}
        theirs = {
            ours: place
            for ours, name in enumerate(classes)
            if (place := exact.get(name, places.get(name.casefold()))) is not None
        }
        by_class = self._by_class()
        unfolds_alike = model.frames_per_step == self.run.model.frames_per_step
        for key in old.keys() & new.keys():
            if key in by_class:
                rows = new[key].unflatten(0, (-1, len(classes)))
                source = old[key].unflatten(0, (-1, len(self.run.classes)))
                if len(rows) == len(source):
                    rows[:, list(theirs)] = source[:, list(theirs.values())]
            elif unfolds_alike or "unfolding" not in key.split("."):
                new[key].copy_(old[key])

    def _by_class(self) -> set[str]:
        """The tensors that have a row for each class: those that grow with one class more."""
        run = self.run
        with torch.device("meta"):
            larger = create_model(
                run.model_name,
                len(run.classes) + 1,
                in_channels=len(run.mean),
                n_mels=run.front_end.n_mels,
                head=run.model.head,
            )
        own = run.model.state_dict()
        return {key for key, tensor in larger.state_dict().items() if tensor.shape != own[key].shape}
