"""The promises of `balance`, by checks that know nothing of the stream."""

import numpy as np
import pytest

from gpusampler import DataSampler, Discrete, Linear, Metric, Packed, Padded, Source
from tests.blend.model import Data, Job, Model
from tests.blend.support import build, endless, saved, side_by_side, steps
from tests.blend.test_promises import seen_after
from tests.samplers.support import flat, take

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
LENGTHS = np.random.default_rng(0).lognormal(2.5, 1.2, 600).astype(int).clip(1, 200)
CURRICULUM = Linear(99, 499, 20, increment=50)
each_rule = pytest.mark.parametrize(
    "batch_size", [2, Packed(200), Padded(200)], ids=["count", "packed", "padded"]
)


def make(batch_size=2, balance=None, rank=0, world_size=1, weights=None, lengths=LENGTHS, **options):
    metric = Metric(range(500), CURRICULUM) if options.pop("curriculum", False) else None
    sources = [Source(500, lengths=lengths[:500], metrics=metric), Source(100, lengths=lengths[500:])]
    options = {"grad_accum_steps": 8 // world_size, "steps_per_epoch": 24, **options}
    return DataSampler(
        sources, weights, batch_size=batch_size, balance=balance, rank=rank, world_size=world_size, **options
    )


def ranks(batch_size, balance, world_size):
    return side_by_side(make(batch_size, balance, rank, world_size) for rank in range(world_size))


def by_step(micro_batches):
    batches = flat(micro_batches)
    return [sorted(flat(batches[i : i + 8])) for i in range(0, len(batches), 8)]


@each_rule
@pytest.mark.parametrize("k", [1, 4])
def test_each_stretch_keeps_its_samples_and_each_step_is_the_same_on_any_layout(batch_size, k):
    plain, balanced = by_step(ranks(batch_size, None, 1)), by_step(ranks(batch_size, k, 1))
    assert (balanced == plain) == (k == 1)
    for step in range(0, 24, k):
        assert sorted(flat(balanced[step : step + k])) == sorted(flat(plain[step : step + k]))
    assert by_step(ranks(batch_size, k, 2)) == by_step(ranks(batch_size, k, 8)) == balanced


@each_rule
def test_ranks_wait_less(batch_size):
    def slowest(balance):
        def cost(batch):
            padded = isinstance(batch_size, Padded)
            return len(batch) * LENGTHS[batch].max() ** 2 if padded else (LENGTHS[batch] ** 2).sum()

        return sum(max(map(cost, batches)) for batches in ranks(batch_size, balance, 4))

    assert slowest(8) < 0.9 * slowest(1) < 0.9 * slowest(None)


def test_the_steps_of_a_stretch_do_not_come_by_cost():
    tokens = np.reshape([LENGTHS[step].sum() for step in steps(make(2, 3), 0, 180)], (-1, 3))
    assert len({tuple(each) for each in tokens.argsort().tolist()}) == 6


def test_rows_of_a_large_budget_cost_as_in_the_model():
    """At these lengths both terms of the cost count."""
    lengths = (LENGTHS[:200] * 300 + np.arange(200)).tolist()
    job = Job({"a": Data(200, lengths=lengths)}, batch_size=Padded(2**17), batches=12, balance=2)
    assert build(job).batch_at(0).tolist() == flat(Model(job).draw())


@each_rule
def test_with_1_states_interchange_with_none_between_steps_only(batch_size):
    for first, second in [(None, 1), (1, None)]:
        old, new = make(batch_size, first), make(batch_size, second)
        take(running := iter(old), 24)
        new.load_state_dict(saved(old))
        assert list(new) == list(make(batch_size, second))[24:]
        next(running)
        with pytest.raises(ValueError, match=r"within a step.*balance=1.*save between steps"):
            new.load_state_dict(saved(old))


def test_laps_and_blends_hold_from_stretch_to_stretch_and_curricula_are_read_there():
    sampler = make(3, 3, weights=Discrete([[3, 1], [1, 2]], [12]), curriculum=True)
    seen = [set(), set()]
    for first in range(0, 45, 3):
        drawn = flat(steps(sampler, first, first + 3))
        own = [i for i in drawn if i < 500]
        seen[0] = seen_after(seen[0], set(range(CURRICULUM(first) + 1)), own)
        seen[1] = seen_after(seen[1], set(range(500, 600)), [i for i in drawn if i >= 500])
        assert len(own) == (54 if first < 12 else 24)
        stats = sampler.stats(first + 2)
        assert (stats["0/difficulty"], stats["0/pool"]) == (CURRICULUM(first), CURRICULUM(first) + 1)


@each_rule
def test_questions_seeks_and_states_are_right_inside_a_stretch(batch_size):
    batches, sampler = list(make(batch_size, 4)), make(batch_size, 4)
    expected = [flat(batches[i : i + 8]) for i in range(0, len(batches), 8)]
    for step in (6, 1, 11):
        stats, index = sampler.stats(step), expected[step][0]
        drawn = sum(i >= 500 for i in flat(expected[:step]))
        assert sampler.batch_at(step).tolist() == expected[step]
        assert (stats["tokens"], stats["1/drawn"]) == (LENGTHS[expected[step]].sum(), drawn)
        assert stats["1/laps"] == pytest.approx(drawn / 100)
        assert sampler.steps_of(index, step + 1) == [i for i in range(step + 1) if index in expected[i]]
        sampler.seek(step)
        take(sampler, 3)
        (resumed := make(batch_size, 4, seed=9)).load_state_dict(saved(sampler))
        assert list(resumed) == batches[8 * step + 3 :]


def test_another_seed_is_not_dealt_from_the_stretch_of_the_first():
    sampler = make(2, 4)
    steps(sampler, 0, 1)
    sampler.load_state_dict(saved(make(2, 4, seed=9)))
    assert steps(sampler, 0, 1) == steps(make(2, 4, seed=9), 0, 1)


def test_a_state_that_has_dropped_its_marks_starts_where_a_stretch_does():
    def fewer():
        return DataSampler(Source(100, lengths=LENGTHS[:100], exclude=[0]), batch_size=5, balance=5)

    old = DataSampler(Source(100, lengths=LENGTHS[:100]), batch_size=8)
    sampler, resumed = fewer().continue_from(old, 5), fewer()
    sampler.seek(33)
    resumed.load_state_dict(saved(sampler))
    assert saved(sampler)["earliest_step"] == 20
    assert take(endless(resumed), 9) == take(endless(sampler), 9)


def inside(batch_size=2, **options):
    sampler = make(batch_size, 4, **options)
    sampler.seek(6)
    return saved(sampler)


REFUSED = {
    "weights must change.*from step 4 to step 8": lambda: make(2, 4, weights=Discrete([[1, 1], [1, 2]], [6])),
    "batch_size must change.*from step 4 to step 8": lambda: make(Discrete([2, 3], [5]), 4),
    "found step 7, inside the one from step 4 to step 8": lambda: make(
        Packed(200, rows=Discrete([1, 2], [7])), 4
    ),
    "old sampler's stretch.*from step 4 to step 8": lambda: make().continue_from(inside()),
    "new sampler's stretch.*from step 4 to step 8": lambda: make(2, 4).continue_from(make(), 6),
    "skip must be a multiple of the old sampler's stretch, 4": lambda: make().continue_from(make(2, 4), 4, 2),
    "rule is 'balance=4.*and 'balance=2": lambda: make(2, 2).load_state_dict(inside()),
    "rule is 'balance=4 by the lengths": lambda: make(2, 4, lengths=LENGTHS + 1).load_state_dict(inside()),
    "the global batch differs": lambda: make(Discrete([2, 3], [4]), 4).load_state_dict(inside()),
    "the weights differ": lambda: make(2, 4, weights=Discrete([[5, 1], [1, 1]], [4])).load_state_dict(
        inside()
    ),
    "under balance, source '0' must have lengths": lambda: DataSampler(9, batch_size=2, balance=1),
    "balance must be at least 1; found 0": lambda: make(2, 0),
    "balance times the items in a step must be": lambda: make(2, 2**23),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_would_part_a_stretch_is_refused(message):
    with pytest.raises(ValueError, match=message):
        REFUSED[message]()
