"""Ranks that disagree: what `check_ranks_agree` compares, and the seeds that a `Loader` notices by itself."""

import inspect
import multiprocessing
import warnings

import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from gpusampler import (
    CurriculumSampler,
    DataSampler,
    DistributedDeterministicSampler,
    DistributedRandomSampler,
    Linear,
    Loader,
    Metric,
    MixtureSampler,
    PrioritySampler,
)
from tests.processes import run_ranks

N = 24
VALUES, ONES, SKEWED = list(range(N)), [1] * N, [2] + [1] * (N - 1)
RAMP = Linear(9, 23, 5)
STEPS = {"batch_size": (2, 3), "grad_accum_steps": (1, 2), "steps_per_epoch": (4, 5), "seed": (0, 1)}
LAST_ROUND = {"ddp_drop_last_distributed_round": (True, False)}
METRICS = [
    Metric(VALUES, RAMP),
    Metric(VALUES[::-1], RAMP),
    Metric(VALUES, Linear(9, 23, 6)),
    Metric(VALUES, RAMP, by="percentile"),
]
# For each argument, its usual value and then others. The first argument is positional.
ARGUMENTS = {
    DistributedDeterministicSampler: {"n": (N, N + 2), **LAST_ROUND},
    DistributedRandomSampler: {
        "n": (N,),
        "num_draws": (8, 10),
        "weights": (SKEWED, SKEWED[::-1], None),
        "replacement": (None, False),
        "seed": (0, 1),
        **LAST_ROUND,
    },
    CurriculumSampler: {
        "metrics": METRICS,
        "weights": (None, ONES, SKEWED),
        "unseen_first": (False, True),
        **STEPS,
    },
    MixtureSampler: {
        "sizes": ([9, 15], [15, 9]),
        "weights": ([1, 2], [1, 3], lambda step: [1, 2]),
        "temperature": (1, 2),
        **STEPS,
    },
    PrioritySampler: {"weights": (SKEWED, SKEWED[::-1]), **STEPS},
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ARGUMENTS)
def test_every_argument_that_decides_an_index_is_compared(kind):
    def agreement(**changes):
        arguments = {"rank": 0, "world_size": 2} | usual | changes
        return str(kind(arguments.pop(next(iter(usual))), **arguments)._agreement())

    usual = {name: values[0] for name, values in ARGUMENTS[kind].items()}
    assert inspect.signature(kind).parameters.keys() - usual.keys() == {
        "rank",
        "world_size",
        "group",
        "device",
    }
    others = [agreement(**{name: each}) for name, values in ARGUMENTS[kind].items() for each in values[1:]]
    found = [agreement(), agreement(world_size=4), *others]
    assert len(set(found)) == len(found)
    assert agreement(rank=1, device="cpu") == agreement()


def test_sizes_labels_and_batches_are_compared():
    samplers = [
        DistributedRandomSampler(N + 1, num_draws=N).batched(2),
        *(
            DistributedRandomSampler(N).batched(size, drop_last=drop)
            for size in (2, 3)
            for drop in (True, False)
        ),
        *(MixtureSampler.from_labels(labels, batch_size=2) for labels in ([0, 0, 1, 1], [0, 1, 0, 1])),
    ]
    assert len({str(each._agreement()) for each in samplers}) == len(samplers)


def loader_of(n, seed, **ranks):
    return Loader(range(n), DataSampler(n, batch_size=2, seed=seed, **ranks))


def heard(*loaders, only=(0, 1)):
    """Go through the loaders on each rank in turn, so that a loader that waited for another would hang."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rank in only:
            if rank == dist.get_rank():
                for loader in loaders:
                    list(loader)
            dist.barrier()
    return [str(each.message) for each in caught]


def refusal(call):
    with pytest.raises(ValueError, match=r"differ|must be") as caught:
        call()
    return str(caught.value)


def on_each_rank():
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2, 1), mesh_dim_names=("dp", "tp"))
    wrong = {
        "blend": heard(loader_of(40, 42 + rank)),
        "shuffle": heard(Loader(range(40), DistributedRandomSampler(40, seed=42 + rank))),
        "mesh": heard(loader_of(44, 42 + rank, group=mesh["dp"])),
    }
    (loaded := loader_of(48, 0)).load_state_dict(state_of(48, 42 + rank))
    wrong["loaded"] = heard(loaded)
    right = heard(*[loader_of(52, 1), loader_of(52, 2)][:: 1 - 2 * rank])
    right += heard(*[loader_of(52, 3)] if rank == 0 else [], only=[0])
    right += heard(loader_of(52, 4), loader_of(56, rank, rank=0, world_size=1))
    right += heard(loader_of(56, rank, group=mesh["tp"]), loader_of(60 + 4 * rank, rank))
    (restored := loader_of(68, rank)).load_state_dict(state_of(68, 0))
    right += heard(restored)

    child = multiprocessing.get_context("fork").Process(target=lambda: list(loader_of(72, rank)))
    keys = dist.barrier() or dist.distributed_c10d._get_default_store().num_keys()
    child.start()
    child.join()
    assert (child.exitcode, dist.barrier() or dist.distributed_c10d._get_default_store().num_keys()) == (
        0,
        keys,
    )

    assert list(DistributedRandomSampler(N, group=mesh["dp"])) == list(DistributedRandomSampler(N))
    assert "such as mesh['dp']" in refusal(lambda: DistributedRandomSampler(N, group=mesh))
    assert "batch_size is 2 on 0 and 3" in refusal(
        DistributedRandomSampler(N).batched(2 + rank).check_ranks_agree
    )
    return wrong, right


def state_of(n, seed):
    return DataSampler(n, batch_size=2, seed=seed).state_dict()


@pytest.mark.slow
def test_a_loader_notices_different_seeds_and_nothing_else():
    (_, right_0), (wrong_1, right_1) = run_ranks(2, on_each_rank)
    assert right_0 == right_1 == []
    for name, messages in wrong_1.items():
        assert ["seed is 43 on rank 1 and 42 on rank 0" in each for each in messages] == [True], name
