"""Each test here runs on a real GPU, marked `gpu`, and everywhere on the ladder's stand-in for one."""

import pytest
import torch


@pytest.fixture(params=[pytest.param("real", marks=pytest.mark.gpu), "stand-in"], autouse=True)
def gpu(request, monkeypatch):
    """Return which of the two this is. Either way, a fall back to the CPU is an error."""
    if request.param == "stand-in":
        request.getfixturevalue("stand_in")()
    monkeypatch.setenv("GPUSAMPLER_BACKEND", "cuda")
    yield request.param
    torch.cuda.synchronize()  # so that a kernel's fault fails its own test
