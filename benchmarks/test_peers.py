"""Beside the peers. Both sides of a row do the same work, construction included.

A `floor` is the time that it takes just to write the output, or for Python to hand out that many ints.
"""

import collections
import itertools
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler

from benchmarks import peers
from benchmarks.conftest import lognormal
from gpusampler import DistributedRandomSampler, PrioritySampler
from gpusampler.deepspeed import DataAnalyzer, DeepSpeedDataSampler
from gpusampler.formats.indexed import write_indexed

OURS = ["native", "numpy"]
BATCH = 1024


def exhaust(iterable):
    collections.deque(iterable, 0)


def shuffler(side):
    """Return a class with SPDL's signature."""
    return (
        pytest.importorskip("spdl.source").DistributedRandomSampler
        if side == "SPDL"
        else DistributedRandomSampler
    )


def rounds_for(side, *slow):
    """`slow` are the sides that take ten seconds or so, which run only once."""
    return 7 if side in ("native", "floor") else 1 if side in slow else 3


@pytest.mark.parametrize("side", [*OURS, "torch.randperm", "NumPy", "floor"])
def test_shuffle_as_a_tensor(measure, scaled, side):
    n = scaled(10**7)
    work = {
        "torch.randperm": lambda: torch.randperm(n),
        "NumPy": lambda: np.random.default_rng(0).permutation(n),
        "floor": lambda: np.full(n, 1),
    }.get(side, lambda: DistributedRandomSampler(n).indices())
    row = "Shuffle of 10^7, as a tensor"
    assert len(measure(row, side, work, rounds=rounds_for(side), target=5, no_slower=True)) == n


@pytest.mark.parametrize("side", [*OURS, "SPDL", "DistributedSampler", "floor"])
@pytest.mark.parametrize(("ranks", "target"), [(1, 3), (8, 12)])
def test_shuffle_as_ints(measure, scaled, side, ranks, target):
    n, kind = scaled(10**7), shuffler(side)
    make = {
        "DistributedSampler": lambda: DistributedSampler(range(n), ranks, 0),
        "floor": lambda: range(0, n, ranks),
    }.get(side, lambda: kind(n, rank=0, world_size=ranks))
    row = f"Shuffle of 10^7 as ints, {'1 rank' if ranks == 1 else 'one rank of 8'}"
    measure(row, side, lambda: exhaust(make()), rounds=rounds_for(side), target=target, no_slower=True)
    assert len(make()) == n // ranks


@pytest.mark.parametrize("side", [*OURS, "SPDL", "DistributedSampler"])
def test_a_small_shuffle(measure, side):
    kind = shuffler(side)
    make = (lambda: DistributedSampler(range(100), 1, 0)) if side == "DistributedSampler" else None
    make = make or (lambda: kind(100, rank=0, world_size=1))
    shuffled = measure("Shuffle of 100 as ints", side, lambda: list(make()), rounds=500, target=0.3)
    assert sorted(shuffled) == list(range(100))


@pytest.mark.parametrize("side", [*OURS, "SPDL"])
def test_first_index(measure, scaled, side):
    n, kind = scaled(10**8), shuffler(side)
    rounds = 1 if side == "SPDL" else 500
    work = lambda: next(iter(kind(n, rank=0, world_size=1)))  # noqa: E731
    assert measure("First index, n = 10^8", side, work, rounds=rounds, target=5000, no_slower=True) < n


@pytest.mark.parametrize("side", [*OURS, "SciPy DiscreteAliasUrn", "torch.multinomial", "floor"])
def test_weighted_as_a_tensor(measure, scaled, side):
    n = scaled(10**7)
    weights = lognormal(n)
    sampling = pytest.importorskip("scipy.stats.sampling") if side.startswith("SciPy") else None
    work = {
        "SciPy DiscreteAliasUrn": lambda: sampling.DiscreteAliasUrn(
            weights, random_state=np.random.default_rng(0)
        ).rvs(n),
        "torch.multinomial": lambda: torch.multinomial(torch.from_numpy(weights), n, replacement=True),
        "floor": lambda: np.full(n, 1),
    }.get(side, lambda: DistributedRandomSampler(n, weights=weights).indices())
    row, target = "10^7 weighted draws, as a tensor", 25 if side == "torch.multinomial" else 5
    rounds = rounds_for(side, "torch.multinomial")
    assert len(measure(row, side, work, rounds=rounds, target=target, each_peer=True)) == n


@pytest.mark.parametrize("side", [*OURS, "SPDL", "floor"])
def test_weighted_as_ints(measure, scaled, side):
    n, kind = scaled(10**7), shuffler(side)
    weights = lognormal(n)
    make = (
        (lambda: range(0, n, 8))
        if side == "floor"
        else lambda: kind(n, rank=0, world_size=8, weights=weights)
    )
    row = "10^7 weighted draws as ints, one rank of 8"
    measure(row, side, lambda: exhaust(make()), rounds=rounds_for(side, "SPDL"), target=80)
    assert len(make()) == n // 8


