"""What a sampler says that it needs, when memory runs out, against what the stand-in for a GPU hands it."""

import numpy as np
import pytest
import torch

import gpusampler as gs
from gpusampler import backends
from gpusampler.runtime import placement

N = 2**16
RANDOM = np.random.default_rng(0)
SCORES, LENGTHS = RANDOM.random(N, np.float32), RANDOM.integers(1, 2000, N, np.int16)
ON_GPU = {"batch_size": 8, "device": "cuda:0"}


def curriculum(values, schedule, **options):
    return gs.CurriculumSampler(gs.Metric(values, schedule), **options, **ON_GPU)


def blend(put, batch_size=8, sources=1, metrics=False, **arrays):
    def source():
        metric = gs.Metric(put(SCORES), gs.Linear(0.5, 1.0, 2)) if metrics else None
        return gs.Source(N, metrics=metric, **{name: put(each) for name, each in arrays.items()})

    return gs.DataSampler([source() for _ in range(sources)], batch_size=batch_size, device="cuda:0")


FEW, SOME, PACKED = LENGTHS // 100 * 50 + 1, np.arange(0, N, 999), gs.Packed(4096)
SAMPLERS = {
    "blend with seconds": lambda put: blend(put, lengths=SCORES + 1),
    "blend with a metric": lambda put: blend(put, metrics=True),
    "blend with exclusions": lambda put: blend(put, exclude=SOME),
    "blend with a mask": lambda put: blend(put, ids=SCORES < 0.99),
    "blend with both": lambda put: blend(put, metrics=True, exclude=SOME),
    "packed": lambda put: blend(put, PACKED, lengths=FEW),
    "packed with exclusions": lambda put: blend(put, PACKED, lengths=FEW, exclude=SOME),
    "packed with a metric": lambda put: blend(put, PACKED, metrics=True, lengths=FEW),
    "packed with both": lambda put: blend(put, PACKED, metrics=True, lengths=FEW, exclude=SOME),
    "packed sources": lambda put: blend(put, PACKED, sources=4, lengths=FEW),
    "grouped": lambda put: blend(put, gs.Grouped(4), labels=FEW),
    "weighted": lambda put: gs.DistributedRandomSampler(N, weights=put(SCORES), device="cuda:0"),
    "without replacement": lambda put: gs.DistributedRandomSampler(
        N, weights=put(SCORES), replacement=False, device="cuda:0"
    ),
    "priority": lambda put: gs.PrioritySampler(put(SCORES), **ON_GPU),
    "rates": lambda put: gs.RateSampler(N, rates=put(SCORES), steps_per_epoch=9, **ON_GPU),
    "labels": lambda put: gs.MixtureSampler.from_labels(put(LENGTHS), **ON_GPU),
    "rising": lambda put: curriculum(put(LENGTHS), gs.Linear(100, 2000, 20)),
    "weighted curriculum": lambda put: curriculum(
        put(LENGTHS), gs.Linear(100, 2000, 20), weights=put(SCORES)
    ),
    "falling": lambda put: curriculum(put(SCORES), gs.Linear(0.99, 0.5, 2)),
    "feedback": lambda put: curriculum(put(SCORES), lambda step: 0.99),
}


@pytest.mark.parametrize("where", ["cpu", "cuda:0"])
@pytest.mark.parametrize("name", SAMPLERS)
def test_the_need_that_is_stated_is_the_peak(stand_in, monkeypatch, name, where):
    machine, orders, inputs, peaks = stand_in(), [], [], []
    backend = backends.cuda_backend(0)
    backend.largest_sort = 0  # torch's sort is only tried
    allocate, bind = machine.allocate, placement._bind_or_explain

    def put(values):
        inputs.append(torch.from_numpy(values).to(where))
        return inputs[-1]

    def watch(nbytes, index):
        if orders:
            peaks.append(machine.allocated + nbytes - sum(each.nbytes for each in inputs if each.is_cuda))
        return allocate(nbytes, index)

    monkeypatch.setattr(machine, "allocate", watch)
    monkeypatch.setattr(placement, "_bind_or_explain", lambda *both: orders.append(both[0]) or bind(*both))
    next(iter(SAMPLERS[name](put)))
    assert orders[0].bytes_needed(backend.device) == pytest.approx(max(peaks), rel=0.1)
