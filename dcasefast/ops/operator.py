"""Registers a kernel as a torch operator, and gives eager code a way past the dispatcher's overhead."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode


def operator(
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    *,
    mutates: Sequence[str] = (),
    save: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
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
            if torch.is_grad_enabled():
                raise RuntimeError(
                    f"dcasefast::{name} has no second derivative: use stock layers for create_graph=True"
                )
            return backward(ctx, *grad_outputs)

        def forward(ctx: Any, *inputs: Any) -> Any:
            output = kernel(*inputs)
            save(ctx, inputs, output)
            return output

        definition.register_autograd(gradients, setup_context=save)
        methods = {"forward": staticmethod(forward), "backward": staticmethod(gradients)}
        function: Any = type(name, (torch.autograd.Function,), methods)
        # An autograd.Function does not look inside lists.
        differentiable = (
            registered if list[torch.Tensor] in kernel.__annotations__.values() else function.apply
        )

    def call(*inputs: Any) -> Any:
        if (
            torch.compiler.is_compiling()
            or is_in_torch_dispatch_mode()
            or type(inputs[0]) is not torch.Tensor
        ):
            return registered(*inputs)
        return differentiable(*inputs) if torch.is_grad_enabled() else kernel(*inputs)

    return call
