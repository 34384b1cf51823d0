import functools
import shutil
import zlib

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
STAND_IN = "stand-in"
BACKENDS = ["numpy", "native", STAND_IN]
BACKENDS += [] if CUDA_OBSTACLE else [pytest.param("cuda", marks=pytest.mark.gpu)]
STAND_IN_SAMPLE = 8
"""An ordinary run takes one in this many of the tests of `backend` to the stand-in."""


def pytest_addoption(parser):
    parser.addoption("--huge", action="store_true", help="also run the tests of more than 2^31 samples")
    parser.addoption(
        "--stand-in", action="store_true", help="run just the tests of `backend`, on the stand-in"
    )


def pytest_collection_modifyitems(config, items):
    def wanted(item):
        on_stand_in = hasattr(item, "callspec") and item.callspec.params.get("backend") == STAND_IN
        if config.getoption("--stand-in", False):
            return on_stand_in
        sampled = zlib.crc32(item.name.encode()) % STAND_IN_SAMPLE == 0 and not item.get_closest_marker(
            "slow"
        )
        return sampled or not on_stand_in

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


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


def _skip_on_the_stand_in(*args, **kwargs):
    pytest.skip("ranks are new processes, which do not inherit the stand-in")


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    """Run a test once on each backend of this machine. One that should work but does not is an error."""
    name = request.param
    if name == STAND_IN:
        name = "cuda"
        request.getfixturevalue("stand_in")()
        monkeypatch.setattr(request.module, "run_ranks", _skip_on_the_stand_in, raising=False)
    monkeypatch.setenv("GPUSAMPLER_BACKEND", name)
    # Whatever OMP_NUM_THREADS is, so that large launches are split, and unevenly.
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    chosen = backends.default_backend()
    assert chosen.name == name
    return chosen
