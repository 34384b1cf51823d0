import functools
import shutil

import pytest
import torch
from hypothesis import HealthCheck, settings

from gpusampler import backends
from tests.ladder import standin

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    # The backend fixture only sets a variable, which every example may share.
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

CUDA_OBSTACLE = backends.cuda_obstacle()
BACKENDS = ["numpy", "native"] + ([] if CUDA_OBSTACLE else [pytest.param("cuda", marks=pytest.mark.gpu)])


def pytest_addoption(parser):
    parser.addoption("--huge", action="store_true", help="also run the tests of more than 2^31 samples")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and CUDA_OBSTACLE:
        pytest.skip(CUDA_OBSTACLE)
    if item.get_closest_marker("huge") and not item.config.getoption("--huge", False):
        pytest.skip("needs --huge")


@pytest.fixture(autouse=True)
def _not_under_a_launcher(monkeypatch):
    # The last would make a pytest that a test starts turn its benchmarks off.
    for name in ("RANK", "WORLD_SIZE", "PYTEST_XDIST_WORKER"):
        monkeypatch.delenv(name, raising=False)


@functools.cache
def _stand_in_library(folder):
    return standin.cupy.build(folder / "stand_in_kernels.so", "-O1")


@pytest.fixture
def stand_in(monkeypatch, tmp_path_factory):
    """Return a function that installs a stand-in for a machine with GPUs, given `install`'s options."""
    if shutil.which("g++") is None:
        pytest.skip("needs g++")
    return functools.partial(standin.install, monkeypatch, _stand_in_library(tmp_path_factory.getbasetemp()))


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    """Run a test once on each backend of this machine. One that should work but does not is an error."""
    monkeypatch.setenv("GPUSAMPLER_BACKEND", request.param)
    # Whatever OMP_NUM_THREADS is, so that large launches are split, and unevenly.
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    chosen = backends.default_backend()
    assert chosen.name == request.param
    return chosen
