"""How soon an `EvalLoader` gives its first batch, and what `gather` costs on two real ranks."""

import functools
import time

import numpy as np
import pytest
import torch.distributed as dist

from benchmarks.conftest import lognormal
from benchmarks.figures import note, once
from gpusampler import EvalLoader, Packed, Padded
from tests.processes import run_ranks

SIZES = {"batches of 32": 32, "`Packed(8192)`": Packed(8192), "`Padded(8192)`": Padded(8192)}


@functools.cache
def lengths_of(n):
    return (300 * lognormal(n)).clip(1, 8192).astype(np.int32)


@pytest.mark.parametrize("size", SIZES)
def test_first_batch(measure, scaled, size):
    lengths = lengths_of(scaled(10**7))

    def first_batch():
        loader = EvalLoader(range(len(lengths)), SIZES[size], lengths=lengths, rank=3, world_size=8)
        return next(iter(loader)).tolist(), loader.indices(0)

    row = f"Build an `EvalLoader` over 10^7 lengths and get a batch, {size}"
    batch, ids = measure(row, "native", first_batch, budget=1)
    assert batch == ids


def gather_costs(n):
    """Return the collectives that the process group has counted, and the seconds, for each kind of output."""
    loader, costs = EvalLoader(range(n), Padded(8192), lengths=lengths_of(n)), {}
    tensors, count = list(loader), dist.group.WORLD._get_sequence_number_for_group
    for kind, outputs in {"tensors": tensors, "lists": [batch.tolist() for batch in tensors]}.items():
        dist.barrier()
        before, start = count(), time.perf_counter()
        results = loader.gather(outputs)
        costs[kind] = count() - before, time.perf_counter() - start
        assert np.array_equal(results, np.arange(n))
    return costs


def test_gather(benchmark, scaled):
    costs = once(benchmark, lambda: run_ranks(2, gather_costs, scaled(10**6)))[0]
    for kind, (collectives, seconds) in costs.items():
        work = f"`gather` of 10^6 results in {kind}, on 2 gloo ranks"
        note(benchmark, f"Collectives in a {work}", collectives, at_most=3)
        note(benchmark, f"Time of a {work}", seconds, " s")
