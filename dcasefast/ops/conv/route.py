"""Which kernel a convolution gets, and why. Everything that runs a unit asks `choose_route`."""

import enum
import weakref
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..activations import RELU
from ..backend import has_kernels, interference, is_plain_tensor, runs_cuda_source
from ..batch_norm import batch_norm_problem, is_altered, takes_dtype, tensor_of
from . import conv_tensor_core, first_layer, pointwise
from .convolution import Stage, convolution_dtype, padding_and_shape
from .remembering import remembered
from .timm_layers import is_convolution

_FEWEST_MATMUL_CHANNELS = 32
# With fewer output pixels, copying the filters into the products' layout takes most of the time.
_FEWEST_MATMUL_PIXELS = 128
# On a CPU, torch's convolution reorders its weights on every call. On small maps that is most of its time.
_MOST_PRODUCT_PIXELS = 1024
_FEWEST_PIXELWISE_PIXELS = 16
# Patches pay where each is small. Narrower groups would fill too little of a vector.
_LARGEST_PATCH, _NARROWEST_GROUP = 576, 4


class Kernel(enum.Enum):
    """What computes a convolution."""

    FIRST_LAYER = "first layer"
    WINOGRAD = "Winograd"
    TENSOR_CORES = "tensor cores"
    MATMUL = "matrix product"
    DEPTHWISE = "depthwise"
    PIXELWISE = "pixelwise"
    PATCHES = "patches"
    GATE = "squeeze and excite"  # only in reports: a gate is part of the stage before it
    POINTWISE = "small 1x1"
    PRODUCT = "torch's matrix product"
    TORCH = "torch's convolution"  # on channels-last maps, and without calling the layer
    STOCK = "stock layer"


class Route(NamedTuple):
    """The kernel that a convolution gets.

    Attributes:
        kernel: What computes the convolution.
        why: The reason, in a few words.
        fuses_norm: Whether the batch norm is known to run on our kernels too. If not, that is decided
            once the convolution's result is there.
    """

    kernel: Kernel
    why: str
    fuses_norm: bool = True

    def __str__(self) -> str:
        return f"{self.kernel.value}: {self.why}"


class Maps(NamedTuple):
    """A convolution's input, which need not exist yet. Its dtype is the one after autocast."""

    shape: Sequence[int]
    dtype: torch.dtype
    device: torch.device


# The route that each convolution took in its latest call.
taken: weakref.WeakKeyDictionary[nn.Module, Route] = weakref.WeakKeyDictionary()
_known_routes: dict[Hashable, Sequence[Route]] = {}


def stock_route(why: str) -> Route:
    return Route(Kernel.STOCK, why, False)


def plan_routes(x: Tensor, stages: Sequence[Stage], adds_residual: bool) -> Sequence[Route]:
    """The leading stages' routes, as far as they can be foreseen: at least the first one's.

    `adds_residual` says that the last stage does.
    """

    def decide() -> Sequence[Route]:
        if why := interference() or input_problem(x):
            return (stock_route(why),)
        routes: list[Route] = []
        maps: Maps | None = Maps(x.shape, convolution_dtype(x), x.device)
        while maps is not None and len(routes) < len(stages):
            route, maps = choose_route(
                maps, stages[len(routes)], adds_residual and len(routes) == len(stages) - 1
            )
            routes.append(route)
        return tuple(routes)

    if torch.compiler.is_compiling():
        return decide()
    routes = None
    if type(x) is Tensor and not interference():
        convs, norms = (
            [stage.conv for stage in stages],
            [stage.bn for stage in stages if stage.bn is not None],
        )
        endings = [(is_convolution(type(conv)), bn is None, pool, act) for conv, bn, pool, act, _ in stages]
        routes, _ = remembered(_known_routes, decide, (x,), convs, norms, (adds_residual, *endings))
    routes = routes or decide()
    for stage, route in zip(stages, routes, strict=False):
        if isinstance(stage.conv, nn.Conv2d):
            taken[stage.conv] = route
    return routes


def input_problem(x: Tensor) -> str | None:
    if not is_plain_tensor(x) or x.layout != torch.strided or x.is_nested:
        return "its input is not an ordinary tensor"
    if x.dim() != 4 or not x.is_floating_point():
        return "its input is not a batch of floating-point maps"
    if not has_kernels(x.device):
        return "there are no kernels for its device"
    return None


