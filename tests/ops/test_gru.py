import pytest
import torch
from torch import nn

from dcasefast.ops.gru import gru, gru_plain
from tests.support.conv_reference import assert_matches_stock, relative_error


@pytest.fixture
def device(backend):
    if not hasattr(backend.kernels, "gru_forward"):
        pytest.skip("no GRU kernel")
    return backend.device


def make(width=128, **options):
    layer = nn.GRU(11, width, **{"batch_first": True, "bidirectional": True} | options)
    for parameter in layer.parameters():
        parameter.data *= 3  # gates that saturate, and states that last
    return layer


def check(device, layer, *shape, function=gru):
    x = torch.randn(*shape, 11, requires_grad=True)
    assert_matches_stock(device, lambda own, x: function(x, own), lambda own, x: own(x)[0], layer, x)


@pytest.mark.parametrize(
    ("width", "shape", "options"),
    [
        (128, (2, 7), {}),
        (64, (1, 1), {}),
        (32, (7, 6), {"num_layers": 2}),
        (32, (2, 4), {"bidirectional": False}),
    ],
)
def test_matches_float64(backend, device, width, shape, options):
    with backend.launches("gru_forward", "gru_backward"):
        check(device, make(width, **options), *shape)


@pytest.mark.gpu(mock=False)
@pytest.mark.parametrize("shape", [(32, 240), (1, 3000), (70000, 2)])
def test_matches_float64_at_full_size(backend, shape):
    with backend.launches("gru_forward", "gru_backward"):
        check(backend.device, make(32 if shape[0] > 65535 else 128), *shape)


def test_inference_gives_the_same_states_and_nan_stays_in_its_clip(device):
    layer, x = make(32).to(device), torch.randn(3, 5, 11, device=device)
    x[0] *= 1e6
    x[1, 2, 0] = torch.nan
    with torch.no_grad():
        states = gru(x, layer)
    assert states.isfinite().flatten(1).all(1).tolist() == [True, False, True]
    torch.testing.assert_close(states, gru(x, layer), rtol=0, atol=0, equal_nan=True)


def test_autocast_keeps_the_states_in_float32(device):
    layer, x = make(32).to(device), torch.randn(2, 9, 11, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        states = gru(x.bfloat16(), layer)
        states.sum().backward()
    assert states.dtype == layer.weight_hh_l0.grad.dtype == torch.float32
    assert relative_error(states, gru_plain(x.cpu().double(), layer.cpu().double())) < 1e-2


@pytest.mark.parametrize("options", [{"width": 7}, {"batch_first": False}, {"bias": False}], ids=str)
def test_other_layers_match_too(device, options):
    check(device, make(**{"width": 32} | options), 2, 3)


def test_compiles_without_a_graph_break(backend, device):
    with backend.launches("gru_forward", "gru_backward"), torch._dynamo.config.patch(allow_rnn=True):
        check(device, make(32), 2, 3, function=torch.compile(gru, fullgraph=True, backend="aot_eager"))


@pytest.mark.gpu
def test_the_stock_layer_runs_in_float32_under_bf16_autocast(gpu_without_kernels):
    layer = torch.nn.GRU(5, 32, batch_first=True).cuda()
    x = torch.randn(2, 7, 5, device="cuda").bfloat16()
    with torch.autocast("cuda", torch.bfloat16):
        found = gru(x, layer)
    # Too small for float16, and bf16 training scales no loss.
    (gradient,) = torch.autograd.grad(1e-9 * found.sum(), layer.weight_hh_l0)
    assert found.dtype == torch.float32 and gradient.cpu().all()
    torch.testing.assert_close(found.cpu(), layer(x.float())[0].cpu())
