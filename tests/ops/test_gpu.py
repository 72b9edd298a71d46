"""What only a card can show: streams, graphs, loss scaling, repeatability, and very large tensors."""

import copy

import pytest
import torch
import torch.nn.functional as F

import dcasefast
from dcasefast.features import LogMelSettings
from dcasefast.nn import conv_unit
from dcasefast.ops.bn_relu_pool import bn_relu_pool, bn_relu_pool_plain
from dcasefast.ops.conv.conv_tensor_core import has_tensor_cores
from dcasefast.ops.foa import foa_features
from dcasefast.ops.mixup_batch import Bank, mixup_batch, mixup_batch_plain
from tests.support.conv_reference import batch_norm, relative_error, unit

pytestmark = pytest.mark.gpu
real_card = pytest.mark.gpu(mock=False)


def gradients_from_waveform(model, waveform, dtype=torch.bfloat16):
    """Runs every kind of kernel: log-mel, the first layer, wide layers, and all their gradients."""
    waveform = waveform.detach().requires_grad_()
    with torch.autocast("cuda", dtype, enabled=dtype != torch.float32, cache_enabled=False):
        logits = model(dcasefast.logmel(waveform, sample_rate=32000).unsqueeze(1)).clip_logits
    return logits, *torch.autograd.grad(logits.float().square().sum(), [waveform, *model.parameters()])


def assert_identical(first, second):
    for a, b in zip(first, second, strict=True):
        assert torch.equal(a, b)


@pytest.fixture
def cnn():
    torch.manual_seed(0)
    return dcasefast.create_model("cnn9-max", num_classes=4).cuda()


@pytest.fixture(params=["cnn9-max", "crnn-resnet50"])
def model(request, monkeypatch):
    """The CRNN adds residual blocks and the GRU, and leaves some convolutions to cuDNN."""
    if "resnet" in request.param:
        pytest.importorskip("timm")
        monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    torch.manual_seed(0)
    return dcasefast.create_model(request.param, num_classes=4).cuda()


def test_hopper_cards_get_the_tensor_core_kernels():
    assert has_tensor_cores(torch.device("cuda", 0)) == (torch.cuda.get_device_capability(0) == (9, 0))


@real_card
def test_a_side_stream(model):
    source = torch.randn(4, 32000, device="cuda")
    expected = gradients_from_waveform(model, source)
    waveform, stream = torch.zeros_like(source), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)  # a kernel on any other stream would still see zeros
        found = gradients_from_waveform(model, waveform.copy_(source))
    stream.synchronize()
    assert_identical(found, expected)


