"""The GPU gives the CPU's indices, from every kind of input, and at sizes that fill it."""

import numpy as np
import pytest
import torch

import gpusampler as gs
from gpusampler import backends, selfcheck
from gpusampler.backends import cuda
from tests.ladder import samplers

DTYPES = ["bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"]
DTYPES += ["float16", "bfloat16", "float32", "float64"]


def on_gpu(array):
    return torch.from_numpy(array).cuda()


def strided(array):
    return on_gpu(array.repeat(2))[::2]


def in_cupy(array):
    import cupy

    return cupy.asarray(array)


def strided_in_cupy(array):
    return in_cupy(array.repeat(2))[::2]


def test_known_answers():
    assert backends.default_backend().name == "cuda"
    assert selfcheck.failures() == []


@pytest.mark.parametrize("given", [on_gpu, strided, in_cupy, strided_in_cupy])
@pytest.mark.parametrize("name", ["weighted", "falling_weighted", "labels", "priority"])
def test_inputs_on_the_gpu(name, given):
    sampler = samplers.build(name, given)
    assert sampler.sampler.backend == "cuda"
    assert list(sampler) == samplers.expected(name)
    assert list(samplers.build(name, given, device="cpu")) == samplers.expected(name)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype(dtype):
    doubled = torch.from_numpy(samplers.LENGTHS[:500].repeat(2)).to(getattr(torch, dtype))

    def draws(values):
        metric = gs.Metric(values, gs.Linear(30, 100, 9, increment=35), by="percentile")
        options = {"batch_size": 50, "device": values.device}
        yield list(gs.CurriculumSampler(metric, weights=values, **options))
        yield list(gs.MixtureSampler.from_labels(values, **options))
        yield list(gs.PrioritySampler(values, **options))

    assert list(draws(doubled.cuda()[::2])) == list(draws(doubled[::2]))


@pytest.mark.parametrize("bad", [-1.0, float("nan"), float("inf")])
def test_a_bad_value_on_the_gpu_is_named(bad):
    weights = torch.tensor([1.0, 2.0, bad, bad], dtype=torch.bfloat16).cuda()
    with pytest.raises(ValueError, match=f"found {bad} at index 2"):
        gs.DistributedRandomSampler(4, weights=weights)


@pytest.mark.parametrize("rows", [cuda.MAX_SERIAL_ROWS, 23**2, 24**2 - 1, cuda.MAX_WORKERS + 1])
def test_running_sums_of_tall_tables(rows):
    table = np.random.default_rng(rows).integers(0, 2**40, (rows, 3))
    summed = on_gpu(table)
    backends.default_backend().accumulate(summed)
    assert np.array_equal(summed.cpu().numpy(), table.cumsum(0))


@pytest.mark.parametrize("n", [0, 1, 2, 6, 7, 8, 13, 14, 15, 50])
def test_sums_and_sorts_in_pieces(monkeypatch, n):
    monkeypatch.setattr(cuda, "MAX_PIECE", 7)
    backend, random = backends.default_backend(), np.random.default_rng(n)
    values = random.integers(0, 16, n) << 28  # with duplicates, and on both sides of 2^31
    for ids in (values, values.astype(np.uint32).view(np.int32)):
        assert backend.sorted_ids(on_gpu(ids)).tolist() == sorted(values)
    summed = on_gpu(values)
    backend.accumulate(summed)
    assert summed.tolist() == values.cumsum().tolist()


def test_more_items_than_a_grid_has_threads(gpu):
    """Only here do many threads meet on one counter, and on one leaf."""
    n = cuda.BLOCK * cuda.MAX_BLOCKS + 12_345 if gpu == "real" else 20_000
    random = np.random.default_rng(2)
    lengths, weights = random.integers(0, 9, n, np.uint8), random.random(n, np.float32)
    ids = random.integers(-9, 1000, n // 16)

    def results(device):
        yield gs.DistributedRandomSampler(n, device=device).indices()
        yield gs.DistributedRandomSampler(n, weights=weights, device=device).indices()
        ramp = gs.Linear(5, 100, 40, increment=5)
        metrics = {
            "a": gs.Metric(lengths, ramp, by="percentile"),
            "b": gs.Metric(weights, ramp, by="percentile"),
        }
        curriculum = gs.CurriculumSampler(metrics, batch_size=n // 50, device=device)
        yield torch.cat(list(curriculum.tensors()))
        yield curriculum.pool(20)
        priority = gs.PrioritySampler(weights, batch_size=4096, device=device)
        priority.update(ids, 1e4 * weights[: len(ids)])
        yield priority.sample()
        with pytest.warns(UserWarning, match=f"skipped {(ids < 0).sum()} entries"):
            state = priority.state_dict()
        yield state["weights"]

    for found, expected in zip(results("cuda"), results("cpu"), strict=True):
        assert torch.equal(found.cpu(), expected)


def test_a_curriculum_keeps_4_bytes_a_sample_on_the_gpu():
    n = 100_000
    before = torch.cuda.memory_allocated()
    metric = gs.Metric(np.arange(n), gs.Linear(10, 100, 50, increment=30), by="percentile")
    sampler = gs.CurriculumSampler(metric, batch_size=8, device="cuda")
    assert sampler.backend == "cuda"
    assert torch.cuda.memory_allocated() - before <= 4 * n + 4096
