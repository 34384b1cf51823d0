import functools
from pathlib import Path

import numpy as np
import pytest

from benchmarks import memory


def pytest_addoption(parser):
    parser.addoption(
        "--small", action="store_true", help="run at a thousandth of the size, to check the code"
    )


@pytest.fixture(scope="session")
def scaled(request):
    """Return the size to use in place of a full one."""
    return lambda size: max(size // 1000, min(size, 8)) if request.config.getoption("--small") else size


@pytest.fixture(scope="session")
def rounds(request):
    """Return how many rounds to run in place of a full number."""
    return lambda count: 1 if request.config.getoption("--small") else count


@pytest.fixture
def measure(benchmark, monkeypatch, request):
    """Time one side of a row of the report. The sides `native` and `numpy` are ours."""

    def run(row, side, work, *, rounds=5, **notes):
        monkeypatch.setenv("GPUSAMPLER_BACKEND", "numpy" if side == "numpy" else "native")
        benchmark.group = row
        benchmark.extra_info.update(row=row, side=side, **notes)
        return benchmark.pedantic(work, rounds=1 if request.config.getoption("--small") else rounds)

    return run


@functools.cache
def lognormal(n):
    return np.random.default_rng(0).lognormal(size=n)


@functools.cache
def two_metrics(n):
    """Return lengths, which are full of ties, and losses."""
    rng = np.random.default_rng(1)
    return rng.integers(1, 2049, n, np.int32), rng.standard_normal(n, np.float32)


def memory_of(make):
    """Return the bytes that stay resident while `make()` lives, and the peak while it ran. Linux only."""
    if not Path("/proc/self/status").exists():
        pytest.skip("memory is read from /proc")
    before = memory.start()["VmRSS"]
    kept = make()
    now = memory.read()
    del kept
    return now["VmRSS"] - before, now["VmHWM"] - before
