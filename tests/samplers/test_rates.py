"""`RateSampler` against a plain model, and its promises."""

import collections
import copy
import itertools
import json
import math
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from gpusampler import Loader, RateSampler, preview
from tests.processes import run_ranks
from tests.samplers.rate_model import RateModel
from tests.samplers.support import flat, take

SAVED = Path(__file__).parent / "saved" / "rates1.json"
N, FIRST = 50, np.arange(50) * 37 % 23 / 10


def build(**options):
    return RateSampler(N, **{"rates": FIRST, "batch_size": 12, "lag": 2, "seed": 7, **options})


def endless(batches):
    return itertools.chain.from_iterable(itertools.repeat(batches))


def feedback(step, ids, first_place=0):
    """Return rates that differ by step, sample and place in the global batch, with some NaN and some 0."""
    table = [math.nan, 0, 0.1, 1 / 3, 1, 1, 2.5]
    return [table[(step * 5 + id_ * 3 + place) % 7] for place, id_ in enumerate(ids, first_place)]


def modelled(steps, first=FIRST, size=12, repeats=1, lag=2, seed=7):
    """Return the model after a run with `feedback`, and the slot at each of the run's positions."""
    model, slots = RateModel(first, size // repeats, lag, seed), []
    for step in range(steps):
        slots += [slot for slot in model.step(step) for _ in range(repeats)]
        ids = [slot.id for slot in slots[-size:]]
        model.update(step, ids, feedback(step, ids))
    return model, slots


def train(sampler, batches, count, done=0, size=12):
    """Return (id, rate) for each sample of `count` batches, after `done` of them, with `feedback`."""
    seen = []
    for number, batch in enumerate(itertools.islice(batches, count), done):
        ids = batch if isinstance(batch, list) else batch.tolist()
        seen += zip(ids, sampler.rates(batch).tolist(), strict=True)
        step, place = divmod((number * sampler.world_size + sampler.rank) * len(ids), size)
        sampler.update(batch, feedback(step, ids, place))
    return seen


def pairs(slots):
    return [(slot.id, slot.rate) for slot in slots]


def plain(state):
    return {key: value.tolist() if torch.is_tensor(value) else value for key, value in state.items()}


@pytest.mark.parametrize(
    ("n", "size", "repeats", "accumulation", "lag"),
    [(50, 12, 1, 1, 2), (200, 24, 3, 4, 1), (33, 8, 4, 1, 10), (9, 40, 2, 2, 3)],
)
def test_it_is_the_model(backend, n, size, repeats, accumulation, lag):
    first, steps = np.arange(n) * 37 % 23 / 10, 10 if n == 9 else 70
    model, slots = modelled(steps, first, size, repeats, lag, seed=2**64 - 5)
    options = {"repeats": repeats, "grad_accum_steps": accumulation, "lag": lag, "seed": 2**64 - 5}
    sampler = RateSampler(n, rates=first, batch_size=size // accumulation, **options)
    batches = itertools.chain.from_iterable(sampler.tensors() for _ in itertools.count())
    assert train(sampler, batches, steps * accumulation, size=size) == pairs(slots)
    lap = model.laps[slots[-1].lap]
    resting = 1 - len({slot.id for slot in lap}) / n
    assert sampler.stats() == {"lap": slots[-1].lap, "lap_size": len(lap), "resting": pytest.approx(resting)}
    assert slots[-1].lap >= 2


@pytest.mark.slow
@settings(max_examples=30)
@given(data=st.data())
def test_any_run_of_updates_resumes_and_copies_is_the_model(data):
    n, accumulation, lag = (data.draw(st.integers(1, most)) for most in (40, 3, 4))
    first, size = [1.5, *data.draw(st.lists(st.floats(0, 3), min_size=n, max_size=n))], 3 * accumulation
    options = {"batch_size": 3, "grad_accum_steps": accumulation, "lag": lag, "steps_per_epoch": 4}
    model, sampler = RateModel(first, size, lag), RateSampler(n + 1, rates=first, **options)
    batches = endless(sampler)
    entries = st.lists(st.tuples(st.integers(1, n), st.floats(0, 3) | st.just(math.nan)), max_size=4)
    for number in range(-1, 24):
        step, place = divmod(number * 3, size)
        if number >= 0:
            batch, slots = next(batches), model.step(step)[place:][:3]
            assert list(zip(batch, sampler.rates(batch).tolist(), strict=True)) == pairs(slots)
        for action in data.draw(
            st.lists(st.sampled_from(["update", "update", "resume", "copy"]), max_size=3)
        ):
            if action == "update":
                ids, rates = np.array(data.draw(entries)).reshape(-1, 2).T
                sampler.update(ids.astype(int), rates)
                model.update(step, ids.astype(int).tolist(), rates.tolist())
                continue
            state = sampler.state_dict()
            if action == "copy":
                sampler = pickle.loads(pickle.dumps(sampler))
            else:
                sampler = RateSampler(n + 1, seed=1, **options)
                sampler.load_state_dict(state)
            assert plain(sampler.state_dict()) == plain(state)
            sampler._cursor.seek(state["epoch"], state["position"])  # A new pass would start the epoch again.
            batches = endless(sampler)


def laps_of(sampler, count):
    """Return how often each sample comes in each lap. The sampler's batches have one sample."""
    laps = [collections.Counter() for _ in range(count)]
    for (id_,) in itertools.takewhile(lambda _: sampler.stats()["lap"] < count, endless(sampler)):
        laps[int(sampler.stats()["lap"])][id_] += 1
    return laps


def test_a_sample_comes_as_often_as_its_rate_says():
    rates = [0, 1 / 8, 0.3, 1, 2.75, 40]
    laps = laps_of(RateSampler(6, rates=rates, batch_size=1), 40)
    for id_, rate in enumerate(rates):
        assert {lap[id_] for lap in laps} == {math.floor(rate), math.ceil(rate)}
        assert abs(sum(lap[id_] for lap in laps) - 40 * rate) < 1
    assert set(np.diff([number for number, lap in enumerate(laps) if lap[1]])) == {8}


def test_samples_of_one_rate_take_turns_in_a_fresh_order():
    sampler = RateSampler(8000, rates=0.25, batch_size=100)
    first = flat(take(endless(sampler), 80))
    assert sorted(first) == list(range(8000))
    assert abs(np.corrcoef(first[:1900], np.arange(1900))[0, 1]) < 0.1
    assert abs(RateSampler(8000, rates=0.25, batch_size=100).stats()["resting"] - 0.75) < 0.02


def test_the_largest_rate_of_a_step_wins_and_a_later_step_overrides_it():
    sampler = RateSampler(40, batch_size=2, grad_accum_steps=2, lag=1)
    batches = endless(sampler)
    for updates in ({0: 3, 1: 0.5, 2: 9}, {0: 2, 1: 2, 3: 5}, {2: 0.25, 3: math.nan}):
        next(batches)
        sampler.update(list(updates), list(updates.values()))
    take(batches, 17)
    assert sampler.rates(range(5)).tolist() == [1] * 5
    next(batches)
    assert sampler.rates(range(5)).tolist() == [3, 2, 0.25, 5, 1]


def test_updates_of_the_last_steps_of_a_lap_wait_one_more_lap():
    sampler = RateSampler(10, batch_size=1, lag=3)
    first = []
    for batch in sampler:
        first += batch
        sampler.update(batch, [0.0])
    assert sorted(flat(take(sampler, 2))) == sorted(first[-2:])


def test_a_sample_that_a_step_has_from_two_laps_has_the_earlier_rate_out_of_its_place():
    sampler = RateSampler(3, batch_size=2, lag=1)
    batches = iter(sampler)
    (last,) = {0, 1, 2} - set(next(batches))
    sampler.update([0, 1, 2], [4 if id_ == last else 0 for id_ in range(3)])
    assert next(batches) == [last, last]
    assert (sampler.rates([last, last]).tolist(), sampler.rates([last]).tolist()) == ([1, 4], [1])


def test_each_batch_of_a_step_that_was_taken_at_once_gets_its_own_rates(backend):
    sampler, seen = build(batch_size=4, grad_accum_steps=3), []
    batches = endless(sampler)
    for step in range(40):
        seen += train(sampler, take(batches, 3), 3, 3 * step)
    assert seen == pairs(modelled(40)[1])


@pytest.mark.parametrize(
    "dtype",
    [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.uint8, torch.bool],
)
def test_rates_of_any_dtype_become_the_nearest_float32(backend, dtype):
    values = torch.tensor([0, 1e-7, 0.1, 1 + 2**-24, 1 + 3 * 2**-24, 200.7], dtype=torch.float64).to(dtype)
    updated = RateSampler(6, batch_size=6, lag=1)
    next(iter(updated))
    updated.update(torch.arange(6, dtype=torch.int32), values)
    next(iter(updated))
    for sampler in (updated, RateSampler(6, rates=values, batch_size=6)):
        assert sampler.rates(range(6)).tolist() == values.float().tolist()


def test_an_update_keeps_a_copy(backend):
    sampler, ids, rates = RateSampler(4, batch_size=4, lag=2), torch.arange(3), torch.zeros(3)
    batches = endless(sampler)
    next(batches)
    sampler.update(ids, rates)
    ids.fill_(3), rates.fill_(9)
    assert take(batches, 2)[1] == [3] * 4


@pytest.mark.slow
def test_a_lap_and_an_update_that_span_many_tiles_and_threads(backend):
    n, sampler = 600_001, RateSampler(600_001, batch_size=600_001, lag=1, steps_per_epoch=2)
    batches, rates = sampler.tensors(), np.arange(n) * 7 % 3
    rates[-1] += n - rates.sum()
    first = next(batches)
    sampler.update(first, rates[first.cpu().numpy()])
    assert np.array_equal(np.bincount(next(batches).cpu().numpy(), minlength=n), rates)
    assert sampler.stats()["resting"] == np.mean(rates == 0)


def test_the_largest_rate_takes_no_memory(backend):
    sampler = RateSampler(5000, rates=2**20, batch_size=500)
    assert sampler.stats()["lap_size"] == 5000 * 2**20
    assert len(set(next(iter(sampler)))) > 450


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, 100),
        ({"rates": 0.1}, 10),
        ({"rates": np.full(1000, 0.1)}, 10),
        ({"rates": 2.501}, 251),
        ({"repeats": 5}, 500),
        ({"grad_accum_steps": 3}, 34),
        ({"rates": 1e-4, "batch_size": 1}, 1),
        ({"steps_per_epoch": 7}, 7),
    ],
)
def test_an_epoch_has_the_steps_that_the_first_rates_fill(options, steps):
    assert RateSampler(range(1000), **{"batch_size": 10, **options}).steps_per_epoch == steps


