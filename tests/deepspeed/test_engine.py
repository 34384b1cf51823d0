"""Real engines from `initialize`, on one and two ranks. One job for each runs all their scenarios."""

import importlib.util
import os
import types
import warnings

import pytest
import torch
import torch.distributed as dist

from gpusampler.deepspeed import DeepSpeedDataSampler, initialize
from tests.deepspeed.real import start_deepspeed
from tests.deepspeed.sampler_examples import WAVES, N, build, flat, rich, take, wave
from tests.processes import run_ranks

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")

BEFORE, AFTER = 38, 16  # micro-batches around the checkpoint; a step is two of 4 samples
SETTINGS = [(0, False), (0, True), (2, False), (2, True)]
each_setting = pytest.mark.parametrize(("workers", "feedback"), SETTINGS)
LOADERS = []


class Ids(torch.utils.data.Dataset):
    def __init__(self, broken=None):
        self.broken = broken

    def __len__(self):
        return N

    def __getitem__(self, index):
        if index == self.broken:
            raise OSError("unreadable")
        return index


def start(section, function=initialize, dataset=None):
    stop_workers()
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    config = {"train_batch_size": 8, "gradient_accumulation_steps": 2, "data_efficiency": section}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    engine, _, loader, _ = function(
        model=model, optimizer=optimizer, training_data=dataset or Ids(), collate_fn=list, config=config
    )
    if "custom" in repr(section):
        engine.set_custom_curriculum_learning_schedule(WAVES)
    engine.set_data_post_process_func(lambda ids, state: (ids, dict(state["current_difficulties"])))
    LOADERS.append(loader)
    return engine, loader


def stop_workers():
    """Left to the garbage collector, each worker would take five seconds to stop."""
    while LOADERS:
        LOADERS.pop().data_iterator = None


def train(engine, batches, count):
    """Return each micro-batch's ids and difficulties, and the weight that they lead to."""
    seen = []
    for _ in range(count):
        ids, difficulties = next(batches)
        engine.backward((engine(torch.tensor(ids)[:, None] / N) - 1).square().mean())
        engine.step()
        seen.append((ids, difficulties))
    return seen, engine.module.weight.item()


def interrupted(section, checkpoint):
    engine, loader = start(section)
    batches = iter(loader)
    before, _ = train(engine, batches, BEFORE)
    engine.save_checkpoint(checkpoint)
    run = types.SimpleNamespace(before=before, after=train(engine, batches, AFTER))
    engine.load_checkpoint(checkpoint)  # under a live iterator, whose workers have run ahead
    run.rewound = train(engine, batches, AFTER)
    engine, loader = start(section)
    engine.load_checkpoint(checkpoint)
    run.resumed = train(engine, iter(loader), AFTER)
    return run


def scenarios(sections, folder):
    deepspeed, rank = start_deepspeed(), dist.get_rank()
    warnings.filterwarnings("ignore", ".*(pin_memory|worker processes)")
    seen = types.SimpleNamespace()
    seen.runs = {key: interrupted(sections[key], folder / f"{key}") for key in SETTINGS}

    engine, loader = start(sections[2, False])
    seen.peeks = [next(iter(loader))[0] for _ in range(3)]
    seen.later_loader = take(engine.deepspeed_io(Ids()), 3)
    seen.to_the_end = [ids for ids, _ in start(sections["one epoch"])[1]]

    _, loader = start(sections[2, False], dataset=Ids(broken=seen.peeks[0][0]))
    with pytest.raises(OSError, match="unreadable"):
        next(iter(loader))
    seen.after_failure = loader.data_sampler.consumed_samples

    _, loader = start({"enabled": False})
    seen.without_curriculum = type(loader.data_sampler).__name__, len(next(iter(loader)))

    engine, loader = start(sections["theirs"], deepspeed.initialize)
    seen.stock_sampler = type(loader.data_sampler).__module__
    batches = iter(loader)
    train(engine, batches, 7)
    engine.save_checkpoint(folder / "theirs")
    seen.stock, _ = train(engine, batches, 9)
    engine, loader = start(sections[2, False])
    with pytest.warns(UserWarning, match="from DeepSpeed's own sampler"):
        engine.load_checkpoint(folder / "theirs")
    seen.migrated, _ = train(engine, iter(loader), 9)

    groups = [dist.new_group([each]) for each in range(dist.get_world_size())]
    if rank == len(groups) - 1:  # alone, so that any collective would hang
        seen.own_group = take(DeepSpeedDataSampler(sections[0, False], N, 4, 0, 1, groups[rank], 2, rank), 9)
    stop_workers()
    return seen


