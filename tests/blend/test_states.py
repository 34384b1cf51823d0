"""States and takeovers: what is accepted, what is refused, and what was saved by version 1."""

import functools
import json
import pickle
import re
from pathlib import Path
from random import Random

import numpy as np
import pytest
import torch.distributed.checkpoint as dcp

from gpusampler import (
    Blocks,
    DataSampler,
    Discrete,
    Grouped,
    Linear,
    Loader,
    Metric,
    MixtureSampler,
    Packed,
    Padded,
    Source,
    Windows,
)
from gpusampler.blend import state as data_state
from tests.blend.support import endless, saved, steps
from tests.gpu.test_processes import in_child
from tests.samplers.support import flat, take

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
LENGTHS, SCORES = np.arange(200) * 37 % 23 + 1, np.arange(200) * 53 % 101


def blend(batch_size=3, exclude=(5, 6), size=90, scores=SCORES, weights=None, **options):
    metric = Metric(scores[:size], Linear(30, 100, 14, increment=10))
    sources = {
        "web": Source(size, lengths=LENGTHS[:size], exclude=exclude, metrics=metric),
        "code": Source(40, lengths=LENGTHS[-40:]),
    }
    weights = weights or Discrete([[3, 1], [1, 2]], [8])
    return DataSampler(sources, weights, batch_size=batch_size, **{"grad_accum_steps": 2, **options})


def unshuffled():
    sources = [Source(30, ids=range(29, 4, -2), shuffle=False), Source(50, shuffle=Blocks(6, 2))]
    return DataSampler(sources, temperature=2, repeats=2, batch_size=Discrete([4, 6], [5]))


def grouped():
    return DataSampler(Source(90, labels=SCORES[:90] % 7), batch_size=Grouped(3, groups=2))


def distinct(**options):
    sources = [Source(90, labels=SCORES[:90] % 7), 20]
    return DataSampler(sources, batch_size=Grouped(2, 3, distinct=True, **options), grad_accum_steps=2)


def buckets():
    source = Source(90, labels=np.column_stack([SCORES[:90] % 2, LENGTHS[:90] % 2]))
    rule = Grouped({(0, 0): 2, (0, 1): 4, (1, 0): 4, (1, 1): 6})
    return DataSampler(source, batch_size=rule, split_batches=True, rank=1, world_size=2)


def measured(batch_size=3, unit=1, **options):
    sources = {
        "web": Source(90, lengths=LENGTHS[:90] * unit),
        "code": Source(41, lengths=LENGTHS[-41:] * unit),
    }
    return DataSampler(sources, batch_size=batch_size, grad_accum_steps=2, **options)


def cut(kind, length):
    return DataSampler(kind([[0] * each for each in LENGTHS[:60]], length), batch_size=3)


# How to build a sampler, what it took over from at step 3, and how many batches it then gave.
RUNS = {
    "fresh": (blend, None, 0),
    "within a step": (lambda: blend(seed=2**64 - 1), None, 15),
    "marked": (lambda: blend(exclude=[7, 8]), blend, 7),
    "marks dropped": (lambda: blend(exclude=[7, 8]), blend, 90),
    "grown": (lambda: blend(size=120), blend, 6),
    "packed": (lambda: blend(Packed(48)), None, 12),
    "packed and marked": (lambda: blend(Packed(48), scores=SCORES[::-1]), blend, 4),
    "padded": (lambda: blend(Padded(48, multiple_of=2)), None, 80),
    "grouped": (grouped, None, 5),
    "unshuffled": (unshuffled, None, 3),
}
MORE_OPTIONS = {
    "distinct": (distinct, None, 9),
    "distinct, taken over": (lambda: distinct(equal_labels=True), distinct, 5),
    "split buckets": (buckets, None, 7),
    "rows": (lambda: blend(Packed(48, rows=Discrete([1, 2], [4]), mix_lengths=True)), None, 11),
    "seconds": (lambda: measured(Padded(4.8), 0.1), None, 7),
    "balance": (lambda: blend(balance=1), None, 15),
    "within a stretch": (lambda: blend(Packed(48), balance=4), None, 13),
    "marked stretches": (lambda: measured(Packed(48), balance=3), blend, 9),
    "a short step": (lambda: measured(exact_epochs=True), None, 85),
    "exact, taken over": (lambda: measured(Packed(48), exact_epochs=True, balance=2), blend, 41),
    "cut again": (lambda: cut(Windows, 9), lambda: cut(Windows, 6), 4),
}
RUNS |= MORE_OPTIONS


