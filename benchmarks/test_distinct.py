"""Batches of distinct labels: who meets whom, and an epoch beside the peers, construction included."""

import collections
import itertools

import numpy as np
import pytest

from benchmarks.conftest import memory_of
from benchmarks.figures import note, once
from gpusampler import DataSampler, Grouped, Source

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
BATCH = 256


def distinct(labels, size, groups, **options):
    rule = Grouped(size, groups, distinct=True, **options)
    return DataSampler(Source(len(labels), labels=labels), batch_size=rule, device="cpu")


def sets_of_labels(labels, sampler, count):
    batches = itertools.islice(itertools.chain.from_iterable(itertools.repeat(sampler)), count)
    return [frozenset(labels[batch].tolist()) for batch in batches]


@pytest.mark.parametrize("side", ["native", "MPerClassSampler", "NoDuplicatesBatchSampler"])
def test_an_epoch(benchmark, measure, scaled, side):
    """Each side gives batches of 256 different labels, with one sample of each."""
    n, size = scaled(10**6), min(BATCH, scaled(10**5) // 4)
    labels = np.random.default_rng(0).permutation(n) % (n // 10)
    row = "An epoch of 10^6 samples in 10^5 labels, none twice in a batch"

    def make():
        return distinct(labels, 1, size)

    if side == "MPerClassSampler":
        samplers = pytest.importorskip("pytorch_metric_learning.samplers")

        def make():
            return samplers.MPerClassSampler(labels, 1, size, length_before_new_iter=n)

    elif side != "native":
        peers, datasets = (
            pytest.importorskip(name) for name in ("sentence_transformers.base.sampler", "datasets")
        )
        texts = datasets.Dataset.from_dict({"anchor": labels.astype(str)})

        def make():
            return peers.NoDuplicatesBatchSampler(texts, size, drop_last=False)

    def epoch():
        return collections.deque(make(), 1)

    assert measure(row, side, epoch, rounds=5 if side == "native" else 1, target=10)
    if side == "native":
        note(benchmark, f"{row}: bytes a sample at the peak", memory_of(epoch)[1] / n, at_most=24)


def test_who_meets_whom(benchmark):
    labels = np.repeat(np.arange(128), 40)
    sets = once(benchmark, lambda: sets_of_labels(labels, distinct(labels, 4, 16, equal_labels=True), 1600))
    pairs = {pair for each in sets for pair in itertools.combinations(sorted(each), 2)}
    own, row = (
        sum(count == 1 for count in collections.Counter(sets).values()),
        "128 equal labels, 1,600 batches of 16",
    )
    note(benchmark, f"{row}: pairs that meet", len(pairs) / (128 * 127 / 2), "%", at_least=0.99)
    note(benchmark, f"{row}: batches with a set of their own", own / len(sets), "%", at_least=0.9)

    labels = np.repeat(np.arange(10), np.random.default_rng(0).integers(900, 1100, 10))
    sampler = distinct(labels, 4, 8)
    found = len(set(sets_of_labels(labels, sampler, len(sampler))))
    note(benchmark, "10 labels of about 1,000 samples, 8 a batch: sets in a lap, of 45", found, at_least=43)
