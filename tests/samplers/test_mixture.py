import functools
import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpusampler import Discrete, Linear, MixtureSampler
from gpusampler.classic import mixture
from gpusampler.classic.quotas import quota_ends
from tests import model
from tests.samplers.support import epochs, flat, take

WEIGHT = st.sampled_from([0, 1, 2, 0.1, 1e-300, 1e300])


def by_source(ids, sizes):
    return np.bincount(np.searchsorted(np.cumsum(sizes), ids, side="right"), minlength=len(sizes))


@pytest.mark.slow
@settings(max_examples=40)
@given(
    sizes=st.lists(st.integers(1, 30), min_size=1, max_size=5),
    period=st.integers(1, 11),
    feedback=st.booleans(),
    data=st.data(),
)
def test_equals_the_model(backend, sizes, period, feedback, data):
    rows = st.lists(
        st.lists(WEIGHT, min_size=len(sizes), max_size=len(sizes)).filter(any), min_size=3, max_size=3
    )
    schedule = Discrete(data.draw(rows), [2, 7])
    options = {"batch_size": 3, "rank": 1, "world_size": 2, "steps_per_epoch": period, "seed": 8}
    sampler = MixtureSampler(sizes, schedule.__call__ if feedback else schedule, **options)
    sources = [range(a, b) for a, b in itertools.pairwise([0, *itertools.accumulate(sizes)])]
    stream = model.mixture(sources, list(map(schedule, range(5 * period))), 6, period, 8, feedback=feedback)
    expected = [stream[i : i + 3] for i in range(3, len(stream), 6)]
    assert epochs(sampler, 5) == expected
    sampler.seek(4 * period)
    assert [batch.tolist() for batch in sampler.tensors()] == expected[4 * period :]


@pytest.mark.parametrize("first", [0, 5, 2**32 - 3, 2**50])
@pytest.mark.parametrize("per_epoch", [1, 2, 13, 64, 10**15])
def test_the_quotas_of_many_periods_are_the_sum_of_each(first, per_epoch):
    shares = np.cumsum([3, 0, 1, 977, 40])
    ends = functools.partial(quota_ends, shares, 33, 0xB7E151628AED2A6A, per_epoch=per_epoch)
    for periods in (1, 2, 7, 64, 100):
        assert ends(first, periods).tolist() == sum(ends(first + i) for i in range(periods)).tolist()
    halves = ends(0, 2**40 + 5) + ends(2**40 + 5, 2**40 - 5)
    assert halves.tolist() == ends(0, 2**41).tolist()
    assert np.allclose(halves / 2**41, shares * 33 / shares[-1], rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    ("weights", "temperature"),
    [
        (None, 1),
        (None, 2.5),
        ([1, 1, 1, 1], 1),
        ([1e-9, 1, 0, 1e-3], 1),
        ([5e-324, 1e308, 1e308, 0], 1),
        ([1, 2, 3, 4], 0.01),
    ],
)
def test_each_epoch_meets_the_shares_to_within_one(backend, weights, temperature):
    sizes = [3, 500, 40, 10**12]
    sampler = MixtureSampler(sizes, weights, temperature=temperature, batch_size=101, steps_per_epoch=10)
    raised = [Fraction(weight ** (1 / temperature)) for weight in weights or sizes]
    for _ in range(4):
        for count, share in zip(by_source(flat(sampler), sizes), raised, strict=True):
            assert abs(count - 1010 * share / sum(raised)) < 1 + 1e-9
            assert share or not count


