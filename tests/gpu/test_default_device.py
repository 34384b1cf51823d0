"""`torch.set_default_device("cuda")` changes nothing, wherever a sampler runs."""

import pickle

import numpy as np
import pytest
import torch

import gpusampler as gs
from gpusampler import backends, selfcheck
from gpusampler.backends import startup
from tests.ladder import samplers
from tests.ladder.standin import STARTUP_CASES


def under_a_default_device(function):
    torch.set_default_device("cuda")
    try:
        assert torch.zeros(1).is_cuda
        return function()
    finally:
        torch.set_default_device(None)


def described(tensor):
    return tensor.device, tensor.tolist()


@pytest.mark.parametrize("device", ["cuda", "cpu"])
@pytest.mark.parametrize("name", samplers.NAMES)
def test_drawing_resuming_and_pickling(name, device):
    def results():
        sampler, resumed = (samplers.build(name, np.ndarray.tolist, device=device) for _ in range(2))
        first = described(next(sampler.tensors()))
        resumed.load_state_dict(sampler.state_dict())
        return first, next(iter(resumed)), next(iter(pickle.loads(pickle.dumps(resumed))))

    assert under_a_default_device(results) == results()


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_methods_that_take_or_give_tensors(device):
    def results():
        priority = samplers.build("priority", device=device)
        priority.update([3, 4], [1e4, 2e4])
        priority.update(range(2), np.ones(2))
        shuffle = gs.DistributedRandomSampler(50, device=device)
        tensors = [priority.sample(), priority.probabilities([3]), priority.state_dict()["weights"]]
        tensors += [shuffle.indices(), samplers.build("falling", device=device).pool(25)]
        return list(map(described, tensors)), list(gs.embed_shuffle(shuffle))

    assert under_a_default_device(results) == results()


@pytest.mark.slow
def test_the_start_up_check_and_the_known_answers(monkeypatch):
    monkeypatch.setattr(startup, "CASES", STARTUP_CASES)
    assert under_a_default_device(lambda: startup.first_wrong_case(backends.default_backend())) is None
    assert under_a_default_device(selfcheck.failures) == []
