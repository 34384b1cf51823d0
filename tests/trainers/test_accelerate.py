"""`Loader` and `prepare_loader` under Accelerate, on two ranks."""

import os
import types
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from gpusampler import DistributedDeterministicSampler, DistributedRandomSampler, Loader, prepare_loader
from tests.deepspeed.real import start_deepspeed
from tests.samplers.support import flat, take
from tests.trainers.recipes import recipe
from tests.trainers.runs import (
    ACCUMULATION,
    BATCHES,
    EACH_SETUP,
    WORKERS,
    N,
    Run,
    check_resumes,
    check_takeover,
    expected,
    needs,
    on_two_ranks,
    refused,
)

pytestmark = needs("accelerate", "deepspeed")

WAYS = {
    "Loader": lambda accelerator, sampler, **options: accelerator.prepare(
        Loader(sampler.dataset, sampler, **options)
    ),
    "prepare_loader": lambda accelerator, sampler, **options: prepare_loader(
        accelerator, DataLoader(sampler.dataset, sampler=sampler, **options)
    ),
}
EACH_WAY = [(way,) for way in WAYS]


def new_accelerator(accumulation=1, **options):
    from accelerate import Accelerator
    from accelerate.state import GradientState

    GradientState._reset_state()
    return Accelerator(cpu=True, gradient_accumulation_steps=accumulation, **options)


def lists(loader):
    return [batch.tolist() for batch in loader]


@on_two_ranks(
    *[("Accelerate", *setup) for setup in EACH_SETUP],
    ("prepare_loader", "shuffle", 2),
    ("prepare_loader", "curriculum", 0),
)
def test_a_run_resumes_from_any_batch(folder, heading, kind, workers):
    weights = []

    def train(run, checkpoint):
        accelerator = new_accelerator(ACCUMULATION)
        torch.nn.init.zeros_((layer := torch.nn.Linear(1, 1)).weight)
        model, optimizer = accelerator.prepare(layer, torch.optim.SGD(layer.parameters(), lr=0.001))
        between_steps = len(run.seen) % ACCUMULATION == 0

        def train_step(batch):
            run.train_step(batch)
            assert accelerator.sync_gradients == (len(run.seen) % ACCUMULATION == 0)
            accelerator.backward(model(batch.float()[:, None]).mean())
            optimizer.step()
            optimizer.zero_grad()

        if checkpoint:
            accelerator.save_state = id
        names = {"accelerator": accelerator, "model": model, "train_step": train_step}
        run.follow(heading, checkpoint, options=WORKERS if workers else {}, **names)
        if between_steps:
            weights.append(layer.weight.item())

    check_resumes(train, kind, folder, 6 if workers else 1)
    assert workers or len(weights) > 1
    assert len(set(weights)) == 1


@on_two_ranks()
def test_a_run_goes_on_through_continue_from(folder):
    def train(run, checkpoint, steps, epochs):
        run.follow(
            "Accelerate",
            checkpoint,
            accelerator=new_accelerator(ACCUMULATION),
            model=torch.nn.Identity(),
            epochs=epochs,
        )
        dist.barrier()

    check_takeover(train, lambda path: torch.load(path / "dl_state_dict.bin", weights_only=True), folder)


@on_two_ranks()
def test_prepare_keeps_a_loader_and_its_last_batch_ends_an_accumulation(folder):
    accelerator = new_accelerator(4)
    loader = Loader(range(N), Run("shuffle").make_sampler())
    assert accelerator.prepare(loader) is prepare_loader(accelerator, loader) is loader
    next(iter(loader))
    assert not accelerator.gradient_state.in_dataloader
    seen, synced = [], []
    for batch in loader:
        with accelerator.accumulate():
            seen.append(batch.tolist())
            synced.append(accelerator.sync_gradients)
    assert seen == expected("shuffle", 1)
    assert synced == [False, False, False, True, False, True]
    assert not accelerator.gradient_state.in_dataloader


@on_two_ranks()
def test_batches_go_to_the_accelerators_device(folder):
    for usual, here, device in [(True, None, "meta"), (False, None, "cpu"), (True, [False], "cpu")]:
        accelerator = new_accelerator(device_placement=usual)
        accelerator.state.device = torch.device("meta")
        loader = accelerator.prepare(Loader(range(N), Run("shuffle").make_sampler()), device_placement=here)
        accelerator.state.device = torch.device("cpu")
        assert next(iter(loader)).device.type == device


