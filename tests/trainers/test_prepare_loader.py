"""`prepare_loader` in one process."""

import json
import pickle

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, TensorDataset

from gpusampler import CurriculumSampler, DistributedRandomSampler, Metric, PrioritySampler, prepare_loader
from tests.trainers.recipes import DATASET, EPOCHS, KINDS, LENGTHS, STEPS, N, expected, make_sampler

accelerate = pytest.importorskip("accelerate")

WORKERS = {"num_workers": 2, "multiprocessing_context": "fork"}


@pytest.fixture(autouse=True)
def _forget_accelerates_singletons():
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


@pytest.fixture
def accelerator():
    return accelerate.Accelerator(cpu=True)


def prepared(accelerator, kind, **options):
    sampler = make_sampler(kind, 12)
    return sampler, prepare_loader(accelerator, DataLoader(DATASET, batch_sampler=sampler, **options))


def batches(loader, passes=1):
    return [batch.tolist() for _ in range(passes) for batch in loader]


def whole(kind):
    return expected(kind, 0, 1)


@pytest.mark.parametrize("kind", KINDS)
def test_each_pass_is_the_next_epoch(backend, accelerator, kind):
    sampler, loader = prepared(accelerator, kind)
    assert isinstance(loader, DataLoader)
    assert len(loader) == STEPS
    assert batches(loader, EPOCHS) == whole(kind)
    assert sampler.epoch == EPOCHS


@pytest.mark.parametrize("kind", KINDS)
def test_the_loader_and_the_sampler_both_choose_where_a_pass_starts(accelerator, kind):
    sampler, loader = prepared(accelerator, kind)
    sampler.set_epoch(2)
    assert batches(loader) == whole(kind)[2 * STEPS :]
    for _ in range(2):
        loader.set_epoch(0)
        assert batches(loader) == whole(kind)[:STEPS]
    sampler.seek(STEPS + 2)
    assert loader.state_dict()["position"] == 2 * 12
    assert batches(loader, 2) == whole(kind)[STEPS + 2 :]


def test_set_epoch_reaches_the_dataset(accelerator):
    class Data(list):
        def set_epoch(self, epoch):
            epochs.append(epoch)

    epochs = []
    batches(
        prepare_loader(accelerator, DataLoader(Data(DATASET), 12, sampler=DistributedRandomSampler(N))), 2
    )
    assert epochs == [0, 1]


@pytest.mark.parametrize("kind", KINDS)
def test_a_peek_consumes_nothing_even_if_workers_fetch_the_whole_epoch(accelerator, kind):
    _, loader = prepared(accelerator, kind, prefetch_factor=STEPS, **WORKERS)
    next(iter(loader))
    assert batches(loader, 2) == whole(kind)[: 2 * STEPS]


