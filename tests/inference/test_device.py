"""Which GPU is chosen, and in which precision it trains. Only torch's answers about the GPUs are replaced."""

from unittest import mock

import pytest
import torch

from dcasefast.errors import InputError, InputWarning
from dcasefast.inference import device as devices
from dcasefast.training.optimisers import Muon


@pytest.fixture
def gpus(monkeypatch):
    def install(*capabilities, built_for=("sm_75", "sm_80", "sm_90")):
        def capability(gpu):
            return capabilities[gpu if isinstance(gpu, int) else gpu.index]

        answers = {
            "is_available": lambda: True,
            "device_count": lambda: len(capabilities),
            "current_device": lambda: 0,
            "get_arch_list": lambda: list(built_for),
            "get_device_capability": capability,
            "get_device_name": lambda index: "Tesla",
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, answer)
        monkeypatch.setattr(torch.version, "cuda", "13.0")

    return install


@pytest.mark.parametrize(
    ("code", "runs", "does_not"),
    [
        ("sm_80", [(8, 0), (8, 9)], [(7, 5), (9, 0)]),
        ("sm_86", [(8, 6)], [(8, 0)]),
        ("compute_90", [(9, 0), (12, 0)], [(8, 9)]),
        ("sm_100a", [(10, 0)], [(10, 3)]),
        ("sm_100f", [(10, 3)], [(12, 0)]),
    ],
)
def test_what_torch_was_built_for_decides(gpus, code, runs, does_not):
    gpus(*runs, *does_not, built_for=[code])
    usable = [devices.torch_problem(index) is None for index in range(len(runs) + len(does_not))]
    assert usable == [True] * len(runs) + [False] * len(does_not)


@pytest.mark.parametrize(("others", "chosen"), [([], "cpu"), ([(6, 1), (7, 5)], "cuda:2")])
def test_a_gpu_that_torch_cannot_use_is_passed_over_with_one_line(gpus, others, chosen):
    gpus((6, 0), *others)
    with pytest.warns(InputWarning, match=rf"^using {chosen} and not cuda:0: .* \(sm_60\); .*$") as caught:
        assert devices.choose_device(None) == torch.device(chosen)
    assert len(caught) == 1


@pytest.mark.parametrize("name", ["cuda", "cuda:0"])
def test_asking_for_it_is_an_error(gpus, name):
    gpus((6, 0))
    with pytest.raises(InputError, match=r"cuda:0 cannot be used: .* no code for the Tesla"):
        devices.choose_device(name)


def test_the_default_precision_follows_the_gpu(gpus):
    gpus((6, 0), (7, 0), (7, 5), (8, 6), (12, 0))
    found = [devices.default_precision(torch.device("cuda", index)) for index in range(5)]
    assert found == ["fp32", "fp16", "fp16", "bf16", "bf16"]


def test_muon_leaves_bfloat16_to_gpus_that_have_it(gpus):
    gpus((7, 5), (8, 0))
    rates = [mock.Mock(device=torch.device("cuda", index)) for index in range(2)]
    found = [Muon([torch.zeros(2, 2)], rate, 0)._dtype for rate in rates]
    assert found == [torch.float32, torch.bfloat16]