@on_two_ranks(("shuffle",), ("curriculum",))
def test_states_pass_between_loaders_and_prepared_loaders(folder, kind):
    def both():
        plain = DataLoader(range(N), batch_sampler=Run(kind).make_sampler())
        return Loader(range(N), Run(kind).make_sampler()), prepare_loader(new_accelerator(), plain)

    truth = expected(kind)
    for source in range(2):
        loader = both()[source]
        for done, state in enumerate([loader.state_dict() for _ in loader], 1):
            (other := both()[1 - source]).load_state_dict(state)
            assert lists(other) == truth[done : (done // BATCHES + 1) * BATCHES]
    loader, prepared = both()
    state, *_ = [prepared.state_dict() for _ in new_accelerator().skip_first_batches(prepared, 2)]
    with refused(ValueError, "saved during a pass of skip_first_batches"):
        loader.load_state_dict(state)


@on_two_ranks(("shuffle",), ("curriculum",))
def test_sharding_a_bare_sampler_again_is_refused(folder, kind):
    from accelerate import DataLoaderConfiguration

    accelerator = new_accelerator()
    message = "only 1/2 of the data. Give a gpusampler.Loader"
    for options in ({}, WORKERS):
        with refused(ValueError, message):
            list(accelerator.prepare(DataLoader(range(N), batch_sampler=Run(kind).make_sampler(), **options)))
    with refused(ValueError, message):
        list(accelerator.prepare(DataLoader(range(N), 2, sampler=DistributedRandomSampler(N))))
    if dist.get_rank() == 0:  # It alone reads, and fails before it sends anything.
        dispatching = new_accelerator(dataloader_config=DataLoaderConfiguration(dispatch_batches=True))
        with refused(ValueError, message):
            list(dispatching.prepare(DataLoader(range(N), batch_sampler=Run(kind).make_sampler())))
    accelerator = new_accelerator()
    whole = Run(kind, rank=0, world_size=1)  # Accelerate may shard what no one has sharded.
    shard = lists(accelerator.prepare(DataLoader(range(N), batch_sampler=whole.make_sampler())))
    assert shard == expected(kind, 1, rank=0, world_size=1)[dist.get_rank() :: 2]


@on_two_ranks(*EACH_WAY)
def test_gather_for_metrics_gives_every_sample_once(folder, way):
    accelerator = new_accelerator()
    ragged = WAYS[way](accelerator, DistributedDeterministicSampler(66), batch_size=5)
    assert sorted(flat(accelerator.gather_for_metrics(batch).tolist() for batch in ragged)) == list(range(66))
    uneven = DistributedDeterministicSampler(69, ddp_drop_last_distributed_round=False)
    with refused(ValueError, "some ranks 35 indices and others 34"):
        WAYS[way](accelerator, uneven, batch_size=6)
    accelerator.even_batches = False
    loader = WAYS[way](accelerator, uneven, batch_size=6)
    assert sorted(flat(accelerator.gather_for_metrics(batch.tolist()) for batch in loader)) == list(range(69))


@on_two_ranks(*EACH_WAY)
def test_the_samplers_ranks_must_be_the_accelerators_or_a_groups(folder, way):
    accelerator, rank = new_accelerator(), dist.get_rank()
    with refused(ValueError, f"rank 0 of 1, but this process is data-parallel rank {rank} of 2"):
        WAYS[way](accelerator, DistributedRandomSampler(N, rank=0, world_size=1))
    alone = [dist.new_group([each]) for each in range(2)][rank]
    assert len(lists(WAYS[way](accelerator, DistributedRandomSampler(N, group=alone)))) == N


@on_two_ranks(*EACH_WAY)
def test_tensor_parallel_peers_must_share_a_rank(folder, way):
    accelerator = new_accelerator()
    plugin = types.SimpleNamespace(tp_size=2)  # The real one, of Accelerate 1.4 to 1.9, needs GPUs.
    with mock.patch.object(accelerator.state, "torch_tp_plugin", plugin, create=True):
        with refused(ValueError, "of 2, but this process is data-parallel rank 0 of 1"):
            WAYS[way](accelerator, DistributedRandomSampler(N))
        with refused(ValueError, r"group must be the data-parallel group; found .* \[0, 1\]"):
            WAYS[way](accelerator, DistributedRandomSampler(N, group=dist.group.WORLD))
        alone = [dist.new_group([each]) for each in range(2)][dist.get_rank()]
        assert len(lists(WAYS[way](accelerator, DistributedRandomSampler(N, group=alone)))) == N


@on_two_ranks()
def test_the_guides_schedule_lasts_the_run_and_the_usual_one_warns(folder):
    def train_step(batch):
        optimizer.step()
        scheduler.step()
        rates.append(scheduler.get_last_lr()[0])

    def make_scheduler(steps):
        return torch.optim.lr_scheduler.LinearLR(optimizer.optimizer, 1, 0, steps)

    accelerator, rates, model = new_accelerator(ACCUMULATION), [], torch.nn.Linear(1, 1)
    optimizer = accelerator.prepare(torch.optim.SGD(model.parameters(), lr=1))
    loader = accelerator.prepare(Loader(range(N), Run("blend").make_sampler()))
    names = {"accelerator": accelerator, "loader": loader, "make_scheduler": make_scheduler, "epochs": 1}
    exec(recipe("A learning-rate schedule"), names)
    scheduler = names["scheduler"]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", r"len\(loader\)")
        for batch in loader:
            with accelerator.accumulate():
                train_step(batch)
        assert rates[1::2] == pytest.approx([2 / 3, 1 / 3, 0])
        loader = Loader(range(N), Run("blend").make_sampler())
        accelerator.prepare(loader, make_scheduler(len(loader)))
        with refused(UserWarning, "ends after 1/2 of the run"):
            next(iter(loader))


@on_two_ranks()
def test_a_batch_that_fails_on_its_way_does_not_count_or_end_the_pass(folder):
    class Batch(list):
        def to(self, *_, **__):
            if self == truth[1]:
                raise MemoryError
            return self

    def collate(batch):
        return 1 / 0 if batch == truth[3] else Batch(batch)

    accelerator, truth = new_accelerator(), expected("blend", 1)
    loader = accelerator.prepare(Loader(range(N), Run("blend").make_sampler(), collate_fn=collate))
    batches = iter(loader)
    for done, error in ((1, MemoryError), (3, ZeroDivisionError)):
        assert next(batches) == truth[done - 1]
        with refused(error, None):
            next(batches)
        assert loader.state_dict()["position"] == done
    ends = [(batch, accelerator.gradient_state.end_of_dataloader) for batch in batches]
    assert ends == [(truth[4], False), (truth[5], True)]
    assert not accelerator.gradient_state.in_dataloader


@on_two_ranks(*EACH_WAY)
def test_an_accelerate_that_would_lose_the_place_is_refused(folder, way):
    with mock.patch("accelerate.__version__", "0.33.0"), refused(ImportError, "accelerate must be 0.34 or"):
        WAYS[way](new_accelerator(), DistributedRandomSampler(N))


@on_two_ranks()
def test_what_would_go_wrong_is_refused(folder):
    from accelerate import DataLoaderConfiguration

    loader = Loader(range(N), Run("curriculum").make_sampler())
    with refused(ValueError, r"gradient_accumulation_steps \(4\).*found 2"):
        new_accelerator(4).prepare(loader)
    for option in ("split_batches", "dispatch_batches"):
        with refused(ValueError, f"{option} must be off"):
            new_accelerator(dataloader_config=DataLoaderConfiguration(**{option: True})).prepare(loader)
    accelerator = new_accelerator()
    take(accelerator.prepare(loader), 2)
    with refused(ValueError, "leave out skip_first_batches"):
        list(accelerator.skip_first_batches(loader, 2))
    assert lists(loader) == expected("curriculum", 1)[2:]


@on_two_ranks()
def test_deepspeeds_tensor_parallel_peers_must_share_a_rank(folder):
    from accelerate import Accelerator, DeepSpeedPlugin, InitProcessGroupKwargs
    from accelerate.state import AcceleratorState

    config = {"zero_optimization": {"stage": 0}, "tensor_parallel": {"autotp_size": 2}}
    gloo = InitProcessGroupKwargs(backend="gloo")
    AcceleratorState._reset_state(reset_partial_state=True)
    try:
        with mock.patch.dict(os.environ):
            start_deepspeed()
            accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(config), kwargs_handlers=[gloo])
            for make in (Loader, lambda dataset, sampler: DataLoader(dataset, sampler=sampler)):
                with refused(ValueError, "of 2, but this process is data-parallel rank 0 of 1"):
                    prepare_loader(accelerator, make(range(N), DistributedRandomSampler(N)))
                shared = DistributedRandomSampler(N, rank=0, world_size=1)
                assert len(lists(prepare_loader(accelerator, make(range(N), shared)))) == N
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
