"""`balance`: how long ranks wait in a model of their cost, and what it adds to a step."""

import numpy as np
import pytest

from benchmarks.balance import waits
from benchmarks.balance.__main__ import loss_table, speed_table
from benchmarks.figures import note, once, seconds
from gpusampler import DataSampler, Packed, Padded, Source

pytestmark = pytest.mark.filterwarnings("ignore:batches fill only")


@pytest.mark.parametrize(
    ("rule", "median", "sigma", "ranks", "accumulation", "k", "target"),
    [
        (Packed(32_768), 1100, 1.6, 8, 1, 10, 1.05),
        (Packed(32_768), 1100, 1.6, 8, 4, 1, 1.10),
        (Packed(131_072), 1100, 1.6, 8, 1, 20, 1.08),
        (Packed(32_768), 545, 1.1, 64, 1, 20, 1.08),
        (Padded(32_768), 2000, 1, 8, 1, 10, 1.08),
    ],
    ids=["32k", "accumulation", "128k", "64 ranks", "padded"],
)
def test_slowest_rank(benchmark, request, scaled, rule, median, sigma, ranks, accumulation, k, target):
    """verl's partition is for batches without padding."""
    lengths = waits.text_lengths(max(scaled(200_000), 20_000), median, sigma, rule.max_tokens)
    count, padded = (400 if ranks == 8 else 80), isinstance(rule, Padded)
    if request.config.getoption("--small"):
        count, ranks = k, 2

    def cost(batch):
        return len(batch) * waits.cost(lengths[batch].max()) if padded else waits.cost(lengths[batch]).sum()

    def note_ratio(row, steps, **bound):
        note(benchmark, row, np.divide(*waits.slowest_and_mean(steps, cost)), "x", **bound)

    def deal(balance):
        return waits.ours(lengths, rule, ranks, count, accumulation=accumulation, balance=balance)

    plain, balanced = once(benchmark, lambda: (deal(None), deal(k)))
    assert sorted(waits.batches_of(plain)) == sorted(waits.batches_of(balanced))
    setting = f"median {median:,}, sigma {sigma}, {ranks} ranks, accumulation {accumulation}"
    note_ratio(f"Slowest rank over the mean: `{type(rule).__name__}({rule.max_tokens})`, {setting}", plain)
    if not padded:
        note_ratio("The same, with verl's partition", waits.verl(plain, lengths, rule.max_tokens))
    note_ratio(f"The same, with `balance={k}`", balanced, at_most=target)


@pytest.mark.parametrize(("ranks", "budget"), [(8, 0.05), (1024, 1)])
@pytest.mark.parametrize(("accumulation", "k"), [(1, 10), (4, 1)])
def test_added_time(benchmark, scaled, rounds, ranks, budget, accumulation, k):
    lengths, count = waits.text_lengths(max(scaled(10**7), 200_000), 1100, 1.6, 32_768), scaled(2000)
    options = {"grad_accum_steps": accumulation, "steps_per_epoch": count, "rank": 0, "world_size": ranks}

    def epoch(balance):
        source = Source(len(lengths), lengths=lengths)
        sampler = DataSampler(source, batch_size=Packed(32_768), balance=balance, device="cpu", **options)
        return lambda: list(sampler)

    plain, balanced = once(benchmark, lambda: seconds([epoch(None), epoch(k)], rounds(5)))
    row = f"Time that `balance={k}` adds to a step of `Packed`, {ranks:,} ranks, accumulation {accumulation}"
    note(benchmark, row, 1e3 * (balanced - plain) / count, " ms", at_most=budget)


def test_the_partition_of_a_known_example():
    """Largest differencing parts 4, 5, 6, 7, 8 into 14 and 16, although 15 and 15 can be had."""
    assert list(map(sorted, waits.karmarkar_karp(range(4, 9), range(9), 2))) == [[6, 8], [4, 5, 7]]


def test_the_long_experiments_run():
    """Their full size is for `python -m benchmarks.balance`."""
    pytest.importorskip("transformers")
    tables = speed_table(rows=4, rounds=1, seeds=2) + loss_table(steps=3, seeds=2)
    assert "batch_rebalance" in tables
    assert "nan" not in tables
