"""What happens only beside a GPU, and cannot be arranged on a real one: when and where a sampler binds."""

import concurrent.futures
import pickle
import sys
import warnings

import numpy as np
import pytest
import torch

import gpusampler as gs
from tests.ladder import samplers

RISING, NAN = gs.Linear(1, 9, 10), float("nan")


def curriculum(*metrics, **options):
    return gs.CurriculumSampler({f"m{i}": each for i, each in enumerate(metrics)}, batch_size=2, **options)


MISTAKES = {
    "NaN metric": lambda **on: curriculum(gs.Metric([1.0, NAN], RISING), **on),
    "empty pool": lambda **on: curriculum(gs.Metric([5, 6], RISING), **on),
    "empty pool later": lambda **on: curriculum(gs.Metric([5, 6], gs.Discrete([6, 2], [4])), **on),
    "percentile": lambda **on: curriculum(gs.Metric([5, 6], gs.Linear(1, 200, 9), by="percentile"), **on),
    "no overlap": lambda **on: curriculum(gs.Metric([1, 9], RISING), gs.Metric([9, 1], RISING), **on),
    "no overlap later": lambda **on: curriculum(
        gs.Metric([1, 9], gs.Discrete([9, 1], [4])), gs.Metric([9, 1], RISING), **on
    ),
    "weightless pool": lambda **on: curriculum(gs.Metric([1, 9], RISING), weights=[0, 1], **on),
    "weightless pool later": lambda **on: curriculum(
        gs.Metric([1, 9], gs.Discrete([9, 1], [4])), weights=[0, 1], **on
    ),
    "negative weight": lambda **on: gs.DistributedRandomSampler(2, weights=[1, -1], **on),
    "zero weights": lambda **on: gs.DistributedRandomSampler(2, weights=[0, 0], **on),
    "infinite priority": lambda **on: gs.PrioritySampler([1, np.inf], batch_size=2, **on),
    "zero priorities": lambda **on: gs.PrioritySampler([0, 0], batch_size=2, **on),
    "NaN label": lambda **on: gs.MixtureSampler.from_labels([1.0, NAN], batch_size=2, **on),
}


@pytest.mark.parametrize("device", [None, "cuda"])
@pytest.mark.parametrize("name", samplers.NAMES)
def test_a_sampler_built_before_set_device_goes_to_that_device_alone(stand_in, name, device):
    machine = stand_in()
    sampler = samplers.build(name, device=device)
    pickle.dumps(sampler)
    assert len(sampler) == len(samplers.expected(name))
    assert not torch.cuda.is_initialized()
    torch.cuda.set_device(1)
    assert next(iter(sampler)) == samplers.expected(name)[0]
    assert (sampler.sampler.device, machine.contexts) == (torch.device("cuda", 1), {1})


@pytest.mark.parametrize("name", samplers.NAMES)
def test_a_named_device_is_the_only_one_that_gets_a_context(stand_in, name):
    machine = stand_in()
    sampler = samplers.build(name, device="cuda:1")
    assert next(iter(sampler)) == samplers.expected(name)[0]
    assert next(sampler.tensors()).device == torch.device("cuda", 1)
    assert machine.contexts == {1}


def test_first_use_in_a_new_thread_goes_to_the_builders_device(stand_in):
    machine = stand_in()
    torch.cuda.set_device(1)
    sampler = samplers.build("rising")
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert pool.submit(list, sampler).result() == samplers.expected("rising")
    assert machine.contexts == {1}


@pytest.mark.parametrize("devices", [1, 2])
def test_first_use_in_a_new_process_goes_to_the_builders_device_if_it_is_there(stand_in, devices):
    stand_in()
    torch.cuda.set_device(1)
    pickled = pickle.dumps(samplers.build("rising"))
    stand_in(devices=devices)
    assert pickle.loads(pickled).device == torch.device("cuda", devices - 1)


@pytest.mark.parametrize("mistake", MISTAKES)
def test_bad_input_fails_at_construction_though_binding_waits(stand_in, mistake):
    stand_in()
    messages = set()
    for device in ("cpu", None, "cuda", "cuda:0"):
        assert not torch.cuda.is_initialized()
        with pytest.raises(ValueError, match=r"must|empty") as caught:
            MISTAKES[mistake](device=device)
        messages.add(str(caught.value))
    assert len(messages) == 1


def test_an_input_that_changes_before_first_use_is_refused(stand_in):
    stand_in()
    weights = np.ones(9)
    sampler = gs.DistributedRandomSampler(9, weights=weights)
    weights[3] = 2
    with pytest.raises(RuntimeError, match="weights changed after the sampler was built"):
        list(sampler)


def test_without_cupy_there_is_one_warning_that_names_the_extra(stand_in, monkeypatch):
    stand_in()
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setitem(sys.modules, "cupy", None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert samplers.build("shuffle", device="cpu").sampler.device.type == "cpu"
        assert caught == []
        assert all(list(samplers.build(name)) == samplers.expected(name) for name in ("shuffle", "rising"))
    (warning,) = caught
    assert "gpusampler[cuda12]" in str(warning.message)
    with pytest.raises(ValueError, match=r"found 'cuda', but CuPy is missing"):
        samplers.build("shuffle", device="cuda")


def test_a_cupy_that_cannot_compile_is_a_warning_unless_cuda_was_asked_for(stand_in, monkeypatch):
    stand_in()

    def refuse(**options):
        raise RuntimeError("Failed to find CUDA headers")

    monkeypatch.setattr(sys.modules["cupy"], "RawModule", refuse)
    with pytest.warns(UserWarning, match="on the CPU, because CuPy cannot run on cuda:0.*CUDA headers"):
        assert list(samplers.build("rising")) == samplers.expected("rising")
    with pytest.raises(ValueError, match=r"CUDA headers.*gpusampler\[cuda13\] brings"):
        samplers.build("rising", device="cuda:0")


def test_a_device_that_is_not_there(stand_in):
    stand_in(devices=2)
    with pytest.raises(ValueError, match="found 'cuda:2', but torch finds only 2"):
        samplers.build("shuffle", device=2)


def test_running_out_of_memory_says_how_much_is_needed_and_can_be_retried(stand_in):
    machine = stand_in(capacity=2**20)
    n = 2**21
    sampler = gs.DistributedRandomSampler(n, weights=np.ones(n, np.float32))
    with pytest.raises(torch.cuda.OutOfMemoryError, match=r"this sampler needs about 0\.03 GiB on cuda:0"):
        next(iter(sampler))
    machine.capacity = int(0.035 * 2**30)
    assert 0 <= next(iter(sampler)) < n
