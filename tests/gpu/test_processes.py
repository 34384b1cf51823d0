"""Pickling, forks and spawns of a process that is using the GPU."""

import copy
import gc
import multiprocessing
import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import gpusampler as gs
from tests.ladder import samplers

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def on_gpu(array):
    return torch.from_numpy(array).cuda()


def in_child(method, function, *args):
    """Return what a function returns in a child, which must exit cleanly."""
    gc.collect()  # or a forked child might free the CUDA objects of earlier tests
    context = multiprocessing.get_context(method)
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_send_result, args=(sender, function, *args))
    child.start()
    sender.close()
    try:
        assert receiver.poll(180), "the child hangs"
        result = receiver.recv()
        child.join(60)
    except EOFError:
        child.join(60)
    finally:
        child.kill()
    assert child.exitcode == 0
    return result


def _send_result(sender, function, *args):
    torch.set_num_threads(1)  # as a loader's worker does: torch's thread pool does not survive a fork
    sender.send(function(*args))


def used(name, given=lambda array: array):
    sampler = samplers.build(name, given)
    assert sampler.sampler.backend == "cuda"
    return sampler


def read_all(built):
    return {name: (list(sampler), sampler.sampler.device.type) for name, sampler in built.items()}


def expected_on(device, names):
    return {name: (samplers.expected(name), device) for name in names}


@pytest.mark.parametrize("name", samplers.NAMES)
def test_a_pickle_holds_no_gpu_memory_and_draws_the_same(name, monkeypatch):
    sampler = used(name, on_gpu)
    assert read_all({name: copy.deepcopy(sampler)}) == expected_on("cuda", [name])
    pickled = pickle.dumps(sampler)
    assert list(sampler) == samplers.expected(name)
    monkeypatch.setenv("GPUSAMPLER_BACKEND", "numpy")
    assert read_all({name: pickle.loads(pickled)}) == expected_on("cpu", [name])


@pytest.mark.slow
def test_a_spawned_child(gpu, monkeypatch):
    built = {name: used(name, on_gpu) for name in samplers.NAMES}
    if gpu == "stand-in":  # which the child does not inherit
        monkeypatch.setenv("GPUSAMPLER_BACKEND", "numpy")
    assert in_child("spawn", read_all, built) == expected_on("cuda" if gpu == "real" else "cpu", built)


def test_a_forked_child_carries_on_on_the_cpu():
    built = {name: used(name) for name in samplers.NAMES if name not in ("priority", "rates")}
    built["priority"] = samplers.build("priority")  # never used, so its weights are still the host's
    assert in_child("fork", read_all, built) == expected_on("cpu", built)
    assert read_all(built) == expected_on("cuda", built)


@pytest.mark.parametrize("name", ["shuffle", "falling", "feedback"])
def test_a_forked_child_finishes_the_parents_iterator(name):
    batches = iter(used(name))
    first = next(batches)
    assert [first, *in_child("fork", list, batches)] == samplers.expected(name)
    assert [first, *batches] == samplers.expected(name)


def refusal(sampler):
    with pytest.raises(RuntimeError) as caught:
        list(sampler)
    return str(caught.value)


def test_a_forked_child_cannot_use_data_that_is_only_on_the_gpu():
    for sampler in (used("rising", on_gpu), used("priority"), used("rates")):
        assert '"spawn"' in in_child("fork", refusal, sampler)


def test_a_forked_child_goes_on_from_a_takeover_unless_the_arrays_changed():
    sampler = samplers.build("taken_over", device="cuda:0")
    assert in_child("fork", list, sampler) == samplers.expected("taken_over")
    bad = np.array([1, 2])
    sampler = gs.DataSampler(gs.Source(9, exclude=bad), batch_size=2, device="cuda:0")
    bad[0] = 5
    assert "arrays changed after the sampler was built" in in_child("fork", refusal, sampler)


def test_a_forked_child_survives_freeing_what_it_inherits():
    tensors, lists = used("rising").tensors(), iter(used("weighted"))
    inherited = [tensors, next(tensors), lists, next(lists), used("shuffle").sampler.indices()[5:]]
    del tensors, lists

    def free():
        inherited.clear()
        gc.collect()
        return len(inherited)

    assert in_child("fork", free) == 0


def test_a_loader_with_forked_workers(gpu):
    options = {
        "num_workers": 1,
        "multiprocessing_context": "fork",
        "pin_memory": gpu == "real",
        "timeout": 120,
    }
    loader = DataLoader(range(samplers.N), batch_sampler=used("rising"), **options)
    assert samplers.lists(loader) == samplers.expected("rising")
