"""A pytest plugin that writes down each benchmark as it begins and ends, so that a crash loses only one.

A run leaves out the benchmarks that its journal has already.
"""

import contextlib
import json
from pathlib import Path

import pytest

from benchmarks import memory


def read(path):
    """Return the latest entry of each benchmark, by name."""
    lines = path.read_text().splitlines() if path.exists() else []
    return {entry["name"]: entry for entry in map(json.loads, lines)}


def _write(item, outcome, **figures):
    with item.config.getoption("--journal").open("a") as file:
        print(json.dumps({"name": item.name, "outcome": outcome, **figures}), file=file)


def pytest_addoption(parser):
    parser.addoption(
        "--journal", type=Path, required=True, help="the file, with one JSON object on each line"
    )


def pytest_collection_modifyitems(config, items):
    begun = read(config.getoption("--journal"))
    items[:] = [item for item in items if item.name not in begun]


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    _write(item, "unfinished")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    before = peak = None
    with contextlib.suppress(OSError, KeyError):  # not every system tells
        before = memory.start()
    try:
        yield
    except pytest.skip.Exception:
        _write(item, "skipped")
        raise
    if before:
        peak = memory.peak_since(before)
    benchmark = item.funcargs["benchmark"]
    stats = {key: benchmark.stats[key] for key in ("median", "mean", "min", "max")}
    _write(item, "passed", stats=stats, extra_info=benchmark.extra_info, peak=peak)
