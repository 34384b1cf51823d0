"""What the curriculum promises, checked on what it draws."""

import math
from collections import Counter

import numpy as np
import pytest
import torch
from scipy import stats

from gpusampler import CurriculumSampler, Discrete, Linear, Metric, Root
from tests.samplers.support import epochs, flat, take

IDS = np.arange(1000)


def test_clusters_contribute_by_size_and_give_every_member_before_any_twice(backend):
    sampler = CurriculumSampler(
        Metric(IDS, Discrete([99, 399, 999], [1, 2])), batch_size=10, steps_per_epoch=7
    )
    views = np.zeros(1000, int)
    for epoch in range(60):
        these = np.bincount(flat(sampler), minlength=1000)
        views += these
        assert all(np.ptp(cluster) <= 1 for cluster in np.split(views, [100, 400]))
        if epoch:
            assert [part.sum() for part in np.split(these, [100, 400])] == [7, 21, 42]


@pytest.mark.slow
def test_tiny_clusters_get_their_share_in_the_long_run(backend):
    sampler = CurriculumSampler(Metric(IDS, Discrete([0, 2, 999], [1, 2])), batch_size=30, steps_per_epoch=1)
    sampler.seek(2)
    views = np.bincount(flat(epochs(sampler, 400)))
    assert abs(views[0] - 12) <= 2
    assert abs(views[1:3].sum() - 24) <= 3


@pytest.mark.parametrize("unseen_first", [False, True])
def test_an_epoch_over_a_constant_pool_misses_nothing(backend, unseen_first):
    sampler = CurriculumSampler(Metric(IDS, Linear(0, 999, 16)), batch_size=64, unseen_first=unseen_first)
    assert len(set(flat(sampler))) < 1000
    later = [flat(sampler) for _ in range(3)]
    assert all(set(epoch) == set(IDS) for epoch in later)
    assert later[0] != later[1]


@pytest.mark.parametrize(("unseen_first", "low", "high"), [(False, 0.355, 0.375), (True, 0, 0.011)])
def test_how_much_a_one_epoch_ramp_never_shows(backend, unseen_first, low, high):
    metric = Metric(np.arange(50_000), Linear(1, 100, 500), by="percentile")
    seen = set(flat(CurriculumSampler(metric, batch_size=100, unseen_first=unseen_first)))
    assert low <= 1 - len(seen) / 50_000 <= high


def test_unseen_first_repeats_nothing_while_something_is_unseen(backend):
    sampler = CurriculumSampler(
        Metric(IDS, Linear(99, 999, 9)), batch_size=50, steps_per_epoch=3, unseen_first=True
    )
    assert len(set(flat(epochs(sampler, 6)))) == 900


def test_a_batch_is_full_even_from_a_pool_of_one(backend):
    assert list(CurriculumSampler(Metric([3, 0, 3], Discrete([1], [])), batch_size=8)) == [[1] * 8]