def run(name):
    make, old, batches = RUNS[name]
    sampler = make().continue_from(old(), 3, skip=1) if old else make()
    take(running := endless(sampler), batches)
    return sampler, running


def version_1(name):
    file = "version1_more_options.json" if name in MORE_OPTIONS else "version1.json"
    return json.loads((Path(__file__).parent / "saved" / file).read_text())[name]


@pytest.mark.parametrize("name", RUNS)
def test_states_saved_by_version_1_go_on_exactly(backend, name):
    pinned, sampler = version_1(name), RUNS[name][0]()
    sampler.load_state_dict(pinned["state"])
    assert take(endless(sampler), len(pinned["then"])) == pinned["then"]


def test_so_does_the_state_of_a_loader(backend):
    pinned, loader = version_1("loader"), Loader(range(130), blend(Packed(48)), collate_fn=list)
    loader.load_state_dict(pinned["state"])
    assert take(endless(loader), len(pinned["then"])) == pinned["then"]


@pytest.mark.parametrize(
    "name",
    ["within a step", "packed and marked", "distinct", "marked stretches", "exact, taken over", "cut again"],
)
def test_a_distributed_checkpoint_loads_into_a_new_samplers_state(tmp_path, name):
    (sampler, running), resumed = run(name), RUNS[name][0]()
    dcp.save({"sampler": sampler}, checkpoint_id=tmp_path)
    dcp.load({"sampler": resumed}, checkpoint_id=tmp_path)
    assert take(endless(resumed), 30) == take(running, 30)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("name", [name for name in MORE_OPTIONS if RUNS[name][1]])
def test_a_pickled_copy_and_a_forked_child_go_on_after_a_takeover(stand_in, monkeypatch, name):
    """The child of a process that has used its GPU builds the sampler again, on the CPU."""
    stand_in()
    monkeypatch.setattr(
        DataSampler, "__init__", functools.partialmethod(DataSampler.__init__, device="cuda:0")
    )
    make, old, _ = RUNS[name]
    sampler = make().continue_from(old(), 3, skip=1)
    copy, expected = pickle.loads(pickle.dumps(sampler)), version_1(name)["then"]

    def later(sampler):
        return take(endless(sampler), RUNS[name][2] + len(expected))[-len(expected) :]

    assert in_child("fork", later, sampler) == expected
    assert later(copy) == expected


def test_a_state_is_small_and_has_marks_only_until_their_lap_ends():
    old = DataSampler(60_000, batch_size=1000)
    new = DataSampler(Source(60_000, exclude=[9]), batch_size=1000).continue_from(old, 20)
    assert 60_000 / 6 <= len(json.dumps(new.state_dict())) < 60_000 / 6 + 1000
    assert new.state_dict()["earliest_step"] == 20
    new.seek(70)
    assert len(json.dumps(new.state_dict())) < 1000
    assert new.state_dict()["earliest_step"] == 60


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: blend(size=91), "source 'web' has 90 samples in the state and 91 here"),
        (lambda: blend(exclude=[5]), "source 'web' has other ids, exclusions"),
        (lambda: blend(scores=SCORES[::-1]), "source 'web' has other ids, exclusions, metric values"),
        (lambda: blend(weights=[3, 2]), "the weights differ before step 7"),
        (lambda: blend(temperature=2), "the weights differ before step 7"),
        (lambda: blend(4), "the global batch differs before step 7.*batch_size=3 would fit"),
        (lambda: blend(repeats=2), "repeats is 1 in the state and 2 here"),
        (lambda: blend(Packed(48)), "rule is '' in the state and 'Packed"),
        (lambda: DataSampler([90, 40], batch_size=6), r"the sources are \['web', 'code'\] in the state"),
    ],
)
def test_a_foreign_state_is_refused_and_changes_nothing(other, message):
    sampler = other()
    with pytest.raises(ValueError, match=f"{message}.*continue_from"):
        sampler.load_state_dict(saved(run("within a step")[0]))
    assert list(sampler) == list(other())


