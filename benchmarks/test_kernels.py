"""Each kernel alone, under its own name, replayed from the largest launch that real samplers make."""

import numpy as np
import pytest
import torch

from benchmarks.conftest import lognormal
from benchmarks.test_budgets import curriculum
from gpusampler import (
    DataSampler,
    DistributedDeterministicSampler,
    DistributedRandomSampler,
    Grouped,
    Packed,
    PrioritySampler,
    RateSampler,
    Source,
    backends,
)
from gpusampler.backends import signatures as sig
from gpusampler.runtime.snapshot import HostSnapshot
from gpusampler.streams.columns import Column, UserArray
from gpusampler.streams.criteria import ByPlace


@pytest.fixture(scope="module")
def launches(scaled):
    n, backend, largest = scaled(10**6), backends.cpu_backend(), {}
    launch = type(backend).launch

    def record(self, kernel, count, *, work=None):
        items = (
            kernel.chunks.n
            if hasattr(kernel, "chunks")
            else kernel.n
            if hasattr(kernel, "workers")
            else count
        )
        if items > largest.get(type(kernel), [0])[0]:
            largest[type(kernel)] = items, HostSnapshot(kernel).restore(self), count, work
        launch(self, kernel, count, work=work)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(backend), "launch", record)
        backend.launch(sig.Philox(backend.empty(2 * n), 0, 0, 0), n)
        DistributedDeterministicSampler(n, device="cpu").indices()
        DistributedRandomSampler(n, device="cpu").indices()
        DistributedRandomSampler(n, weights=lognormal(n), device="cpu").indices()
        DistributedRandomSampler(n, weights=lognormal(n), replacement=False, device="cpu").indices()
        list(curriculum(n, device="cpu").tensors())
        curriculum(n, weights=lognormal(n), device="cpu")
        ByPlace(backend, Column.load(backend, UserArray("ids", torch.from_numpy(np.argsort(lognormal(n))))))
        lengths = np.minimum(1 + (250 * lognormal(n)).astype(np.int64), 4096)
        old = DataSampler(n, batch_size=n // 2, device="cpu")
        old.seek(1)
        packed = DataSampler(Source(n, lengths=lengths), batch_size=Packed(16_384), device="cpu")
        list(packed.continue_from(old).tensors())
        labels = np.arange(n) // 10
        list(
            DataSampler(
                Source(n, labels=labels), batch_size=Grouped(2, 32, distinct=True), device="cpu"
            ).tensors()
        )
        list(DataSampler(Source(n, lengths=lengths), batch_size=32, balance=10, device="cpu").tensors())
        priority = PrioritySampler(lognormal(n), batch_size=n // 16, device="cpu")
        priority.update(ids := priority.sample(), priority.probabilities(ids))
        rated = RateSampler(n, rates=lognormal(n), batch_size=n // 16, lag=1, device="cpu")
        for ids in rated.tensors():
            rated.update(ids, rated.rates(ids))
    return backend, largest


@pytest.mark.parametrize("kernel", sig.NAMES, ids=sig.NAMES.get)
def test_kernel(measure, launches, kernel):
    backend, largest = launches
    items, arguments, count, work = largest[kernel]

    def replay():
        if kernel is sig.PlaceIds:  # which uses up its counters
            arguments.chunks.counters.zero_()
        backend.launch(arguments, count, work=work)

    measure(f"`{sig.NAMES[kernel]}`", "native", replay, rounds=9, per=items, kernel=True)
