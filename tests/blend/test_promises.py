"""The promises of docs/data-sampler.md, by checks that know nothing of the stream."""

import dataclasses
import itertools
from collections import Counter
from random import Random

import numpy as np
import pytest

from gpusampler import DataSampler, Discrete, Linear, Metric, Packed, Padded, Source
from tests.blend import model
from tests.blend.model import Data, Job
from tests.blend.options import OPTIONS, random_options
from tests.blend.random_jobs import changed, random_job
from tests.blend.support import build, endless, saved, steps

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

EXCEPTIONS = {"Grouped", "exact_epochs", "balance in stretches", "Pieces", "Windows"}
WITH_PLAIN_LAPS = [name for name in OPTIONS if name not in EXCEPTIONS]


def seen_after(seen, pool, drawn):
    """Check what a source gave in one step, in any order. Return what its lap has seen then."""
    assert set(drawn) <= pool
    left, seen = Counter(drawn), set() if pool and pool <= seen else seen
    while pool and left.total() >= len(pool - seen):
        assert pool - seen <= set(left), "a lap ended without some of its pool"
        left, seen = left - Counter(pool - seen), set()
    assert left.total() == len(set(left) - seen), "a sample came again within a lap"
    return seen | set(left)


@pytest.mark.parametrize(
    ("seen", "drawn"), [({1}, [1]), (set(), [2, 2]), ({1}, [2, 2, 1]), (set(), [4]), ({1, 2}, [3, 1, 1])]
)
def test_the_check_of_laps_can_fail(seen, drawn):
    with pytest.raises(AssertionError):
        seen_after(seen, {1, 2, 3}, drawn)


def check_laps(seed):
    random = Random(seed)
    rule = ["an int", "Packed", "an int", "Padded"][seed % 4]
    job = random_job(random, random_options(random, {rule}, WITH_PLAIN_LAPS, share=0.35))
    sampler, seen, step = build(job), {}, 0
    for _ in range(8):
        firsts = {
            name: model.first_steps(data, job.in_ints.budget) for name, data in job.in_ints.sources.items()
        }
        for _ in range(random.choice([0, 1, 2, 3, 8])):
            batch, start = sampler.batch_at(step).tolist()[:: job.repeats], 0
            for name, data in job.sources.items():
                pool = {sample for sample, first in firsts[name].items() if first <= step}
                drawn = [index - start for index in batch if start <= index < start + data.size]
                seen[name], start = seen_after(seen.get(name, set()), pool, drawn), start + data.size
            step += 1
        new = changed(random, job, WITH_PLAIN_LAPS)
        job, sampler, old = new, build(new), build(new).continue_from(sampler, step)
        sampler.load_state_dict(saved(old))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(32))
def test_no_sample_comes_again_before_its_pool_has_through_any_changes(seed):
    check_laps(seed)


WEIGHTS = {
    "even": lambda random: random.random(10) + 0.01,
    "skewed": lambda random: 10 ** random.uniform(-4, 0, 10),
    "zeros": lambda random: random.random(10) * (random.permutation(10) < random.integers(1, 9)),
    "one large": lambda random: random.random(10) + 300 * (np.arange(10) == random.integers(10)),
}


