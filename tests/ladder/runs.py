"""Whole runs that between them launch every kernel. As a program, it runs them on a stand-in machine."""

import sys

import numpy as np
import pytest
import torch

from gpusampler import backends, selfcheck
from gpusampler.backends import cuda
from gpusampler.backends import signatures as sig
from gpusampler.streams.base import Purpose, random_bits
from gpusampler.streams.columns import Column, Source
from gpusampler.streams.criteria import places_of
from tests.ladder import standin

ODD_GRID = {"BLOCK": 7, "MAX_BLOCKS": 3, "MAX_WORKERS": 37, "MAX_SERIAL_ROWS": 4}


def check_every_kernel(machine):
    backend = backends.default_backend()
    assert backend.name == "cuda"
    assert selfcheck.failures() == []

    first, domain, out = 2**32 - 150, Purpose.SHUFFLE.domain(5), backend.empty(600)
    backend.launch(sig.Philox(out, 2**64 - 3, domain, first), 300)
    bits = [
        word for position in range(first, first + 300) for word in random_bits(2**64 - 3, domain, position)
    ]
    assert [word & sig.MASK for word in out.tolist()] == bits

    ids = np.random.default_rng(1).permutation(1001)
    places = places_of(backend, Column.load(backend, Source("ids", torch.from_numpy(ids))))
    assert places.values.data.tolist() == (np.argsort(ids) + 1).tolist()
    assert set(machine.launched) == set(sig.NAMES)


if __name__ == "__main__":
    vars(cuda).update(ODD_GRID)
    check_every_kernel(standin.install(pytest.MonkeyPatch(), sys.argv[1]))