def test_a_pass_goes_on_whatever_its_epoch_and_an_unfinished_step_begins_again():
    expected, sampler = take(endless(build(grad_accum_steps=2)), 8), build(grad_accum_steps=2)
    seen = take(sampler, 2) + take(sampler, 3)[:2]
    sampler.set_epoch(10**9)
    assert seen + take(sampler, 4) == expected
    assert not hasattr(sampler, "seek")


@pytest.mark.parametrize(
    ("ids", "rates", "message"),
    [
        ([1, 2], [0, -0.5], r"rates must be from 0 to 2\^20.*found -0.5"),
        ([1, 2], [0, math.inf], "rates must .*found inf"),
        ([1, 2], [0, -math.inf], "rates must .*found -inf"),
        ([1, 2], [0, 2**20 + 1], "rates must .*found 1048577"),
        ([1, 50], [0, 1], "indices must be from 0 to 49; found 50"),
        ([1, -1], [0, math.nan], "indices must .*found -1"),
    ],
)
def test_a_bad_update_is_an_error_and_changes_nothing(backend, ids, rates, message):
    sampler = build()
    seen = [next(iter(sampler))]

    def go_on():
        sampler.update(ids, rates)
        seen.extend(itertools.islice(endless(sampler), 30))

    with pytest.raises(ValueError, match=message):
        go_on()
    assert len(seen) == (4 if backend.name == "cuda" else 1)
    assert seen + take(endless(sampler), 30 - len(seen)) == take(endless(build()), 30)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"rates": 0}, ValueError, "rates must be above 0"),
        ({"rates": 2**21}, ValueError, r"rates must be from 0 to 2\^20"),
        ({"rates": math.nan}, ValueError, "rates must be finite"),
        ({"rates": [1, 2]}, ValueError, "one entry for each of the 50 samples; found 2"),
        ({"rates": np.zeros(N)}, ValueError, "rates must have a positive entry"),
        ({"rates": FIRST - 1}, ValueError, "not negative; found -1.0 at index 0"),
        ({"rates": FIRST * 2**20}, ValueError, r"from 0 to 2\^20; found .* at index 1"),
        ({"rates": 1e-4}, ValueError, "fill a step in 1,000 laps"),
        ({"repeats": 5}, ValueError, r"multiple of repeats \(5\); found 12"),
        ({"lag": 0}, ValueError, "lag must be at least 1"),
        ({"batch_size": 1.5}, TypeError, "batch_size must be an int"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        build(**options)


@pytest.mark.parametrize("data", [[0.5, 2.0], FIRST, torch.ones(3)])
def test_rates_in_place_of_the_data_get_a_warning(data):
    with pytest.warns(UserWarning, match="if they are the rates"):
        RateSampler(data, batch_size=1)
    RateSampler(torch.ones(len(data), 2), batch_size=1)


def test_bad_questions():
    sampler = build(device="cpu")
    with pytest.raises(ValueError, match="indices must be from 0 to 49; found 50"):
        sampler.rates([0, 50])
    with pytest.raises(ValueError, match="rates must have one entry for each of the 2 indices; found 1"):
        sampler.update([0, 1], [1.0])
    with pytest.raises(TypeError, match="indices must be ints"):
        sampler.update([0.5], [1.0])
    with pytest.raises(TypeError, match="RateSampler"):
        preview(sampler)


@pytest.mark.parametrize(("size", "fits"), [(125, True), (126, False)])
def test_a_step_may_take_1000_laps_and_no_more(size, fits):
    sampler = RateSampler(1, rates=size, batch_size=size, lag=1, steps_per_epoch=2)
    batches = iter(sampler)
    next(batches)
    sampler.update([0], [1 / 8])
    if fits:
        assert next(batches) == [0] * size
        return
    for attempt in (batches, iter(sampler)):
        with pytest.raises(
            ValueError, match=r"1,000 laps; found that so many give 125 of the 126 .* step 1 "
        ):
            next(attempt)
    assert sampler.state_dict()["drawn"] == size


def test_memory_stays_bounded():
    sampler = build(lag=3)
    train(sampler, endless(sampler), 200)
    stream = sampler._placement.stream
    assert stream._laps.kept[0].end > (199 - 3) * 12
    assert len(stream._log._steps) <= 7


@pytest.mark.parametrize("accumulation", [1, 3])
def test_a_kill_at_any_batch(backend, accumulation, tmp_path):
    options = {"batch_size": 12 // accumulation, "grad_accum_steps": accumulation}
    expected, seen, sampler = pairs(modelled(12)[1]), [], build(**options)
    for done in range(12 * accumulation):
        torch.save(sampler.state_dict(), tmp_path / "state.pt")
        sampler = build(seed=0, **options)
        sampler.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
        seen += train(sampler, endless(sampler), 1, done)
    assert seen == expected


def test_a_state_is_a_copy_and_an_old_iterator_follows_a_load(backend):
    sampler = build(steps_per_epoch=100)
    batches = iter(sampler)
    train(sampler, batches, 5)
    state = sampler.state_dict()
    before, expected = copy.deepcopy(plain(state)), train(sampler, batches, 9, 5)
    sampler.load_state_dict(state)
    with pytest.warns(UserWarning, match="began before"):
        assert train(sampler, batches, 9, 5) == expected
    assert plain(state) == before


def test_the_saved_state_of_the_first_release(backend):
    saved = json.loads(SAVED.read_text(encoding="utf-8"))
    sampler = build()
    train(sampler, endless(sampler), 8)
    assert plain(sampler.state_dict()) == saved
    assert saved["pending"]
    dtypes = {"rates": torch.float32, "next_rates": torch.float32, "credits": torch.int32}
    sampler = build(seed=0)
    sampler.load_state_dict({**saved, **{key: torch.tensor(saved[key], dtype=dtypes[key]) for key in dtypes}})
    assert train(sampler, endless(sampler), 20, 8) == pairs(modelled(28)[1][8 * 12 :])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"repeats": 2}, "repeats is 2 in the state and 1 here"),
        ({"rates": torch.ones(N - 1)}, r"state\['rates'\] must be torch.float32 of shape \[50\]"),
        ({"credits": torch.ones(N)}, "must be torch.int32"),
        ({"credits": None}, "must be a tensor"),
        ({"next_rates": torch.full((N,), math.nan)}, r"next_rates'\] must be from 0"),
        ({"rates": torch.zeros(N)}, "1,000 laps"),
        ({"pending": "AAAA"}, "pending"),
        ({"pending": "A" * 11 + "f" * 10 + "AAAAAA="}, "must name only samples"),
        ({"lap_start": 10**6}, "lap_start"),
        ({"drawn": 61}, "whole number of micro-batches"),
    ],
)
def test_a_damaged_state_is_refused_and_changes_nothing(change, message):
    source, sampler = build(), build()
    train(source, endless(source), 5)
    with pytest.raises((ValueError, TypeError), match=message):
        sampler.load_state_dict({**source.state_dict(), **change})
    assert plain(sampler.state_dict()) == plain(build().state_dict())


