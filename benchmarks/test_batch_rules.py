"""The batch rules: the quality of their batches, and their speed beside the peers, construction included."""

import bisect
import collections
import functools

import numpy as np
import pytest

from benchmarks.conftest import memory_of, two_metrics
from benchmarks.figures import note, once, seconds
from gpusampler import Blocks, DataSampler, Grouped, Linear, Metric, Packed, Padded, Source

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
BUDGET, RANKS = 16_384, 8


@functools.cache
def text_lengths(n):
    return np.random.default_rng(0).lognormal(5.5, 1, n).round().clip(8, 4096).astype(np.int32)


def one_rank(lengths, rule, **options):
    source = Source(len(lengths), lengths=lengths, **options)
    return DataSampler(source, batch_size=rule, rank=0, world_size=RANKS, device="cpu")


def all_ranks(lengths, rule, **options):
    """Return the lengths in each batch of an epoch. A step is `RANKS` batches in a row."""
    source = Source(len(lengths), lengths=lengths, **options)
    sampler = DataSampler(source, batch_size=rule, grad_accum_steps=RANKS, device="cpu")
    return [lengths[batch].astype(np.int64) for batch in sampler]


def fill(batches, budget=BUDGET):
    return sum(int(batch.sum()) for batch in batches) / len(batches) / budget


def padding(batches):
    return 1 - sum(int(batch.sum()) for batch in batches) / sum(
        len(batch) * int(batch.max()) for batch in batches
    )


def best_fit_decreasing(lengths, budget):
    """Return its fill, one sample at a time."""
    rooms = []
    for length in sorted(lengths.tolist(), reverse=True):
        place = bisect.bisect_left(rooms, length)
        bisect.insort(rooms, (rooms.pop(place) if place < len(rooms) else budget) - length)
    return int(lengths.sum()) / len(rooms) / budget


def test_packed_quality(benchmark, scaled):
    batches = once(benchmark, lambda: all_ranks(text_lengths(scaled(10**6)), Packed(BUDGET)))
    squares = np.array([(batch**2).sum() for batch in batches]).reshape(-1, RANKS)
    samples = np.array(list(map(len, batches))).reshape(-1, RANKS).sum(axis=1)
    note(benchmark, "`Packed`: fill", fill(batches), "%", at_least=0.995)
    imbalance = (squares.max(axis=1) / squares.mean(axis=1)).mean()
    note(benchmark, "`Packed`: ranks' sums of squared lengths, largest over mean", imbalance, at_most=1.36)
    note(
        benchmark,
        "`Packed`: samples a step, deviation over mean",
        samples.std() / samples.mean(),
        at_most=0.07,
    )


def test_packed_under_a_curriculum(benchmark, scaled):
    lengths = text_lengths(scaled(10**6))
    curriculum = Metric(lengths, Linear(1, 100, 1000), by="percentile")
    batches = once(benchmark, lambda: all_ranks(lengths, Packed(BUDGET), metrics=curriculum))
    note(
        benchmark, "`Packed` under a length curriculum of 100 stages: fill", fill(batches), "%", at_least=0.95
    )


