"""A preview's exposure, against really drawing."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpusampler import CurriculumSampler, Discrete, Linear, Metric, Root, preview


def drawn(metrics, steps, **options):
    """Return how often each sample is drawn in a run, on one rank."""
    sampler = CurriculumSampler(metrics, **options)
    batches = itertools.chain.from_iterable(itertools.repeat(sampler))
    ids = list(itertools.chain.from_iterable(itertools.islice(batches, steps)))
    return np.bincount(ids, minlength=sampler._n), sampler


@st.composite
def curricula(draw, *, rising):
    n = draw(st.integers(1, 300))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    metrics = {}
    for name in "ab"[: draw(st.integers(1, 2))]:
        values = rng.integers(0, 100, n)
        values[0] = -1  # so that no pool is empty
        levels = draw(st.lists(st.integers(1, 100), min_size=1, max_size=5))
        until = sorted(draw(st.sets(st.integers(1, 40), min_size=len(levels), max_size=len(levels))))
        schedule = Discrete(sorted(levels) if rising else levels, until)
        metrics[name] = Metric(values, schedule, by=draw(st.sampled_from(["value", "percentile"])))
    options = {
        "batch_size": draw(st.integers(1, 24)),
        "steps_per_epoch": draw(st.none() | st.integers(1, 12)),
        "unseen_first": draw(st.booleans()),
        "seed": draw(st.integers(0, 2**64 - 1)),
    }
    return metrics, options, draw(st.integers(1, 60))


@pytest.mark.slow
@settings(max_examples=150)
@given(curricula(rising=True))
def test_a_rising_curriculum_is_predicted_cluster_by_cluster(case):
    metrics, options, steps = case
    counts, sampler = drawn(metrics, steps, **options)
    found = preview(metrics, steps=steps, **options)
    views, never = found.views.numpy(), found.never.numpy()
    assert views.sum() == pytest.approx(steps * options["batch_size"])
    assert (counts[never == 0] > 0).all()
    assert (counts[never == 1] == 0).all()
    if found.exact:
        assert never.sum() == pytest.approx((counts == 0).sum())
    if steps % sampler.steps_per_epoch == 0:
        assert found.exact
        joined = np.full(len(counts), steps)
        for step in reversed(range(steps)):
            joined[sampler.pool(step).cpu()] = step
        for cluster in (joined == step for step in np.unique(joined)):
            assert views[cluster] == pytest.approx(counts[cluster].mean())
            assert never[cluster] == pytest.approx((counts[cluster] == 0).mean())


@pytest.mark.slow
@settings(max_examples=100)
@given(curricula(rising=False))
def test_any_curriculum_is_right_about_what_is_certain(case):
    metrics, options, steps = case
    counts, sampler = drawn(metrics, steps, **options)
    found = preview(metrics, steps=steps, **options)
    assert found.views.sum() == pytest.approx(steps * options["batch_size"])
    assert (counts[found.never.numpy() == 0] > 0).all()
    assert (counts[found.never.numpy() == 1] == 0).all()
    ever = torch.cat([sampler.pool(step) for step in range(steps)]).unique()
    assert found._run.exposure.left_out == len(counts) - len(ever)


VALUES = np.arange(120)
OTHER = VALUES * 37 % 120
WAVE = Discrete([30, 90, 20, 60, 119, 50], [2, 5, 7, 9, 12])
BY_CHANCE = {
    "inside a whole window": (Metric(VALUES, Discrete([19, 99], [3])), 8, {"steps_per_epoch": 90}),
    "inside a window of quotas": (Metric(VALUES, Discrete([59, 99], [5])), 11, {}),
    "across a lap": (Metric(VALUES, Discrete([49, 119], [5])), 15, {"steps_per_epoch": 19}),
    "among the unseen": (
        Metric(VALUES, Discrete([59, 99], [3])),
        7,
        {"unseen_first": True, "steps_per_epoch": 40},
    ),
    "falling": (Metric(VALUES, WAVE), 15, {}),
    "falling by many levels": (
        {"a": Metric(VALUES, Linear(119, 50, 14)), "b": Metric(OTHER, Linear(50, 119, 14))},
        15,
        {},
    ),
    "falling in one of two": (
        {"a": Metric(VALUES, WAVE), "b": Metric(OTHER, Discrete([40, 90], [4]), by="percentile")},
        15,
        {"unseen_first": True},
    ),
    "weighted": (Metric(VALUES, Root(2, 119, 10)), 15, {"weights": OTHER % 7}),
    "weighted and falling": (Metric(VALUES, WAVE), 15, {"weights": 1.05**OTHER}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BY_CHANCE)
def test_expectations_are_the_means_over_seeds(name):
    metrics, steps, options = BY_CHANCE[name]
    options = {"batch_size": 8, **options}
    seeds = range(120)
    counts = np.array([drawn(metrics, steps, seed=seed, **options)[0] for seed in seeds])
    previews = [preview(metrics, steps=steps, seed=seed, **options) for seed in seeds]
    assert not previews[0].exact
    assert "That is an expectation" in str(previews[0])
    for field, observed in (("views", counts), ("never", counts == 0)):
        misses = observed - np.array([getattr(each, field).numpy() for each in previews])
        misses = misses.reshape(len(seeds), 6, -1).mean(2)  # by sixths of the data, easy to hard
        assert (abs(misses.mean(0)) <= 4 * misses.std(0) / len(seeds) ** 0.5 + 1e-3).all(), field


@pytest.mark.parametrize("scale", [1.0, 1e305, 1e-300])
def test_weighted_exposure_follows_the_formula(scale):
    rng = np.random.default_rng(0)
    values, weights = rng.integers(0, 50, 40_000), rng.exponential(size=40_000) * (rng.random(40_000) > 0.1)
    schedule = Linear(0, 45, 90, increment=5)
    found = preview(Metric(values, schedule), batch_size=512, steps=100, weights=weights * scale)
    chances = np.array([weights * (values <= schedule(step)) for step in range(100)])
    chances /= chances.sum(1, keepdims=True)
    np.testing.assert_allclose(found.views, 512 * chances.sum(0), rtol=1e-9)
    np.testing.assert_allclose(found.never, ((1 - chances) ** 512).prod(0), atol=3e-5)


def test_a_pool_of_one_weighted_sample_is_certain():
    found = preview(Metric([1, 2], Discrete([1], [])), batch_size=3, steps=2, weights=[5, 1])
    assert (found.views.tolist(), found.never.tolist()) == ([6, 0], [0, 1])


@pytest.mark.parametrize(("unseen_first", "share"), [(False, 0.37), (True, 0.01)])
def test_a_ramp_over_one_epoch_starves_the_hard_data(unseen_first, share):
    metric = Metric(np.random.default_rng(1).random(100_000), Linear(1, 100, 1000), by="percentile")
    found = preview(metric, batch_size=100, unseen_first=unseen_first)
    counts, _ = drawn(metric, 1000, batch_size=100, unseen_first=unseen_first)
    assert found.steps == 1000
    assert found.never.mean() == pytest.approx((counts == 0).mean())
    assert found.never.mean() == pytest.approx(share, abs=0.005)


def test_ranks_and_accumulation_count_as_one_global_batch(monkeypatch):
    metric = Metric(VALUES, Linear(5, 119, 4))
    whole = preview(metric, batch_size=24).views
    assert torch.equal(preview(metric, batch_size=4, world_size=3, grad_accum_steps=2).views, whole)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    assert torch.equal(preview(metric, batch_size=12).views, whole)


@pytest.mark.parametrize("unseen_first", [False, True])
def test_a_trillion_epochs_are_not_gone_through(unseen_first):
    metric = Metric(np.arange(1000), Discrete([99, 999], [10**12]))
    found = preview(metric, batch_size=7, steps_per_epoch=3, steps=3 * 10**12 + 1, unseen_first=unseen_first)
    assert found.views[0] == pytest.approx(7e12 / 100 + 14e12 / 1000, rel=1e-9)
    assert found.views[-1] == pytest.approx(14e12 / 1000, rel=1e-9)
    assert not found.never.any()


def test_every_backend_gives_the_same_preview(backend):
    metrics = {"a": Metric(VALUES, WAVE), "b": Metric(OTHER / 7, Discrete([50, 100], [6]), by="percentile")}
    found = preview(metrics, batch_size=400, steps=14)
    counts, _ = drawn(metrics, 14, batch_size=400)
    np.testing.assert_allclose(found.views, counts, atol=4)