@pytest.mark.slow
@pytest.mark.parametrize("steps", [2, 43, 64, 171])
def test_under_feedback_each_step_and_each_epoch_meet_the_shares_to_within_one(backend, steps):
    sizes = [50] * 40
    rows = np.random.default_rng(steps).integers(0, 30, (2, 40)) ** 3
    sampler = MixtureSampler(
        sizes, lambda step: rows[int(step >= steps + 1)], batch_size=23, steps_per_epoch=steps
    )
    counts = np.array([by_source(batch, sizes) for batch in epochs(sampler, 3)]).reshape(3, steps, 40)
    for epoch, row in zip(counts[::2], rows, strict=True):  # the weights change within the middle one
        assert (abs(epoch * row.sum() - 23 * row) < row.sum()).all()
        assert (abs(epoch.sum(0) * row.sum() - 23 * steps * row) < row.sum()).all()


@pytest.mark.slow
def test_feedback_that_changes_at_every_step_favours_no_source(backend):
    rows = [[1, 3, 0], [0, 3, 1]]
    sampler = MixtureSampler([9, 9, 9], lambda step: rows[step % 2], batch_size=1, steps_per_epoch=64)
    counts = by_source(flat(epochs(sampler, 25)), [9, 9, 9])
    assert counts.tolist() == pytest.approx([200, 1200, 200], abs=50)


def test_no_sample_gets_two_views_ahead_within_its_source(backend):
    sizes = [7, 300, 2000]
    sampler = MixtureSampler(sizes, Discrete([[5, 1, 1], [1, 3, 2]], [13]), batch_size=37, steps_per_epoch=9)
    views = np.zeros(sum(sizes), int)
    for _ in range(25):
        views += np.bincount(flat(sampler), minlength=len(views))
        assert all(np.ptp(source) <= 1 for source in np.split(views, [7, 307]))
    assert views[0] > 100
    assert views.min() >= 1


def test_sizes_may_be_the_datasets(backend):
    datasets = [list("abc"), torch.utils.data.TensorDataset(torch.arange(9))]
    assert list(MixtureSampler(datasets, batch_size=4)) == list(
        MixtureSampler(np.array([3, 9]), batch_size=4)
    )


