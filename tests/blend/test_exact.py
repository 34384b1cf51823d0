"""The promises of `exact_epochs`, by checks that know nothing of the stream."""

import warnings
from collections import Counter

import numpy as np
import pytest

from gpusampler import DataSampler, Grouped, Loader, Packed, Padded, Source, preview
from tests.blend.model import Data, Job, Model
from tests.blend.support import build, endless, saved, side_by_side, steps
from tests.samplers.support import flat, take

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
LENGTHS = np.arange(113) * 37 % 23 + 1
KEPT = [i for i in range(113) if i != 5]
RULES = [5, Packed(60), Packed(40, rows=2), Padded(60)]
each_rule = pytest.mark.parametrize("batch_size", RULES, ids=["count", "packed", "rows", "padded"])


def make(batch_size=5, rank=0, world_size=1, batches=4, exclude=(5,), **options):
    sources = [Source(90, lengths=LENGTHS[:90], exclude=exclude), Source(23, lengths=LENGTHS[90:])]
    options = {"exact_epochs": True, "grad_accum_steps": batches // world_size, **options}
    return DataSampler(sources, batch_size=batch_size, rank=rank, world_size=world_size, **options)


def fits(batch, batch_size):
    if isinstance(batch_size, Packed):
        return LENGTHS[batch].sum() <= batch_size.max_tokens * batch_size.rows
    if isinstance(batch_size, Padded):
        return len(batch) * LENGTHS[batch].max() <= batch_size.max_tokens
    return len(batch) <= batch_size


@each_rule
@pytest.mark.parametrize(
    ("balance", "world_size", "batches"), [(None, 1, 1), (None, 3, 6), (1, 2, 4), (3, 2, 2), (2, 2, 50)]
)
def test_each_epoch_shows_each_sample_once_in_batches_that_fit(batch_size, balance, world_size, batches):
    ranks = [make(batch_size, rank, world_size, batches, balance=balance) for rank in range(world_size)]
    epochs = [flat(side_by_side(ranks)) for _ in range(2)]
    assert epochs[0] != epochs[1]
    for epoch in epochs:
        assert sorted(flat(epoch)) == KEPT
        assert len(epoch) == world_size * len(ranks[0])
        assert all(batch and fits(batch, batch_size) for batch in epoch)


@each_rule
def test_the_steps_are_the_same_on_any_layout(backend, batch_size):
    assert flat(side_by_side(make(batch_size, rank, 2) for rank in range(2))) == list(make(batch_size))


def test_the_last_two_steps_share_what_is_left_on_any_layout():
    layouts = [DataSampler(43, batch_size=20 // n, grad_accum_steps=n, exact_epochs=True) for n in (1, 4, 10)]
    assert [len(step) for step in steps(layouts[0], 0, 6)] == [20, 12, 11] * 2
    assert steps(layouts[0], 0, 6) == steps(layouts[1], 0, 6) == steps(layouts[2], 0, 6)
    assert sorted(map(len, layouts[1])) == [2, *[3] * 7, *[5] * 4]
    assert layouts[1].batch_size is None


@pytest.mark.parametrize(("size", "filler"), [(1, 3), (3, 1), (4, 0), (5, 3), (7, 1), (8, 0), (9, 3)])
def test_a_step_is_filled_only_where_samples_run_out_and_warns(size, filler):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        epoch = flat(DataSampler(size, batch_size=1, grad_accum_steps=4, exact_epochs=True))
    assert (set(epoch), len(epoch)) == (set(range(size)), size + filler)
    assert any("some come twice" in str(each.message) for each in caught) == bool(filler)


def test_a_short_step_with_one_sample_a_batch_gives_no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        epoch = list(DataSampler(4, batch_size=2, grad_accum_steps=4, exact_epochs=True))
    assert sorted(epoch) == [[0], [1], [2], [3]]


@pytest.mark.parametrize("batches", [7, 11, 16, 23])
def test_rows_are_parted_as_in_the_model(batches):
    job = Job({"a": Data(40, lengths=LENGTHS[:40].tolist())}, None, Padded(150), batches, exact_epochs=True)
    assert list(build(job)) == Model(job).draw()


def test_a_takeover_forgets_what_the_old_blend_owed_each_source():
    old = make(1, batches=1, exact_epochs=False, weights=[1, 6])
    expected = [index < 90 for index in flat(make(1, batches=1))]
    for step in (3, 4):
        assert [index < 90 for index in flat(make(1, batches=1).continue_from(old, step))] == expected


def test_groups_are_still_filled():
    labels = np.arange(50) % 7
    options = {"batch_size": Grouped(3, 2), "grad_accum_steps": 2, "exact_epochs": True}
    epoch = list(DataSampler(Source(50, labels=labels), **options))
    assert (set(flat(epoch)), len(flat(epoch))) == (set(range(50)), 7 * 9)
    assert all(len(set(group)) == 1 for batch in epoch for group in labels[batch].reshape(-1, 3))


@each_rule
@pytest.mark.parametrize("balance", [None, 2])
def test_questions_and_seeks_are_right_in_the_short_steps(batch_size, balance):
    sampler = make(batch_size, balance=balance)
    count, batches = len(sampler) // 4, take(endless(make(batch_size, balance=balance)), 2 * len(sampler))
    expected = [flat(batches[i : i + 4]) for i in range(0, len(batches), 4)]
    assert steps(sampler, 0, 2 * count) == expected
    for step in range(count - 3, 2 * count):
        stats, index = sampler.stats(step), expected[step][-1]
        assert (stats["samples"], stats["tokens"]) == (len(expected[step]), LENGTHS[expected[step]].sum())
        assert stats["0/drawn"] == sum(i < 90 for i in flat(expected[:step]))
        assert sampler.steps_of(index, 2 * count) == [i for i, each in enumerate(expected) if index in each]
        sampler.seek(step)
        assert sampler.epoch == step // count
        assert list(sampler) == batches[4 * step : 4 * count * (step // count + 1)]
    assert (sampler.stats(count)["0/laps"], sampler.stats(2 * count)["1/laps"]) == (1, 2)


@each_rule
def test_a_preview_counts_the_short_steps(batch_size):
    sampler = make(batch_size)
    assert preview(sampler).steps == len(sampler) // 4
    report = repr(preview(sampler, len(sampler) // 2))
    assert "2.00 views a sample" in report
    assert [row.split()[-1] for row in report.split("Laps by the end\n")[1].splitlines()[:2]] == ["2.00"] * 2


@each_rule
def test_a_resume_on_other_ranks_at_any_batch_ends_the_epoch_exactly(batch_size):
    for done in range(0, len(make(batch_size)), 2):
        seen, ranks = take(old := make(batch_size), done), [make(batch_size, rank, 2) for rank in range(2)]
        for sampler in ranks:
            sampler.load_state_dict(saved(old))
        assert sorted(flat(seen + flat(side_by_side(ranks)))) == KEPT


def test_a_state_within_a_short_step_needs_as_many_batches_a_step():
    old, new = make(4, batches=4), make(8, batches=2)
    take(old, 2)
    new.load_state_dict(saved(old))
    old, new = make(6, batches=4), make(12, batches=2)
    take(old, len(old) - 2)
    with pytest.raises(ValueError, match="dealt as 'spread over 4', and here it is 'spread over 2'"):
        new.load_state_dict(saved(old))


def test_an_epoch_that_has_begun_needs_its_global_batch():
    old = make(5)
    old.seek(2)
    with pytest.raises(ValueError, match="the global batch differs"):
        make(4).load_state_dict(saved(old))
    with pytest.raises(ValueError, match="rule is 'exact_epochs' in the state and '' here"):
        make(5, exact_epochs=False).load_state_dict(saved(old))


@each_rule
def test_after_a_takeover_epochs_count_from_its_step_through_a_loader_and_a_resume(batch_size):
    def loader():
        return Loader(range(113), make(batch_size, batches=2), collate_fn=list)

    old = Loader(range(113), make(3, exclude=[5, 6]), collate_fn=list)
    assert Counter(flat([*old, *old])) == dict.fromkeys(set(KEPT) - {6}, 2)
    sampler = make(batch_size, batches=2).continue_from(old)
    assert (sampler.step, sampler.epoch) == (20, 2)
    new, resumed = Loader(range(113), sampler, collate_fn=list), loader()
    seen = take(new, len(new) - 1)
    resumed.load_state_dict(saved(new))
    assert sorted(flat([*seen, *resumed])) == sorted(flat(third := list(resumed))) == KEPT
    sampler.set_epoch(3)
    assert (list(sampler), sampler.epoch, sampler.step) == (third, 3, 20 + len(sampler))


@pytest.mark.parametrize("by_state", [False, True])
def test_a_takeover_from_an_endless_run_begins_a_whole_epoch_and_says_so(by_state):
    old = make(3, exact_epochs=False)
    old.seek(13)
    with pytest.warns(UserWarning, match="begins a whole epoch at the takeover"):
        new = make(Packed(60)).continue_from(saved(old) if by_state else old)
    assert (new.epoch, new.stats(13)["0/drawn"]) == (1, old.stats(13)["0/drawn"])
    assert sorted(flat(new)) == KEPT


def test_a_takeover_inside_an_epoch_or_with_skip_is_refused():
    with pytest.raises(
        ValueError, match=r"exact_epochs.*found step 8, inside the one from step 6 to step 12"
    ):
        make(3).continue_from(make(5), 8)
    with pytest.raises(ValueError, match="skip must be 0 after exact_epochs"):
        make(3).continue_from(make(5), 6, skip=6)
