"""Registers a kernel as a torch operator, and gives eager code a way past the dispatcher's overhead."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from .backend import is_transformed


def operator(
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    *,
    mutates: Sequence[str] = (),
    save: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
    plain_backward: Callable[..., Any] | None = None,
    has_second_derivative: bool = False,
) -> Callable[..., Any]:
    """Defines torch.ops.dcasefast.<the kernel's name>. The function returned takes positional arguments.

    `save` and `backward` are torch.library.register_autograd's `setup_context` and `backward`.
    `plain_backward` does the same in torch's operators, for when `needs_plain_backward`.
    """
    name = kernel.__name__.lstrip("_")
    definition = torch.library.custom_op(f"dcasefast::{name}", kernel, mutates_args=mutates)
    definition.register_fake(fake)
    registered = getattr(torch.ops.dcasefast, name).default
    differentiable = kernel
    if save and backward:

        def gradients(ctx: Any, *grad_outputs: Any) -> Any:
            if plain_backward is not None:
                if needs_plain_backward(grad_outputs[0]):
                    return plain_backward(ctx, *grad_outputs)
            elif not has_second_derivative:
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


def needs_plain_backward(gradient: Any) -> bool:
    """Whether this backward pass is itself differentiated or vectorised, which a kernel cannot be."""
    if torch.compiler.is_compiling():
        return False
    if isinstance(gradient, tuple | list):
        gradient = gradient[0]
    if torch.is_grad_enabled() or is_transformed():
        return True
    return gradient is not None and torch._C._functorch.is_legacy_batchedtensor(gradient)


def plain_gradients(
    reference: Callable[..., Tensor], inputs: Sequence[Tensor], grad_out: Tensor
) -> list[Tensor | None]:
    """The gradients of reference(*inputs), which is computed again. None for an input that has none."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(inputs[0].device.type, enabled=False):
        # Views, so that each gets only its own share where inputs repeat or depend on one another.
        views = [value.view_as(value) for value in inputs]
        if not (wanted := [view for view in views if view.requires_grad]):
            return [None] * len(inputs)
        out = reference(*views)
        found = iter(torch.autograd.grad(out, wanted, grad_out, create_graph=create_graph, allow_unused=True))
    return [next(found) if view.requires_grad else None for view in views]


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
