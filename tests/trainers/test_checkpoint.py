"""torch.distributed.checkpoint loads into a new loader's own state, and keeps one rank's value a key."""

import pytest
import torch
import torch.distributed as dist

from gpusampler import CurriculumSampler, Metric, MixtureSampler, PrioritySampler
from tests.processes import run_ranks
from tests.trainers.recipes import (
    KINDS,
    LENGTHS,
    STEPS,
    N,
    check_unbroken,
    make_sampler,
    run_recipe,
)

pytestmark = pytest.mark.slow

ALL_KINDS = [*KINDS, "feedback", "mixture", "feedback mixture", "priority"]


def run(kind, root, checkpoint=None, done=0):
    seen, samplers, saved = [], [], []

    def feedback(step):
        # Only a saved history can know the steps before the checkpoint.
        assert step == done + len(seen)
        return 20 + 11 * step % 50

    def make(dataset, batch_size, grad_accum_steps):
        if kind == "feedback":
            sampler = CurriculumSampler(Metric(LENGTHS, feedback), batch_size=batch_size)
        elif kind == "mixture":
            sampler = MixtureSampler([50, 15, 7], [1, 2, 3], batch_size=batch_size)
        elif kind == "feedback mixture":
            sampler = MixtureSampler([50, 22], lambda step: [feedback(step), 30.5], batch_size=batch_size)
        elif kind == "priority":
            sampler = PrioritySampler(torch.ones(N), batch_size=batch_size, seed=2**64 - 1)
        else:
            sampler = make_sampler(kind, batch_size)
        samplers.append(sampler)
        return sampler

    def train_step(batch):
        seen.append(batch.tolist())
        if kind == "priority":
            samplers[0].update(batch, (batch + done + len(seen)) % 7 / 3)

    def new_folder():
        saved.append((len(seen), str(root / str(len(saved)))))
        return saved[-1][1]

    names = {"make_sampler": make, "train_step": train_step, "new_folder": new_folder}
    names["checkpoint_due"] = lambda: not checkpoint and len(seen) in (STEPS + 4, 2 * STEPS)
    batch_size = 6 if dist.is_initialized() else 12
    run_recipe("Distributed checkpoint", kind, checkpoint=checkpoint, batch_size=batch_size, **names)
    return seen, saved


def sweep(root):
    """Stop in the second epoch: within it, after its last batch and after its loop."""
    results = {}
    for kind in ALL_KINDS:
        whole, saved = run(kind, root / kind)
        resumed = [(done, path, run(kind, root / "again", path, done)[0]) for done, path in saved[1:-1]]
        results[kind] = whole, resumed
    return results


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return run_ranks(2, sweep, tmp_path_factory.mktemp("checkpoints"))


@pytest.mark.parametrize("kind", KINDS)
def test_ranks_share_each_epoch(job, kind):
    check_unbroken(kind, [results[kind][0] for results in job])


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_a_resumed_run_equals_an_unbroken_one(job, kind):
    for results in job:
        whole, resumed = results[kind]
        assert [done for done, _, _ in resumed] == [STEPS + 4, 2 * STEPS, 2 * STEPS]
        for done, _, rest in resumed:
            assert rest == whole[done:]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("kind", ALL_KINDS)
def test_two_ranks_checkpoint_resumes_on_one(job, backend, kind, tmp_path):
    (first, resumed), (second, _) = (results[kind] for results in job)
    done, path, _ = resumed[0]
    rest = [sorted(batch) for batch in run(kind, tmp_path, path, done)[0]]
    assert rest == [sorted(a + b) for a, b in zip(first, second, strict=True)][done:]
