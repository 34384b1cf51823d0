"""Batches of different labels, of tuples and sizes by label, and split among ranks."""

import itertools
from collections import Counter

import numpy as np
import pytest

from gpusampler import DataSampler, Discrete, Grouped, Source
from tests.blend.model import Data, Job, Model
from tests.blend.support import build, endless, saved, side_by_side, steps
from tests.samplers.support import flat, take

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
COUNTS = {
    "equal": [6] * 20,
    "uneven": [1 + i * 7 % 13 for i in range(40)],
    "a few large": [52, 50, 47, 31, *[3] * 12],
    "as many as groups": [4, 3, 4, 4],
}


def labels_of(counts):
    return np.random.default_rng(0).permutation(np.repeat(np.arange(len(counts)) * 3 - 5, counts))


def distinct(labels, size, groups, **options):
    rule = Grouped(size, groups, distinct=True, equal_labels=options.pop("equal_labels", False))
    return DataSampler(Source(len(labels), labels=labels), batch_size=rule, **options)


def labels_in(batch, labels, size):
    """Return the label of each group."""
    groups = labels[batch].reshape(-1, size)
    assert (groups == groups[:, :1]).all()
    return groups[:, 0].tolist()


@pytest.mark.parametrize("counts", COUNTS)
@pytest.mark.parametrize("equal_labels", [False, True])
def test_laps_of_several_sets_equal_the_model(backend, counts, equal_labels):
    labels, rule = labels_of(COUNTS[counts]), Grouped(1, 4, distinct=True, equal_labels=equal_labels)
    job = Job({"a": Data(len(labels), labels=labels.tolist())}, batch_size=rule, batches=60, seed=5)
    assert take(endless(build(job)), 60) == Model(job).draw()


def test_batches_are_the_same_however_many_are_filled_at_once(monkeypatch):
    sampler = distinct(labels_of(COUNTS["uneven"]), 2, 4, grad_accum_steps=30)
    expected = steps(sampler, 0, 2)
    with sampler._using() as stream:
        monkeypatch.setattr(stream.backend, "largest_block", 100)
    assert steps(sampler, 0, 2) == expected


@pytest.mark.parametrize("counts", COUNTS)
@pytest.mark.parametrize(("size", "groups"), [(2, 4), (3, 2), (4, 1)])
def test_no_label_comes_twice_in_a_batch_and_each_lap_shows_every_sample(counts, size, groups):
    labels = labels_of(COUNTS[counts])
    sampler = distinct(labels, size, groups)
    assert len(sampler) == -(-sum(-(-count // size) for count in COUNTS[counts]) // groups)
    for lap in (list(sampler) for _ in range(3)):
        assert {len(set(labels_in(batch, labels, size))) for batch in lap} == {groups}
        assert set(flat(lap)) == set(range(len(labels)))


def test_a_label_too_large_for_a_lap_goes_on_in_the_next():
    labels = labels_of([60, *[2] * 10])
    with pytest.warns(
        UserWarning, match="1 labels .* shows 50% of the groups, and those labels go on in the next"
    ):
        sampler = distinct(labels, 2, 2)
    laps = [flat(sampler) for _ in range(6)]
    assert all(set(np.flatnonzero(labels != -5)) <= set(lap) for lap in laps)
    for three in (laps[:3], laps[3:]):
        assert sorted(i for i in flat(three) if labels[i] == -5) == np.flatnonzero(labels == -5).tolist()


def test_equal_labels_come_equally_often_and_each_walks_its_own_samples():
    labels = labels_of([2, 4, 6, 8, 12, 16])
    sampler = distinct(labels, 2, 3, equal_labels=True)
    shown = Counter(flat(flat(sampler) for _ in range(6)))
    for label in set(labels):
        own = np.flatnonzero(labels == label)
        assert [shown[i] for i in own] == [48 // len(own)] * len(own)


def test_a_batch_is_of_one_source_and_a_sample_without_a_label_is_its_own():
    texts = np.arange(90) % 30
    sources = [Source(90, labels=texts), Source(40, exclude=[3])]
    batches = take(endless(DataSampler(sources, [1, 3], batch_size=Grouped(1, 8, distinct=True))), 80)
    assert Counter(sum(i < 90 for i in batch) for batch in batches) == {8: 20, 0: 60}
    assert all(len({texts[i] if i < 90 else i for i in batch}) == 8 for batch in batches)
    assert set(flat(batches)) == set(range(130)) - {93}


def test_who_meets_whom_is_random():
    labels = labels_of([200] * 128)
    sets = [frozenset(labels[batch]) for batch in distinct(labels, 1, 16)]
    pairs = {pair for each in sets for pair in itertools.combinations(sorted(each), 2)}
    assert len(sets) == 1600
    assert len(pairs) > 0.99 * 128 * 127 / 2
    assert sum(count == 1 for count in Counter(sets).values()) > 0.9 * 1600
    labels = labels_of([400] * 10)
    assert len({frozenset(labels[batch]) for batch in distinct(labels, 1, 8)}) >= 43


def test_a_change_of_members_begins_a_new_lap_and_counts_only_what_was_drawn():
    labels = labels_of(COUNTS["equal"])
    old = distinct(labels, 2, 4)
    take(old, 4)
    new = DataSampler(Source(120, labels=labels, exclude=[7]), batch_size=Grouped(2, 4, distinct=True))
    assert new.continue_from(saved(old)).stats(4)["0/drawn"] == 32
    assert set(flat(steps(new, 4, 19))) == set(range(120)) - {7}


SHAPES = [(256, 384), (384, 256), (320, 320)]


@pytest.mark.parametrize("given", [list, np.array])
@pytest.mark.parametrize("world_size", [1, 2])
def test_each_bucket_has_its_own_size_and_ranks_share_a_bucket(backend, given, world_size):
    shapes, sizes = [SHAPES[i * i % 7 % 3] for i in range(70)], dict(zip(SHAPES, [2, 4, 6], strict=True))
    options = {"batch_size": Grouped(sizes), "split_batches": True, "world_size": world_size}
    ranks = [DataSampler(Source(70, labels=given(shapes)), rank=r, **options) for r in range(world_size)]
    together = side_by_side(ranks)
    for batches in together:
        (shape,) = {shapes[i] for i in flat(batches)}
        assert {len(batch) for batch in batches} == {sizes[shape] // world_size}
    assert set(flat(flat(together))) == set(range(70))


@pytest.mark.parametrize(
    "batch_size",
    [12, Discrete([12, 24], [2]), Grouped(12), Grouped(2, 6), Grouped(3, 4, distinct=True)],
    ids=str,
)
def test_split_batches_are_equal_slices_of_the_batches_of_one_rank(batch_size):
    def make(**options):
        sources = [Source(200, labels=np.arange(200) % 9), 50]
        return DataSampler(sources, batch_size=batch_size, grad_accum_steps=2, **options)

    for world_size in (2, 3, 4):
        ranks = [make(split_batches=True, rank=rank, world_size=world_size) for rank in range(world_size)]
        assert ranks[0].batch_size == (None if isinstance(batch_size, Discrete) else 12 // world_size)
        together = side_by_side(ranks)
        assert [flat(batches) for batches in together] == list(make())
        assert all(len(set(map(len, batches))) == 1 for batches in together)


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.uint32, np.uint64, np.float32])
def test_a_size_finds_its_label_in_any_dtype(dtype):
    source = Source(5, labels=np.array([3, 100, 3, 100, 100], dtype))
    assert sorted(map(sorted, DataSampler(source, batch_size=Grouped({3: 2, 100: 3})))) == [[0, 2], [1, 3, 4]]
