"""Runs a user's training step as a CUDA graph."""

import contextlib
import enum
import functools
import random
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from ..errors import InputError, warn
from .capture import WARM_UP_STEPS, Recorder

Step = TypeVar("Step", bound=Callable[..., Any])
_MOST_GRAPHS = 4  # each keeps a step's memory
_MOST_UNRECORDED_CALLS = 100
_CONSTANTS = frozenset({bool, int, float, str, type(None), np.float64, torch.dtype})
_OTHER_SETTINGS = (np.generic, enum.Enum, types.FunctionType, types.BuiltinFunctionType)
_TORCHS_TABLES = frozenset(name for name, value in vars(nn.Module()).items() if isinstance(value, dict | set))


def graphed(step: Step, *parts: nn.Module | Optimizer) -> Step:
    """Makes a training step run as one CUDA graph, as `train`'s does. On a CPU, the step is simply called.

    Each call takes one step. After three calls in a row that are alike, the step is recorded, and such
    calls then replay its work on the GPU without running its Python. Calls are alike if they agree in their
    tensors' shapes and dtypes, in their other arguments, and in the state of `parts`. The learning rate may
    change freely between calls.

    Args:
        step: A function of tensors, numbers and strings, or of tuples, lists and dicts of them. It must not
            wait for the GPU, as `.item()` does.
        *parts: Every module and optimiser that the step uses. An optimiser needs `fused=True` or
            `capturable=True`.

    Returns:
        A function that is called like `step`. On a GPU, it moves tensor arguments to the model's device,
        and returns detached tensors, which later calls leave alone.

    Example:
        >>> model = torch.nn.Linear(8, 1)
        >>> optimiser = torch.optim.AdamW(model.parameters(), fused=True)
        >>> def step(x, y):
        ...     optimiser.zero_grad()
        ...     loss = torch.nn.functional.mse_loss(model(x), y)
        ...     loss.backward()
        ...     optimiser.step()
        ...     return loss.detach()
        >>> step = graphed(step, model, optimiser)
        >>> loss = step(torch.randn(4, 8), torch.randn(4, 1))
    """
    if not callable(step) or not parts or not all(isinstance(part, nn.Module | Optimizer) for part in parts):
        raise InputError("graphed takes a function, then the modules and optimisers that it uses")
    return cast(Step, functools.update_wrapper(_GraphedStep(step, parts), step, updated=()))


class _Graph(NamedTuple):
    situation: list[Any]
    replay: Callable[[], None]
    inputs: list[Tensor]  # the arguments, then the gradients that the step starts from
    changed: list[int]  # the places of the arguments that the step changes in place
    rates: list[Tensor]
    result: Any
    gradients: list[Tensor | None]  # as the step leaves them
    kept: list[Tensor]  # so that no other tensor can get an address that the situation names