def test_a_resume_may_raise_lag():
    old, new = build(), build(lag=9)
    train(old, endless(old), 6)
    new.load_state_dict(old.state_dict())
    assert next(iter(new)) == next(iter(old))


def _on_a_rank():
    sampler = build(batch_size=2, grad_accum_steps=2, repeats=3)
    batches = endless(sampler)
    seen = train(sampler, batches, 30)
    sampler.check_ranks_agree()
    with pytest.raises(ValueError, match="found -1"):
        sampler.update([3], [-1 if dist.get_rank() == 1 else 5])
    state = plain(sampler.state_dict())
    sampler.update(*(([], []) if dist.get_rank() else ([4], [2.0])))
    assert sampler.state_dict()["pending"] != state["pending"]
    with pytest.raises(ValueError, match="differ: rates is"):
        build(rates=FIRST[:: 1 if dist.get_rank() else -1]).check_ranks_agree()
    return seen, state


@pytest.mark.slow
def test_ranks_have_the_batches_and_the_state_of_one_process():
    results = run_ranks(3, _on_a_rank)
    merged = [each for place in range(0, 60, 2) for seen, _ in results for each in seen[place : place + 2]]
    alone = build(repeats=3)
    assert merged == train(alone, endless(alone), 15) == pairs(modelled(15, repeats=3)[1])
    assert [state for _, state in results] == [plain(alone.state_dict())] * 3


