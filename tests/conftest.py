"""The `backend` fixture runs a test on every kernel module that this machine can run."""

import contextlib
import dataclasses
from types import ModuleType

import hypothesis
import pytest
import torch

from dcasefast import _native
from tests.support.tiny_runs import thin_models

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

# Comparisons with stock layers are in true float32.
torch.backends.cudnn.allow_tf32 = False


def pytest_addoption(parser):
    parser.addoption(
        "--host-cuda",
        action="store_true",
        help="run only the tests that take `backend`, on the CUDA source built for the host",
    )
    parser.addoption("--mock-card", action="store_true", help="run the tests marked `gpu` on a mock card")


def pytest_generate_tests(metafunc):
    if "backend" not in metafunc.fixturenames:
        return
    if metafunc.config.getoption("--host-cuda"):
        names = ["cuda_host-ascending", "cuda_host-descending"]
    else:
        names = [f"cpu_{name}" for name in _native.instruction_sets()] + ["cuda"] * torch.cuda.is_available()
    if metafunc.definition.get_closest_marker("gpu"):
        names = [name for name in names if name == "cuda"]
    if only := metafunc.definition.get_closest_marker("backends"):
        names = [name for name in names if name.split("_")[0] in only.args]
    metafunc.parametrize("backend", names, indirect=True)


def pytest_configure(config):
    if config.getoption("--mock-card"):
        from tests.support import mock_card  # only here, as it leans on torch's private functions

        mock_card.install()
    config.addinivalue_line("markers", "backends(*kinds): only 'cpu' or only 'cuda' (card or host) kernels")
    config.addinivalue_line("markers", "gpu(mock=True): needs a card; with mock=False, a real one")
    config.addinivalue_line("markers", "reports: training writes its report, as it does for users")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--host-cuda"):
        items[:] = [item for item in items if "backend" in item.fixturenames]
    if config.getoption("--mock-card"):
        marked = ((item, list(item.iter_markers("gpu"))) for item in items)
        items[:] = [
            item for item, marks in marked if marks and all(m.kwargs.get("mock", True) for m in marks)
        ]
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def no_reports(request, monkeypatch):
    """A report takes longer than the tiny trainings here, and has tests of its own."""
    if not request.node.get_closest_marker("reports"):
        for module in ("training.api", "tasks.runner", "tasks.wang.ensembles"):
            monkeypatch.setattr(f"dcasefast.{module}.report_on_training", lambda *_, **__: None)


@pytest.fixture(autouse=True)
def thin_on_a_mock_card(request, monkeypatch):
    """One step of a whole CNN9 takes the host's version of CUDA a minute."""
    if request.config.getoption("--mock-card"):
        # Layers of up to four channels would all get the first layer's kernel, which is slow on the host.
        thin_models(monkeypatch, narrowest=8)


@pytest.fixture
def gpu_without_kernels(monkeypatch):
    """As on a card before Ampere, or in a build without nvcc."""
    monkeypatch.setattr("dcasefast.ops.backend._cuda_kernels", lambda index: None)


@dataclasses.dataclass
class Backend:
    name: str
    kernels: ModuleType
    device: torch.device

    @property
    def is_cuda_source(self):
        return self.name.startswith("cuda")

    @contextlib.contextmanager
    def launches(self, *names):
        """Fails unless the block launches each named kernel on this back end."""
        before = self.kernels.launch_counts()
        yield
        after = self.kernels.launch_counts()
        missing = [name for name in names if after.get(name, 0) == before.get(name, 0)]
        assert not missing, f"{self.name} did not run {missing}"


@pytest.fixture
def backend(request, monkeypatch):
    name, _, thread_order = request.param.partition("-")
    kernels = _native.load(name)
    if name != "cuda":
        monkeypatch.setattr(_native, "host_override", kernels)
    if thread_order:
        monkeypatch.setenv("DCASEFAST_THREAD_ORDER", thread_order)
    torch.manual_seed(0)
    return Backend(name, kernels, torch.device("cuda" if name == "cuda" else "cpu"))
