import pytest
from torch.utils.data import DataLoader

from gpusampler import DistributedRandomSampler
from tests.trainers.recipes import (
    DATASET,
    EPOCHS,
    KINDS,
    STEPS,
    check_unbroken,
    expected,
    make_sampler,
    of_two,
    run_recipe,
)

FORK = {"num_workers": 2, "multiprocessing_context": "fork"}
SPAWN = {"num_workers": 1, "multiprocessing_context": "spawn"}


def run(kind, step, rank=0, **options):
    return run_recipe("DataLoader", kind, ranks=of_two(rank), step=step, options=options)


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_without_workers_resumes_at_every_step(backend, kind):
    whole = [run(kind, 0, rank) for rank in range(2)]
    check_unbroken(kind, whole)
    for step in range(1, EPOCHS * STEPS + 1):
        assert [run(kind, step, rank) for rank in range(2)] == [batches[step:] for batches in whole]


@pytest.mark.slow
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_forked_workers(kind, persistent):
    options = {**FORK, "persistent_workers": persistent}
    check_unbroken(kind, [run(kind, 0, rank, **options) for rank in range(2)])
    for step in (STEPS + 1, 2 * STEPS - 1, 2 * STEPS):
        assert run(kind, step, **options) == expected(kind)[step:]


@pytest.mark.slow
def test_spawned_workers():
    assert run("curriculum", 2, 1, **SPAWN, persistent_workers=True) == expected("curriculum", 1)[2:]


@pytest.mark.parametrize("options", [{}, FORK, {**FORK, "persistent_workers": True}])
def test_an_index_sampler_resumes_after_a_peek(options):
    sampler = DistributedRandomSampler(DATASET, seed=5, **of_two(0))
    sampler.batched(6).seek(STEPS + 4)
    loader, seen = DataLoader(DATASET, batch_size=6, sampler=sampler, **options), []
    peeked = next(iter(loader)).tolist()
    for epoch in range(sampler.epoch, EPOCHS):
        sampler.set_epoch(epoch)
        seen += [batch.tolist() for batch in loader]
    assert seen == expected("random")[STEPS + 4 :]
    assert peeked == seen[0]


@pytest.mark.parametrize("options", [FORK, {**FORK, "persistent_workers": True}])
def test_a_curriculum_goes_on_without_set_epoch(options):
    loader = DataLoader(DATASET, batch_sampler=make_sampler("curriculum", 6, **of_two(0)), **options)
    assert [batch.tolist() for _ in range(EPOCHS) for batch in loader] == expected("curriculum")


@pytest.mark.parametrize("kind", KINDS)
def test_the_samplers_own_state_counts_what_workers_have_fetched(kind):
    sampler = make_sampler(kind, 6, **of_two(0))
    next(iter(DataLoader(DATASET, batch_sampler=sampler, prefetch_factor=2, **FORK)))
    assert sampler.state_dict()["position"] == (1 + 2 * 2) * 12
