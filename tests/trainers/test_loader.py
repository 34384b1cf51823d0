"""`Loader` in a plain loop."""

import copy
import gc
import itertools
import json
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
from torch.utils.data import ChainDataset, ConcatDataset, DataLoader

from gpusampler import (
    DataSampler,
    DistributedDeterministicSampler,
    DistributedRandomSampler,
    Loader,
    MixtureSampler,
    PrioritySampler,
)
from gpusampler.runtime.control import Control
from tests.processes import ROOT
from tests.samplers.support import STEPPED, flat, take
from tests.trainers.runs import (
    BATCHES,
    EACH_SETUP,
    KINDS,
    SAVED_AFTER,
    STEPS,
    WORKERS,
    N,
    Run,
    bare,
    check_resumes,
    check_takeover,
    expected,
    saved_run,
)

RANKS = {"rank": 1, "world_size": 2}
FIXED = [kind for kind in KINDS if kind != "feedback"]
TRUTH = expected("curriculum", 4, **RANKS)

pytestmark = pytest.mark.filterwarnings("error:set_epoch", "error:the last", "error:this iterator")
any_workers = pytest.mark.parametrize(
    "options", [{}, WORKERS, {**WORKERS, "persistent_workers": False}], ids=["none", "persistent", "fresh"]
)


def new(kind="curriculum", **options):
    sampler = Run(kind, **RANKS).make_sampler()
    return sampler, Loader(range(N), sampler, **{"collate_fn": list, **options})


def priority(**options):
    sampler = PrioritySampler(torch.ones(N), batch_size=4)
    return sampler, Loader(range(N), sampler, collate_fn=list, **options)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "workers"), EACH_SETUP)
def test_a_run_resumes_from_any_batch(kind, workers, tmp_path):
    def train(run, state):
        run.follow("A plain loop", json.loads(json.dumps(state)), options=WORKERS if workers else {})

    check_resumes(train, kind, tmp_path, 2 if workers and kind != "feedback" else 1, **RANKS)


def test_a_run_goes_on_through_continue_from(tmp_path):
    def train(run, state, steps, epochs):
        run.follow("A plain loop", state, epochs=epochs)

    check_takeover(train, dict, tmp_path, **RANKS)


def test_continue_from_takes_a_loader_where_training_is():
    _, loader = new("blend", **WORKERS)
    batches = iter(loader)
    take(batches, 4)
    assert list(new("blend")[0].continue_from(loader)) == expected("blend", 1, **RANKS)[4:]


@pytest.mark.slow
def test_spawned_workers():
    options = {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True}
    sampler, loader = new(**options)
    sampler.seek(1)
    assert next(iter(loader)) == TRUTH[2]
    assert [*loader, *loader] == TRUTH[2 : 2 * BATCHES]


@any_workers
def test_a_pass_goes_on_where_the_last_one_stopped(backend, options):
    sampler, loader = new(**options)
    assert take(loader, 4) == TRUTH[:4]
    assert (loader.step, loader.epoch, sampler.step) == (2, 0, 2)
    assert list(loader) == TRUTH[4:BATCHES]
    assert (loader.step, loader.epoch, sampler.epoch) == (STEPS, 1, 1)
    assert take(loader, BATCHES) + list(loader) == TRUTH[BATCHES : 3 * BATCHES]


@pytest.mark.parametrize("kind", FIXED)
def test_a_cycled_loader_leaves_the_tail_of_a_resumed_epoch_behind(kind):
    _, loader = new(kind)
    state = [loader.state_dict() for _ in loader][3]
    sampler, loader = new(kind)
    loader.load_state_dict(state)
    sampler.set_epoch(0)
    cycled = itertools.chain.from_iterable(itertools.repeat(loader))
    assert take(cycled, 3 * BATCHES - 4) == expected(kind, 3, **RANKS)[4:]


@any_workers
def test_a_peek_consumes_nothing(options):
    _, loader = new(**options)
    seen = []
    for count in (BATCHES - 1, BATCHES, 2):  # The second peek is at an epoch's last batch.
        state = loader.state_dict()
        assert next(iter(loader)) == TRUTH[len(seen)]
        assert loader.state_dict() == state
        seen += take(itertools.chain(loader, loader), count)
    assert seen == TRUTH[: len(seen)]