def test_a_graph_replays_on_new_input(model):
    waveform, other = torch.randn(2, 2, 16000, device="cuda")
    expected = [each.detach() for each in gradients_from_waveform(model, other)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = gradients_from_waveform(model, waveform)
    waveform.copy_(other)
    graph.replay()
    assert_identical(found, expected)
    counts = [count for name, count in model.named_buffers() if name.endswith("num_batches_tracked")]
    assert torch.stack(counts).unique().tolist() == [2]


def test_nothing_waits_for_the_device(model):
    waveform = torch.randn(2, 16000, device="cuda")
    expected = gradients_from_waveform(model, waveform)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = gradients_from_waveform(model, waveform)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_identical(found, expected)


@pytest.mark.parametrize(
    "features",
    [
        lambda x: dcasefast.logmel(x, 32000, top_db=60, deltas=True),
        lambda x: foa_features(x, LogMelSettings(32000)),
    ],
    ids=["log-mel", "Ambisonics"],
)
def test_the_twins_replay_in_a_graph(gpu_without_kernels, features):
    waveform, other = torch.randn(2, 4, 4000, device="cuda")
    with torch.inference_mode():
        features(waveform)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = features(waveform)
    waveform.copy_(other)
    graph.replay()
    torch.testing.assert_close(found.cpu(), features(other.cpu()), rtol=0, atol=1e-2)
    assert features(other.clone().requires_grad_()).requires_grad


@real_card
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_deterministic_mode_repeats_bit_for_bit(model, dtype):
    waveform = torch.randn(16, 160000, device="cuda")
    torch.use_deterministic_algorithms(True)  # which also fills new tensors with NaN
    try:
        expected = gradients_from_waveform(model, waveform, dtype)
        for _ in range(20):
            assert_identical(gradients_from_waveform(model, waveform, dtype), expected)
    finally:
        torch.use_deterministic_algorithms(False)


@real_card
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_mixed_precision_is_as_accurate_as_stock(cnn, dtype):
    stock = dcasefast.create_model("cnn9-max", num_classes=4, fused=False).cuda()
    stock.load_state_dict(cnn.state_dict())
    waveform = torch.randn(8, 64000, device="cuda")
    exact = gradients_from_waveform(stock, waveform, torch.float32)
    ours, theirs = (gradients_from_waveform(each, waveform, dtype) for each in (cnn, stock))
    for found, peer, truth in zip(ours, theirs, exact, strict=True):
        assert relative_error(found, truth.cpu()) < 1.5 * relative_error(peer, truth.cpu())


@real_card
def test_overflow_reaches_the_gradient_scaler(model):
    features, labels = torch.randn(8, 1, 64, 64, device="cuda"), torch.arange(8, device="cuda") % 4
    optimiser, scaler = torch.optim.Adam(model.parameters(), 1e-4), torch.amp.GradScaler(init_scale=2.0**30)
    losses = []
    for _ in range(40):
        with torch.autocast("cuda", torch.float16):
            loss = F.cross_entropy(model(features).clip_logits, labels)
        optimiser.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
        losses.append(loss.item())
    assert losses[1] == losses[0], "the first step overflows, and is skipped"
    assert losses[-1] < losses[0] / 2
    assert all(parameter.isfinite().all() for parameter in model.parameters())


@real_card
@pytest.mark.parametrize("in_channels", [1, 64])
@pytest.mark.parametrize("size", [(70000, 2, 2), (1, 140000, 4), (1, 4, 140000)], ids=str)
def test_a_unit_with_an_axis_past_65535(size, in_channels):
    layers = unit(in_channels, 64).cuda()
    layers[0].weight.data = torch.randint_like(layers[0].weight, -1, 2) / 16  # exact in fp16
    x = torch.randint(-2, 3, (size[0], in_channels, *size[1:]), device="cuda").float().requires_grad_()
    exact = copy.deepcopy(layers).double()
    with torch.autocast("cuda", torch.float16):
        out = conv_unit(x, *layers, "avg")
    expected = bn_relu_pool_plain(exact[0](x.double()), exact[1], "avg")
    grad_out = torch.randn_like(out)
    found = (out, *torch.autograd.grad(out, [x, *layers.parameters()], grad_out))
    wanted = (expected, *torch.autograd.grad(expected, [x, *exact.parameters()], grad_out.double()))
    for ours, truth in zip(found, wanted, strict=True):
        assert relative_error(ours, truth.cpu()) < 2e-3


@real_card
def test_more_than_65535_channels():
    bn, y = batch_norm(70001).cuda(), torch.randn(4, 70001, 4, 4, device="cuda")
    torch.testing.assert_close(bn_relu_pool(y, bn, "max"), bn_relu_pool_plain(y, bn, "max"))


@pytest.fixture
def much_memory():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 35e9:
        pytest.skip("needs 35 GB of free GPU memory")
    yield
    torch.cuda.empty_cache()


@pytest.mark.parametrize(("in_channels", "pool"), [(1, "none"), (64, "none"), (64, "max")])
def test_a_unit_past_2_31_elements(much_memory, in_channels, pool):
    """A batch that repeats a small one has the same statistics, outputs and input gradients."""

    def run(x, grad_out):
        with torch.autocast("cuda", torch.float16):
            out = conv_unit(x.requires_grad_(), *layers, pool)
        return out[-4:].clone(), *torch.autograd.grad(out, [x, layers[0].weight], grad_out)

    def repeated(x, copies):
        return x.permute(0, 2, 3, 1).repeat(copies, 1, 1, 1).permute(0, 3, 1, 2)

    layers, copies, shrink = unit(in_channels, 64).cuda(), 210, 1 if pool == "none" else 2
    x = torch.randn(4, in_channels, 640, 64, device="cuda").half()
    grad_out = torch.randn(4, 64, 640 // shrink, 64 // shrink, device="cuda").half()
    assert copies * 4 * 64 * 640 * 64 > 2**31
    out, grad_x, grad_filters = run(repeated(x, 1), repeated(grad_out, 1))
    large = run(repeated(x, copies), repeated(grad_out, copies))
    assert relative_error(large[0], out.cpu().double()) < 1e-4
    assert relative_error(large[1][-4:], grad_x.cpu().double()) < 1e-3
    assert relative_error(large[2] / copies, grad_filters.cpu().double()) < 1e-3


@pytest.mark.parametrize(("n_fft", "clips"), [(1024, 70000), (882, 70000), (1024, 1)])
def test_logmel_past_2_31_samples(much_memory, n_fft, clips):
    def last_frames(waveform):
        waveform = waveform.detach().requires_grad_()
        features = dcasefast.logmel(waveform, sample_rate=32000, n_fft=n_fft, hop_length=1000)
        features.sum().backward()
        return features[-1, -20:], waveform.grad[-1, -20000:]

    waveform = torch.randn(clips, 70000 * 32000 // clips, device="cuda")
    torch.testing.assert_close(
        last_frames(waveform), last_frames(waveform[-1:, -32000:]), rtol=1e-3, atol=1e-3
    )


def test_batches_from_a_bank_past_2_31_elements(much_memory):
    rows, batch = 2**25 + 1000, 70000
    spans = torch.tensor([[0, 500], [rows - 500, 500]], device="cuda")
    scaler, targets = torch.rand(2, 1, 64, device="cuda"), torch.eye(2, device="cuda")
    bank = Bank(torch.randn(rows, 1, 64, device="cuda"), spans, scaler, targets)
    plan = torch.zeros(batch, 9, dtype=torch.int64, device="cuda")
    plan[:, :2].random_(2)
    plan[:, 2:4].random_(500)
    plan.view(torch.float32)[:, 8].uniform_()
    inputs = mixup_batch(bank, plan, 500).inputs
    assert inputs.numel() > 2**31
    torch.testing.assert_close(inputs[-50:], mixup_batch_plain(bank, plan[-50:], 500).inputs)