@pytest.mark.parametrize("side", [*OURS, "TorchRL", "torch.multinomial"])
def test_priority_step(measure, scaled, side):
    n, losses = scaled(10**7), torch.rand(BATCH, generator=torch.Generator().manual_seed(0)) + 0.5
    weights = torch.from_numpy(lognormal(n)).float()
    if side == "TorchRL":
        data = peers.torchrl_data(compile_if_needed=n == 10**7)
        sampler, storage = data.PrioritizedSampler(n, alpha=1.0, beta=1.0), data.LazyTensorStorage(n)
        data.ReplayBuffer(storage=storage, sampler=sampler).extend(torch.zeros(n, dtype=torch.uint8))
        sampler.update_priority(torch.arange(n), weights, storage=storage)
        sample, update = (
            lambda: sampler.sample(storage, BATCH)[0],
            lambda i: sampler.update_priority(i, losses, storage=storage),
        )
    elif side == "torch.multinomial":
        sample, update = (
            lambda: torch.multinomial(weights, BATCH, True),
            lambda i: weights.index_copy_(0, i, losses),
        )
    else:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("GPUSAMPLER_BACKEND", side)
            sampler = PrioritySampler(weights, batch_size=BATCH)
        sample, update = sampler.sample, lambda i: sampler.update(i, losses)

    def step():
        update(ids := sample())
        return ids

    row = "Priority sample plus update, n = 10^7, batch 1,024"
    rounds = {"torch.multinomial": 20, "numpy": 500}.get(side, 5000)  # seconds, to outlast a busy host
    assert measure(row, side, step, rounds=rounds, target=2).numel() == BATCH


@pytest.fixture(scope="module")
def index_files(tmp_path_factory, scaled):
    """Return the paths of two metrics' index files, whose values are 1 to 1,024."""
    folder, paths = tmp_path_factory.mktemp("index"), []
    for seed in range(2):
        values = np.random.default_rng(seed).integers(1, 1025, scaled(10**7), np.int16)
        distinct, counts = np.unique(values, return_counts=True)
        write_indexed(folder / f"samples{seed}", values.argsort(kind="stable").astype(np.uint32), counts)
        write_indexed(folder / f"values{seed}", distinct, np.ones_like(counts))
        paths.append(
            {
                "index_to_sample_path": str(folder / f"samples{seed}"),
                "index_to_metric_path": str(folder / f"values{seed}"),
            }
        )
    return paths


def drop_in_config(paths, stages, steps, folder):
    rise = 1024 // stages
    schedule = {"total_curriculum_step": steps * 9 // 10 + 1, "difficulty_step": rise}
    metric = {"difficulty_type": "value", "clustering_type": "schedule_based", "min_difficulty": rise}
    metric |= {"max_difficulty": 1024, "schedule_type": "fixed_linear", "schedule_config": schedule}
    metrics = {f"m{i}": metric | each for i, each in enumerate(paths)}
    curriculum = {"enabled": True, "data_cluster_path": str(folder), "curriculum_metrics": metrics}
    return {
        "enabled": True,
        "seed": 1,
        "data_sampling": {"enabled": True, "num_epochs": 1, "curriculum_learning": curriculum},
    }


@pytest.mark.parametrize("side", [*OURS, "DeepSpeed", "floor"])
@pytest.mark.parametrize(("metrics", "stages", "target"), [(1, 128, 25), (2, 8, 80)])
def test_drop_in_sampler(benchmark, measure, scaled, index_files, tmp_path, side, metrics, stages, target):
    n, steps, runs, stalls = scaled(10**7), scaled(2000), itertools.count(), []
    kind, _, group = (
        peers.deepspeed_sampling(tmp_path) if side == "DeepSpeed" else (DeepSpeedDataSampler, None, None)
    )

    def work():
        if side == "floor":
            batches = (list(range(n, n + BATCH)) for _ in range(steps))
        else:
            config = drop_in_config(index_files[:metrics], stages, steps, tmp_path / str(next(runs)))
            batches = itertools.islice(kind(config, n, BATCH, 0, 1, group, 1, 0), steps)
        times = [time.perf_counter() for batch in batches if len(batch) == BATCH]
        stalls.append(np.diff(times).max())
        return len(times)

    row = f"Drop-in, 2,000 batches, n = 10^7, {('one metric', 'two metrics')[metrics - 1]}, {stages} stages"
    rounds = rounds_for(side, "DeepSpeed") if metrics > 1 else rounds_for(side)
    assert measure(row, side, work, rounds=rounds, target=target) == steps
    benchmark.extra_info["longest_stall"] = max(stalls)


class Tokens(torch.utils.data.Dataset):
    def __init__(self, n):
        self.tokens = torch.randint(100, (n, 64), generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, i):
        return self.tokens[i]


def length(batch):
    return (batch != 0).sum(1).numpy()


@pytest.mark.parametrize("side", ["native", "DeepSpeed", "floor"])
def test_drop_in_analyzer(measure, scaled, tmp_path, side):
    """The floor here is a bare pass over the dataset that calls the function."""
    dataset, runs = Tokens(scaled(200_000)), itertools.count()
    kind = peers.deepspeed_sampling(tmp_path)[1] if side == "DeepSpeed" else DataAnalyzer

    def work():
        if side == "floor":
            return [length(batch) for batch in torch.utils.data.DataLoader(dataset, BATCH)]
        folder = tmp_path / str(next(runs))
        metric = {"metric_names": ["length"], "metric_functions": [length], "metric_dtypes": [np.int64]}
        analyzer = kind(
            dataset,
            batch_size=BATCH,
            metric_types=["single_value_per_sample"],
            save_path=str(folder),
            **metric,
        )
        analyzer.run_map()
        analyzer.run_reduce()
        return list(folder.glob("length/length_index_to_sample.bin"))

    rounds = 1 if side == "DeepSpeed" else 3
    assert measure("Drop-in analyzer, 200,000 samples", side, work, rounds=rounds, target=12)