@pytest.fixture(scope="module")
def sections(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    found = {(workers, feedback): rich(folder, feedback, workers=workers) for workers, feedback in SETTINGS}
    return found | {"one epoch": rich(folder, epochs=1, workers=2), "theirs": rich(folder)}


@pytest.fixture(scope="module", params=[1, 2], ids=["1 rank", "2 ranks"])
def ranks(request, sections, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    curriculum = sections["theirs"]["data_sampling"]["curriculum_learning"]
    curriculum["data_cluster_path"] = os.fspath(folder / "clusters")
    return run_ranks(request.param, scenarios, sections, folder, timeout=300)


def expected(section, count, functions=None):
    """Return the ids and difficulties of one sampler that no loader stands in front of."""
    sampler = build(section, N, 4, accumulation=2, functions=functions)
    return [(batch, sampler.current_difficulties) for _, batch in zip(range(count), sampler, strict=False)]


def joined(each_rank):
    return [flat(slices) for slices in zip(*each_rank, strict=True)]


@pytest.mark.slow
@each_setting
def test_training_sees_the_samplers_batches_with_their_own_difficulties(ranks, sections, workers, feedback):
    wanted = expected(sections[workers, feedback], BEFORE + AFTER, WAVES if feedback else None)
    logs = [run.before + run.after[0] for run in (seen.runs[workers, feedback] for seen in ranks)]
    assert joined([ids for ids, _ in log] for log in logs) == [ids for ids, _ in wanted]
    for log in logs:
        assert [difficulties for _, difficulties in log] == [difficulties for _, difficulties in wanted]
        if feedback:
            assert [each["length"] for _, each in log[::2]] == [wave(min(step, 25)) for step in range(1, 28)]


@each_setting
def test_a_resumed_run_equals_an_unbroken_one_in_batches_and_weights(ranks, workers, feedback):
    for seen in ranks:
        run = seen.runs[workers, feedback]
        assert run.resumed == run.rewound == run.after


def test_new_iterators_and_later_loaders_lose_no_prefetched_batch(ranks, sections):
    first = [ids for ids, _ in expected(sections[0, False], 3)]
    assert joined(seen.peeks for seen in ranks) == joined(seen.later_loader for seen in ranks) == first


def test_the_loader_ends_with_the_run(ranks, sections):
    assert joined(seen.to_the_end for seen in ranks) == [
        ids for ids, _ in expected(sections[0, False], N // 4)
    ]


def test_a_batch_that_fails_to_load_is_passed_over(ranks):
    assert {seen.after_failure for seen in ranks} == {4}


def test_other_loaders_and_engines_stay_deepspeeds(ranks):
    for seen in ranks:
        assert seen.without_curriculum == ("DistributedSampler", 4 // len(ranks))
        assert seen.stock_sampler.startswith("deepspeed.")


def test_a_checkpoint_of_deepspeeds_own_engine_carries_on(ranks):
    for seen in ranks:
        assert seen.migrated[0] == seen.stock[0]
        assert [each for _, each in seen.migrated] == [each for _, each in seen.stock]


def test_a_group_needs_neither_global_rank_0_nor_any_peer(ranks, sections):
    assert ranks[-1].own_group == [ids for ids, _ in expected(sections[0, False], 9)]