def test_a_state_says_which_layouts_it_fits():
    with pytest.raises(ValueError, match=r"needs world_size \* grad_accum_steps = 2"):
        blend(Packed(48), grad_accum_steps=3).load_state_dict(saved(run("packed")[0]))
    with pytest.raises(ValueError, match="after 1 of a step's 2 batches"):
        blend(2, grad_accum_steps=3).load_state_dict(saved(run("within a step")[0]))


@pytest.mark.parametrize("name", ["marked", "packed", "distinct", "within a stretch", "exact, taken over"])
def test_any_damage_to_a_state_is_refused(name):
    state, sampler = saved(run(name)[0]), RUNS[name][0]()
    expected = steps(sampler, 0, 3)
    for key, value in state.items():
        damaged = [{k: v for k, v in state.items() if k != key}, {**state, key: None}, {**state, key: [7]}]
        if key != "epochs_set":
            other = value[:-1] + "A" if isinstance(value, str) else value * 2 if key == "marks" else value + 1
            damaged.append({**state, key: other})
        for each in damaged:
            with pytest.raises((ValueError, TypeError), match="state"):
                sampler.load_state_dict(each)
    assert (sampler.step, steps(sampler, 0, 3)) == (0, expected)


def test_marks_cannot_be_swapped_for_others():
    state = saved(run("marked")[0])
    state["marks"][0] = state["marks"][0].swapcase()
    with pytest.raises(ValueError, match="its marks are not those that were saved"):
        RUNS["marked"][0]().load_state_dict(state)


def forge(random, state):
    """Change a few numbers alike in both ledgers, so that they may still agree, and mend the checksum."""
    state = {**state, "start": state["ledger"]} if random.random() < 0.5 else dict(state)
    for _ in range(random.choice([1, 1, 2, 3])):
        key = random.choice(["ledger", "ledger", "ledger", "start", "setting", "sources"])
        if numbers := list(re.finditer(r"(?<=[\[,])-?\d+(?=[\],])", state[key])):
            found = random.choice(numbers)
            near = [int(found[0]) + each for each in (-1, 1, 9, 100)]
            value = random.choice([*near, *near, 0, -1, 2**32, 2**62, 2**63, 2**64, "1.5", "null", "[]"])
            before, text = state[key], f"{state[key][: found.start()]}{value}{state[key][found.end() :]}"
            state |= {each: text for each in ("start", key) if state[each] == before}
    return {**state, "checksum": data_state.checksum(state)}


def check_forgeries(name, seed, count):
    random, make, state, accepted = Random(seed), RUNS[name][0], saved(run(name)[0]), 0
    sampler, kept = make(), set(flat(take(endless(make()), 600)))
    for tried in range(1000):
        if tried >= count and accepted:  # Most are refused, and in an exact epoch nearly all.
            break
        forged = forge(random, state)
        try:
            if random.random() < 0.3:
                sampler.load_state_dict(forged)
            else:
                sampler.continue_from(forged, json.loads(forged["ledger"])[0], skip=random.choice([0, 2]))
        except (ValueError, TypeError):
            continue
        try:
            drawn = flat(take(endless(sampler), 40))
        except ValueError as error:
            assert "2^6" in str(error)  # noqa: PT017
        else:
            assert set(drawn) <= kept
            accepted += 1
    return accepted


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [name for name in RUNS if name not in ("fresh", "marks dropped", "balance", "rows")]
)
def test_a_forged_state_is_refused_or_gives_only_kept_samples(backend, name):
    """On NumPy, a read outside of an array would also be an IndexError."""
    assert check_forgeries(name, backend.name, 25 if backend.name == "numpy" else 80) > 0


