import pytest
import torch
import torch.nn.functional as F

from dcasefast.nn import conv_unit
from dcasefast.ops.conv import conv_tensor_core as ops
from dcasefast.ops.conv import kernel_choice
from tests.support.conv_reference import POOLS, TOLERANCE, assert_matches_stock, relative_error, unit

# (batch, in, out, height, width): both tile heights, ragged edges, and blocks that take several tiles.
SHAPES = [(1, 64, 64, 31, 7), (1, 128, 128, 3, 25), (7, 64, 64, 2, 2)]
CARD_SHAPES = [(32, 64, 64, 160, 64), (9, 128, 256, 161, 17), (32, 512, 512, 80, 8), (3, 1024, 2048, 20, 2)]
ROUNDING = {torch.float16: 3e-4, torch.bfloat16: 2.5e-3}

pytestmark = pytest.mark.backends("cuda")


@pytest.fixture
def device(backend):
    if not ops.has_tensor_cores(backend.device):
        pytest.skip("needs a Hopper GPU")
    return backend.device


def check_passes(device, shape, dtype):
    batch, in_channels, channels, height, width = shape
    x = torch.randn(batch, in_channels, height, width, device=device).to(dtype)
    grad_y = torch.randn(batch, channels, height, width, device=device).to(dtype)
    filters = torch.randn(channels, in_channels, 3, 3, device=device) / 24
    exact_x, exact_filters = x.double().requires_grad_(), filters.to(dtype).double().requires_grad_()
    exact = F.conv2d(exact_x, exact_filters, padding=1)
    exact.backward(grad_y.double())

    y, mean, variance = ops.convolve_with_statistics(x, filters, None, None, None, 0.0)
    assert relative_error(y, exact.cpu()) < ROUNDING[dtype]
    assert relative_error(mean, y.double().mean((0, 2, 3)).cpu()) < 1e-4
    assert relative_error(variance, y.double().var((0, 2, 3), correction=0).cpu()) < 1e-6
    assert relative_error(ops.convolve(grad_y, filters, True), exact_x.grad.cpu()) < ROUNDING[dtype]
    assert relative_error(ops.filter_gradient(x, grad_y), exact_filters.grad.cpu()) < 3e-5


@pytest.mark.parametrize(
    ("shape", "dtype"), list(zip(SHAPES, [*ROUNDING, torch.bfloat16], strict=True)), ids=str
)
def test_each_pass_matches_float64(backend, device, shape, dtype):
    with backend.launches("conv_tensor_core", "conv_filter_gradient"):
        check_passes(device, shape, dtype)


@pytest.mark.gpu(mock=False)
@pytest.mark.parametrize("dtype", ROUNDING, ids=str)
@pytest.mark.parametrize("shape", CARD_SHAPES, ids=str)
def test_each_pass_at_full_size(device, shape, dtype):
    check_passes(device, shape, dtype)


def whole_number_unit(mode, bias=False):
    """Layers and an input whose convolution is exact in fp16, so that rounding cannot flip a ReLU."""
    layers = unit(64, 64, mode=mode, bias=bias)
    layers[0].weight.data = torch.randint(-1, 2, layers[0].weight.shape) / 16
    return layers, torch.randint(-2, 3, (1, 64, 5, 7)).half()


def run_unit(pool):
    def fused(layers, x, *residual):
        with torch.autocast(x.device.type, torch.float16):
            return conv_unit(x, *layers, pool, True, *residual)

    def stock(layers, x, *residual):
        return POOLS[pool](sum(residual, layers[1](layers[0](x))).relu())

    return fused, stock


@pytest.mark.parametrize(
    ("mode", "pool", "residual"), [("train", "max", 0), ("frozen", "avg", 0), ("train", "none", 1)]
)
def test_a_unit_matches_stock_layers(backend, device, mode, pool, residual):
    layers, x = whole_number_unit(mode, bias=mode == "frozen")
    inputs = [each.requires_grad_() for each in [x, torch.randn_like(x)][: 1 + residual]]
    with backend.launches("conv_tensor_core", "conv_filter_gradient"):
        assert_matches_stock(device, *run_unit(pool), layers, *inputs, tolerance=TOLERANCE[torch.float16])


