import pytest
import torch
import torch.nn.functional as F

from dcasefast.ops.backend import runs_cuda_source
from dcasefast.ops.conv.pointwise import pointwise


def results(function, x, filters, grad, learns):
    leaves = [value.detach().requires_grad_(on) for value, on in zip((x, filters), learns, strict=True)]
    y = function(*leaves)
    y.backward(grad)
    return [y, *(leaf.grad for leaf in leaves if leaf.requires_grad)]


@pytest.mark.parametrize("learns", [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize(
    ("shape", "outputs"),
    [((1, 64, 1, 1), 64), ((1, 2048, 7, 3), 128), ((3, 64, 5, 7), 192), ((2, 128, 2, 2), 64)],
)
def test_values_and_gradients_match_float64(backend, shape, outputs, learns):
    if runs_cuda_source(backend.device):
        pytest.skip("a CPU kernel")
    torch.manual_seed(0)
    batch, channels, height, width = shape
    x, filters = (
        torch.randn(batch, channels, height, 2 * width)[..., ::2],
        torch.randn(outputs, channels, 1, 1),
    )
    grad = torch.randn(batch, outputs, height, width)
    with backend.launches("pointwise_forward", "pointwise_backward"):
        found = results(pointwise, x, filters, grad, learns)
    expected = results(F.conv2d, x.double(), filters.double(), grad.double(), learns)
    for ours, truth in zip(found, expected, strict=True):
        assert ours.shape == truth.shape and (ours - truth).norm() < 1e-6 * truth.norm()


def test_the_operator_passes_opcheck():
    inputs = torch.randn(2, 64, 3, 2, requires_grad=True), torch.randn(128, 64, 1, 1, requires_grad=True)
    torch.library.opcheck(torch.ops.dcasefast.pointwise.default, inputs)