@pytest.mark.parametrize(
    "convert",
    [
        list,
        lambda x: torch.tensor(x).bfloat16(),
        lambda x: np.array(x) * 2**60,
        lambda x: ["abc"[i // 2 + 1] for i in x],
    ],
)
def test_from_labels_balances_the_classes_in_ascending_order(backend, convert):
    labels = [2 if i % 10 else -2 if i % 20 else 0 for i in range(200)]
    for weights, expected in [(None, [70, 70, 70]), ([0, 1, 2], [0, 70, 140])]:
        ids = flat(MixtureSampler.from_labels(convert(labels), weights, batch_size=30))
        assert [sum(labels[i] == label for i in ids) for label in (-2, 0, 2)] == expected
    classes = [[i for i in range(200) if labels[i] == label] for label in (-2, 0, 2)]
    assert ids == model.mixture(classes, [[0, 1, 2]] * 7, 30, 7, 0)


def test_more_classes_than_fit_16_bits(backend):
    labels = np.arange(70_000)[::-1]
    weights = np.zeros(70_000)
    weights[[3, 69_998]] = 1
    sampler = MixtureSampler.from_labels(labels, weights, batch_size=4, steps_per_epoch=1)
    assert sorted(flat(sampler)) == [1, 1, 69_996, 69_996]


def test_temperature_ignores_the_decimal_context_of_the_caller():
    import decimal

    expected = mixture.shares([1, 4, 9], 2)
    with decimal.localcontext(decimal.Context(3, decimal.ROUND_UP, traps=list(decimal.getcontext().traps))):
        assert mixture.shares([1, 4, 9], 2) == expected
    assert [share / expected[0] for share in expected] == pytest.approx([1, 2, 3], rel=1e-15)


@pytest.mark.parametrize(
    ("sizes", "weights", "options", "error", "message"),
    [
        ([3, 0], [1, 1], {}, ValueError, "must be 0 for source 1, which is empty"),
        ([3, 0], Discrete([[1, 0], [1, 2]], [5]), {}, ValueError, "weights at step 5 must be 0 for source 1"),
        ([3, 4], [1], {}, ValueError, "each of the 2 sources; found 1"),
        ([3, 4], [1, -1], {}, ValueError, "not negative; found -1 for source 1"),
        ([3, 4], [1, math.nan], {}, ValueError, "finite"),
        ([3, 4], [0, 0], {}, ValueError, "only zeros"),
        ([3, 4], Linear(0, 1, 5), {}, TypeError, "weights must be a list"),
        ([3, 4], Discrete([1, 2], [5]), {}, TypeError, "weights must be an array"),
        ([3, -4], None, {}, ValueError, r"sizes\[1\] must be at least 0"),
        ([3, 4.5], None, {}, TypeError, r"sizes\[1\] must be an int"),
        ([], None, {}, ValueError, "number of sources"),
        ([0], None, {}, ValueError, "sum of sizes"),
        ([2**60, 1], None, {}, ValueError, "sum of sizes"),
        ([3, 4], None, {"temperature": 0}, ValueError, "temperature must be above 0"),
    ],
)
def test_errors_at_construction(backend, sizes, weights, options, error, message):
    with pytest.raises(error, match=message):
        MixtureSampler(sizes, weights, batch_size=2, **options)


def test_bad_labels():
    with pytest.raises(ValueError, match="labels must not hold NaN"):
        MixtureSampler.from_labels([1.0, math.nan], batch_size=2)
    with pytest.raises(ValueError, match="labels must have a value for every sample"):
        MixtureSampler.from_labels([None, "a"], batch_size=2)


def test_a_long_epoch_is_cut_into_the_blocks_of_the_model(backend):
    sizes, weights = [4000, 0, 9000, *[700] * 9], [50, 0, 31, *[0.02] * 9]
    sampler = MixtureSampler(sizes, weights, batch_size=7, steps_per_epoch=1900, seed=4)
    sources = [range(a, b) for a, b in itertools.pairwise([0, *itertools.accumulate(sizes)])]
    expected = model.mixture(sources, [weights] * 1900, 7, 1900, 4)
    assert flat(sampler) == expected
    for step in (632, 633, 634, 1266, 1267, 1899):
        sampler.seek(step)
        assert next(iter(sampler)) == expected[7 * step : 7 * step + 7]


def test_a_run_that_stops_early_still_goes_through_a_small_source_in_laps(backend):
    sampler = MixtureSampler([10**9, 10_000], [0.9, 0.1], batch_size=100)
    small = [index for index in flat(take(sampler, 1100)) if index >= 10**9]
    assert len(set(small[:9500])) == 9500
    assert len(set(small[:10_700])) == 10_000


def test_class_weights_by_name(backend):
    labels = ["dog"] * 90 + ["cat"] * 10
    counts = pytest.importorskip("pandas").Series(labels).value_counts()
    for weights in (1 / counts, {"dog": 1, "cat": 9}):
        ids = flat(MixtureSampler.from_labels(labels, weights, batch_size=100))
        assert sum(index >= 90 for index in ids) == 90
    assert set(flat(MixtureSampler.from_labels([5, 3], {5: 1, 3: 0}, batch_size=4))) == {0}
    with pytest.raises(ValueError, match=r"exactly the sources as keys; they differ in \['cat'\]"):
        MixtureSampler.from_labels(labels, {"dog": 1}, batch_size=4)


def test_sources_by_name_or_as_a_concat_dataset(backend):
    expected = list(MixtureSampler([9, 3], [1, 2], batch_size=4))
    assert list(MixtureSampler({"web": 9, "code": 3}, {"code": 2, "web": 1}, batch_size=4)) == expected
    joined = torch.utils.data.ConcatDataset([range(1, 10), range(1, 4)])
    assert list(MixtureSampler(joined, [1, 2], batch_size=4)) == expected
    with pytest.raises(TypeError, match="found one Subset"):
        MixtureSampler(torch.utils.data.Subset(joined, [0, 1]), batch_size=4)
