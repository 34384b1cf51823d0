"""Ranks, by the environment and in real gloo processes."""

import os

import pytest
import torch
import torch.distributed as dist

from gpusampler import (
    Blocks,
    CurriculumSampler,
    DataSampler,
    Discrete,
    DistributedRandomSampler,
    Grouped,
    Linear,
    Metric,
    Packed,
    PrioritySampler,
    Source,
)
from gpusampler.runtime.ranks import Ranks
from tests.processes import run_ranks
from tests.samplers.support import VALUES, WEIGHTS, WITH_BLENDS, epochs, flat, interleave


def test_ranks_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(ValueError, match="WORLD_SIZE is 4 but RANK is not set"):
        DistributedRandomSampler(20)
    monkeypatch.setenv("RANK", "3")
    assert list(DistributedRandomSampler(20)) == list(DistributedRandomSampler(20, rank=3, world_size=4))
    assert len(DistributedRandomSampler(20, rank=0, world_size=1)) == 20
    for rank, message in [("4", "RANK must be from 0 to 3"), ("x", "RANK must be an int; found 'x'")]:
        monkeypatch.setenv("RANK", rank)
        with pytest.raises(ValueError, match=message):
            DistributedRandomSampler(20)


def test_one_rank_agrees_with_itself():
    assert DistributedRandomSampler(20).check_ranks_agree() is None


def failure(call):
    try:
        call()
    except ValueError as error:
        return str(error)
    return None


def train_by_priority(sampler):
    """Update from a loss that depends on the place in the global batch, so duplicates must be ordered."""
    batches = []
    for step in range(8):
        ids = sampler.sample()
        place = sampler.rank * len(ids) + torch.arange(len(ids), device=ids.device)
        hard = place % 5 != step % 5  # so ranks pass different numbers of entries
        sampler.update(ids[hard], (ids % 11 * 3.0 + place)[hard].half())
        batches.append(ids.tolist())
    return batches, sampler.state_dict()["weights"].tolist()


def measured(lengths=(1, 2, 3, 4, 5, 6), **options):
    return DataSampler(Source(6, lengths=lengths), **{"batch_size": 3, "steps_per_epoch": 1, **options})


def by_metric(dtype=torch.float32, by="value"):
    metric = Metric(torch.arange(9, dtype=dtype), Discrete([50, 100], [5]), by=by)
    return DataSampler(Source(9, metrics=metric), batch_size=1)


DIFFERENT_BLENDS = {
    "weights": lambda odd: DataSampler([4, 5], [1, 1 + odd], batch_size=1),
    "batch_size": lambda odd: measured(batch_size=1 + odd),
    "accumulation, with batch_size": lambda odd: measured(batch_size=2 - odd, grad_accum_steps=1 + odd),
    "rows, as batch_size": lambda odd: measured(batch_size=Packed(7, rows=1 + odd)),
    "rule": lambda odd: measured(batch_size=Packed(7, mix_lengths=bool(odd))),
    "repeats": lambda odd: measured(repeats=1 + 2 * odd),
    "steps_per_epoch": lambda odd: measured(steps_per_epoch=1 + odd),
    "split_batches": lambda odd: measured(batch_size=1 + 2 * odd, split_batches=bool(odd)),
    "exact_epochs": lambda odd: measured(steps_per_epoch=None, batch_size=2, exact_epochs=bool(odd)),
    "balance": lambda odd: measured(balance=[None, 1][odd]),
    "lengths": lambda odd: measured([1, 2, 3, 4, 5, 6 + odd], balance=1),
    "shuffle": lambda odd: DataSampler(Source(9, shuffle=bool(odd)), batch_size=1),
    "blocks, as shuffle": lambda odd: DataSampler(Source(9, shuffle=Blocks(2, 1 + odd)), batch_size=1),
    "percentile": lambda odd: by_metric(by=["value", "percentile"][odd]),
    "float16": lambda odd: by_metric([torch.float32, torch.float16][odd]),
    "labels, in sources": lambda odd: DataSampler(Source(3, labels=[0, odd, 1]), batch_size=Grouped(1)),
}


def on_each_rank(backend_name):
    os.environ["GPUSAMPLER_BACKEND"] = backend_name
    rank = dist.get_rank()
    results = {"streams": {}}
    for kind, make in WITH_BLENDS.items():
        sampler = make(3, rank)
        sampler.check_ranks_agree()
        results["streams"][kind] = epochs(sampler, 2)
    results["found"] = list(DistributedRandomSampler(120))
    results["priority"] = train_by_priority(PrioritySampler(WEIGHTS[:9], batch_size=4))

    early = DistributedRandomSampler(9)
    early._ranks = Ranks(0, 1, assumed=True)  # as it is when built before init_process_group
    different = {
        "seed": DistributedRandomSampler(9, seed=rank // 2),
        "data": CurriculumSampler(Metric(VALUES + (rank == 1), Linear(5, 49, 14)), batch_size=2),
        "metrics": CurriculumSampler(Metric(VALUES, Linear(5, 49, 14 + rank)), batch_size=2),
        "weights": PrioritySampler([1, 1 + rank], batch_size=2),
        "position": WITH_BLENDS["curriculum"](3, rank),
        "feedback": CurriculumSampler(Metric(VALUES, lambda step: 9 + rank), batch_size=2),
        "ranks": DistributedRandomSampler(9, rank=0, world_size=3),
        "sources": DataSampler(Source(9, exclude=[rank]), batch_size=2),
        "schedules": DataSampler(Source(120, metrics=Metric(VALUES, Linear(5, 49, 14 + rank))), batch_size=2),
        "temperature": DataSampler([4, 5], batch_size=2, temperature=1 + rank),
        "continue_from": DataSampler(9, batch_size=2).continue_from(DataSampler(9, batch_size=2), skip=rank),
    }
    different |= {f"DataSampler's {name}": make(rank % 2) for name, make in DIFFERENT_BLENDS.items()}
    different["position"].seek(5 * (rank == 0))
    next(iter(different["feedback"]))
    results["refusals"] = {name: failure(sampler.check_ranks_agree) for name, sampler in different.items()}
    results["early"] = failure(lambda: list(early))

    group = dist.new_group([1, 2])
    if rank == 0:
        results["group"] = failure(lambda: DistributedRandomSampler(10, group=group))
    else:
        sampler = PrioritySampler(WEIGHTS[:9], batch_size=6, group=group)
        sampler.check_ranks_agree()
        results["group"] = train_by_priority(sampler)
    return results


@pytest.mark.slow
def test_three_gloo_processes(backend):
    results = run_ranks(3, on_each_rank, backend.name)
    for kind, make in WITH_BLENDS.items():
        assert interleave([each["streams"][kind] for each in results]) == flat(epochs(make(), 2)), kind
    assert interleave([each["found"] for each in results]) == list(DistributedRandomSampler(120))

    batches, weights = train_by_priority(PrioritySampler(WEIGHTS[:9], batch_size=12))
    for trained in ([each["priority"] for each in results], [each["group"] for each in results[1:]]):
        assert interleave([own for own, _ in trained]) == flat(batches)
        assert all(own == weights for _, own in trained)
    assert results[0]["group"] == "group must include this process"

    for each in results:
        assert "seed is 0 on 0 and 1 on 2" in each["refusals"]["seed"]
        assert [name for name, why in each["refusals"].items() if name.split()[-1] not in str(why)] == []
        assert "built as rank 0 of 1, before a process group of 3" in each["early"]