def test_a_differentiable_backward_pass_equals_the_kernels(device):
    layers, x = whole_number_unit("eval")
    layers, x = layers.to(device), x.to(device).requires_grad_()
    loss, inputs = run_unit("avg")[0](layers, x).float().square().sum(), [x, *layers.parameters()]
    expected = torch.autograd.grad(loss, inputs, retain_graph=True)
    for found, wanted in zip(torch.autograd.grad(loss, inputs, create_graph=True), expected, strict=True):
        assert found.requires_grad and relative_error(found, wanted.cpu().double()) < TOLERANCE[torch.float16]


@pytest.mark.parametrize(("pool", "height"), [("none", 5), ("avg", 31), ("max", 19)])
def test_inference_is_one_kernel(backend, device, pool, height):
    layers, x = unit(64, 64, mode="eval", bias=True), torch.randn(1, 64, height, 11).half()
    fused, stock = run_unit(pool)
    before = backend.kernels.launch_counts().get("bn_relu_pool_forward")
    with torch.no_grad(), backend.launches("conv_bn_relu_pool"):
        out = fused(layers.to(device), x.to(device))
        assert relative_error(out, stock(layers.cpu().double(), x.double())) < TOLERANCE[torch.float16]
    assert backend.kernels.launch_counts().get("bn_relu_pool_forward") == before


def test_compiles_without_a_graph_break(backend, device):
    layers, x = whole_number_unit("train")
    fused, stock = run_unit("avg")
    compiled = torch.compile(
        fused, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager"
    )
    with backend.launches("conv_tensor_core", "conv_filter_gradient"):
        assert_matches_stock(
            device, compiled, stock, layers, x.requires_grad_(), tolerance=TOLERANCE[x.dtype]
        )


@pytest.mark.gpu(mock=False)
def test_opcheck(device):
    (conv, bn), x = whole_number_unit("train")
    bn, x, filters = bn.to(device).requires_grad_(False), x.to(device), conv.weight.detach().to(device)
    norm = (bn.running_mean, bn.running_var, bn.weight, bn.bias, bn.eps)
    torch.library.opcheck(torch.ops.dcasefast.tensor_core_conv, (x, filters, True))
    torch.library.opcheck(torch.ops.dcasefast.tensor_core_filter_gradient, (x, x))
    torch.library.opcheck(torch.ops.dcasefast.tensor_core_inference, (x, filters, *norm, True, "max"))
    running = (*norm[:2], bn.num_batches_tracked, 0.1)
    torch.library.opcheck(torch.ops.dcasefast.tensor_core_conv_statistics, (x, filters, *running))


@pytest.fixture
def choices():
    kernel_choice.restore({})
    yield kernel_choice
    kernel_choice.restore({})


def test_restored_choices_run_the_twins_unless_deterministic(backend, device, choices, monkeypatch):
    layers, x = whole_number_unit("train")
    passes = ("forward with statistics", "input gradient", "filter gradient")
    choices.restore({f"{name} torch.float16 1x64x5x7 to 64": choices.CUDNN for name in passes})
    before = backend.kernels.launch_counts()
    assert_matches_stock(device, *run_unit("avg"), layers, x.requires_grad_(), tolerance=TOLERANCE[x.dtype])
    for name in ("conv_tensor_core", "conv_filter_gradient"):
        assert backend.kernels.launch_counts().get(name) == before.get(name)

    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    with backend.launches("conv_tensor_core"):
        run_unit("avg")[0](layers.to(device), x.to(device))


@pytest.mark.gpu
def test_benchmark_mode_times_each_pass_once_and_leaves_the_statistics_alone(device, choices, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    layers, x = whole_number_unit("train")
    assert_matches_stock(device, *run_unit("avg"), layers, x.requires_grad_(), tolerance=TOLERANCE[x.dtype])
    assert len(choices.choices()) == 3
    monkeypatch.setattr(choices, "_milliseconds", lambda _: pytest.fail("timed a shape again"))
    assert_matches_stock(device, *run_unit("avg"), layers, x, tolerance=TOLERANCE[x.dtype])
