"""Rungs 2 to 6 of the check ladder, which vouches for the CUDA backend where there is no GPU."""

import functools
import shutil

import pytest

from tests.ladder import standin


@functools.cache
def _library(folder):
    return standin.cupy.build(folder / "stand_in_kernels.so", "-O1")


@pytest.fixture
def stand_in(monkeypatch, tmp_path_factory):
    """Return a function that installs a stand-in machine, given `Machine`'s options, and returns it."""
    if shutil.which("g++") is None:
        pytest.skip("needs g++")
    return functools.partial(standin.install, monkeypatch, _library(tmp_path_factory.getbasetemp()))
