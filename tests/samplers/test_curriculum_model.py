"""Pools and batches against the brute-force model."""

import math

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gpusampler import CurriculumSampler, Discrete, Linear, Metric, Root
from gpusampler.classic import pools
from gpusampler.streams import base
from tests import model
from tests.samplers.support import epochs, flat

BIG = 2**53
VALUES = {
    "int64": st.integers(0, 9) | st.integers(BIG, BIG + 3) | st.sampled_from([-(2**63), 2**63 - 1]),
    "uint64": st.integers(0, 3) | st.integers(2**64 - 3, 2**64 - 1),
    "int8": st.integers(-3, 3),
    "float32": st.sampled_from([-math.inf, -0.0, 0.0, 0.1, 0.3, 1e-45, 2.5, math.inf]),
    "float64": st.floats(allow_nan=False),
}


@st.composite
def metric(draw, n):
    dtype = draw(st.sampled_from(list(VALUES)))
    values = draw(st.lists(VALUES[dtype], min_size=n, max_size=n))
    by = draw(st.sampled_from(["value", "percentile"]))
    level = st.sampled_from(values) if by == "value" else st.integers(1, 100) | st.sampled_from([0.1, 33.3])
    levels = draw(st.lists(level, min_size=1, max_size=6))
    if draw(st.booleans()):
        levels.sort()
    until = sorted(draw(st.sets(st.integers(1, 17), min_size=len(levels), max_size=len(levels))))
    schedule = Discrete(levels, until)
    if all(abs(each) < 1e30 for each in levels) and draw(st.booleans()):
        schedule = Root(levels[0], levels[-1], until[-1], degree=draw(st.integers(1, 3)))
    return np.array(values, dtype), schedule, by


@st.composite
def cases(draw):
    n = draw(st.integers(1, 40))
    mode = draw(st.sampled_from(["plain", "unseen_first", "weights"]))
    weights = st.lists(st.sampled_from([0, 1, 2.5, 3, 1e-30, 1e300]), min_size=n, max_size=n)
    return case(
        draw(st.lists(metric(n), min_size=1, max_size=3)),
        batch_size=draw(st.integers(1, 8)),
        world_size=draw(st.integers(1, 3)),
        grad_accum_steps=draw(st.integers(1, 2)),
        steps_per_epoch=draw(st.integers(1, 9)),
        seed=draw(st.integers(0, 2**64 - 1)),
        unseen_first=mode == "unseen_first",
        weights=draw(weights) if mode == "weights" else None,
        feedback=draw(st.sampled_from([False, False, True])),
    )


def case(metrics, **options):
    defaults = {"batch_size": 8, "world_size": 1, "grad_accum_steps": 1, "steps_per_epoch": 3, "seed": 0}
    return {
        "metrics": metrics,
        **defaults,
        "unseen_first": False,
        "weights": None,
        "feedback": False,
        **options,
    }


def pool_at(metrics, step):
    each = []
    for values, schedule, by in metrics:
        difficulty = schedule(step)
        if by == "value" and values.dtype.kind == "f":
            difficulty = float(values.dtype.type(difficulty))
        each.append(model.admitted(values.tolist(), difficulty, by))
    return set.intersection(*each)


def check(metrics, feedback, **options):
    count = -(-18 // options["steps_per_epoch"])
    steps, weights = count * options["steps_per_epoch"], options["weights"]
    expected_pools = [pool_at(metrics, step) for step in range(steps)]
    named = {
        f"m{i}": Metric(values, schedule.__call__ if feedback and i == 0 else schedule, by=by)
        for i, (values, schedule, by) in enumerate(metrics)
    }
    world_size, size, rank = (
        options["world_size"],
        options["batch_size"],
        options["seed"] % options["world_size"],
    )

    def run():
        sampler = CurriculumSampler(named, rank=rank, **options)
        return sampler, epochs(sampler, count)

    if not all(any(weights is None or weights[i] for i in pool) for pool in expected_pools):
        with pytest.raises(ValueError, match=r"pool is empty|zero"):
            run()
        return
    sampler, batches = run()
    step_size = size * world_size * options["grad_accum_steps"]
    stream = model.curriculum(
        expected_pools,
        step_size,
        options["steps_per_epoch"],
        options["seed"],
        feedback=feedback,
        unseen_first=options["unseen_first"],
        weights=weights,
    )
    expected = [stream[i : i + size] for i in range(rank * size, len(stream), size * world_size)]
    assert batches == expected
    for step in reversed(range(steps)):
        assert sampler.pool(step).tolist() == sorted(expected_pools[step])
        assert sampler.pool_size(step) == len(expected_pools[step])
    step = options["seed"] % steps
    sampler.seek(step)
    rest = list(sampler)
    assert flat(rest) == flat(expected[step * options["grad_accum_steps"] :][: len(rest)])
    assert (
        len(rest)
        == (options["steps_per_epoch"] - step % options["steps_per_epoch"]) * options["grad_accum_steps"]
    )


@pytest.mark.slow
@settings(max_examples=120)
@given(cases())
@example(case([(np.array([7]), Linear(7, 9, 4), "value")]))
@example(case([(np.array([0, 5, 0, 5]), Discrete([0], []), "value")]))
@example(case([(np.full(30, 1.5), Linear(10, 100, 9), "percentile")]))
@example(
    case([(np.array([math.inf, -math.inf, 0.0]), Discrete([-math.inf, 1e308, math.inf], [2, 4]), "value")])
)
@example(case([(BIG + np.arange(9), Linear(BIG, BIG + 8, 8), "value")]))
@example(case([(np.array([0, 0, 9, 5, 20]), Discrete([4, 1, 9, 6, 20], [2, 4, 6, 8]), "value")]))
def test_generated_curricula(backend, drawn):
    check(**drawn)


@pytest.mark.slow
@pytest.mark.parametrize("mode", [{}, {"unseen_first": True}, {"weights": list(range(1, 701))}])
@pytest.mark.parametrize("limits", [{}, {"NARROW_IDS": 1}, {"MAX_STAGES": 3}])
def test_larger_curricula_with_wide_ids_and_split_legs(backend, monkeypatch, mode, limits):
    for name, value in limits.items():
        monkeypatch.setattr(base if name == "NARROW_IDS" else pools, name, value)
    rng = np.random.default_rng(0)
    metrics = [
        (rng.integers(0, 12, 700), Linear(20, 100, 12), "percentile"),
        (rng.normal(size=700).astype("f4"), Discrete([0.1, 2, 1, 5], [4, 9, 11]), "value"),
    ]
    check(**case(metrics, batch_size=31, world_size=2, steps_per_epoch=7, seed=11, **mode))


@pytest.mark.parametrize("threads", [1, 3])
def test_threads_and_many_tiles_change_nothing(backend, monkeypatch, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    rng = np.random.default_rng(1)
    a, b = rng.integers(0, 100, 300_001), rng.random(300_001)
    sampler = CurriculumSampler(
        {"a": Metric(a, Linear(9, 99, 9)), "b": Metric(b, Linear(10, 100, 9), by="percentile")}, batch_size=64
    )
    stream, rank_of_b = sampler._placement.stream, b.argsort().argsort()
    stage = np.maximum(
        a // 10, np.searchsorted([math.ceil(len(b) * k / 10) for k in range(1, 11)], rank_of_b, "right")
    )
    assert np.array_equal(stream.ids(stream.stages[0].partition).cpu().numpy(), stage.argsort(kind="stable"))
