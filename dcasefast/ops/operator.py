"""Registers a kernel as a torch operator, and gives eager code a way past the dispatcher's overhead."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode


def operator(
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    *,
    mutates: Sequence[str] = (),
    save: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
    has_second_derivative: bool = False,
) -> Callable[..., Any]:
    """Defines torch.ops.dcasefast.<the kernel's name>. The function returned takes positional arguments.

    `save` and `backward` are torch.library.register_autograd's `setup_context` and `backward`.
    """
    name = kernel.__name__.lstrip("_")
    definition = torch.library.custom_op(f"dcasefast::{name}", kernel, mutates_args=mutates)
    definition.register_fake(fake)
    registered = getattr(torch.ops.dcasefast, name).default
    differentiable = kernel
    if save and backward:

        def gradients(ctx: Any, *grad_outputs: Any) -> Any:
            if not has_second_derivative:
                refuse_second_derivative(name)
            return backward(ctx, *grad_outputs)

        definition.register_autograd(gradients, setup_context=save)
        takes_lists = list[Tensor] in kernel.__annotations__.values()
        differentiable = (_list_function if takes_lists else _function)(name, kernel, save, gradients)

    def call(*inputs: Any) -> Any:
        if torch.compiler.is_compiling() or is_in_torch_dispatch_mode() or type(inputs[0]) is not Tensor:
            return registered(*inputs)
        return differentiable(*inputs) if torch.is_grad_enabled() else kernel(*inputs)

    return call


def refuse_second_derivative(name: str) -> None:
    """Called first in a backward pass."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            f"dcasefast::{name} has no second derivative: use stock layers for create_graph=True"
        )


Function = Callable[..., Any]


def _function(name: str, kernel: Function, save: Function, backward: Function) -> Function:
    def forward(ctx: Any, *inputs: Any) -> Any:
        output = kernel(*inputs)
        save(ctx, inputs, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(name, (torch.autograd.Function,), methods)
    return function.apply


def _list_function(name: str, kernel: Function, save: Function, backward: Function) -> Function:
    """For lists of tensors in and out. An autograd.Function only sees tensors passed one by one."""
    is_list = [kind == list[Tensor] for kind in kernel.__annotations__.values()]

    def flat(values: Sequence[Any]) -> list[Any]:
        return [
            item
            for value, many in zip(values, is_list, strict=False)
            for item in (value if many else [value])
        ]

    apply = _function(
        name,
        lambda inputs, *_: tuple(kernel(*inputs)),
        lambda ctx, arguments, output: save(ctx, arguments[0], output),
        lambda ctx, *grad_outputs: (None, *flat(backward(ctx, grad_outputs))),
    )
    return lambda *inputs: apply(inputs, *flat(inputs))
