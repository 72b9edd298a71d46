"""One update of the weights: batch, forward, backward and optimiser. On a GPU it is one graph launch."""

from typing import Any

import torch
from torch import Tensor, nn

from ..inference.device import autocast, convolution_search
from .batches import Batches
from .losses import Loss
from .recipe import Recipe

# cuDNN, cuBLAS and our own kernels choose algorithms and allocate workspaces the first times they run.
_WARM_UP_STEPS = 3


class TrainingStep:
    """Moves `model` to the batches' device and trains it with AdamW. No call waits for the device."""

    def __init__(self, model: nn.Module, batches: Batches, loss: Loss, recipe: Recipe) -> None:
        self._batches, self._loss, self._recipe = batches, loss, recipe
        self._device = batches.device
        on_gpu = self._device.type == "cuda"
        self.model = model.to(self._device)
        if not recipe.fused:
            model.to(memory_format=torch.channels_last)
        self._rate = torch.zeros((), device=self._device)
        self._optimiser = _adam(model, self._rate, recipe, capturable=on_gpu)
        self._scaler = torch.amp.GradScaler("cuda", enabled=on_gpu and recipe.precision == "fp16")
        self._wants_graph = on_gpu and recipe.cuda_graph
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, step: int, learning_rate: float) -> Tensor:
        """Trains on the batch of `step`, and returns its loss. The next call may overwrite that tensor."""
        self._batches.prepare(step)
        self._rate.fill_(learning_rate)
        if not self._wants_graph:
            self._latest_loss = self._update()
        else:
            self._graph = self._graph or self._capture()
            self._graph.replay()
        return self._latest_loss

    def _update(self) -> Tensor:
        self._optimiser.zero_grad()
        batch = self._batches.make()
        with convolution_search(not self._recipe.deterministic):
            with autocast(self._device, self._recipe.precision):
                outputs = self.model(batch.inputs)
            loss = self._loss(outputs, batch)
            self._scaler.scale(loss).backward()
        self._scaler.step(self._optimiser)
        self._scaler.update()
        return loss.detach()

    def _capture(self) -> torch.cuda.CUDAGraph:
        """Records `_update`, and undoes the steps that warm it up."""
        before = {name: tensor.clone() for name, tensor in self.state().items()}
        with torch.cuda.device(self._device):
            graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                for _ in range(_WARM_UP_STEPS):
                    self._update()
            self._optimiser.zero_grad()
            with torch.cuda.graph(graph, stream=side):
                self._latest_loss = self._update()
            torch.cuda.current_stream().wait_stream(side)
        self.load_state(before)
        return graph

    def _live_state(self) -> dict[str, Tensor]:
        state = {f"model.{name}": tensor for name, tensor in self.model.state_dict().items()}
        for name, parameter in self.model.named_parameters():
            state |= {f"adam.{name}.{key}": value for key, value in self._optimiser.state[parameter].items()}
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


def _adam(model: nn.Module, rate: Tensor, recipe: Recipe, capturable: bool) -> torch.optim.AdamW:
    parameters = list(model.parameters())
    groups: list[dict[str, Any]] = [
        {"params": [parameter for parameter in parameters if parameter.ndim > 1]},
        {"params": [parameter for parameter in parameters if parameter.ndim <= 1], "weight_decay": 0.0},
    ]
    optimiser = torch.optim.AdamW(
        groups,
        rate,
        weight_decay=recipe.weight_decay,
        amsgrad=recipe.amsgrad,
        fused=True,
        capturable=capturable,
    )
    moments = ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * recipe.amsgrad]
    # torch would make these in the first step, which is too late to save them or to load into them.
    for parameter in parameters:
        state = {name: torch.zeros_like(parameter) for name in moments}
        optimiser.state[parameter] = {"step": torch.zeros_like(rate), **state}
    return optimiser
