"""Each kernel, under its own name, against its NumPy reference: all that it writes, and nothing else."""

import collections

import pytest
import torch

from gpusampler import backends, selfcheck
from gpusampler.backends import signatures as sig
from gpusampler.backends.base import raw_array
from gpusampler.backends.native import NativeBackend
from gpusampler.runtime.snapshot import HostSnapshot
from gpusampler.streams.columns import Column, UserArray
from gpusampler.streams.criteria import check_permutation, places_of


@pytest.fixture(scope="module")
def launches():
    """Return the arguments of the launches that the known answers make, as they were before each ran."""
    native, launch, recorded = NativeBackend(), NativeBackend.launch, collections.defaultdict(list)

    def record(self, kernel, count, *, work=None):
        recorded[type(kernel)].append((HostSnapshot(kernel).restore(self), count))
        launch(self, kernel, count, work=work)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPUSAMPLER_BACKEND", "native")
        patch.setattr(NativeBackend, "launch", record)
        assert selfcheck.failures() == []
        native.launch(sig.Philox(native.zeros(2 * 257), 1, 2, 2**32 - 9), 257)
        for invert in (places_of, check_permutation):
            invert(native, Column.load(native, UserArray("ids", torch.arange(257) * 5 % 257)))
    return recorded


def contents(fields):
    for value in fields:
        if isinstance(value, tuple):
            yield from contents(value)
        elif torch.is_tensor(value):
            yield raw_array(value).tobytes()


@pytest.mark.parametrize("kernel", sig.NAMES, ids=sig.NAMES.get)
def test_equals_its_reference(launches, kernel):
    assert launches[kernel], "no known answer launches it"
    for arguments, count in launches[kernel][:: 1 + len(launches[kernel]) // 30]:
        results = []
        for backend in (NativeBackend(), backends.NumpyBackend()):
            own = HostSnapshot(arguments).restore(backend)
            backend.launch(own, count)
            results.append(list(contents(own)))
        assert results[0] == results[1]
