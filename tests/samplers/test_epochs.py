"""The rules of iteration in docs/resume.md."""

import warnings

import pytest

from tests.samplers.support import ALL, BLENDS, INDEX, SCHEDULED, take

REPLAYABLE = {name: ALL[name] for name in ("shuffle", "weighted", "curriculum", "mixture")} | {
    "blend": BLENDS["blend"]
}
each_kind = pytest.mark.parametrize("make", REPLAYABLE.values(), ids=REPLAYABLE)
each_scheduled = pytest.mark.parametrize("make", SCHEDULED.values(), ids=SCHEDULED)
pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.filterwarnings("error")]


def epoch(make, number):
    sampler = make()
    sampler.set_epoch(number)
    return list(sampler)


def saved_after(make, number, items):
    sampler = make()
    sampler.set_epoch(number)
    take(sampler, items)
    return sampler.state_dict()


@each_kind
def test_iter_consumes_nothing_and_restarts_the_pass(make):
    sampler = make()
    fresh = sampler.state_dict()
    iter(sampler)
    assert sampler.state_dict() == fresh
    assert take(sampler, 3) == take(sampler, 3) == epoch(make, 0)[:3]
    iter(sampler)
    assert sampler.state_dict() == fresh


@each_kind
def test_the_epoch_binds_at_the_first_next(make):
    sampler = make()
    running = iter(sampler)
    sampler.set_epoch(2)
    first = next(running)
    sampler.set_epoch(3)
    assert [first, *running] == epoch(make, 2) != epoch(make, 3) == list(sampler)


@each_kind
def test_a_peek_in_mid_epoch_does_not_freeze_the_state(make):
    sampler = make()
    sampler.set_epoch(0)
    running = iter(sampler)
    take(running, 3)
    next(iter(sampler))
    take(running, 2)
    assert sampler.state_dict() == saved_after(make, 0, 5)


@each_kind
@pytest.mark.parametrize("when", ["before", "after", "never"])
def test_a_bookmark_survives_set_epoch_and_peeks(make, when):
    sampler = make()
    if when == "before":
        sampler.set_epoch(2)
    sampler.load_state_dict(saved_after(make, 2, 4))
    if when == "after":
        sampler.set_epoch(2)
    next(iter(sampler))
    assert len(sampler) == len(epoch(make, 2))
    assert list(sampler) == epoch(make, 2)[4:]
    sampler.set_epoch(3)
    assert list(sampler) == epoch(make, 3)
    sampler.set_epoch(2)
    assert list(sampler) == epoch(make, 2)


@each_kind
def test_set_epoch_revives_a_bookmark_that_prefetch_exhausted(make):
    sampler = make()
    sampler.load_state_dict(saved_after(make, 2, 8))
    list(sampler)
    sampler.set_epoch(2)
    assert list(sampler) == epoch(make, 2)[8:]


@each_kind
def test_a_late_load_yields_only_to_a_later_epoch(make):
    for chosen, expected in [(3, epoch(make, 3)), (1, epoch(make, 2)[4:])]:
        sampler = make()
        sampler.set_epoch(chosen)
        sampler.load_state_dict(saved_after(make, 2, 4))
        assert list(sampler) == expected
    sampler.set_epoch(5)
    take(sampler, 1)
    sampler.load_state_dict(saved_after(make, 2, 4))
    assert list(sampler) == epoch(make, 2)[4:]


@each_kind
def test_a_state_from_an_epochs_end_gives_neither_an_empty_nor_a_repeated_epoch(make):
    state = saved_after(make, 2, len(make()))
    for before, after in [(None, None), (3, None), (None, 3), (0, None)]:
        sampler = make()
        if before is not None:
            sampler.set_epoch(before)
        sampler.load_state_dict(state)
        if after is not None:
            sampler.set_epoch(after)
        assert sampler.epoch == 3
        assert list(sampler) == epoch(make, 3)


@each_kind
def test_a_loop_that_resumes_in_the_finished_epoch_has_nothing_left_there(make):
    sampler = make()
    sampler.load_state_dict(saved_after(make, 2, len(sampler)))
    sampler.set_epoch(2)
    assert list(sampler) == []


@pytest.mark.parametrize("make", INDEX.values(), ids=INDEX)
def test_index_samplers_repeat_their_order(make):
    sampler, resumed = make(), make()
    take(sampler, 37)
    resumed.load_state_dict(sampler.state_dict())
    assert list(resumed) == epoch(make, 0)[37:]
    assert list(resumed) == list(resumed) == epoch(make, 0)
    sampler.load_state_dict(resumed.state_dict())
    assert list(sampler) == epoch(make, 0)


def test_shuffle_keeps_a_bookmark_of_its_seed_and_outranks_an_earlier_one():
    make = INDEX["shuffle"]
    saved = make()
    saved.shuffle(4)
    take(saved, 9)
    for seed, expected in [(4, list(make(seed=4))[9:]), (5, list(make(seed=5)))]:
        early, late = make(), make()
        early.shuffle(seed)
        for sampler in (early, late):
            sampler.load_state_dict(saved.state_dict())
        late.shuffle(seed)
        assert list(early) == list(late) == expected


@each_scheduled
def test_a_forgotten_set_epoch_does_not_restart_training(make):
    sampler = make()
    assert [take(sampler, len(sampler)), list(sampler), list(sampler)] == [epoch(make, e) for e in range(3)]
    assert sampler.sampler.set_epoch == sampler.set_epoch


@each_scheduled
def test_replaying_a_finished_epoch_warns(make):
    sampler = make()
    sampler.set_epoch(1)
    first = list(sampler)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert list(sampler) == first
    assert ["epoch 1 is being replayed" in str(each.message) for each in caught] == [True]


@each_scheduled
@pytest.mark.parametrize("step", [0, 9, 10, 23])
def test_seek(make, step):
    sampler = make(batch_size=6, grad_accum_steps=2)
    sampler.seek(step)
    assert (sampler.epoch, sampler.step) == (step // 10, step)
    sampler.set_epoch(sampler.epoch)
    halves = [half for batch in epoch(make, step // 10)[step % 10 :] for half in (batch[:6], batch[6:])]
    assert [(sampler.step, batch) for batch in sampler] == [
        (step + (i + 1) // 2, half) for i, half in enumerate(halves)
    ]


@each_scheduled
def test_bad_epochs_and_steps(make):
    for call, value in [
        (make().seek, -1),
        (make().seek, 2**62),
        (make().set_epoch, -1),
        (make().set_epoch, 2**62),
    ]:
        with pytest.raises(ValueError, match=f"must be from 0 to .*; found {value}"):
            call(value)


@each_scheduled
def test_going_on_with_an_iterator_from_before_a_seek_warns(make):
    sampler = make()
    running = iter(sampler)
    next(running)
    sampler.seek(7)
    with pytest.warns(UserWarning, match="began before a seek"):
        assert list(running) == epoch(make, 0)[1:]
