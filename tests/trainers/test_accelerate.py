"""`prepare_loader` on two ranks. test_prepare_loader.py has what one process can show."""

import os

import pytest
import torch
from torch.utils.data import DataLoader

from gpusampler import DistributedDeterministicSampler, DistributedRandomSampler, prepare_loader
from tests.processes import run_ranks
from tests.trainers.recipes import (
    DATASET,
    EPOCHS,
    KINDS,
    STEPS,
    Checkpoints,
    N,
    check_unbroken,
    expected,
    flat,
    make_sampler,
    run_recipe,
)

accelerate = pytest.importorskip("accelerate")

WORKERS = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "fork"}
SETUPS = {
    "random": ("random", {}, 1),
    "random, workers, accumulation": ("random", WORKERS, 2),
    "curriculum": ("curriculum", {}, 1),
    "curriculum, workers, accumulation": ("curriculum", WORKERS, 2),
}


def run(folder, kind, options, accumulation, checkpoint=None):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=accumulation)
    model = torch.nn.Linear(1, 1)
    torch.nn.init.zeros_(model.weight)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.001))
    seen, synced = [], []

    def train_step(batch):
        seen.append(batch.tolist())
        synced.append(accelerator.sync_gradients)
        accelerator.backward(model(batch.float()[:, None]).mean())
        optimizer.step()
        optimizer.zero_grad()

    stops = () if checkpoint else [steps * accumulation for steps in (STEPS + 2, 2 * STEPS - 1, 2 * STEPS)]
    checkpoints = Checkpoints(folder, seen, stops)
    names = {"accelerator": accelerator, "model": model, "train_step": train_step, **checkpoints.names}
    run_recipe("Accelerate", kind, accumulation=accumulation, options=options, checkpoint=checkpoint, **names)
    accelerator.wait_for_everyone()
    return {"seen": seen, "synced": synced, "weight": model.module.weight.item(), "saved": checkpoints.saved}


def gathered(accelerator, loader):
    return flat(accelerator.gather_for_metrics(batch.tolist()) for batch in loader)


def refusal(accelerator, sampler):
    try:
        prepare_loader(accelerator, DataLoader(DATASET, 6, sampler=sampler))
    except ValueError as error:
        return str(error)
    return "accepted"


def everything(folder):
    os.environ["LOCAL_WORLD_SIZE"] = "2"
    results = {}
    for name, setup in SETUPS.items():
        whole = run(folder / name, *setup)
        resumed = [(done, run(folder / "again", *setup, path)) for done, path in whole["saved"][1:-1]]
        results[name] = whole, resumed
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=1)
    for kind in KINDS:
        sampler = make_sampler(kind, 6)
        naive = accelerator.prepare(DataLoader(DATASET, batch_sampler=sampler))
        results["naive", kind] = [batch.tolist() for batch in naive]
        right = prepare_loader(accelerator, DataLoader(DATASET, batch_sampler=make_sampler(kind, 6)))
        results["prepared again", kind] = [batch.tolist() for batch in accelerator.prepare(right)]
        results["total_batch_size", kind] = right.total_batch_size

    # 72 % 10 is 2, which Accelerate would take for the real part of a padded last batch of 6.
    ragged = prepare_loader(accelerator, DataLoader(DATASET, 5, sampler=DistributedDeterministicSampler(66)))
    results["gathered"] = flat(accelerator.gather_for_metrics(batch).tolist() for batch in ragged)
    uneven = DistributedDeterministicSampler(69, ddp_drop_last_distributed_round=False)
    results["uneven refused"] = refusal(accelerator, uneven)
    accelerator.even_batches = False
    results["uneven"] = gathered(
        accelerator, prepare_loader(accelerator, DataLoader(DATASET, 6, sampler=uneven))
    )
    results["one of one"] = refusal(accelerator, DistributedRandomSampler(N, rank=0, world_size=1))
    alone = [torch.distributed.new_group([rank]) for rank in range(2)][accelerator.process_index]
    results["own group"] = refusal(accelerator, DistributedRandomSampler(N, group=alone))
    return results


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return run_ranks(2, everything, tmp_path_factory.mktemp("accelerate"))


@pytest.mark.parametrize("name", SETUPS)
def test_ranks_share_each_epoch_and_sync_once_a_step(job, name):
    kind, _, accumulation = SETUPS[name]
    runs = [results[name][0] for results in job]
    check_unbroken(kind, [run["seen"] for run in runs], accumulation)
    assert runs[0]["synced"] == ([False] * (accumulation - 1) + [True]) * EPOCHS * STEPS


@pytest.mark.parametrize("name", SETUPS)
def test_a_resumed_run_equals_an_unbroken_one(job, name):
    for results in job:
        whole, resumed = results[name]
        steps = [done / SETUPS[name][2] for done, _ in resumed]
        assert steps == [STEPS + 2, 2 * STEPS - 1, 2 * STEPS, 2 * STEPS]
        for done, rest in resumed:
            assert rest["seen"] == whole["seen"][done:]
            assert rest["synced"] == whole["synced"][done:]
            assert rest["weight"] == whole["weight"]


@pytest.mark.parametrize("kind", KINDS)
def test_accelerates_own_prepare_drops_half_the_data(job, kind):
    assert sum(len(flat(results["naive", kind])) for results in job) == N // 2


@pytest.mark.parametrize("kind", KINDS)
def test_a_prepared_loader_may_be_passed_to_prepare(job, kind):
    for rank, results in enumerate(job):
        assert results["prepared again", kind] == expected(kind, rank)[:STEPS]
        assert results["total_batch_size", kind] == 12


def test_gather_for_metrics_gives_every_sample_once(job):
    for results in job:
        assert sorted(results["gathered"]) == list(range(66))
        assert sorted(results["uneven"]) == list(range(69))


def test_uneven_ranks_must_be_asked_for(job):
    for results in job:
        assert "some ranks 35 indices and others 34" in results["uneven refused"]


def test_the_samplers_ranks_must_be_the_accelerators_or_a_groups(job):
    for rank, results in enumerate(job):
        assert f"rank 0 of 1, but this process is data-parallel rank {rank} of 2" in results["one of one"]
        assert results["own group"] == "accepted"