class _GraphedStep:
    def __init__(self, step: Callable[..., Any], parts: Sequence[nn.Module | Optimizer]) -> None:
        self._step = step
        self._models = nn.ModuleList(part for part in parts if isinstance(part, nn.Module))
        self._optimisers = [part for part in parts if isinstance(part, Optimizer)]
        self._recorder = functools.cache(Recorder)
        self._graphs: list[_Graph] = []  # the latest used first
        self._latest: list[Any] = []
        self._alike_calls = self._unrecorded_calls = 0
        self._draws_on_the_host = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        groups = [group for optimiser in self._optimisers for group in optimiser.param_groups]
        optimised = [parameter for group in groups for parameter in group["params"]]
        parameters = list(dict.fromkeys([*self._models.parameters(), *optimised]))
        device = next((parameter.device for parameter in parameters if parameter.is_cuda), None)
        if device is None:
            return self._step(*args, **kwargs)
        _check_parts(device, parameters, groups)
        leaves, layout = tree_flatten((args, kwargs))
        arguments = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        state = self._state(parameters, groups)
        situation = [layout, *map(_describe_argument, leaves), *self._settings(groups)]
        situation += [(tensor.data_ptr(), tensor.requires_grad, tensor.grad is None) for tensor in state]

        def call(tensors: Sequence[Tensor]) -> Any:
            given = iter(tensors)
            values = [next(given) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            positional, named = tree_unflatten(values, layout)
            return tree_map_only(Tensor, Tensor.detach, self._step(*positional, **named))

        self._alike_calls = self._alike_calls + 1 if situation == self._latest else 1
        self._latest = situation
        index = next((index for index, old in enumerate(self._graphs) if old.situation == situation), None)
        if index is not None:
            graph = self._graphs.pop(index)
        elif self._alike_calls <= WARM_UP_STEPS or self._draws_on_the_host:
            return self._warm_up(device, functools.partial(call, [each.to(device) for each in arguments]))
        else:
            del self._graphs[_MOST_GRAPHS - 1 :]
            recorded = _record(self._recorder(device), call, arguments, parameters, groups)
            graph = _Graph(situation, *recorded, [tensor.detach() for tensor in state])
        self._graphs.insert(0, graph)
        self._unrecorded_calls = 0
        return _replay(graph, arguments, parameters, groups)

    def _state(self, parameters: Sequence[Tensor], groups: Sequence[dict[str, Any]]) -> list[Tensor]:
        """The tensors whose addresses a graph holds."""
        values: list[Any] = list(parameters)
        for module in self._models.modules():
            values += module._buffers.values()
            values += _tensors_in(_attributes_of(module))
        for optimiser in self._optimisers:
            values += [value for state in optimiser.state.values() for value in state.values()]
        values += _tensors_in(map(_settings_of, groups))
        return [value for value in values if isinstance(value, Tensor) and value.is_leaf]

    def _settings(self, groups: Sequence[dict[str, Any]]) -> Iterator[Any]:
        """The Python values that a graph has built in."""
        yield torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        yield torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
        for module in self._models.modules():
            yield module, _snapshot(_attributes_of(module))
            yield [*module._forward_hooks, *module._forward_pre_hooks]
            yield [*module._backward_hooks, *module._backward_pre_hooks]
        for group in groups:
            yield _snapshot(_settings_of(group))

    def _warm_up(self, device: torch.device, run: Callable[[], Any]) -> Any:
        before = _host_random_state()
        with self._recorder(device).aside():
            result = run()
        self._unrecorded_calls += 1
        if not self._draws_on_the_host and _host_random_state() != before:
            self._draws_on_the_host = True
            _warn("it draws random numbers on the CPU, which a graph would repeat. Draw them on the GPU")
        elif self._unrecorded_calls == _MOST_UNRECORDED_CALLS and not self._draws_on_the_host:
            _warn(
                "its calls keep differing, in a shape, a number or a setting such as the optimiser's "
                "momentum. Pad the batches, and pass numbers that change as tensors"
            )
        return tree_map_only(Tensor, Tensor.clone, result)


def _record(
    recorder: Recorder,
    call: Callable[[Sequence[Tensor]], Any],
    arguments: list[Tensor],
    parameters: Sequence[Tensor],
    groups: Sequence[dict[str, Any]],
) -> tuple[Callable[[], None], list[Tensor], list[int], list[Tensor], Any, list[Tensor | None]]:
    """Takes no step, and leaves the arguments and the gradients as they were."""
    with torch.inference_mode(False):  # whose tensors do not count their changes
        inputs = [argument.to(recorder.device, copy=True) for argument in arguments]
    versions = [each._version for each in inputs]
    before = [parameter.grad for parameter in parameters]
    starting = [None if gradient is None else gradient.clone() for gradient in before]
    _set_gradients(parameters, starting)
    torch.clear_autocast_cache()  # a cast that is cached on one side of the recording is no use on the other
    try:
        with _rates_as_tensors(groups, recorder.device) as rates:
            ((replay, result),) = recorder.record(functools.partial(call, inputs))
        after = [parameter.grad for parameter in parameters]
    finally:
        torch.clear_autocast_cache()
        _set_gradients(parameters, before)
    for value in tree_leaves(result):
        _check_kind(value)
    changed = [index for index, each in enumerate(inputs) if each._version != versions[index]]
    return replay, [*inputs, *(each for each in starting if each is not None)], changed, rates, result, after


def _replay(
    graph: _Graph, arguments: list[Tensor], parameters: Sequence[Tensor], groups: Sequence[dict[str, Any]]
) -> Any:
    for target, argument in zip(graph.inputs, arguments, strict=False):
        target.copy_(argument)
    if gradients := [parameter.grad for parameter in parameters if parameter.grad is not None]:
        torch._foreach_copy_(graph.inputs[len(arguments) :], gradients)
    for rate, group in zip(graph.rates, groups, strict=True):
        rate.fill_(group["lr"])
    graph.replay()
    for index in graph.changed:
        if arguments[index].device == graph.inputs[index].device:  # otherwise the step always gets a copy
            arguments[index].copy_(graph.inputs[index])
    _set_gradients(parameters, graph.gradients)
    return tree_map_only(Tensor, Tensor.clone, graph.result)


def _set_gradients(parameters: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> None:
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient


@contextlib.contextmanager
def _rates_as_tensors(groups: Sequence[dict[str, Any]], device: torch.device) -> Iterator[list[Tensor]]:
    """A graph would build a number in. Outside the block, schedulers and checkpoints see the user's own."""
    saved = [{name: group[name] for name in group.keys() & {"lr", "capturable"}} for group in groups]
    rates = [torch.zeros((), dtype=torch.float32, device=device) for _ in groups]
    versions = [rate._version for rate in rates]
    for group, rate in zip(groups, rates, strict=True):
        group["lr"] = rate
        if "capturable" in group:
            group["capturable"] = True  # torch asks for it, though a fused optimiser always is
    try:
        yield rates
        for group, rate, version in zip(groups, rates, versions, strict=True):
            if group["lr"] is not rate or rate._version != version:
                raise InputError("a graphed step cannot set the learning rate: call the scheduler after it")
    finally:
        for group, values in zip(groups, saved, strict=True):
            group.update(values)


def _check_parts(
    device: torch.device, parameters: Sequence[Tensor], groups: Sequence[dict[str, Any]]
) -> None:
    if any(parameter.device != device for parameter in parameters):
        raise InputError(f"a graphed step needs all its parameters on one GPU, but only some are on {device}")
    if not all(group.get("fused") or group.get("capturable") for group in groups):
        raise InputError("a graphed step needs an optimiser that was made with fused=True or capturable=True")


def _describe_argument(value: Any) -> Any:
    if isinstance(value, Tensor):
        if value.requires_grad:
            raise InputError("a graphed step gives its arguments no gradient: detach them first")
        return value.shape, value.stride(), value.dtype
    _check_kind(value)
    return type(value), value


def _check_kind(value: Any) -> None:
    """Another object could hide tensors, which would not be copied in or out."""
    if not isinstance(value, Tensor) and type(value) not in _CONSTANTS:
        raise InputError(
            "a graphed step takes and returns tensors, numbers and strings, or tuples, lists and dicts of "
            f"them; got {type(value).__name__}"
        )


def _settings_of(group: dict[str, Any]) -> list[Any]:
    return [value for name, value in group.items() if name not in ("lr", "params", "param_names")]


def _attributes_of(module: nn.Module) -> list[Any]:
    return [value for name, value in vars(module).items() if name not in _TORCHS_TABLES]


def _tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if type(value) in _CONSTANTS:  # most are, and asking for a tensor is slow
            continue
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from _tensors_in(value)
        elif isinstance(value, dict):
            yield from _tensors_in(value.values())


def _snapshot(value: Any) -> Any:
    """What a graph may have built in of an attribute or an optimiser's setting, in a form that compares."""
    if type(value) in _CONSTANTS or isinstance(value, _OTHER_SETTINGS):
        return value
    if isinstance(value, Tensor):
        # Operators take a scalar on the CPU as a number.
        return value.item() if value.is_cpu and value.dim() == 0 else None
    if isinstance(value, tuple | list):
        return [_snapshot(item) for item in value]
    if isinstance(value, dict):
        return [(name, _snapshot(item)) for name, item in value.items()]
    return None


def _host_random_state() -> tuple[Any, ...]:
    numpy_state: Any = np.random.get_state()
    torch_state = torch.get_rng_state().numpy().tobytes()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2:], torch_state


def _warn(cause: str) -> None:
    warn(f"the step runs without a CUDA graph, as {cause}")
