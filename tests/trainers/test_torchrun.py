"""A DDP job under torchrun is killed on 2 ranks and resumed on 3. This file is also the job's script."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.processes import torchrun
from tests.trainers.recipes import EPOCHS, GLOBAL_BATCH, KINDS, STEPS, expected, run_recipe

pytestmark = pytest.mark.slow

RUNS = [(kind, stop) for kind in KINDS for stop in (STEPS + 2, 2 * STEPS)]


def train(folder, kind, stop, interrupt=None):
    """Run the recipe, logging each batch at once. `interrupt` is called after `stop` steps."""
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False, dtype=torch.float64))
    torch.nn.init.zeros_(weight := model.module.weight)
    log = folder / f"{kind}-{stop}-{dist.get_rank()}-of-{dist.get_world_size()}.jsonl"

    def train_step(batch):
        if interrupt and log.exists() and len(log.read_text().splitlines()) == stop:
            interrupt()
        model(batch.double()[:, None]).sum().backward()
        weight.data += weight.grad * dist.get_world_size()  # So it is the sum of all ids trained on.
        weight.grad = None
        with log.open("a") as file:
            print(json.dumps([batch.tolist(), weight.item()]), file=file)

    options = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "fork"}
    names = {"model": model, "train_step": train_step, "global_batch": GLOBAL_BATCH, "options": options}
    run_recipe("DDP and torchrun", kind, path=folder / f"{kind}-{stop}.pt", **names)


def train_until_killed(folder, runs):
    """Start each run inside the one before, so that a single kill finds them all under way."""
    if runs:
        train(folder, *runs[0], lambda: train_until_killed(folder, runs[1:]))
    dist.barrier()
    if dist.get_rank() == 1:
        os.killpg(os.getpid(), signal.SIGKILL)  # This rank and its workers.
    signal.pause()  # Until torchrun ends the job.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchrun")
    killed = torchrun(2, __file__, folder, "kill", check=False)
    assert killed.returncode != 0
    assert "SIGKILL" in killed.stderr, killed.stderr
    torchrun(3, __file__, folder, "resume")
    return folder


@pytest.mark.parametrize(("kind", "stop"), RUNS)
def test_a_job_killed_on_two_ranks_goes_on_with_the_same_global_batches_on_three(folder, kind, stop):
    steps = []
    for world_size, count in ((2, stop), (3, EPOCHS * STEPS - stop)):
        logs = [folder / f"{kind}-{stop}-{rank}-of-{world_size}.jsonl" for rank in range(world_size)]
        runs = [[json.loads(line) for line in log.read_text().splitlines()] for log in logs]
        assert [len(run) for run in runs] == [count] * world_size
        steps += [sorted(i for batch, _ in step for i in batch) for step in zip(*runs, strict=True)]
    assert steps == [sorted(batch) for batch in expected(kind, 0, 1)]
    assert runs[0][-1][1] == pytest.approx(sum(map(sum, steps)))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    if sys.argv[2] == "kill":
        train_until_killed(Path(sys.argv[1]), RUNS)
    for each in RUNS:
        train(Path(sys.argv[1]), *each)
    dist.destroy_process_group()