SHAPES = {
    "ragged": lambda s: DataLoader(DATASET, 10, sampler=s),
    "drop_last": lambda s: DataLoader(DATASET, 10, sampler=s, drop_last=True),
    "unbatched": lambda s: DataLoader(torch.arange(N), None, sampler=s),
    "fetched whole": lambda s: DataLoader(torch.arange(N), None, sampler=s.batched(10)),
    "torch's batches": lambda s: DataLoader(DATASET, batch_sampler=BatchSampler(s, 10, False)),
}


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
def test_any_kind_of_loader_resumes_from_any_batch(backend, accelerator, shape):
    def new():
        return prepare_loader(accelerator, SHAPES[shape](DistributedRandomSampler(25)))

    plain, truth = SHAPES[shape](sampler := DistributedRandomSampler(25)), []
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        truth += batches(plain)
    loader = new()
    states = [loader.state_dict()] + [loader.state_dict() for _ in range(2) for _ in loader]
    for done, state in enumerate(states):
        for resumed in (new(), loader):  # The second goes back in time.
            resumed.load_state_dict(json.loads(json.dumps(state)))
            assert batches(resumed, EPOCHS - done // len(plain)) == truth[done:]
    loader.set_epoch(1)
    assert batches(accelerator.skip_first_batches(loader, 1)) == truth[len(plain) + 1 : 2 * len(plain)]


@pytest.mark.parametrize("kind", KINDS)
def test_asking_again_for_a_finished_epoch_does_not_repeat_it(accelerator, kind):
    _, loader = prepared(accelerator, kind)
    state = [loader.state_dict() for _ in loader][-1]
    _, loader = prepared(accelerator, kind)
    loader.load_state_dict(state)
    loader.set_epoch(0)
    assert batches(loader) == []
    assert batches(loader) == whole(kind)[STEPS : 2 * STEPS]


@pytest.mark.parametrize("kind", KINDS)
def test_states_pass_between_loaders_with_workers_and_samplers_of_other_world_sizes(accelerator, kind):
    _, loader = prepared(accelerator, kind, **WORKERS)
    state = [loader.state_dict() for _ in loader][1]
    half = make_sampler(kind, 6, rank=1, world_size=2)
    half.load_state_dict(state)
    assert next(iter(half)) == expected(kind, 1)[2]
    loader.load_state_dict(half.state_dict())
    assert batches(loader) == whole(kind)[3:STEPS]


def test_a_feedback_schedule_resumes_with_what_it_had_answered(accelerator):
    def new(schedule):
        sampler = CurriculumSampler(Metric(LENGTHS, schedule), batch_size=12)
        return prepare_loader(accelerator, DataLoader(DATASET, batch_sampler=sampler))

    loader, asked = new(lambda step: 20 + 5 * step), []
    seen, states = zip(*[(batch.tolist(), loader.state_dict()) for batch in loader], strict=True)
    loader = new(lambda step: asked.append(step) or 20 + 5 * step)
    loader.load_state_dict(states[1])
    assert batches(loader) == list(seen[2:])
    assert asked == [3, 4, 5]  # Step 2 had been fetched ahead.


def test_a_priority_sampler_resumes_with_its_latest_weights(accelerator, tmp_path):
    sampler = PrioritySampler(torch.ones(N), batch_size=12)
    loader = prepare_loader(accelerator, DataLoader(DATASET, batch_sampler=sampler))
    next(iter(loader))
    sampler.update(torch.arange(N), (torch.arange(N) == 7).float())
    accelerator.save_state(tmp_path)
    sampler.update(torch.arange(N), torch.ones(N))
    accelerator.load_state(tmp_path)
    assert batches(loader) == [[7] * 12] * (STEPS - 1)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, WORKERS])
@pytest.mark.parametrize("kind", KINDS)
def test_skip_first_batches_on_top_of_a_loaded_state_skips_once(accelerator, kind, options):
    _, loader = prepared(accelerator, kind, **options)
    state = [loader.state_dict() for _ in range(2) for _ in loader][STEPS + 1]
    for done in (2, 3):  # The second state is one that was saved while skipping.
        _, loader = prepared(accelerator, kind, **options)
        loader.load_state_dict(state)
        skipping = accelerator.skip_first_batches(loader, done)
        seen, states = zip(*[(batch.tolist(), loader.state_dict()) for batch in skipping], strict=True)
        assert [*seen, *batches(loader)] == whole(kind)[STEPS + done :]
        state = states[0]
    loader.load_state_dict(states[-1])
    assert batches(loader) == whole(kind)[2 * STEPS :]
    for state in states[:-1]:
        loader.load_state_dict(state)
        with pytest.raises(ValueError, match="resume through skip_first_batches again"):
            batches(loader)


def test_skip_first_batches_keeps_the_epoch_that_an_older_accelerate_forgets(accelerator):
    sampler, loader = prepared(accelerator, "random")
    sampler.set_epoch(1)
    skipping = accelerator.skip_first_batches(loader, 2)
    skipping.iteration = 0
    assert batches(skipping) == whole("random")[STEPS + 2 : 2 * STEPS]


def test_a_pass_that_another_has_overtaken_warns_and_stays_whole(accelerator):
    _, loader = prepared(accelerator, "random")
    first = next(outer := iter(loader)).tolist()
    next(iter(loader))
    with pytest.warns(UserWarning, match=r"overtaken this iterator|began before a seek") as heard:
        assert [first, *batches(outer)] == whole("random")[:STEPS]
    assert "overtaken" in str(heard[0].message)


def test_what_was_fetched_and_not_received_does_not_count(accelerator):
    def new(collate_fn=list):
        sampler = PrioritySampler(torch.ones(N), batch_size=12)
        return prepare_loader(accelerator, DataLoader(DATASET, batch_sampler=sampler, collate_fn=collate_fn))

    truth, resumed = list(new()), new()
    loader = new(lambda batch: next(iter([] if batch == truth[2] else [batch])))
    states = []
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        states.extend(loader.state_dict() for _ in loader)
    assert len(states) == 2
    for done, state in ((1, states[0]), (2, loader.state_dict())):
        resumed.load_state_dict(state)
        assert list(resumed) == truth[done:]


