"""Iterators in threads, across forks, at exit, and over long runs."""

import gc
import multiprocessing
import random
import subprocess
import sys
import tracemalloc
import weakref
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from gpusampler import CurriculumSampler, DistributedRandomSampler, Linear, Metric
from gpusampler.runtime import readahead
from tests.samplers.support import STEPPED, WITH_BLENDS, epochs, take

each_kind = pytest.mark.parametrize("kind", WITH_BLENDS)


@each_kind
def test_global_generators_are_neither_read_nor_changed(backend, kind):
    def run(seed):
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
        return list(WITH_BLENDS[kind]()), (random.random(), np.random.random(), torch.rand(1).item())

    (first, after), (second, _) = run(1), run(2)
    random.seed(1), np.random.seed(1), torch.manual_seed(1)
    assert first == second
    assert after == (random.random(), np.random.random(), torch.rand(1).item())


@each_kind
def test_the_read_ahead_size_changes_nothing(backend, monkeypatch, kind):
    expected = epochs(WITH_BLENDS[kind](2, 1), 2)
    monkeypatch.setattr(readahead, "FIRST_BLOCK", 1)
    monkeypatch.setattr(type(backend), "largest_block", 19)
    assert epochs(WITH_BLENDS[kind](2, 1), 2) == expected


@pytest.mark.parametrize("kind", STEPPED)
def test_tensors_are_the_same_batches_and_stay_valid(backend, kind):
    sampler = STEPPED[kind]()
    tensors = [*sampler.tensors(), *sampler.tensors()]
    assert {(batch.dtype, batch.device) for batch in tensors} == {(torch.int64, sampler.device)}
    assert [batch.tolist() for batch in tensors] == epochs(STEPPED[kind](), 2)
    assert sampler.backend == backend.name


@each_kind
def test_an_iterator_may_move_between_threads(backend, kind):
    running = iter(WITH_BLENDS[kind]())
    with ThreadPoolExecutor(1) as pool:
        items = take(running, 2) + pool.submit(take, running, 3).result() + list(running)
    assert items == list(WITH_BLENDS[kind]())


def test_threads_may_draw_from_one_sampler_at_once(backend):
    sampler = CurriculumSampler(
        Metric(np.arange(40_000), Linear(39_999, 9_999, 3, increment=10_000)), batch_size=9000
    )
    sampler.set_epoch(0)
    expected = take(sampler, 4)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(take, [sampler] * 8, [4] * 8)) == [expected] * 8


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("kind", [kind for kind in WITH_BLENDS if kind != "priority"])
def test_an_iterator_goes_on_in_a_forked_child_and_in_its_parent(backend, monkeypatch, kind):
    monkeypatch.setattr(readahead, "FIRST_BLOCK", 1)
    torch.ones(1 << 20).sum()  # starts torch's thread pool, which does not survive a fork
    sampler = WITH_BLENDS[kind]()
    running = iter(sampler)
    take(running, 2)
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(target=lambda: results.put([*running, *sampler]), daemon=True)
    child.start()
    assert results.get(timeout=60) == [*running, *sampler] == epochs(WITH_BLENDS[kind](), 2)[2:]
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.slow
@each_kind
def test_an_abandoned_iterator_keeps_nothing_alive(backend, kind):
    sampler = WITH_BLENDS[kind]()
    for _ in range(30):
        next(iter(sampler))
    assert len(sampler._cursor._passes._displaced) < 10
    stream = weakref.ref(sampler._placement.stream)
    del sampler
    gc.collect()
    assert stream() is None


@pytest.mark.slow
def test_memory_stays_flat_over_a_million_batches():
    sampler = CurriculumSampler(Metric(np.arange(50_000), Linear(1000, 50_000, 10**5)), batch_size=1)
    deque(sampler, 0)
    blocks = []
    for _ in range(20):
        deque(sampler, 0)
        gc.collect(1)
        blocks.append(sys.getallocatedblocks())
    assert blocks[-1] - blocks[2] < 200
    tracemalloc.start()
    for _ in range(2):
        deque(sampler, 0)
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 100_000


@pytest.mark.slow
def test_importing_is_light_and_exiting_in_mid_epoch_is_quiet():
    script = """
import collections, sys, threading, time, torch, gpusampler, gpusampler.deepspeed
assert not {"cupy", "deepspeed", "pyarrow", "matplotlib", "accelerate"} & set(sys.modules)
assert not torch.cuda.is_initialized()
running = iter(gpusampler.DistributedRandomSampler(10**12))
next(running)
loading = iter(gpusampler.Loader(range(10), gpusampler.DataSampler(10, batch_size=2)))
next(loading), next(loading)
for _ in range(4):  # busy inside torch, where Python's way of ending them would abort the process
    busy = gpusampler.PrioritySampler([1, 2], batch_size=1, steps_per_epoch=10**12)
    threading.Thread(target=collections.deque, args=(busy, 0), daemon=True).start()
time.sleep(0.1)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")


def test_an_unknown_backend_is_refused(monkeypatch):
    monkeypatch.setenv("GPUSAMPLER_BACKEND", "fast")
    with pytest.raises(
        ValueError, match="GPUSAMPLER_BACKEND must be cuda, native, numpy or unset; found 'fast'"
    ):
        DistributedRandomSampler(3)