def test_packed_beside_best_fit(benchmark, scaled):
    random, n = np.random.default_rng(1), scaled(50_000)

    def shortfalls():
        for budget in (512, 4096, BUDGET, 2**17, 2**20):
            top = min(budget, 8192)
            kinds = [
                text_lengths(n).clip(0, budget),
                random.integers(1, top + 1, n),
                np.where(random.random(n) < 0.5, top // 50, top * 3 // 4) + random.integers(0, top // 10, n),
                np.full(n, top * 3 // 10),
                random.integers(budget * 9 // 10, budget + 1, n // 10 + 1),
            ]
            for lengths in kinds:
                rows = len(
                    DataSampler(
                        Source(len(lengths), lengths=lengths), batch_size=Packed(budget), device="cpu"
                    )
                )
                yield best_fit_decreasing(lengths, budget) - int(lengths.sum()) / rows / budget

    row = "`Packed`: most fill lost to best fit decreasing, over 5 kinds of lengths and 5 budgets"
    note(benchmark, row, once(benchmark, lambda: max(shortfalls())), "%", at_most=0.005)


def test_padded_quality(benchmark, scaled):
    batches = once(benchmark, lambda: all_ranks(text_lengths(scaled(10**6)), Padded(BUDGET)))
    note(benchmark, "`Padded`: padding", padding(batches), "%", at_most=0.03)
    note(benchmark, "`Padded`: real tokens over the budget", fill(batches), "%", at_least=0.95)


@pytest.mark.parametrize("rule", [Packed, Padded])
def test_shares_of_tokens(benchmark, scaled, rule):
    n, shares = scaled(10**6), np.array([0.6, 0.3, 0.1])
    parts = [text_lengths(n), text_lengths(n) // 4, (text_lengths(n) * 3).clip(0, 4096)]
    sampler = DataSampler(
        [Source(n, lengths=each) for each in parts], shares, batch_size=rule(BUDGET), grad_accum_steps=RANKS
    )
    ids = once(benchmark, lambda: np.concatenate([sampler.batch_at(step).cpu() for step in range(200)]))
    tokens = np.bincount(ids // n, np.concatenate(parts)[ids])
    miss = np.abs(tokens / tokens.sum() - shares).max()
    note(
        benchmark,
        f"`{rule.__name__}`: largest miss of a share of tokens over 200 steps",
        miss,
        "%",
        at_most=0.005,
    )


def test_blocks(benchmark, scaled):
    shard, open_shard = scaled(10_000), functools.lru_cache(8)(int)
    sampler = DataSampler(Source(100 * shard, shuffle=Blocks(shard, 4)), batch_size=8, device="cpu")
    once(benchmark, lambda: [open_shard(index // shard) for batch in sampler for index in batch])
    row = "`Blocks(shard, 4)`: opens of 100 shards through a cache of 8"
    note(benchmark, row, open_shard.cache_info().misses, at_most=110)


@pytest.mark.parametrize("side", ["native", "DistributedLengthGroupedSampler"])
@pytest.mark.parametrize(("power", "target"), [(6, 4), (7, 15)])
def test_beside_transformers(measure, scaled, side, power, target):
    lengths = text_lengths(scaled(10**power))
    make = functools.partial(one_rank, lengths, Packed(BUDGET))
    if side != "native":
        peer = pytest.importorskip("transformers.trainer_pt_utils").DistributedLengthGroupedSampler
        make = functools.partial(peer, 40, num_replicas=RANKS, rank=0, lengths=lengths.tolist())
    row, rounds = f"An epoch of 10^{power} texts, one rank of 8", 5 if side == "native" else 9 - power
    assert measure(row, side, lambda: collections.deque(make(), 1), rounds=rounds, target=target)


@pytest.mark.parametrize("side", ["native", "TRL"])
def test_beside_trl(benchmark, measure, scaled, side):
    """Both start from a dataset of token ids. TRL also copies the tokens, once for all epochs."""
    datasets, arrow = pytest.importorskip("datasets"), pytest.importorskip("pyarrow")
    lengths = text_lengths(scaled(10**5))
    lists = arrow.ListArray.from_arrays(np.cumsum([0, *lengths]), np.zeros(lengths.sum(), np.int32))
    dataset, row = datasets.Dataset(arrow.table({"input_ids": lists})), "Pack a dataset of 10^5 texts"
    if side == "native":
        source = functools.partial(Source, dataset, lengths=dataset["input_ids"])
        rows = measure(
            row, side, lambda: list(DataSampler(source(), batch_size=Packed(BUDGET), device="cpu"))
        )
    else:
        pack = pytest.importorskip("trl.data_utils").pack_dataset
        rows = measure(row, side, lambda: pack(dataset, BUDGET), rounds=2)
    name = "`Packed`" if side == "native" else side
    note(benchmark, f"{name} on 10^5 texts: fill", int(lengths.sum()) / len(rows) / BUDGET, "%")


@pytest.mark.parametrize("side", ["native", "Lhotse"])
def test_beside_lhotse(benchmark, measure, scaled, side):
    """A token is a second of audio to Lhotse, whose cuts are made beforehand."""
    lengths, row = text_lengths(scaled(10**5)), "Padded batches of 10^5 texts"
    if side == "native":
        source = Source(len(lengths), lengths=lengths)
        drawn = measure(row, side, lambda: list(DataSampler(source, batch_size=Padded(BUDGET), device="cpu")))
        batches = [lengths[batch] for batch in drawn]
    else:
        lhotse, sampling = pytest.importorskip("lhotse"), pytest.importorskip("lhotse.dataset.sampling")
        cuts = lhotse.CutSet.from_cuts(
            lhotse.MonoCut(str(i), 0, each, 0) for i, each in enumerate(lengths.tolist())
        )
        peer = functools.partial(
            sampling.DynamicBucketingSampler, max_duration=BUDGET, num_buckets=30, shuffle=True
        )
        drawn = measure(row, side, lambda: list(peer(cuts)), rounds=1)
        batches = [np.array([cut.duration for cut in batch]) for batch in drawn]
    name = "`Padded`" if side == "native" else f"{side} with 30 buckets"
    note(benchmark, f"{name} on 10^5 texts: padding", padding(batches), "%")
    note(benchmark, f"{name} on 10^5 texts: real tokens over the budget", fill(batches), "%")


def test_a_seek_costs_the_same_anywhere(benchmark, scaled, rounds):
    sampler = one_rank(text_lengths(scaled(10**6)), Packed(BUDGET))

    def go(step):
        sampler.seek(step)
        return next(iter(sampler))

    near, far = once(benchmark, lambda: seconds([lambda: go(1), lambda: go(10**12)], rounds(5)))
    note(benchmark, "`Packed`: a seek to step 10^12, over one to step 1", far / near, "x")


def test_memory(benchmark, measure, scaled):
    n = scaled(10**8)
    lengths = np.resize(text_lengths(scaled(10**7)), n)
    measure("Build `Packed`, n = 10^8", "native", lambda: one_rank(lengths, Packed(BUDGET)).epoch, rounds=1)
    resident, peak = memory_of(lambda: one_rank(lengths, Packed(BUDGET)))
    benchmark.extra_info.update(resident_a_sample=resident / n, peak_a_sample=peak / n)
    note(benchmark, "`Packed` over 10^8 samples: bytes a sample at the peak", peak / n, at_most=12)


def test_building_packed_under_a_curriculum(benchmark, scaled, rounds):
    lengths = text_lengths(n := scaled(10**7))
    metric = Metric(two_metrics(n)[1], Linear(1, 100, 1000), by="percentile")
    builds = [functools.partial(one_rank, lengths, size, metrics=metric) for size in (32, Packed(BUDGET))]
    counted, packed = once(benchmark, lambda: seconds(builds, rounds(5)))
    row = "Building `Packed` under a percentile curriculum of 100 stages, n = 10^7"
    note(benchmark, f"{row}: seconds", packed)
    note(benchmark, f"{row}: over counted batches", packed / counted, "x", at_most=4)


@pytest.mark.parametrize(
    ("rule", "stages", "a_label", "power", "most"),
    [
        (Packed(BUDGET), 1, 0, 7, None),
        (Packed(BUDGET), 100, 0, 7, 12),
        (Packed(BUDGET), 100, 0, 6, None),
        (Padded(BUDGET), 100, 0, 7, None),
        (Grouped(4), 1, 4, 7, None),
        (Grouped(4), 1, 1000, 7, None),
        (Grouped(4, 16, distinct=True), 1, 4, 7, None),
    ],
    ids=str,
)
def test_what_a_rule_keeps(benchmark, scaled, rule, stages, a_label, power, most):
    n = scaled(10**power)
    given = {"labels": np.arange(n) % max(n // a_label, 16)} if a_label else {"lengths": text_lengths(n)}
    if stages > 1:
        given["metrics"] = Metric(two_metrics(n)[1], Linear(1, 100, 1000), by="percentile")
    source = Source(n, **given)
    kept, _ = once(benchmark, lambda: memory_of(lambda: DataSampler(source, batch_size=rule, device="cpu")))
    what = (
        f"labels of {a_label:,} samples" if a_label else f"{stages} stages" if stages > 1 else "no curriculum"
    )
    name = type(rule).__name__ + "(distinct=True)" * getattr(rule, "distinct", False)
    note(benchmark, f"`{name}` with {what}, n = 10^{power}: bytes that stay a sample", kept / n, at_most=most)
