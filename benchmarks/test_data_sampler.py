"""`DataSampler`'s budgets, and how its costs grow, on the native backend."""

import collections
import functools

import numpy as np
import pytest

from benchmarks.conftest import lognormal, memory_of
from benchmarks.figures import note, once, seconds
from gpusampler import CurriculumSampler, DataSampler, Discrete, Linear, Metric, Source

BATCH = 1024


@functools.cache
def scores(n, seed=0):
    return np.random.default_rng(seed).random(n, np.float32)


def ramp(values, stages=100, steps=None):
    """Return a curriculum that by default admits its last samples as the first epoch ends."""
    steps = steps or max(stages, 10**7 // BATCH)
    return Metric(values, Linear(10.0, 100.0, steps, increment=90 / stages), by="percentile")


def ten_curricula(n, weights=None):
    sources = [Source(len(part), metrics=ramp(part)) for part in scores(n).reshape(10, -1)]
    return DataSampler(sources, weights, batch_size=BATCH, device="cpu")


def first_batch_at(step, sampler):
    sampler.seek(step)
    return next(iter(sampler))


def plain_sources(count):
    sizes = (10**12 // count + np.arange(count)).tolist()
    return lambda: first_batch_at(0, DataSampler(sizes, lognormal(count), batch_size=BATCH, device="cpu"))


def test_many_sources(benchmark, measure, rounds):
    row = "First batch of a `DataSampler` of 5,000 sources and 10^12 samples"
    assert len(measure(row, "native", plain_sources(5000), rounds=20, budget=0.05)) == BATCH
    benchmark.extra_info["peak_bytes"] = memory_of(plain_sources(5000))[1]
    few, many = seconds([plain_sources(500), plain_sources(5000)], rounds(7))
    note(benchmark, "Growth of that first batch, from 500 to 5,000 sources", many / few, "x", at_most=13)


def test_list_batches(benchmark, scaled, rounds):
    n = scaled(10**7)
    samplers = [ten_curricula(n), CurriculumSampler(ramp(scores(n)), batch_size=BATCH, device="cpu")]

    def first_epoch(sampler):
        sampler.seek(0)
        collections.deque(sampler, 0)

    ours, released = once(
        benchmark, lambda: seconds([functools.partial(first_epoch, s) for s in samplers], rounds(7))
    )
    note(benchmark, "One index of list batches from 10 sources with curricula", 1e9 * ours / n, " ns")
    note(benchmark, "The same, over `CurriculumSampler`'s time", ours / released, "x", at_most=1.5)


def test_seek_through_stages(benchmark, scaled, rounds):
    """One lap holds all the stages, which is the most work."""
    n = scaled(10**7)

    def build(stages):
        return DataSampler(Source(n, metrics=ramp(scores(n), stages, 1000)), batch_size=BATCH, device="cpu")

    seek, setups = (
        functools.partial(first_batch_at, 10**9 // BATCH),
        [lambda: build(100), lambda: build(1000)],
    )
    few, many = once(benchmark, lambda: seconds([seek, seek], rounds(5), setups))
    note(
        benchmark,
        "A new `DataSampler` seeks 10^9 samples ahead through 100 stages",
        1e3 * few,
        " ms",
        at_most=50,
    )
    note(benchmark, "Growth of that seek, from 100 to 1,000 stages", many / few, "x", at_most=13)


def test_changes_of_weights(benchmark, scaled, rounds):
    def through(changes):
        rows = np.random.default_rng(0).random((changes, 10)).tolist()
        schedule = Discrete(rows, range(1, changes))
        return lambda: first_batch_at(
            changes, DataSampler([10**6] * 10, schedule, batch_size=BATCH, device="cpu")
        )

    few, many = once(benchmark, lambda: seconds([through(scaled(1000)), through(scaled(10_000))], rounds(3)))
    note(benchmark, "Build 10 sources, and seek through 10,000 changes of weights", many, " s")
    note(benchmark, "Growth of that, from 1,000 to 10,000 changes", many / few, "x", at_most=13)


def test_continue_with_new_weights(measure, scaled):
    old, new = ten_curricula(scaled(10**7)), ten_curricula(scaled(10**7), range(1, 11))
    first_batch_at(step := old.steps_per_epoch // 2, old)
    row = "`continue_from` with new weights, for 10 sources with curricula"
    assert measure(row, "native", lambda: new.continue_from(old, step), rounds=9, budget=0.01).step == step


def test_continue_with_new_scores(measure, scaled):
    n = scaled(10**7)
    old, new = (
        DataSampler(Source(n, metrics=ramp(scores(n, i))), batch_size=BATCH, device="cpu") for i in (0, 1)
    )
    old.seek(old.steps_per_epoch // 2)
    measure(
        "`continue_from` with new scores for 10^7 samples", "native", lambda: new.continue_from(old), budget=1
    )
    assert new.state_dict()["marks"] != [""]


def test_steps_of(measure, scaled):
    sampler = ten_curricula(scaled(10**7))
    index, stop = first_batch_at(0, sampler)[0], sampler.steps_per_epoch
    row = "`steps_of` over a run of 10^7 samples, from 10 sources with curricula"
    assert measure(row, "native", lambda: sampler.steps_of(index, stop), budget=0.5)[0] == 0


@pytest.mark.parametrize("kind", ["nothing", "ids", "exclusions", "a metric"])
def test_memory(benchmark, measure, scaled, kind):
    n = scaled(10**7)
    options = {
        "ids": {"ids": np.arange(n)},
        "exclusions": {"exclude": np.arange(0, n, 1000)},
        "a metric": {"metrics": ramp(scores(n))},
    }.get(kind, {})

    def build():
        return DataSampler(Source(n, **options), batch_size=BATCH, device="cpu")

    measure(f"Build a `DataSampler`, n = 10^7, with {kind}", "native", lambda: build().epoch, rounds=1)
    resident, peak = memory_of(build)
    benchmark.extra_info.update(resident_a_sample=resident / n, peak_a_sample=peak / n)