def worst_miss(kind, seed, batch_size, by_takeover=False):
    """Return how far any step, or any run of steps from the first, is from a share."""
    random = np.random.default_rng(seed)
    rows, until = [WEIGHTS[kind](random).tolist() for _ in range(101)], random.integers(1, 4, 101).cumsum()
    schedule = Discrete(rows, until[:-1].tolist())
    sampler, misses = DataSampler([50] * 10, schedule, batch_size=batch_size, seed=seed), []
    for step in range(until[-1]):
        weights = np.array(schedule(step))
        if by_takeover and step in until:
            sampler = DataSampler([50] * 10, weights, batch_size=batch_size).continue_from(sampler, step)
        counts = np.bincount(np.array(sampler.batch_at(step).tolist()) // 50, minlength=10)
        assert not counts[weights == 0].any()
        misses.append(counts - batch_size * weights / weights.sum())
    return max(np.abs(misses).max(), np.abs(np.cumsum(misses, axis=0)).max())


@pytest.mark.parametrize("kind", WEIGHTS)
@pytest.mark.parametrize(("batch_size", "by_takeover"), [(1, False), (7, True), (32, False), (1000, False)])
def test_ten_sources_meet_their_shares_through_100_changes(kind, batch_size, by_takeover):
    assert worst_miss(kind, batch_size, batch_size, by_takeover) < 4


def test_temperature_evens_out_the_shares():
    batch = DataSampler([1000, 1000], [81, 1], temperature=2, batch_size=1000).batch_at(0)
    assert int((batch < 1000).sum()) == 900


@pytest.mark.parametrize("weights", [[1, 1], [3, 1], [1, 1, 1, 1], [70, 29, 1]])
@pytest.mark.parametrize("batch_size", [1, 3, Packed(1)], ids=str)
@pytest.mark.parametrize("shuffle", [True, False])
def test_no_rank_or_micro_batch_favours_a_source(weights, batch_size, shuffle):
    sources = [Source(10, lengths=[1] * 10, shuffle=shuffle or batch_size == Packed(1)) for _ in weights]
    count, shares = 2000, np.array(weights) / sum(weights)
    for rank in range(4):
        options = {"rank": rank, "world_size": 4, "grad_accum_steps": 2, "steps_per_epoch": count}
        batches = np.array(list(DataSampler(sources, weights, batch_size=batch_size, **options)))
        for place in batches.reshape(count, -1).T:
            found = np.bincount(place // 10, minlength=len(weights)) / count
            assert (abs(found - shares) < 4.5 * np.sqrt(shares * (1 - shares) / count)).all()


def _editable(batch_size=4, levels=(30, 50, 70), second=(1, 2), last=(5, 1), cut=9):
    random = Random(0)
    values, lengths = ([random.randint(1, 12) for _ in range(200)] for _ in range(2))
    metric = values, Discrete(list(levels), [4, cut]), "percentile"
    sources = {"a": Data(200, metrics=(metric,), lengths=lengths), "b": Data(30, lengths=lengths[:30])}
    weights = second and Discrete([[1, 1], list(second), list(last)], [3, cut])
    return Job(sources, weights, batch_size=batch_size, batches=2)


@pytest.mark.parametrize("batch_size", [4, Packed(40), Padded(40)], ids=str)
@pytest.mark.parametrize("second", [(1, 2), None])
@pytest.mark.parametrize(
    "edit", [{"levels": (30, 50, 100)}, {"levels": (30, 50, 50)}, {"last": (0, 1), "cut": 11}], ids=str
)
def test_editing_the_future_changes_no_earlier_batch_and_earlier_states_load(batch_size, second, edit):
    old, new = (
        build(_editable(batch_size, second=second)),
        build(_editable(batch_size, second=second, **edit)),
    )
    assert steps(old, 0, 9) == steps(new, 0, 9)
    expected = steps(new, 9, 14)
    assert steps(old, 9, 14) != expected
    for step in (0, 5, 9):
        old.seek(step)
        new.load_state_dict(saved(old))
        assert (new.step, steps(new, 9, 14)) == (step, expected)
    old.seek(10)
    with pytest.raises(ValueError, match=r"before step 10.*continue_from"):
        new.load_state_dict(saved(old))


def test_a_batch_may_grow_later_than_a_saved_state():
    old, new = build(_editable()), build(_editable(Discrete([4, 6], [9])))
    old.seek(9)
    new.load_state_dict(saved(old))
    assert steps(old, 0, 9) == steps(new, 0, 9)
    assert (new.batch_size, len(next(iter(new)))) == (None, 6)


def test_a_step_that_has_begun_is_no_longer_the_future():
    old, new = build(_editable()), build(_editable(last=(0, 1)))
    old.seek(9)
    next(iter(old))
    with pytest.raises(ValueError, match="differ at step 9, which has begun"):
        new.load_state_dict(saved(old))


@pytest.mark.parametrize("batch_size", [4, Packed(40)], ids=str)
def test_epochs_only_say_where_passes_end(batch_size):
    samplers = [build(_editable(batch_size), steps_per_epoch=count) for count in (1, 7, None)]
    first, *others = (list(itertools.islice(endless(sampler), 120)) for sampler in samplers)
    assert others == [first, first]
    assert [len(sampler) for sampler in samplers[:2]] == [2, 14]


def test_an_epoch_is_all_items_over_those_of_step_0():
    late = Source(70, exclude=[0], metrics=Metric(range(70), Linear(10, 20, 5)))
    assert len(DataSampler([31, late], [1, 0], batch_size=Discrete([9, 1], [1]))) == 12
    assert len(DataSampler([31, late], batch_size=10, repeats=2, rank=1, world_size=2)) == 10


@pytest.mark.parametrize("batch_size", [4, Packed(40), Padded(40)], ids=str)
def test_a_takeover_that_changes_nothing_gives_the_same_batches(backend, batch_size):
    job = _editable(batch_size, levels=(30, 50, 100))
    fewer = dataclasses.replace(job.sources["a"], exclude=[1, 2, 3])
    marked = dataclasses.replace(job, sources={**job.sources, "a": fewer})
    for job, old in [(job, build(job)), (marked, build(marked).continue_from(build(job), 2))]:  # noqa: B020
        for step in (3, 4, 9):
            old.seek(step)
            assert steps(build(job).continue_from(saved(old)), step, 12) == steps(old, step, 12)
