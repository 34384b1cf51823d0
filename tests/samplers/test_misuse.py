"""Likely mistakes get a warning or an error, and legitimate input gets neither."""

import itertools
import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader

import gpusampler as gs
from tests.samplers.support import ALL, take

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_assigning_weights_is_refused():
    for sampler in (ALL["weighted"](), ALL["weighted"]().batched(2), ALL["mixture"](), ALL["priority"]()):
        with pytest.raises(AttributeError, match="assigning to weights changes nothing"):
            sampler.weights = [1]
    with pytest.raises(AttributeError):
        ALL["shuffle"]().batched(2).epoch = 3


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (ALL["shuffle"], "num_samples"),
        (ALL["shuffle"], "num_draws"),
        (ALL["mixture"], "temperature"),
        (ALL["curriculum"], "grad_accum_steps"),
        (lambda: gs.Metric([1], gs.Linear(1, 2, 3)), "schedule"),
        (lambda: gs.Linear(1, 2, 3), "end"),
    ],
)
def test_assigning_another_argument_warns(build, name):
    thing = build()
    thing.note = "the user's own"
    with pytest.warns(UserWarning, match=f"assigning to {name} changes nothing"):
        setattr(thing, name, 2)


def test_a_subclass_keeps_its_own_attributes():
    class Mine(gs.DistributedRandomSampler):
        def __init__(self, dataset, weights):
            self.dataset, self.weights, self.num_samples = dataset, weights, 7
            super().__init__(len(dataset), weights=weights)

    mine = Mine("abc", [1, 0, 0])
    assert (mine.dataset, mine.weights, mine.num_samples, list(mine)) == ("abc", [1, 0, 0], 7, [0, 0, 0])


def test_the_attributes_of_torchs_sampler():
    dataset = [object()] * 11
    ours = gs.DistributedRandomSampler(dataset, rank=1, world_size=3)
    theirs = torch.utils.data.DistributedSampler(dataset, 3, 1, drop_last=True)
    for name in ("dataset", "num_samples", "total_size", "drop_last", "num_replicas", "rank"):
        assert getattr(ours, name) == getattr(theirs, name)
    uneven = gs.DistributedDeterministicSampler(
        11, rank=2, world_size=3, ddp_drop_last_distributed_round=False
    )
    assert (uneven.dataset, uneven.num_samples, uneven.total_size, uneven.drop_last) == (
        range(11),
        3,
        11,
        False,
    )
    assert pickle.loads(pickle.dumps(gs.DistributedRandomSampler([lambda: 0] * 5))).dataset == range(5)


@pytest.mark.parametrize(
    "build", [gs.DistributedRandomSampler, lambda data: gs.MixtureSampler([data], batch_size=2)]
)
def test_a_dataset_whose_length_changed(build):
    sampler = build(dataset := ["text"] * 4)
    list(sampler)
    dataset.pop()
    with pytest.warns(UserWarning, match="had 4 samples when the sampler was built and now has 3"):
        list(sampler)


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor, pd.Series])
def test_ids_taken_for_their_length(kind):
    with pytest.warns(UserWarning, match="n is what looks like sample ids"):
        assert list(gs.DistributedDeterministicSampler(kind([500, 7, 600]))) == [0, 1, 2]
    with pytest.warns(UserWarning, match=r"sizes\[1\] is what looks like sample ids"):
        gs.MixtureSampler([5, kind([500, 7, 600])], batch_size=2)
    for dataset in ([2, 0, 1], [500, 7, 7], [500.0, 7.5]):
        gs.DistributedRandomSampler(kind(dataset))


def test_samplers_taken_for_their_length():
    for thing in (ALL["curriculum"](), ALL["shuffle"](), DataLoader(range(9))):
        with pytest.warns(UserWarning, match="only its length is used"):
            gs.DistributedRandomSampler(thing)
        with pytest.warns(UserWarning, match="only its length is used"):
            gs.MixtureSampler([thing], batch_size=2)


