"""A seek past many stages at once, against the model that draws every step."""

import itertools

import numpy as np
import pytest

from gpusampler import CurriculumSampler, Discrete, Metric, MixtureSampler
from gpusampler.classic import seeking, windows
from tests import model
from tests.samplers.support import take

BATCH = 3
LENGTHS = [1, 1, 2, 1, 5] * 5 + [75] + [1, 3] * 12 + [20]
"""The steps of each stage. Some end within an epoch, and one lasts for many."""
UNTIL = list(itertools.accumulate(LENGTHS))
pytestmark = [
    pytest.mark.parametrize("feedback", [False, True]),
    pytest.mark.parametrize("period", [1, 2, 13]),
]


@pytest.fixture(autouse=True)
def several_rounds(monkeypatch):
    monkeypatch.setattr(windows, "_STAGES_AT_ONCE", 30)
    monkeypatch.setattr(seeking, "_SHARES_AT_ONCE", 50)


def check(sampler, stream):
    for step in (UNTIL[-2] + 1, 3, UNTIL[25] - 1, UNTIL[-3]):  # from the start, back, and on from a ledger
        sampler.seek(step)
        assert take(sampler, 1) == [stream[step * BATCH :][:BATCH]]


def steps(period):
    return range(-(-UNTIL[-1] // period) * period)


@pytest.mark.parametrize("largest", [0.7, 2**60 + 1])
def test_a_mixture(period, feedback, largest):
    rows = [[i % 3, 1 + i, 1e-9 if largest < 1 else 1, largest] for i in range(len(LENGTHS))]
    schedule, sources = Discrete(rows, UNTIL[:-1]), [range(7), range(7, 18), range(18, 20), range(20, 25)]
    given = schedule.__call__ if feedback else schedule
    sampler = MixtureSampler(list(map(len, sources)), given, batch_size=BATCH, steps_per_epoch=period, seed=5)
    weights = list(map(schedule, steps(period)))
    check(sampler, model.mixture(sources, weights, BATCH, period, 5, feedback=feedback))


def test_a_curriculum(period, feedback):
    values, schedule = np.arange(170) * 7 % len(LENGTHS), Discrete(range(len(LENGTHS)), UNTIL[:-1])
    metric = Metric(values, schedule.__call__ if feedback else schedule)
    sampler = CurriculumSampler(metric, batch_size=BATCH, steps_per_epoch=period, seed=5)
    pools = [set(np.flatnonzero(values <= schedule(step)).tolist()) for step in steps(period)]
    check(sampler, model.curriculum(pools, BATCH, period, 5, feedback=feedback))
