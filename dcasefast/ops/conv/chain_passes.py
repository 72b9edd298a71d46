"""What each step of a training chain launches, on our kernels or on torch's."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backend import launcher
from ..batch_norm import channels_last
from . import conv_tensor_core as tensor_core
from .chain_plan import Step
from .kernel_choice import not_ours
from .route import Kernel

_convolution_backward = torch.ops.aten.convolution_backward.default


class Pass:
    """One pass over a chain, forward or backward. Its launches share a stream and their scratch memory.

    The bindings check no strides. So what a caller or a saved-tensor hook has given is made dense here.
    """

    def __init__(self, moments: Tensor, workspace_bytes: int) -> None:
        self._kernels, self._queue = launcher(moments)
        self._moments, self._not_ours = moments.contiguous(), not_ours(moments)
        self._workspace = moments.new_empty(workspace_bytes, dtype=torch.uint8)
        self.wanted_bytes = [workspace_bytes]

    def forward(
        self,
        step: Step,
        x: Tensor,
        parameters: Sequence[Tensor],
        running: Sequence[Tensor],
        added: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The filters as used, y and out. `x` is channels last."""
        filters, weight, bias = parameters
        source = dense = None
        if step.kernel is not Kernel.TENSOR_CORES:
            filters, y = _torch_convolve(step, x, filters)
        elif step.choices.forward in self._not_ours and tensor_core.prefers_cudnn(x, filters):
            _, y = _torch_convolve(step, x, filters)
        else:
            source, dense, y = tensor_core.aligned(x), filters.contiguous(), x.new_empty_strided(*step.y)
        out = y.new_empty_strided(*step.out)
        added = None if added is None else channels_last(added)
        tensors = source, dense, y, self._moments, weight, bias, *running, added, out
        self.wanted_bytes.append(
            self._kernels.unit_forward(self._queue, self._workspace, step.sizes, *tensors)
        )
        return filters, y, out

    def norm_gradients(
        self, step: Step, y: Tensor, weight: Tensor, bias: Tensor, out: Tensor | None, grad_out: Tensor
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
        """Those of y, the residual, the weight and the bias. `out` is given only if there was a residual."""
        y, weight, grad_residual = channels_last(y), weight.contiguous(), None
        if out is not None:
            out, grad_residual = channels_last(out), torch.empty_like(y)
        results = torch.empty_like(y), grad_residual, torch.empty_like(weight), torch.empty_like(weight)
        tensors = y, self._moments, weight, bias.contiguous(), out, channels_last(grad_out), *results
        self.wanted_bytes.append(
            self._kernels.unit_backward(self._queue, self._workspace, step.sizes, *tensors)
        )
        return results

    def filter_gradient(self, step: Step, x: Tensor, grad_y: Tensor) -> Tensor:
        """For a step on the tensor cores."""
        if step.choices.filter_gradient in self._not_ours:
            return tensor_core.filter_gradient(x, grad_y)
        gradient = self._moments.new_empty_strided(*step.filters)
        launch, x = self._kernels.unit_filter_gradient, tensor_core.aligned(x)
        self.wanted_bytes.append(launch(self._queue, self._workspace, step.sizes, x, grad_y, gradient))
        return gradient

    def input_gradient(self, step: Step, filters: Tensor, grad_y: Tensor, onto: Tensor | None) -> Tensor:
        """For a step on the tensor cores. It is added to `onto`, if that is given."""
        if step.choices.input_gradient in self._not_ours:
            gradient = tensor_core.convolve(grad_y, filters, True)
        else:
            gradient = grad_y.new_empty_strided(*step.x)
            launch, filters = self._kernels.unit_input_gradient, filters.contiguous()
            self.wanted_bytes.append(
                launch(self._queue, self._workspace, step.sizes, filters, grad_y, gradient)
            )
        return gradient if onto is None else onto.add_(gradient)


def _rows(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """A channels-last map's pixels, or 1x1 filters, as a matrix."""
    return tensor.as_strided((shape[0] * shape[2] * shape[3], shape[1]), (shape[1], 1))


def _torch_convolve(step: Step, x: Tensor, filters: Tensor) -> tuple[Tensor, Tensor]:
    """The filters as used, and y."""
    filters = filters.to(x.dtype, memory_format=torch.channels_last)
    if step.kernel is not Kernel.PRODUCT:
        return filters, channels_last(F.conv2d(x, filters, None, *step.geometry))
    outputs, inputs, _, _ = step.filters[0]
    transposed = channels_last(filters).as_strided((inputs, outputs), (1, inputs))
    return filters, torch.mm(_rows(x, step.x[0]), transposed).as_strided(*step.y)


def torch_gradients(
    step: Step, x: Tensor, filters: Tensor, grad_y: Tensor, wants_x: bool, onto: Tensor | None
) -> tuple[Tensor | None, Tensor]:
    """Those of x and the filters. The first is added to `onto`, if that is given."""
    *spacing, groups = step.geometry
    is_product = step.kernel is Kernel.PRODUCT
    grad_x, grad_filters, _ = _convolution_backward(
        grad_y, x, filters, None, *spacing, False, (0, 0), groups, (wants_x and not is_product, True, False)
    )
    grad_filters = grad_filters.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    if not wants_x:
        return None, grad_filters
    if not is_product:
        return grad_x if onto is None else onto.add_(grad_x), grad_filters
    grad_x = grad_y.new_empty_strided(*step.x) if onto is None else onto
    factors = _rows(grad_y, step.y[0]), _rows(channels_last(filters), step.filters[0])
    _rows(grad_x, step.x[0]).addmm_(*factors, beta=int(onto is not None))
    return grad_x, grad_filters
