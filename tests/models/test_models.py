import math

import pytest
import torch
import torch.nn.functional as F

from dcasefast import InputError, create_model
from dcasefast.models import list_models

TRUNK_PARAMETERS = {"cnn5": 4_304_320, "cnn9": 4_686_144, "cnn13": 75_477_312}
BN_KEYS = ["weight", "bias", "running_mean", "running_var", "num_batches_tracked"]


def seeded(name, **options):
    torch.manual_seed(0)
    return create_model(name, 5, **options)


@pytest.mark.parametrize("name", [name for name in list_models() if name.startswith("cnn")])
def test_sizes_keys_and_shapes_are_the_published_ones(name):
    trunk = name.split("-")[0]
    with torch.device("meta"):
        model = create_model(name, 10, fused=False)
        outputs = model(torch.empty(2, 1, 100, 64))
    sizes = {key: parameter.numel() for key, parameter in model.named_parameters()}
    assert sum(sizes.values()) - sizes["fc.weight"] - sizes["fc.bias"] == TRUNK_PARAMETERS[trunk]
    if trunk == "cnn5":
        units = [("", i) for i in range(1, 5)]
    else:
        units = [(f"conv_block{i}.", j) for i in range(1, 5 if trunk == "cnn9" else 7) for j in (1, 2)]
    keys = {f"{block}conv{i}.weight" for block, i in units} | {"fc.weight", "fc.bias"}
    assert set(model.state_dict()) == keys | {f"{block}bn{i}.{key}" for block, i in units for key in BN_KEYS}
    assert outputs.clip_logits.shape == (2, 10) and outputs.frame_logits.shape == (2, 96, 10)


def test_initial_weights_fill_their_range_and_do_not_depend_on_fusing():
    fused, stock = seeded("cnn9-avg").state_dict(), seeded("cnn9-avg", fused=False).state_dict()
    torch.testing.assert_close(fused, stock, rtol=0, atol=0)
    for weight in (value for value in fused.values() if value.ndim > 1):
        assert 0.98 < weight.abs().max() / math.sqrt(6 / weight[0].numel()) <= 1
    assert not fused["fc.bias"].any()


@pytest.mark.parametrize(("pool", "head", "mel_pool"), [("avg", "clip", "avg"), ("max", "frame", "max")])
def test_cnn9_computes_what_the_paper_describes(pool, head, mel_pool):
    model = seeded(f"cnn9-{pool}", head=head, mel_pool=mel_pool, in_channels=2)
    state = {key: value.double() for key, value in model.state_dict().items()}
    features = torch.randn(2, 2, 27, 17)
    x = features.double()
    for block in range(1, 5):
        for unit in (1, 2):
            x = F.conv2d(x, state[f"conv_block{block}.conv{unit}.weight"], padding=1)
            x = F.batch_norm(x, None, None, training=True).relu()
        if block < 4:
            x = getattr(F, f"{pool}_pool2d")(x, 2)
    steps = (x.mean(3) if mel_pool == "avg" else x.amax(3)).transpose(1, 2)
    frames = (steps @ state["fc.weight"].T).repeat_interleave(8, 1)
    clip = steps.amax(1) @ state["fc.weight"].T if head == "clip" else frames.amax(1)
    torch.testing.assert_close(tuple(model(features)), (clip.float(), frames.float()), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["cnn5-avg", "cnn9-max", "panns-cnn10"])
def test_fused_and_stock_models_agree(backend, name):
    if backend.name == "cuda_host":
        pytest.skip("a whole model is too slow on the host")
    features = torch.randn(3, 1, 20, 16, device=backend.device)
    fused, stock = seeded(name).to(backend.device), seeded(name, fused=False).to(backend.device).double()
    before = sum(backend.kernels.launch_counts().values())
    fused(features).clip_logits.square().sum().backward()
    assert sum(backend.kernels.launch_counts().values()) >= before + 2 * len(fused.units())
    stock(features.double()).clip_logits.square().sum().backward()
    for ours, theirs in zip(fused.parameters(), stock.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() < 1e-2 * theirs.grad.norm()  # a ReLU may flip by rounding
    torch.testing.assert_close(
        fused.state_dict(), stock.state_dict(), check_dtype=False, rtol=1e-4, atol=1e-5
    )
    with torch.no_grad():
        ours, theirs = fused.eval()(features), stock.eval()(features.double())
    torch.testing.assert_close(ours, theirs, check_dtype=False, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [({"name": "cnn7"}, "cnn9-avg"), ({"head": "attention"}, "head"), ({"num_classes": 0}, "num_classes")],
)
def test_bad_settings_are_named(arguments, cause):
    with pytest.raises(InputError, match=cause):
        create_model(**{"name": "cnn5-avg", "num_classes": 2} | arguments)


@pytest.mark.parametrize("shape", [(1, 1, 7, 64), (1, 64, 64)])
def test_an_input_that_is_too_short_or_flat_is_refused(shape):
    with pytest.raises(InputError, match="at least 8 frames"):
        seeded("cnn5-avg")(torch.zeros(shape))