def test_a_peek_whose_iterator_lives_on_ends_with_the_next_pass():
    _, loader = new()
    kept, unused = iter(loader), iter(loader)
    assert next(kept) == TRUTH[0]
    assert list(loader) == TRUTH[:BATCHES]
    with pytest.warns(UserWarning, match="gave it again"):
        assert list(kept) == []
    assert list(unused) == TRUTH[BATCHES : 2 * BATCHES]


def test_repeated_peeks_warn():
    _, loader = new()
    assert [next(iter(loader)) for _ in range(3)] == [TRUTH[0]] * 3
    with pytest.warns(UserWarning, match="the last 3 passes each ended after one batch"):
        next(iter(loader))


@pytest.mark.filterwarnings("ignore:passes inside this one")
@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("options", [{}, WORKERS], ids=["none", "persistent"])
def test_peeks_inside_a_pass_leave_it_whole(options, keep):
    _, loader = new(**options)
    seen, peeked, kept = [], [], []
    for batch in loader:
        seen.append(batch)
        kept.append(iter(loader))
        peeked.append(next(kept[-1] if keep else kept.pop()))
    assert seen == TRUTH[:BATCHES]
    assert peeked[1:] == TRUTH[2 : BATCHES + 1]  # After one batch, the outer pass could be a peek itself.
    assert list(loader) == TRUTH[BATCHES : 2 * BATCHES]


@any_workers
def test_a_pass_inside_another_takes_its_batches(options):
    _, loader = new(**options)
    outer = iter(loader)
    assert take(outer, 2) + take(loader, 2) + take(outer, 1) + list(loader) == TRUTH[:BATCHES]
    assert list(outer) == []
    assert loader.step == STEPS


@any_workers
def test_a_seek_or_a_load_applies_at_once(options):
    sampler, loader = new(**options)
    batches = iter(loader)
    sampler.seek(1)
    assert take(batches, 2) == TRUTH[2:4]
    state = loader.state_dict()
    sampler.seek(STEPS + 1)
    assert loader.step == STEPS + 1
    assert next(batches) == TRUTH[BATCHES + 2]
    loader.load_state_dict(state)
    assert list(batches) == TRUTH[4:BATCHES]
    sampler.load_state_dict(state)
    assert list(loader) == TRUTH[4:BATCHES]


def test_set_epoch_moves_nothing():
    sampler, loader = new()
    seen = []
    for owner in (sampler, loader, loader.sampler, loader.batch_sampler.sampler):
        for batch in loader:
            seen.append(batch)
            owner.set_epoch(len(seen) % 3)
            assert loader.step == len(seen) // 2
    assert seen == TRUTH


@pytest.mark.parametrize("on_the_sampler", [False, True])
def test_set_epoch_in_place_of_a_restore_warns(on_the_sampler):
    sampler, loader = new()
    (sampler if on_the_sampler else loader).set_epoch(2)
    with pytest.warns(UserWarning, match=r"set_epoch\(2\) does not move a Loader"):
        assert list(loader) == TRUTH[:BATCHES]


def test_it_starts_where_its_sampler_is():
    sampler = Run("curriculum", **RANKS).make_sampler()
    sampler.set_epoch(1)
    take(sampler, 2)
    first = Loader(range(N), sampler, collate_fn=list, **WORKERS)
    assert take(first, 2) == TRUTH[BATCHES + 2 : BATCHES + 4]
    assert list(Loader(range(N), first.sampler, collate_fn=list)) == TRUTH[BATCHES + 4 : 2 * BATCHES]


@pytest.mark.parametrize("kind", FIXED)
def test_states_pass_between_loaders_and_samplers(kind):
    truth = expected(kind, **RANKS)
    source, loader = new(kind, **WORKERS)
    states = [(loader.state_dict(), source.state_dict()) for _ in loader]
    plain = Run(kind, **RANKS).make_sampler()
    for done, ((state, followed), _) in enumerate(zip(states, plain, strict=True), 1):
        assert followed == state
        sampler, loader = new(kind)
        loader.load_state_dict(plain.state_dict())
        assert next(iter(loader)) == truth[done]
        sampler = Run(kind, **RANKS).make_sampler()
        sampler.load_state_dict(state)
        assert next(iter(sampler)) == truth[done]


