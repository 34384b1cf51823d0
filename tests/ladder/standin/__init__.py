"""A stand-in for a machine with GPUs, on which the real CUDA backend runs unchanged.

`machine` has its streams, events and memory, `tensors` its tensors, and `cupy` runs the real kernels.
"""

import functools
import sys

import torch

from gpusampler import backends
from gpusampler.backends import startup
from tests.ladder.standin import cupy, tensors
from tests.ladder.standin.machine import Machine

STARTUP_CASES = startup.CASES


def install(monkeypatch, library, *, startup_check=False, **options):
    """Put a new `Machine` behind `torch.cuda` and `cupy`, and return it. `library` is `cupy.build`'s.

    The start-up check is left out unless asked for: each test has a new machine, and would repeat it.
    """
    machine = Machine(**options)
    monkeypatch.setattr(machine, "installed", True)
    for name, replacement in machine.torch_cuda().items():
        monkeypatch.setattr(torch.cuda, name, replacement)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.version, "hip", None)
    tensors.install(monkeypatch, machine)
    monkeypatch.setitem(sys.modules, "cupy", cupy.module(machine, library))
    monkeypatch.delenv("GPUSAMPLER_BACKEND", raising=False)
    for name in ("_checked", "_warn_once"):
        monkeypatch.setattr(backends, name, functools.cache(getattr(backends, name).__wrapped__))
    monkeypatch.setattr(startup, "CASES", STARTUP_CASES if startup_check else {})
    return machine