def test_ties_favour_no_part_of_the_dataset(backend):
    pool = CurriculumSampler(
        Metric(np.zeros(20_000), Discrete([10], []), by="percentile"), batch_size=1
    ).pool(0)
    assert len(pool) == 2000
    assert stats.chisquare(np.bincount(pool.cpu().numpy() // 1000)).pvalue > 1e-4


def test_percentiles_are_read_as_written(backend):
    sampler = CurriculumSampler(
        Metric(IDS, Discrete([0.1, 0.7, 1e-9], [1, 2]), by="percentile"), batch_size=1
    )
    assert [sampler.pool_size(step) for step in range(3)] == [1, 7, 1]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_a_difficulty_is_rounded_to_the_values_dtype(backend, dtype):
    written = [1e-7, 0.1, 0.3, 0.7, 1000.1]
    sampler = CurriculumSampler(
        Metric(torch.tensor(written, dtype=dtype), Discrete(written, [1, 2, 3, 4])), batch_size=1
    )
    assert [sampler.pool_size(step) for step in range(5)] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("faintness", [1, 1e-12, 1e-300])
def test_weights_keep_their_proportions_in_every_pool(backend, faintness):
    weights = [1 * faintness, 0, 3 * faintness, 4 * faintness, 8, 0]
    sampler = CurriculumSampler(Metric(range(6), Discrete([3, 5], [1])), weights=weights, batch_size=20_000)
    for pool in (weights[:4], weights):
        counts = np.bincount(flat(sampler), minlength=6)[: len(pool)]
        shares = np.array(pool) / sum(pool)
        assert counts.sum() == 20_000
        assert np.all(np.abs(counts - 20_000 * shares) <= 4 * np.sqrt(20_000 * shares))


def test_difficulties(backend):
    metrics = {"z": Metric(IDS, Linear(8, 1008, 100)), "a": Metric(IDS / 10, Root(1.0, 101.0, 100))}
    sampler = CurriculumSampler(metrics, batch_size=4)
    assert list(sampler.difficulties(25).items()) == [("z", 258), ("a", 51.0)]
    assert sampler.difficulties(10**15) == {"z": 1008, "a": 101.0}
    assert CurriculumSampler(metrics["z"], batch_size=4).difficulties(0) == {"difficulty": 8}


@pytest.mark.slow
def test_a_far_seek_lands_where_iteration_would(backend):
    def make():
        return CurriculumSampler(
            Metric(IDS, Linear(20, 999, 700, increment=70)), batch_size=9, steps_per_epoch=2
        )

    walked, sampler = epochs(make(), 450), make()
    for step in (898, 0, 701, 512, 333):
        sampler.seek(step)
        assert next(iter(sampler)) == walked[step]


def test_changing_an_input_later_changes_nothing(backend):
    values, weights = IDS.copy(), IDS + 1.0
    sampler = CurriculumSampler(
        Metric(values, Linear(999, 99, 9, increment=300)), weights=weights, batch_size=50
    )
    expected = list(sampler)
    values[:], weights[:] = 0, -1
    sampler.seek(0)
    assert list(sampler) == expected


class Coach:
    def __init__(self, *difficulties):
        self.difficulties, self.asked = difficulties, []

    def __call__(self, step):
        self.asked.append(step)
        return self.difficulties[min(step, len(self.difficulties) - 1)]


def test_feedback_is_asked_once_a_step_as_its_batch_is_fetched(backend):
    coach = Coach(9, torch.tensor(49), np.float32(19), 59)
    sampler = CurriculumSampler(Metric(IDS, coach), batch_size=100, grad_accum_steps=2)
    batches = iter(sampler)
    assert coach.asked == []
    for i, top in enumerate([9, 9, 49, 49, 19, 19, 59, 59]):
        assert max(next(batches)) <= top
        assert coach.asked == list(range(i // 2 + 1))
    assert sampler.difficulties(2) == {"difficulty": 19}
    for ask in (sampler.difficulties, sampler.pool, sampler.pool_size):
        with pytest.raises(ValueError, match=r"below 4.*already drawn"):
            ask(4)
    take(sampler, 8)
    assert coach.asked == [0, 1, 2, 3]


def test_feedback_is_kept_in_the_state(backend):
    sampler = CurriculumSampler(Metric(IDS, Coach(9, 49, 19, 59)), batch_size=100)
    batches = iter(sampler)
    take(batches, 4)
    forgetful = Coach(59)
    resumed = CurriculumSampler(Metric(IDS, forgetful), batch_size=100)
    take(resumed, 2)
    forgetful.asked.clear()
    resumed.load_state_dict(sampler.state_dict())
    assert list(resumed) == list(batches)
    assert forgetful.asked == list(range(4, 10))
    assert resumed.pool_size(2) == 20


@pytest.mark.parametrize("weights", [None, IDS // 3])
@pytest.mark.parametrize(("bad", "error"), [(-1, ValueError), (math.nan, ValueError), (None, TypeError)])
def test_a_bad_feedback_value_loses_nothing(backend, weights, bad, error):
    coach = Coach(9, 19, bad)
    sampler = CurriculumSampler(Metric(IDS, coach), weights=weights, batch_size=100)
    with pytest.raises(error, match="step 2"):
        list(sampler)
    coach.difficulties = (9, 19, 29)
    state = sampler.state_dict()
    sampler.load_state_dict(state)
    assert list(sampler) == list(CurriculumSampler(Metric(IDS, coach), weights=weights, batch_size=100))[2:]


@pytest.mark.slow
def test_the_pool_sizes_of_many_stages(backend):
    sampler = CurriculumSampler(
        Metric(np.arange(3000)[::-1], Linear(0, 2999, 2999, increment=1)), batch_size=2
    )
    assert [sampler.pool_size(step) for step in (0, 255, 256, 2999)] == [1, 256, 257, 3000]
    assert Counter(min(batch) >= 2999 - step for step, batch in enumerate(take(sampler, 300))) == {True: 300}


def constant(difficulty, values=(3, 4, 5), **options):
    return Metric(values, Discrete([difficulty], []), **options)


@pytest.mark.parametrize(
    ("metrics", "options", "error", "message"),
    [
        (
            {"len": constant(2)},
            {},
            ValueError,
            "step 0: metric 'len' has difficulty 2, and its smallest value is 3",
        ),
        (Metric([3, 4], Discrete([4, 2.5], [7])), {}, ValueError, "empty at step 7: .* difficulty 2.5"),
        (constant(0, by="percentile"), {}, ValueError, "empty at step 0: .* difficulty 0%"),
        (constant(101, by="percentile"), {}, ValueError, "must be from 0 to 100; found 101"),
        (
            {"a": constant(3), "b": constant(3, (5, 4, 3))},
            {},
            ValueError,
            "passes all metrics: metric 'a' .* 'b'",
        ),
        ({"a": constant(3), "b": constant(3, (3, 4))}, {}, ValueError, "lengths {'a': 3, 'b': 2}"),
        (constant(9, (1.0, math.nan)), {}, ValueError, "must not hold NaN; found nan at index 1"),
        (constant(9, (1.0, -math.nan)), {}, ValueError, "must not hold NaN"),
        (constant([1, 2]), {}, TypeError, "difficulty of 'difficulty' at step 0 must be an int or a float"),
        ({}, {}, ValueError, "metrics must not be empty"),
        ([1, 2], {}, TypeError, "metrics must be a Metric or a dict"),
        ({"a": [1, 2]}, {}, TypeError, "must map names to Metric"),
        (constant(9), {"batch_size": 0}, ValueError, "batch_size must be from 1 to .* found 0"),
        (constant(9), {"batch_size": 2.0}, TypeError, "batch_size must be an int; found 2.0"),
        (constant(9), {"batch_size": True}, TypeError, "batch_size must be an int"),
        (constant(9), {"grad_accum_steps": 0}, ValueError, "grad_accum_steps must be at least 1"),
        (constant(9), {"steps_per_epoch": 0}, ValueError, "steps_per_epoch must be from 1"),
        (constant(9), {"seed": -1}, ValueError, r"seed must be from 0 to 2\^64 - 1; found -1"),
        (constant(9), {"unseen_first": "no"}, TypeError, "unseen_first must be True or False"),
        (constant(9), {"weights": [1, 1, 1], "unseen_first": True}, ValueError, "unseen_first must be False"),
        (constant(9), {"weights": [1, 1]}, ValueError, "each of the 3 samples; found 2"),
        (constant(3), {"weights": [0, 1, 1]}, ValueError, "zero in a pool; they are at step 0"),
    ],
)
def test_errors_at_construction(backend, metrics, options, error, message):
    with pytest.raises(error, match=message):
        CurriculumSampler(metrics, **{"batch_size": 2, **options})


def test_metric_errors():
    with pytest.raises(TypeError, match="schedule must be"):
        Metric([1], 5)
    with pytest.raises(TypeError, match="schedule must be"):
        Metric([1], Linear)
    with pytest.raises(ValueError, match=r"by must be .* found 'rank'"):
        Metric([1], Linear(0, 1, 1), by="rank")


def test_a_subclass_that_overrides_the_call_is_obeyed(backend):
    class WarmUp(Linear):
        def __call__(self, step):
            return 10 if step < 2 else super().__call__(step)

    sampler = CurriculumSampler(Metric(IDS, WarmUp(500, 999, 10)), batch_size=100)
    assert [max(batch) <= 10 for batch in take(sampler, 3)] == [True, True, False]


@pytest.mark.parametrize(
    ("fixed", "message"),
    [
        (Metric(IDS, Linear(10, 150, 140), by="percentile"), "found 101"),
        (Metric(IDS, Discrete([5, -1], [70])), "step 70"),
    ],
)
def test_a_fixed_schedule_beside_feedback_is_checked_at_construction(backend, fixed, message):
    with pytest.raises(ValueError, match=message):
        CurriculumSampler({"fixed": fixed, "live": Metric(IDS, lambda step: 999)}, batch_size=4)


@pytest.mark.parametrize(
    ("schedule", "by", "message"),
    [
        (Linear(0.1, 1.0, 10), "percentile", "more than 1%: percentiles run from 0 to 100"),
        (Linear(20, 100, 10), "value", "every sample from the start, as its largest value is 0.999"),
        (Linear(0, 1, 10), "value", "moves only by whole numbers"),
        (Linear(0, 1, 10, increment=1), "value", None),
        (Linear(0.0, 1.0, 10), "value", None),
        (Linear(20, 100, 10), "percentile", None),
    ],
)
def test_a_ramp_in_the_wrong_units_warns(backend, recwarn, schedule, by, message):
    CurriculumSampler(Metric(IDS / 1000, schedule, by=by), batch_size=4)
    assert [message in str(each.message) for each in recwarn] == [True] * bool(message)