@pytest.mark.parametrize("drop_last", [False, True])
def test_an_index_sampler_is_batched_as_dataloader_would(drop_last):
    options = {"batch_size": 5, "drop_last": drop_last, "collate_fn": list}
    loader = Loader(range(N), DistributedRandomSampler(N, **RANKS), **options)
    plain = DataLoader(range(N), sampler=DistributedRandomSampler(N, **RANKS), **options)
    assert (len(loader), loader.batch_size) == (len(plain), 5)
    for epoch in range(2):
        plain.sampler.set_epoch(epoch)
        assert list(loader) == list(plain)
    assert loader.step == 2 * len(plain)


def test_uneven_ranks_see_each_sample_once_and_resume_from_either_state():
    def uneven(rank, world_size):
        sampler = DistributedRandomSampler(
            9, rank=rank, world_size=world_size, ddp_drop_last_distributed_round=False
        )
        return Loader(range(9), sampler, batch_size=2, collate_fn=list)

    loaders = [uneven(0, 2), uneven(1, 2)]
    for _ in range(2):
        runs = [[(batch, loader.state_dict()) for batch in loader] for loader in loaders]
        assert [len(run) for run in runs] == [3, 2]
        assert sorted(flat(batch for run in runs for batch, _ in run)) == list(range(9))
        assert loaders[0].state_dict() == loaders[1].state_dict()
    for done, ((_, state), (_, other)) in enumerate(zip(*runs, strict=False), 1):
        assert state == other
        seen = flat(batch for run in runs for batch, _ in run[:done])
        for rank in range(3):
            (loader := uneven(rank, 3)).load_state_dict(state)
            seen += flat(loader)
            assert loader.epoch == 2
        assert sorted(seen) == list(range(9))


@pytest.mark.parametrize("kind", [kind for kind in FIXED if kind != "packed"])
def test_a_state_resumes_on_another_number_of_ranks(kind):
    _, loader = new(kind, **WORKERS)
    take(loader, 4)
    whole = Loader(range(N), Run(kind).make_sampler(batch_size=4), collate_fn=sorted)
    whole.load_state_dict(loader.state_dict())
    halves = zip(*(expected(kind, rank=rank, world_size=2) for rank in range(2)), strict=True)
    assert [*whole, *whole] == [sorted(a + b) for a, b in halves][4:]


@any_workers
def test_the_state_has_a_priority_samplers_latest_weights(backend, options):
    sampler, loader = priority(**options)
    for _ in itertools.islice(loader, 2):
        sampler.update(torch.arange(N), (torch.arange(N) == loader.step).float())
        state = loader.state_dict()
    _, loader = priority(**options)
    loader.load_state_dict(state)
    assert list(loader) == [[2] * 4] * 4


@any_workers
def test_priority_draws_that_were_fetched_and_not_delivered_come_again(options):
    truth = bare(priority()[0])
    sampler, loader = priority(**options)
    next(iter(loader))
    batches = iter(loader)
    seen = take(batches, 1)
    next(iter(loader))
    seen += take(batches, 1)
    copied, (_, resumed) = pickle.loads(pickle.dumps(loader)), priority()
    resumed.load_state_dict(loader.state_dict())
    for each in (copied, resumed, Loader(range(N), sampler, collate_fn=list)):
        assert [*seen, *each, *each] == truth


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))])
def test_a_copy_goes_on_by_itself(duplicate):
    _, loader = new(**WORKERS)
    batches = iter(loader)
    take(batches, 3)
    copied = duplicate(loader)
    assert list(copied) == TRUTH[3:BATCHES]
    assert (copied.state_dict()["epoch"], loader.state_dict()["epoch"]) == (1, 0)
    assert list(batches) == TRUTH[3:BATCHES]


def test_a_batch_that_failed_to_load_comes_again():
    failures = [OSError("slow disk")]

    def collate(batch):
        if batch == TRUTH[1] and failures:
            raise failures.pop()
        return batch

    _, loader = new(collate_fn=collate)
    with pytest.raises(OSError, match="slow disk"):
        list(loader)
    assert list(loader) == TRUTH[1:BATCHES]


def test_a_dropped_loader_stops_its_workers_without_the_garbage_collector():
    _, loader = new(**WORKERS)
    take(loader, 2)
    gc.disable()
    try:
        workers = weakref.ref(loader._iterator)
        del loader
        assert workers() is None
    finally:
        gc.enable()


def test_a_subclass_keeps_its_own_state_methods():
    class Tagged(Loader):
        def state_dict(self):
            return {**super().state_dict(), "tag": 1}

    assert Tagged(range(N), DistributedRandomSampler(N)).state_dict()["tag"] == 1