@pytest.mark.parametrize(
    "schedule", [gs.Discrete([0.25, 1.0], [9]), gs.Linear(0.5, 0.5, 9), gs.Root(0.1, 1, 9)]
)
def test_fractions_as_percentiles(schedule):
    with pytest.warns(UserWarning, match="percentiles run from 0 to 100"):
        gs.CurriculumSampler(gs.Metric(range(1000), schedule, by="percentile"), batch_size=8)


@pytest.mark.parametrize(
    ("rank", "size"),
    [
        ("SLURM_PROCID", "SLURM_NTASKS"),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        ("PMI_RANK", "PMI_SIZE"),
        ("HOROVOD_RANK", "HOROVOD_SIZE"),
    ],
)
def test_a_launcher_without_a_process_group(monkeypatch, rank, size):
    monkeypatch.setenv(rank, "0")
    monkeypatch.setenv(size, "1")
    assert len(list(gs.DistributedRandomSampler(10))) == 10
    monkeypatch.setenv(size, "2")
    with pytest.warns(UserWarning, match=f"{size} is 2, but there is no process group"):
        assert len(list(gs.DistributedRandomSampler(10))) == 10
    assert len(list(gs.DistributedRandomSampler(10, rank=0, world_size=2))) == 5


def test_an_endless_replay_of_an_epochs_end():
    batches = gs.DistributedRandomSampler(20).batched(4)
    batches.seek(3)
    batches.set_epoch(0)
    with pytest.warns(UserWarning, match="the end of epoch 0 is being replayed"):
        assert [len(list(batches)) for _ in range(3)] == [2, 2, 2]


def test_embed_shuffle_goes_on_from_a_bare_samplers_state():
    plain = gs.DistributedRandomSampler(100)
    plain.set_epoch(3)
    whole, seen = list(plain), take(plain, 40)
    wrapper = gs.embed_shuffle(gs.DistributedRandomSampler(100))
    wrapper.load_state_dict(plain.state_dict())
    seen += take(wrapper, 10)
    again = gs.embed_shuffle(gs.DistributedRandomSampler(100))
    again.load_state_dict(wrapper.state_dict())
    assert seen + list(again) == whole
    assert list(again) == list(gs.DistributedRandomSampler(100, seed=1))

    plain.load_state_dict(plain.state_dict())
    with pytest.warns(UserWarning, match="stood inside epoch 3"):
        list(gs.embed_shuffle(plain))


@pytest.mark.parametrize(
    ("batch_size", "workers"), [(6, 0), (5, 0), (None, 0), pytest.param(6, 1, marks=pytest.mark.slow)]
)
def test_embed_shuffle_in_a_stateful_loader(batch_size, workers):
    warnings.filterwarnings("ignore", "'set_vital' is deprecated")
    stateful = pytest.importorskip("torchdata.stateful_dataloader")

    def run(epoch=0, state=None):
        sampler = gs.embed_shuffle(gs.DistributedRandomSampler(10))
        loader = stateful.StatefulDataLoader(range(10), batch_size, sampler=sampler, num_workers=workers)
        loader.load_state_dict(state or {})
        for now in range(epoch, 2):
            for batch in loader:
                yield np.ravel(batch).tolist(), now, loader.state_dict()
            yield [], now + 1, loader.state_dict()

    def indices(events):
        return list(itertools.chain.from_iterable(batch for batch, _, _ in events))

    whole = list(run())
    for i, (_, epoch, state) in enumerate(whole):
        assert indices(run(epoch, state)) == indices(whole[i + 1 :]), i


def test_a_dataset_may_be_closed_once_its_sampler_is_built():
    with memoryview(b"text") as dataset:
        sampler = gs.DistributedRandomSampler(dataset)
    assert list(sampler) == list(gs.DistributedRandomSampler(4))


def test_a_subclass_may_keep_its_datasets():
    class Blend(gs.MixtureSampler):
        def __init__(self, datasets):
            super().__init__(datasets, batch_size=2)
            self._datasets = datasets

    assert list(Blend([list("ab"), list("cde")])) == list(gs.MixtureSampler([2, 3], batch_size=2))
