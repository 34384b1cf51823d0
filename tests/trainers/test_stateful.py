import copy

import pytest

from gpusampler import CurriculumSampler, DistributedRandomSampler, Metric
from tests.trainers.recipes import (
    DATASET,
    EPOCHS,
    KINDS,
    LENGTHS,
    RAMP,
    STEPS,
    check_unbroken,
    make_sampler,
    of_two,
    run_recipe,
)

StatefulDataLoader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

WORKERS = {"num_workers": 2, "multiprocessing_context": "fork"}
PERSISTENT = {**WORKERS, "persistent_workers": True}

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated", "error:epoch . is being replayed")


def run(kind, rank=0, **names):
    """Return the recipe's batches, and each checkpoint with the number of batches before it."""
    seen, saved = [], []
    run_recipe(
        "StatefulDataLoader",
        kind,
        ranks=of_two(rank),
        train_step=lambda batch: seen.append(batch.tolist()),
        save=lambda checkpoint: saved.append((len(seen), copy.deepcopy(checkpoint))),
        **names,
    )
    return seen, saved


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_every_checkpoint_of_one_rank_resumes_both_and_then_resumes_again(backend, kind):
    (first, saved), (second, _) = run(kind, 0), run(kind, 1)
    check_unbroken(kind, [first, second])
    assert len(saved) == EPOCHS * (STEPS + 1)
    for done, checkpoint in saved:
        assert run(kind, 1, checkpoint=checkpoint)[0] == second[done:]
        rest, saved_again = run(kind, 0, checkpoint=checkpoint)
        assert rest == first[done:]
        for more, again in saved_again[:2]:
            assert run(kind, 0, checkpoint=again)[0] == rest[more:]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "options"), [("random", PERSISTENT), ("curriculum", WORKERS)], ids=KINDS)
def test_every_checkpoint_of_an_epoch_resumes_with_workers(kind, options):
    whole, saved = run(kind, options=options)
    check_unbroken(kind, [whole, run(kind, 1)[0]])
    for done, checkpoint in saved[STEPS + 1 : 2 * (STEPS + 1)]:
        assert run(kind, checkpoint=checkpoint, options=options)[0] == whole[done:]


def loader_and_sampler(kind, options):
    if kind == "curriculum":
        sampler = make_sampler(kind, 6, **of_two(1))
    elif kind == "short curriculum":
        sampler = CurriculumSampler(Metric(LENGTHS, RAMP), batch_size=6, steps_per_epoch=2, **of_two(1))
    elif kind == "ragged batches":
        sampler = DistributedRandomSampler(67, **of_two(1)).batched(6)
    else:
        sampler = DistributedRandomSampler(67, ddp_drop_last_distributed_round=kind != "uneven", **of_two(1))
        return StatefulDataLoader(
            DATASET, 6, sampler=sampler, drop_last=kind == "dropped", **options
        ), sampler
    return StatefulDataLoader(DATASET, batch_sampler=sampler, **options), sampler


def train(kind, options, steered, done=0, state=None):
    """Train as a loop that counts only steps does, and return the batches and the states on the way."""
    loader, sampler = loader_and_sampler(kind, options)
    seen, saved = [], []
    if state:
        loader.load_state_dict(state)
    while done + len(seen) < EPOCHS * len(loader):
        if steered:
            sampler.set_epoch((done + len(seen)) // len(loader))
        for batch in loader:
            seen.append(batch.tolist())
            saved.append((len(seen), copy.deepcopy(loader.state_dict())))
        saved.append((len(seen), copy.deepcopy(loader.state_dict())))
    return seen, saved


LOADERS = ["index", "dropped", "uneven", "ragged batches", "curriculum", "short curriculum"]


@pytest.mark.parametrize("steered", [True, False], ids=["set_epoch", "no set_epoch"])
@pytest.mark.parametrize("kind", LOADERS)
def test_a_loop_that_counts_steps_resumes_anywhere(backend, kind, steered):
    whole, saved = train(kind, {}, steered)
    for done, state in saved:
        assert train(kind, {}, steered, done, state)[0] == whole[done:]


@pytest.mark.slow
@pytest.mark.parametrize("steered", [True, False], ids=["set_epoch", "no set_epoch"])
@pytest.mark.parametrize("kind", LOADERS)
def test_a_loop_that_counts_steps_resumes_anywhere_with_workers(kind, steered, request):
    if kind == "short curriculum" and not steered:
        reason = "the loader fetches a whole epoch and discards it, which looks like training on it"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
    whole, saved = train(kind, PERSISTENT, steered)
    assert whole == train(kind, {}, steered)[0]
    for done, state in saved[len(saved) // 3 : 2 * len(saved) // 3]:
        assert train(kind, PERSISTENT, steered, done, state)[0] == whole[done:]