@pytest.mark.parametrize(
    ("dataset", "options", "kind", "message"),
    [
        (range(N + 1), {}, ValueError, "the 24 samples that the sampler was built for; found 25"),
        (ChainDataset([]), {}, TypeError, "must be map-style"),
        (range(N), {"batch_size": 2}, ValueError, "batch_size must be left out"),
        (range(N), {"shuffle": True}, ValueError, "shuffle must be left out"),
        (range(N), {"in_order": False}, ValueError, "in_order must be True"),
        (range(N), {"sampler": range(N)}, TypeError, "one of gpusampler's samplers; found range"),
    ],
)
def test_bad_arguments_are_named(dataset, options, kind, message):
    with pytest.raises(kind, match=message):
        Loader(dataset, **{"sampler": Run("mixture").make_sampler(), **options})


def test_a_sampler_whose_own_iteration_would_be_passed_over_is_refused():
    class Even(DistributedRandomSampler):
        def __iter__(self):
            return (index // 2 * 2 for index in super().__iter__())

    with pytest.raises(TypeError, match="__iter__ of its own, as Even does"):
        Loader(range(N), Even(N))


def test_a_dataset_that_has_changed_is_refused():
    loader = Loader(dataset := list(range(N)), DistributedDeterministicSampler(N))
    dataset.pop()
    with pytest.raises(ValueError, match="built for; found 23"):
        list(loader)


def test_a_refused_state_changes_nothing():
    _, loader = new()
    take(loader, 2)
    with pytest.raises(ValueError, match="must come from a curriculum sampler"):
        loader.load_state_dict(new("mixture")[1].state_dict())
    with pytest.raises(TypeError, match="state must be a dict"):
        loader.load_state_dict(None)
    assert list(loader) == TRUTH[2:BATCHES]


@pytest.mark.slow
def test_importing_gpusampler_and_using_a_loader_loads_no_framework():
    frameworks = {"accelerate", "transformers", "trl", "lightning", "pytorch_lightning", "torchdata"}
    code = "import sys, gpusampler as g; list(g.Loader(range(4), g.DistributedRandomSampler(4)))"
    subprocess.run(
        [sys.executable, "-c", f"{code}; assert not {frameworks} & sys.modules.keys()"], cwd=ROOT, check=True
    )


@pytest.mark.parametrize("kind", STEPPED)
def test_a_peek_at_the_sampler_costs_the_loader_no_batch(kind):
    """Or a rank that prints a batch would run a step ahead of the others."""
    expected, peeked, used = list(STEPPED[kind]()), STEPPED[kind](), STEPPED[kind]()
    next(iter(peeked))
    take(used, 2)
    dataset = range(Control(used).samples)
    assert list(Loader(dataset, peeked, collate_fn=list)) == expected
    assert list(Loader(dataset, used, collate_fn=list)) == expected[2:]


@pytest.mark.parametrize("then", [list, Loader.state_dict, DataSampler(8, batch_size=2).continue_from])
def test_a_peek_that_looks_like_training_warns(then):
    loader = Loader(range(8), DataSampler(8, batch_size=2))
    for _ in loader:
        if loader.step == 1:
            break
    with pytest.warns(UserWarning, match="counts as a peek, so that batch comes again"):
        then(loader)


@pytest.mark.parametrize("kind", [DataSampler, MixtureSampler])
def test_sources_joined_in_another_order_are_refused(kind):
    a, b = ["a"] * 3, ["b"] * 5
    sampler = kind({"a": a, "b": b}, [1, 0], batch_size=2)
    assert next(iter(Loader(ConcatDataset([a, b]), sampler))) == ["a", "a"]
    with pytest.raises(ValueError, match=r"whose sizes are \[3, 5\]; found \[5, 3\]"):
        Loader(ConcatDataset([b, a]), sampler)
    with pytest.raises(ValueError, match="has 2 sources, so pass their ConcatDataset"):
        Loader({"a": a, "b": b}, sampler)


@pytest.mark.parametrize("kind", KINDS)
def test_a_released_state_goes_on_with_the_same_batches(kind):
    saved = saved_run(kind)
    for rank, batches in enumerate(saved["batches"]):
        run = Run(kind, None, batches[:SAVED_AFTER], rank=rank, world_size=2)
        assert run.follow("A plain loop", saved["state"]).seen == batches