@pytest.mark.parametrize(("workers", "accumulation", "lag"), [(0, 1, 1), (1, 1, 3), (2, 3, 3)])
def test_workers_change_no_batch_and_no_state(workers, accumulation, lag):
    options = {"batch_size": 12 // accumulation, "grad_accum_steps": accumulation, "lag": lag}
    sampler, alone = (build(steps_per_epoch=13, **options) for _ in range(2))
    loader = Loader(range(N), sampler, num_workers=workers)
    next(iter(loader))
    batches, own, seen = endless(loader), endless(alone), []
    for done in range(25 * accumulation):
        seen += train(sampler, batches, 1, done)
        train(alone, own, 1, done)
        for key, value in plain(loader.state_dict()).items():
            assert (
                key in ("epoch", "position", "finished", "epochs_set")
                or value == plain(alone.state_dict())[key]
            )
        assert sampler.stats() == alone.stats()
    assert seen == pairs(modelled(25, lag=lag)[1])


@pytest.mark.parametrize(("workers", "accumulation", "needed"), [(1, 1, 3), (2, 1, 5), (2, 3, 3)])
def test_a_loader_that_fetches_too_far_ahead_is_refused(workers, accumulation, needed):
    sampler = build(lag=needed - 1, grad_accum_steps=accumulation, steps_per_epoch=50)
    with pytest.raises(ValueError, match=f"lag must be at least {needed}.*Pass lag={needed}"):
        list(Loader(range(N), sampler, num_workers=workers))


@pytest.mark.parametrize(
    "rates", [pd.Series([np.nan, 2]), pd.Series([None, 2], dtype="Int64"), [np.nan, torch.tensor(2.0)]]
)
def test_nan_leaves_a_rate_whatever_holds_it(rates):
    sampler = RateSampler(2, rates=4, batch_size=1, lag=1)
    next(iter(sampler))
    sampler.update([0, 1], rates)
    assert sampler.state_dict()["next_rates"].tolist() == [4, 2]


def test_the_largest_rate_of_a_step_wins_across_a_resume_within_it():
    old, new = build(lag=1), build(lag=1)
    next(iter(old))
    old.update([0], [4])
    new.load_state_dict(old.state_dict())
    new.update([0], [2])
    assert new.state_dict()["next_rates"][0] == 4


def test_an_update_after_a_peek_that_closed_its_step_is_not_lost():
    sampler = RateSampler(2, batch_size=2, lag=1, steps_per_epoch=3)
    loader = Loader(range(2), sampler)
    assert len(list(loader)) == 3
    next(iter(loader))
    batches = iter(loader)
    sampler.update([0], [0])
    assert [sorted(batch.tolist()) for batch in batches] == [[0, 1], [1, 1], [1, 1]]


def test_where_a_check_would_wait_an_index_out_of_range_gets_nan(monkeypatch):
    sampler = RateSampler(2, rates=[2, 3], batch_size=1, device="cpu")
    next(iter(sampler))
    monkeypatch.setattr(sampler._placement.stream.backend, "queues_work", True)
    assert sampler.rates([-1, 1, 2]).nan_to_num(-1).tolist() == [-1, 3, -1]
