"""Runs that between them launch every kernel. As a program, it runs them on a stand-in machine."""

import sys

import pytest

from gpusampler import backends, selfcheck
from gpusampler.backends import cuda, signatures
from tests.ladder import standin

ODD_GRID = {"BLOCK": 7, "MAX_BLOCKS": 3, "MAX_WORKERS": 37, "MAX_SERIAL_ROWS": 4, "MAX_PIECE": 401}


def check_every_kernel(machine):
    """The machine's start-up check compares each kernel with its reference. The known answers follow."""
    backend = backends.cuda_backend()
    assert isinstance(backend, cuda.CudaBackend), backend
    assert set(machine.launched) == set(signatures.NAMES)
    assert selfcheck.failures() == []


if __name__ == "__main__":
    vars(cuda).update(ODD_GRID)
    check_every_kernel(standin.install(pytest.MonkeyPatch(), sys.argv[1], startup_check=True))
