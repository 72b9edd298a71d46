"""One update of the weights: batch, forward, backward and optimiser. On a GPU it is one graph launch."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor, nn

from .. import distributed
from ..inference.device import autocast, convolution_search
from ..models import Model
from ..models.measured import to_channels_last
from .batches.source import BatchSource
from .capture import WARM_UP_STEPS, Recorder
from .losses import Examples, Loss
from .optimisers import make_optimisers
from .rank_averaging import Averaging
from .settings import StepSettings
from .teacher import Teacher
from .waiting import WaitClock


class TrainingStep:
    """Moves `model` to the batches' device and trains it. No call waits for the device."""

    def __init__(
        self,
        model: Model,
        batches: BatchSource,
        loss: Loss,
        settings: StepSettings,
        teacher: Teacher | None = None,
    ) -> None:
        self._batches, self._loss, self._settings, self.teacher = batches, loss, settings, teacher
        self._device = batches.device
        on_gpu = self._device.type == "cuda"
        self.model = model.to(self._device)
        if not settings.fused:
            to_channels_last(model)
        self._rate = torch.zeros((), device=self._device)
        self._heads = dict(teacher.heads.named_parameters("heads")) if teacher else {}
        self._parameters = dict(model.named_parameters()) | self._heads
        self._optimisers = make_optimisers(model, self._rate, settings, list(self._heads.values()))
        self._scaler = torch.amp.GradScaler("cuda", enabled=on_gpu and settings.precision == "fp16")
        self._wants_graph = on_gpu and settings.cuda_graph
        self._replays: list[Callable[[], None]] = []
        modules = [*model.modules(), *(teacher.model.modules() if teacher else ())]
        norms = [module for module in modules if isinstance(module, nn.modules.batchnorm._BatchNorm)]
        self._frozen = norms if settings.freeze_batch_norm else []
        self._averaging = None
        if distributed.is_joined():
            moving = [] if self._frozen else [(norm.running_mean, norm.running_var) for norm in norms]
            statistics = [tensor for pair in moving for tensor in pair if tensor is not None]
            statistics += teacher.statistics if teacher else []
            self._averaging = Averaging(list(self._parameters.values()), statistics)

    def __call__(self, step: int, learning_rate: float, clock: WaitClock | None = None) -> Tensor:
        """Trains on the batch of `step`, and returns its loss. The next call may overwrite that tensor."""
        with clock.waiting() if clock else contextlib.nullcontext():
            self._batches.prepare(step)
        self._rate.fill_(learning_rate)
        if self.teacher:
            self.teacher.prepare(step)
        if self._wants_graph and not self._replays:
            with self._seeded(step):
                self._replays = self._capture()
        with self._seeded(step):
            first, *others = self._replays or self._stages()
            first()
            if self._averaging:
                self._averaging.exchange()
                others[0]()
        return self._latest_loss

    @contextlib.contextmanager
    def _seeded(self, step: int) -> Iterator[None]:
        """Dropout depends only on the seed, the step and the rank, so a checkpoint needs no random state.

        A graph reads the generator's seed each time that it is replayed.
        """
        on_gpu = self._device.type == "cuda"
        generator = (
            torch.cuda.default_generators[self._rate.device.index] if on_gpu else torch.default_generator
        )
        seeds = np.random.SeedSequence([self._settings.seed, step, distributed.rank()])
        before = generator.get_state()
        generator.manual_seed(int(seeds.generate_state(1, np.uint64)[0]))
        try:
            yield
        finally:
            generator.set_state(before)

    def _stages(self) -> list[Callable[[], None]]:
        """The whole update; or for ranks, what comes before their exchange and what comes after it."""
        return [self._differentiate, self._descend] if self._averaging else [self._update]

    def _update(self) -> None:
        self._differentiate()
        self._descend()

    def _clear_gradients(self) -> None:
        for parameter in self._parameters.values():
            parameter.grad = None

    def _differentiate(self) -> None:
        self._clear_gradients()
        for norm in self._frozen:
            norm.training = False
        batch = Examples(*self._batches.make(), self._batches.lengths)
        with convolution_search(not self._settings.deterministic):
            with autocast(self._device, self._settings.precision):
                taught = self.teacher.for_student(batch) if self.teacher else batch
            losses = [self._learn(learner, batch, taught) for learner in self.model.learners()]
        loss = torch.stack(losses).mean()
        self._latest_loss = self._averaging.pack(loss) if self._averaging else loss

    def _learn(self, learner: Model, batch: Examples, taught: Examples) -> Tensor:
        """Gives one network its gradients, and returns its loss."""
        with autocast(self._device, self._settings.precision):
            if not self.teacher:
                outputs, of_teacher = learner(batch.inputs, batch.lengths), None
            elif learner in self.teacher.pupils:
                outputs, of_teacher = self.teacher.teach(learner, taught)
            else:
                labelled = len(batch.clip_targets)
                lengths = None if batch.lengths is None else batch.lengths[:labelled]
                outputs, of_teacher = learner(batch.inputs[:labelled], lengths), None
        loss = self._loss(outputs, batch)
        if of_teacher is not None:
            loss = loss + of_teacher
        self._scaler.scale(loss).backward()
        return loss.detach()

    def _descend(self) -> None:
        if self._averaging:
            self._averaging.unpack()
        for optimiser in self._optimisers.values():
            self._scaler.step(optimiser)
        self._scaler.update()
        if self.teacher:
            self.teacher.follow()

    def _capture(self) -> list[Callable[[], None]]:
        """Records each stage as a graph, and undoes the steps that warm them up."""
        before = {name: tensor.clone() for name, tensor in self.state().items()}
        recorder = Recorder(self._device)
        with recorder.aside():
            for _ in range(WARM_UP_STEPS):
                self._update()
        self._clear_gradients()
        replays = [replay for replay, _ in recorder.record(*self._stages())]
        self.load_state(before)
        distributed.barrier()
        return replays

    def _live_state(self) -> dict[str, Tensor]:
        state = {f"model.{name}": tensor for name, tensor in self.model.state_dict().items()}
        if self.teacher:
            state |= {f"teacher.{name}": tensor for name, tensor in self.teacher.model.state_dict().items()}
        state |= {name: parameter.detach() for name, parameter in self._heads.items()}
        for kind, optimiser in self._optimisers.items():
            for name, parameter in self._parameters.items():
                own = optimiser.state.get(parameter, {})
                state |= {f"{kind}.{name}.{key}": value for key, value in own.items()}
        return state

    def state(self) -> dict[str, Tensor]:
        """All that later steps depend on. The tensors are the live ones, not copies."""
        state = self._live_state()
        if scaling := self._scaler.state_dict():
            state["loss_scale.value"] = torch.tensor(scaling["scale"], dtype=torch.float64)
            state["loss_scale.good_steps"] = torch.tensor(scaling["_growth_tracker"])
        return state

    def load_state(self, state: dict[str, Tensor]) -> None:
        """Copies `state` into the tensors that exist, since a graph holds their addresses."""
        for name, tensor in self._live_state().items():
            tensor.copy_(state[name])
        if (scaling := self._scaler.state_dict()) and "loss_scale.value" in state:
            scaling["scale"] = state["loss_scale.value"].item()
            scaling["_growth_tracker"] = state["loss_scale.good_steps"].item()
            self._scaler.load_state_dict(scaling)
