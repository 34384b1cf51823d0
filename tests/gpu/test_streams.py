"""Streams, threads, graphs and devices."""

import concurrent.futures
import contextlib
import itertools

import pytest
import torch

from gpusampler import RateSampler
from tests.ladder import samplers

HALF_A_SECOND = 10**9  # in clock cycles


@contextlib.contextmanager
def no_waiting():
    """Keep the current stream busy, and fail if the host waits for it."""
    torch.cuda._sleep(HALF_A_SECOND)
    awake = torch.cuda.current_stream().record_event()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not awake.query(), "the host waited for the training stream"


def training_step(sampler):
    batch = sampler.sample()
    sampler.update(batch, (batch % 7 + 1).half())
    return batch, sampler.probabilities(batch)


@pytest.mark.parametrize("name", ["weighted", "falling_weighted", "labels", "feedback", "priority"])
def test_a_stream_that_is_not_the_default_and_is_still_writing_the_inputs(name):
    def late(array):
        ready = torch.from_numpy(array).cuda()
        written = torch.zeros_like(ready)
        torch.cuda._sleep(HALF_A_SECOND // 10)
        return written.copy_(ready)

    with torch.cuda.stream(torch.cuda.Stream()):
        sampler = samplers.build(name, late)
        torch.cuda._sleep(HALF_A_SECOND // 10)
        assert samplers.lists(batch.clone() for batch in sampler.tensors()) == samplers.expected(name)


@pytest.mark.parametrize("name", samplers.NEVER_WAIT)
def test_tensors_never_wait(name):
    # CUDA may wait when it first loads a kernel or allocates, so other samplers go first.
    warm = [list(samplers.build(name).tensors()) for _ in range(2)]
    sampler = samplers.build(name)
    assert sampler.sampler.backend == "cuda"
    del warm
    torch.cuda.synchronize()
    with no_waiting():
        batches = list(sampler.tensors())
    assert samplers.lists(batches) == samplers.expected(name)


def test_a_priority_step_never_waits_even_with_entries_from_the_host():
    def steps(sampler):
        batch, _ = training_step(sampler)
        sampler.update([3, 4], [1e4, 2e4])
        return [batch, *training_step(sampler)]

    sampler, twin = samplers.build("priority"), samplers.build("priority", device="cpu")
    assert samplers.lists(steps(sampler)) == samplers.lists(steps(twin))
    with no_waiting():
        found = steps(sampler)
    assert samplers.lists(found) == samplers.lists(steps(twin))


def rated_steps(sampler, batches, count):
    for batch in itertools.islice(batches, count):
        rates = sampler.rates(batch)
        sampler.update(batch, (batch % 7).half() / rates)
        sampler.update([3, 4], [9.0, 0.5])
        yield from (batch.clone(), rates)


def test_rates_wait_for_the_training_stream_only_as_far_as_lag_steps_ago():
    """A lap ends in step 12, and is followed by one that is planned from the updates up to step 4."""
    built = [
        RateSampler(400, batch_size=32, lag=8, steps_per_epoch=60, device=each) for each in ("cuda", "cpu")
    ]
    list(rated_steps(warm := RateSampler(40, batch_size=32, lag=1, steps_per_epoch=9), warm.tensors(), 9))
    (sampler, batches), twin = ((each, each.tensors()) for each in built)
    found = list(rated_steps(sampler, batches, 8))
    torch.cuda.synchronize()
    with no_waiting():
        found += rated_steps(sampler, batches, 7)
        assert sampler.stats()["lap"] == 1
    found += rated_steps(sampler, batches, 45)
    assert samplers.lists(found) == samplers.lists(rated_steps(*twin, 60))
    assert sampler.rates([-1, 0, 400]).isnan().tolist() == [True, False, True]


def test_a_graph_replays_priority_steps():
    sampler, twin = samplers.build("priority"), samplers.build("priority", device="cpu")
    assert samplers.lists(training_step(sampler)) == samplers.lists(training_step(twin))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = training_step(sampler)
    state = twin.state_dict()
    for step in range(8):
        if step == 5:  # loading must keep the addresses that the graph holds
            sampler.load_state_dict(state)
            twin.load_state_dict(state)
        graph.replay()
        assert samplers.lists(outputs) == samplers.lists(training_step(twin))
    assert torch.equal(sampler.state_dict()["weights"], twin.state_dict()["weights"])


def test_what_a_graph_could_not_replay_is_refused():
    shuffle, priority = samplers.build("shuffle").sampler, samplers.build("priority")
    shuffle.indices()
    training_step(priority)
    rated = RateSampler(samplers.N, batch_size=32, device=priority.device)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        batch = priority.sample()
        with pytest.raises(RuntimeError, match="CUDA graph cannot replay this sampler's draws"):
            shuffle.indices()
        with pytest.raises(RuntimeError, match="CUDA graph cannot replay a copy from the host"):
            priority.update(batch, [1.0] * len(batch))
        with pytest.raises(RuntimeError, match="CUDA graph cannot replay"):
            rated.update(batch, batch)


def test_background_threads():
    names = ["shuffle", "falling", "rising_weighted", "priority"]

    def as_tensors(sampler):
        with torch.cuda.stream(torch.cuda.Stream()):
            return samplers.lists(sampler.tensors())

    with concurrent.futures.ThreadPoolExecutor(len(names)) as pool:
        for read in (list, as_tensors):
            assert list(pool.map(read, map(samplers.build, names))) == list(map(samplers.expected, names))


def test_an_iterator_moves_to_another_thread():
    batches = iter(samplers.build("rising"))
    first = next(batches)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert [first, *pool.submit(list, batches).result()] == samplers.expected("rising")


def test_inference_mode_and_deterministic_algorithms():
    torch._C._set_deterministic_algorithms(True)  # the public setter imports the compiler
    try:
        with torch.inference_mode():
            built = {name: samplers.build(name, device="cuda:0") for name in ("falling_weighted", "priority")}
        assert all(list(sampler) == samplers.expected(name) for name, sampler in built.items())
    finally:
        torch._C._set_deterministic_algorithms(False)


@pytest.mark.parametrize("name", ["weighted", "falling", "priority"])
def test_a_second_device(name):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    second = torch.device("cuda", 1)
    with torch.cuda.device(second):
        current_at_first_use = samplers.build(name)
        assert current_at_first_use.sampler.device == second
    for sampler in [
        current_at_first_use,
        samplers.build(name, lambda array: torch.from_numpy(array).to(second)),
        samplers.build(name, lambda array: torch.from_numpy(array).to("cuda:0"), device=second),
    ]:
        batches = list(sampler.tensors())
        assert {batch.device for batch in batches} == {second}
        assert samplers.lists(batches) == samplers.expected(name)
        assert torch.cuda.current_device() == 0