def choose_route(maps: Maps, stage: Stage, adds_residual: bool) -> tuple[Route, Maps | None]:
    """The stage's route, and its output if the route fuses the batch norm.

    Only the layers' tensors are trusted for sizes: `kernel_size` and `out_channels` go stale when a weight
    is replaced.
    """
    conv, bn, pool, activation, _ = stage
    if not is_convolution(type(conv)) or is_altered(conv):
        return stock_route("it is a subclass, or has a hook or a method of its own"), None
    if bn is not None and (type(bn) is not nn.BatchNorm2d or is_altered(bn)):
        return stock_route("its batch norm is a subclass, or has a hook or a method of its own"), None
    weight, bias = tensor_of(conv, "weight"), tensor_of(conv, "bias")
    if not _are_fitting_tensors(maps, weight, bias):
        return stock_route("its weight or bias is not an ordinary tensor that fits its input"), None
    filters = weight.shape
    # Few kernels take a convolution without a batch norm, or timm's uneven padding.
    refusal = None
    if bn is None:
        refusal = stock_route("no nn.BatchNorm2d follows it")
    elif type(conv) is not nn.Conv2d:
        refusal = stock_route("no kernel for its device, dtype and size pads as it does")
    if not (found := padding_and_shape(conv, maps.shape, filters)):
        return refusal or Route(Kernel.TORCH, "its padding, stride or dilation is unusual", False), None
    padding, shape = found
    if maps.shape[1] != filters[1] * conv.groups or filters[0] % conv.groups or min(*shape, *maps.shape) < 1:
        return stock_route("its input is empty or does not fit"), None

    pixels = shape[0] * shape[2] * shape[3]
    is_cuda = runs_cuda_source(maps.device)
    is_pointwise = filters[2] == filters[3] == conv.groups == 1 and padding == (0, 0)
    if bn is not None and (problem := batch_norm_problem(bn, shape, maps.dtype, maps.device, pool)):
        return stock_route(problem), None
    if not takes_dtype(maps.dtype, maps.device):
        is_product = is_pointwise and not is_cuda and pixels <= _MOST_PRODUCT_PIXELS
        kernel = Kernel.PRODUCT if is_product else Kernel.TORCH
        return refusal or Route(kernel, "our kernels do not take its dtype on this device", False), None

    has_relu = activation == RELU and not adds_residual
    keeps_size = conv.stride == (1, 1) and (filters[2], filters[3], *padding) in ((3, 3, 1, 1), (5, 5, 2, 2))
    route = None
    if not is_cuda and conv.dilation == (1, 1) and not torch.compiler.is_compiling():
        route = _stage_route(conv, filters, pixels, is_pointwise, keeps_size, has_relu)
    if bn is None and route is not None and (route.kernel is not Kernel.DEPTHWISE or bias is not None):
        route = None
    is_head = type(conv) is nn.Conv2d and maps.shape[2] == maps.shape[3] == 1
    if bn is None and is_head and is_pointwise and not is_cuda:
        route = _other_cpu_route(conv, filters, pixels, True)
    if refusal and route is None:
        return refusal, None
    route = route or _other_route(maps, stage, filters, pixels, is_pointwise, keeps_size, has_relu)
    if pool != "none":
        shape = (shape[0], shape[1], shape[2] // 2, shape[3] // 2)
    return route, Maps(shape, maps.dtype, maps.device)


_DEPTHWISE = Route(Kernel.DEPTHWISE, "3x3 or 5x5 with one channel to a group")
_PIXELWISE = Route(Kernel.PIXELWISE, "1x1 with stride 1")


def _stage_route(
    conv: nn.Conv2d, filters: Sequence[int], pixels: int, is_pointwise: bool, keeps_size: bool, has_relu: bool
) -> Route | None:
    """One of the CPU's kernels that also do their neighbours' elementwise work, where that is the best."""
    outputs, inputs, height, width = filters
    if is_pointwise:
        reads_in_place = pixels < _FEWEST_MATMUL_PIXELS and _suits_pointwise(filters)
        return (
            _PIXELWISE
            if conv.stride == (1, 1) and pixels >= _FEWEST_PIXELWISE_PIXELS and not reads_in_place
            else None
        )
    if inputs * height * width > _LARGEST_PATCH:
        return None
    if conv.groups > 1:
        if inputs == 1 and outputs == conv.groups and height == width in (3, 5) and max(conv.stride) <= 2:
            return _DEPTHWISE
        is_wide = min(inputs, outputs // conv.groups) >= _NARROWEST_GROUP
        return Route(Kernel.PATCHES, "grouped, with small patches") if is_wide else None
    if inputs <= first_layer.MAX_IN_CHANNELS and not (keeps_size and has_relu):
        return Route(Kernel.PATCHES, "a first layer")
    if inputs < _FEWEST_MATMUL_CHANNELS and conv.stride != (1, 1):
        return Route(Kernel.PATCHES, "strided, over fewer than 32 channels")
    return None


def _other_route(
    maps: Maps,
    stage: Stage,
    filters: Sequence[int],
    pixels: int,
    is_pointwise: bool,
    keeps_size: bool,
    has_relu: bool,
) -> Route:
    conv, bn, is_cuda = stage.conv, stage.bn, runs_cuda_source(maps.device)
    assert bn is not None
    if conv.groups != 1 or conv.dilation != (1, 1):
        return Route(Kernel.TORCH, "it is grouped or dilated")
    if keeps_size:
        return _size_keeping_route(maps, filters, has_relu, is_cuda)
    if is_cuda:
        return _other_gpu_route(conv, bn, maps.dtype, is_pointwise)
    return _other_cpu_route(conv, filters, pixels, is_pointwise)


def _suits_pointwise(filters: Sequence[int]) -> bool:
    return filters[0] % pointwise.CHANNEL_STEP == filters[1] % pointwise.CHANNEL_STEP == 0


def _size_keeping_route(maps: Maps, filters: Sequence[int], has_relu: bool, is_cuda: bool) -> Route:
    batch, channels, height, width = maps.shape
    size = filters[2]
    if channels <= first_layer.MAX_IN_CHANNELS:
        if has_relu:
            return Route(Kernel.FIRST_LAYER, "3x3 or 5x5 over at most 4 channels")
        return Route(Kernel.TORCH, "a first layer without a ReLU right after its batch norm")
    if is_cuda:
        if conv_tensor_core.takes(filters, width, maps.dtype, maps.device):
            return Route(Kernel.TENSOR_CORES, "3x3 in 16 bits, with channels in multiples of 64")
        return Route(Kernel.TORCH, "our tensor-core kernels do not take this GPU, dtype or shape")
    # Torch skips the taps that fall on padding, and wins there unless reading the filters takes longer.
    if (height <= size // 2 or width <= size // 2) and (size == 5 or batch * height * width >= 64):
        return Route(Kernel.TORCH, "most of its taps fall on padding")
    return Route(Kernel.WINOGRAD, "3x3 or 5x5 with stride 1")


def _other_gpu_route(conv: nn.Conv2d, bn: nn.BatchNorm2d, dtype: torch.dtype, is_pointwise: bool) -> Route:
    if not is_pointwise or conv.stride != (1, 1):
        return Route(Kernel.TORCH, "we have no GPU kernel for its size, stride and padding")
    learns = (
        torch.is_grad_enabled()
        and bn.training
        and tensor_of(conv, "weight").requires_grad
        and tensor_of(conv, "bias") is None
    )
    if not learns or torch.compiler.is_compiling():
        return Route(Kernel.TORCH, "a 1x1 convolution gains only in eager training, without a bias")
    if dtype == torch.float32 and torch.backends.cudnn.conv.fp32_precision == "tf32":  # type: ignore[attr-defined]
        return Route(Kernel.TORCH, "cuDNN may use TF32, where a matrix product may not")
    return Route(Kernel.PRODUCT, "1x1 in training")


def _other_cpu_route(conv: nn.Conv2d, filters: Sequence[int], pixels: int, is_pointwise: bool) -> Route:
    if conv.stride == (1, 1) and not filters[2] == filters[3] == 1:
        return Route(Kernel.TORCH, "with stride 1, we take only 1x1, and 3x3 or 5x5 that keeps the size")
    is_wide = min(filters[0], filters[1]) >= _FEWEST_MATMUL_CHANNELS
    if is_wide and pixels >= _FEWEST_MATMUL_PIXELS:
        return Route(Kernel.MATMUL, "1x1 or strided, between 32 channels or more")
    if is_pointwise and pixels <= _MOST_PRODUCT_PIXELS:
        if _suits_pointwise(filters):
            return Route(Kernel.POINTWISE, "1x1 on a small map, with channels in multiples of 64")
        return Route(Kernel.PRODUCT, "1x1 on a small map")
    return Route(Kernel.TORCH, "its map is too small" if is_wide else "it has fewer than 32 channels")


def _are_fitting_tensors(maps: Maps, weight: Tensor, bias: Tensor | None) -> bool:
    if not is_plain_tensor(weight) or weight.dim() != 4 or weight.device != maps.device:
        return False
    if weight.dtype != maps.dtype and convolution_dtype(weight) != maps.dtype:
        return False
    return bias is None or (
        is_plain_tensor(bias)
        and (bias.shape, bias.dtype, bias.device) == (weight.shape[:1], weight.dtype, weight.device)
    )
