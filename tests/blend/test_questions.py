"""`batch_at`, `steps_of`, `stats` and `tensors()` against plain iteration."""

import numpy as np
import pytest
import torch

from gpusampler import DataSampler, Discrete, Grouped, Linear, Metric, Packed, Padded, Source
from tests.samplers.support import flat, take

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
LENGTHS, STEPS = np.arange(70) * 37 % 23 + 1, 24
BATCHES = {
    "ramp": {"batch_size": Discrete([1, 3, 2], [3, 9]), "repeats": 2},
    "packed": {"batch_size": Packed(40)},
    "padded": {"batch_size": Padded(40)},
    "grouped": {"batch_size": Grouped(2, groups=2)},
}
each_batching = pytest.mark.parametrize("kind", BATCHES)


def make(kind, rank=0):
    metrics = None if kind == "grouped" else {"loss": Metric(range(60), Linear(10, 59, 14, increment=7))}
    sources = {"a": Source(60, lengths=LENGTHS[:60], metrics=metrics), "b": Source(10, lengths=LENGTHS[60:])}
    options = {"rank": rank, "world_size": 2, "grad_accum_steps": 2, "steps_per_epoch": STEPS}
    return DataSampler(sources, Discrete([[3, 1], [1, 0], [1, 1]], [5, 12]), **options, **BATCHES[kind])


def iterated(kind):
    batches = [batch for pair in zip(make(kind, 0), make(kind, 1), strict=True) for batch in pair]
    return [flat(batches[4 * step : 4 * step + 4]) for step in range(STEPS)]


def laps_of_a(earlier, kind, repeats):
    """Count the first source's laps after some steps, as the pool of each step allows."""
    laps = given = 0
    for step, batch in enumerate([*earlier, []]):
        pool = 60 if kind == "grouped" else Linear(10, 59, 14, increment=7)(step) + 1
        more, given = divmod(given + sum(index < 60 for index in batch) // repeats, pool)
        laps += more
    return laps + given / pool


@each_batching
def test_questions_agree_with_iteration_and_move_nothing(backend, kind):
    sampler, expected = make(kind, 1), iterated(kind)
    running = iter(sampler)
    head = take(running, 3)
    for step in (20, 0, 9, 3):
        batch = sampler.batch_at(step)
        assert (batch.tolist(), batch.dtype, batch.device) == (expected[step], torch.int64, sampler.device)
    for index, stop in [(0, STEPS), (59, STEPS), (65, 13), (65, 0)]:
        assert sampler.steps_of(index, stop) == [step for step in range(stop) if index in expected[step]]
    assert head + list(running) == list(make(kind, 1))


@each_batching
def test_stats_count_what_iteration_gives_in_any_order_of_asking(backend, kind):
    sampler, expected, repeats = make(kind), iterated(kind), BATCHES[kind].get("repeats", 1)
    for step in [*range(8), 23, 13, 14, 2]:
        before = np.array(flat(expected[:step]))
        a, b = (before < 60).sum() // repeats, (before >= 60).sum() // repeats
        difficulty = 59 if kind == "grouped" else Linear(10, 59, 14, increment=7)(step)
        stats = sampler.stats(step)
        assert {type(value) for value in stats.values()} == {float}
        assert stats.pop("b/laps") == pytest.approx(b / 10)
        assert stats.pop("a/laps") == pytest.approx(laps_of_a(expected[:step], kind, repeats))
        assert stats == {
            "samples": len(expected[step]),
            "tokens": LENGTHS[expected[step]].sum(),
            "a/tokens": sum(LENGTHS[index] for index in expected[step] if index < 60),
            "b/tokens": sum(LENGTHS[index] for index in expected[step] if index >= 60),
            "a/drawn": a,
            "b/drawn": b,
            "a/pool": difficulty + 1,
            "b/pool": 10,
            **({} if kind == "grouped" else {"a/loss": difficulty}),
        }


def test_stats_count_on_rightly_over_more_changes_of_a_pool_than_one_table_holds():
    lengths = np.arange(4000) * 37 % 23 + 1
    source = Source(4000, lengths=lengths, metrics=Metric(range(4000), Linear(2000, 3999, 100, increment=20)))
    sampler = DataSampler(source, batch_size=Packed(40))
    before = np.cumsum([0, *map(len, take(sampler, 90))])
    assert [sampler.stats(step)["0/drawn"] for step in (1, 45, 90)] == before[[1, 45, 90]].tolist()


@each_batching
def test_tensors_are_the_same_batches(backend, kind):
    assert [batch.tolist() for batch in list(make(kind, 1).tensors())] == list(make(kind, 1))


@pytest.mark.parametrize("batch_size", [3, Packed(2**28)], ids=str)
def test_tokens_are_exact_for_long_samples(backend, batch_size):
    lengths = [1, 65_536, 2**27 + 1]
    assert DataSampler(Source(3, lengths=lengths), batch_size=batch_size).stats(0)["tokens"] == sum(lengths)


def test_there_are_no_tokens_unless_every_source_has_lengths():
    assert "tokens" not in DataSampler([Source(2, lengths=[1, 2]), 2], batch_size=2).stats(0)


def test_stats_near_the_start_of_a_vast_lap_count_only_what_was_drawn(backend):
    assert DataSampler(2**50, batch_size=Grouped(4, groups=2)).stats(5)["0/drawn"] == 40
