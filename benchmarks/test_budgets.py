"""Costs that have a budget of their own, on the native backend."""

import collections

import pytest

from benchmarks.conftest import lognormal, memory_of, two_metrics
from gpusampler import CurriculumSampler, DistributedRandomSampler, Linear, Metric, MixtureSampler, Root

BATCH = 1024


def curriculum(n, by="percentile", **options):
    """Return a curriculum of about 200 stages, whose ramps fill half of its first epoch."""
    lengths, losses = two_metrics(n)
    steps = max(n // BATCH // 2, 200)
    ramps = (
        [Linear(5, 100, steps), Root(10, 100, steps)]
        if by == "percentile"
        else [Linear(20, 2048, steps), Root(-1.0, 7.0, steps)]
    )
    metrics = {"length": Metric(lengths, ramps[0], by=by), "loss": Metric(losses, ramps[1], by=by)}
    return CurriculumSampler(metrics, batch_size=BATCH, **options)


@pytest.mark.parametrize("by", ["value", "percentile"])
def test_build(measure, scaled, by):
    n = scaled(10**7)
    two_metrics(n)
    sampler = measure(
        f"Build a curriculum, n = 10^7, two metrics by {by}", "native", lambda: curriculum(n, by), budget=1
    )
    assert sampler.pool_size(10**6) == n


@pytest.mark.parametrize("weighted", [False, True])
def test_memory(benchmark, measure, scaled, weighted):
    n = scaled(10**7)
    options = {"weights": lognormal(n) if weighted else None}
    row = f"Build a curriculum, n = 10^7, two metrics{', weighted' * weighted}"
    measure(row, "native", lambda: curriculum(n, **options).epoch, rounds=3)
    resident, peak = memory_of(lambda: curriculum(n, **options))
    benchmark.extra_info.update(resident_a_sample=resident / n, peak_a_sample=peak / n)


def test_list_batches(measure, scaled):
    sampler = curriculum(scaled(10**7), device="cpu")

    def first_epoch():
        sampler.seek(0)
        return collections.deque(sampler, 1)[0]

    row = "One index of a curriculum's list batches of 1,024"
    assert len(measure(row, "native", first_epoch, budget=100e-9, per=len(sampler) * BATCH)) == BATCH


def test_seek(measure, scaled):
    sampler = curriculum(scaled(10**7), device="cpu")

    def from_the_start():
        sampler.seek(0)
        next(iter(sampler))
        sampler.seek(10**9 // BATCH)
        return next(iter(sampler))

    assert (
        len(measure("Seek 10^9 samples ahead, and draw", "native", from_the_start, rounds=20, budget=0.05))
        == BATCH
    )


def test_first_index_of_a_trillion(benchmark, measure):
    def start():
        running = iter(DistributedRandomSampler(10**12))
        return next(running), running

    assert measure("First index of a shuffle of 10^12", "native", start, rounds=100, budget=1e-3)[0] < 10**12
    benchmark.extra_info["peak_bytes"] = memory_of(start)[1]


def test_first_batch_of_a_mixture(measure):
    sizes, weights = [2 * 10**8] * 5000, lognormal(5000)
    row = "First batch of a mixture of 5,000 sources and 10^12 samples"
    batch = measure(
        row,
        "native",
        lambda: next(iter(MixtureSampler(sizes, weights, batch_size=BATCH))),
        rounds=20,
        budget=0.05,
    )
    assert len(batch) == BATCH
