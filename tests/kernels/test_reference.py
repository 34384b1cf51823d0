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
from gpusampler.streams.criteria import ByPlace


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
        ByPlace(native, Column.load(native, UserArray("ids", torch.arange(257) * 5 % 257)))
    return recorded


def with_each_kind_of_vectors():
    """Yield the native backend with the baseline's instructions, and with AVX2 and AVX-512 if it has them."""
    native = NativeBackend()
    for vectors in range(native.vectors + 1):
        native.vectors = vectors
        yield native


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
        for backend in (backends.NumpyBackend(), *with_each_kind_of_vectors()):
            own = HostSnapshot(arguments).restore(backend)
            backend.launch(own, count)
            results.append(list(contents(own)))
        assert results[1:] == results[:-1]