@pytest.mark.parametrize("resumed", [False, True])
def test_the_last_batch_of_an_epoch_ends_an_accumulation(resumed):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=4)
    sampler, loader = prepared(accelerator, "random")
    sampler.seek(4 * resumed)
    flags = []
    for _ in loader:
        with accelerator.accumulate():
            flags.append((accelerator.sync_gradients, accelerator.gradient_state.end_of_dataloader))
    unbroken = [(False, False)] * 3 + [(True, False), (False, False), (True, True)]
    assert flags == unbroken[4 * resumed :]
    assert not accelerator.gradient_state.in_dataloader


@pytest.mark.parametrize(("placement", "device"), [(True, "meta"), (False, "cpu")])
def test_batches_go_to_the_accelerators_device(monkeypatch, placement, device):
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "meta")
    _, loader = prepared(accelerate.Accelerator(device_placement=placement), "random")
    assert next(iter(loader)).device.type == device


def test_the_loaders_options_are_kept(accelerator):
    options = {**WORKERS, "prefetch_factor": 3, "persistent_workers": True, "timeout": 50, "collate_fn": len}
    loader = DataLoader(TensorDataset(torch.arange(N)), 30, sampler=DistributedRandomSampler(N), **options)
    result = prepare_loader(accelerator, loader)
    assert [getattr(result, name) for name in options] == [getattr(loader, name) for name in options]
    assert list(result) == [30, 30, 12]
    assert prepare_loader(accelerator, result) is result


def test_a_stateful_loader_and_accelerates_setting_for_them_change_nothing(tmp_path):
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    config = accelerate.DataLoaderConfiguration(use_stateful_dataloader=True)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
    loader = prepare_loader(accelerator, stateful(DATASET, 12, sampler=DistributedRandomSampler(N, seed=5)))
    next(iter(loader))
    accelerator.save_state(tmp_path)
    batches(loader, 2)
    accelerator.load_state(tmp_path)
    assert batches(loader, EPOCHS) == whole("random")[1:]


def test_a_prepared_loader_pickles(accelerator):
    _, loader = prepared(accelerator, "curriculum")
    batches(loader)
    assert batches(pickle.loads(pickle.dumps(loader)), 2) == whole("curriculum")[STEPS:]


def test_wrong_arguments_are_named(accelerator):
    sampler = make_sampler("curriculum", 12)
    loader = DataLoader(DATASET, batch_sampler=sampler)
    with pytest.raises(TypeError, match=r"accelerator must be .* found DataLoader"):
        prepare_loader(loader, accelerator)
    with pytest.raises(TypeError, match="loader must be a DataLoader; found CurriculumSampler"):
        prepare_loader(accelerator, sampler)
    with pytest.raises(TypeError, match=r"found RandomSampler\. Give other loaders to accelerator\.prepare"):
        prepare_loader(accelerator, DataLoader(DATASET, shuffle=True))
    with pytest.raises(ValueError, match=r"has been through accelerator\.prepare"):
        prepare_loader(accelerator, accelerator.prepare(loader))
    for kind in KINDS:
        with pytest.raises(ValueError, match="give it to DataLoader as batch_sampler="):
            prepare_loader(accelerator, DataLoader(DATASET, sampler=make_sampler(kind, 12)))


@pytest.mark.parametrize("option", ["split_batches", "dispatch_batches"])
def test_other_ways_of_sharding_are_refused(option):
    config = accelerate.DataLoaderConfiguration(**{option: True})
    with pytest.raises(ValueError, match=f"{option} must be off"):
        prepared(accelerate.Accelerator(cpu=True, dataloader_config=config), "random")


def test_a_curriculum_must_know_of_the_accumulation():
    with pytest.raises(ValueError, match=r"gradient_accumulation_steps \(4\).*found 1"):
        prepared(accelerate.Accelerator(cpu=True, gradient_accumulation_steps=4), "curriculum")


@pytest.mark.parametrize("kind", KINDS)
def test_a_sampler_that_is_checkpointed_by_itself_is_refused(accelerator, kind):
    sampler, loader = prepared(accelerator, kind)
    accelerator.register_for_checkpointing(sampler)
    with pytest.raises(ValueError, match="must not be registered for checkpointing"):
        batches(loader)


def test_a_refused_state_changes_nothing(accelerator):
    _, loader = prepared(accelerator, "random")
    batches(loader)
    with pytest.raises(ValueError, match="samples is 71 in the state and 72 here"):
        loader.load_state_dict(DistributedRandomSampler(71).state_dict())
    with pytest.raises(TypeError, match="state must be a dict"):
        loader.load_state_dict(None)
    assert batches(loader) == whole("random")[STEPS : 2 * STEPS]