def test_a_forged_pool_cannot_give_a_skipped_lap_a_negative_size():
    old = DataSampler(50, batch_size=5)
    old.seek(2)
    state = saved(old)
    state["setting"] = state["setting"].replace("[50,50,", "[50,49,")
    with pytest.raises(ValueError, match="state is damaged: the lap of source '0' lies outside its pool"):
        old.continue_from({**state, "checksum": data_state.checksum(state)}, skip=1)


def test_a_takeover_carries_on_the_seed_and_the_step_and_cannot_go_back():
    new = blend(4, steps_per_epoch=5)
    assert new.continue_from(blend(seed=7), 12) is new
    assert (new.seed, new.step, new.epoch, len(list(new))) == (7, 12, 2, 6)
    for call in (new.seek, new.batch_at, new.stats, lambda step: new.steps_of(0, step)):
        with pytest.raises(ValueError, match="must be at least 12, the earliest step"):
            call(11)
    new.set_epoch(0)
    with pytest.raises(ValueError, match="must be at least 12, the earliest step"):
        list(new)


def test_a_loader_is_taken_over_where_training_is():
    loader = Loader(range(130), blend(), num_workers=1, prefetch_factor=6, collate_fn=list)
    take(running := iter(loader), 4)
    new = blend().continue_from(loader)
    assert (new.step, take(new, 4)) == (2, take(running, 4))


@pytest.mark.parametrize("batch_size", [3, Packed(48), Grouped(3)], ids=str)
def test_skip_passes_over_the_data_of_some_steps_but_not_their_numbers(backend, batch_size):
    def make():
        sources = [Source(90, lengths=LENGTHS[:90]), Source(9, lengths=LENGTHS[:9])]
        return DataSampler(sources, [2, 1], batch_size=batch_size, grad_accum_steps=2)

    new = make().continue_from(make(), 4, skip=30)
    assert (new.step, steps(new, 4, 9)) == (4, steps(make(), 34, 39))


@pytest.mark.parametrize(
    "source",
    [Source(50, exclude=[]), Source(50, ids=range(50)), Source(80, exclude=[60]), Source(80, ids=range(70))],
)
def test_a_state_is_enough_for_the_same_samples_however_they_are_named(backend, source):
    old = DataSampler(50, batch_size=5)
    seen = flat(take(old, 4))
    new = DataSampler(source, batch_size=1).continue_from(saved(old))
    assert saved(new)["marks"] == [""]
    assert not set(seen) & set(flat(take(endless(new), 30)))


def test_a_failed_takeover_says_why_and_changes_nothing():
    within = run("within a step")[0]
    between = blend()
    between.seek(3)
    for new, old, options, message in [
        (blend, within, {}, "between two steps.*1 of the 2 batches of step 7.*pass step=7"),
        (blend, saved(between), {"step": 2}, "step must be the state's own, 3; found 2"),
        (blend, between, {"skip": -1}, "skip must be at least 0; found -1"),
        (blend, between, {"skip": 2**62}, "skip must be from 0 to"),
        (lambda: blend(size=89), between, {}, "source 'web' must keep its 90 samples.*found 89.*exclude"),
        (lambda: blend(exclude=[0]), saved(between), {}, "source 'web'.*only the old sampler can tell"),
        (lambda: DataSampler({"web": 90}, batch_size=1), between, {}, "'code' is missing.*weight 0"),
        (blend, MixtureSampler([5], batch_size=1), {}, "old must be a DataSampler.*found MixtureSampler"),
        (blend, MixtureSampler([5], batch_size=1).state_dict(), {}, "must come from a data sampler"),
    ]:
        sampler = new()
        with pytest.raises((ValueError, TypeError), match=message):
            sampler.continue_from(old, **options)
        assert list(sampler) == list(new())


def test_a_state_knows_sizes_by_label_whatever_the_type_of_their_keys():
    def make(keys):
        return DataSampler(
            Source(20, labels=np.arange(20) % 2), batch_size=Grouped(dict(zip(keys, (2, 5), strict=True)))
        )

    assert saved(make(np.arange(2))) == saved(make([0.0, 1.0])) == saved(make([0, 1])) != saved(make([1, 0]))
