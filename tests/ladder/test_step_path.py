"""Rung 5: once a sampler is set up, a step needs no data from the device and no tensor on the host.

The streams are moved to `device="meta"`, where tensors have no data at all.
"""

import numpy as np
import pytest
import torch
import torch.distributed as dist

import gpusampler as gs
from gpusampler.backends import cuda, signatures
from gpusampler.runtime.snapshot import HostSnapshot
from tests.ladder import samplers
from tests.ladder.standin.tensors import Mode, aten, blocks_the_host, tensors_in

META = torch.device("meta")


class MetaBackend(cuda.CudaBackend):
    def __init__(self):
        super().__init__(torch.device("cuda", 0))
        self.device, self.launched = META, set()

    def launch(self, kernel, count, *, work=None):
        signatures.pack(kernel, META)
        self.launched.add(type(kernel))


class OnlyOnTheDevice(Mode):
    """Allows the host only to fill pinned memory, and to queue copies from there."""

    def __init__(self, machine):
        super().__init__()
        self.machine = machine

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert not blocks_the_host(func, args), f"{func} blocks the host"
        result = func(*args, **(kwargs or {}))
        tensors = tensors_in(args, kwargs, result)
        on_host = [each for each in tensors if each.is_cpu]
        if on_host and len(on_host) < len(tensors):
            upload = func is aten.copy_.default and args[0].is_meta and args[2:] == (True,)
            assert upload, f"{func} mixes the host's tensors with the device's"
            assert self.machine.is_pinned(args[1]), "a copy from ordinary memory blocks the host"
        elif on_host:
            allowed = func.is_view or func.overloadpacket in (aten.empty, aten.set_)
            assert allowed, f"{func} computes on the host"
        return result


@pytest.fixture
def on_meta(stand_in, monkeypatch):
    """Return a function that builds a sampler on meta. The rest of the test is its step path."""
    machine = stand_in()
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
    backend = MetaBackend()
    mode = OnlyOnTheDevice(machine)
    entered = []

    def build(name, **options):
        sampler = samplers.build(name, device="cpu", **options)
        placement = sampler.sampler._placement
        placement._stream = HostSnapshot(placement.stream).restore(backend)
        entered.append(mode.__enter__())
        return sampler, backend

    yield build
    for each in entered:
        each.__exit__(None, None, None)
    assert machine.host_waits == 0


def is_indices(tensor, count):
    return (tensor.device, tensor.dtype, tensor.shape) == (META, torch.int64, (count,))


@pytest.mark.parametrize("largest_sort", [0, cuda.MAX_PIECE])
@pytest.mark.parametrize("name", samplers.NEVER_WAIT)
def test_tensors(on_meta, name, largest_sort):
    sizes = list(map(len, samplers.expected(name)))
    sampler, backend = on_meta(name)
    backend.largest_sort = largest_sort
    for epoch in (0, 1, 0):  # the return to epoch 0 rebuilds pools that a falling schedule has left
        sampler.set_epoch(epoch)
        assert all(is_indices(*each) for each in zip(sampler.tensors(), sizes, strict=True))
    assert backend.launched
    counts = name.startswith(("falling", "weighted_shuffle")) and not largest_sort
    assert (signatures.PlaceIds in backend.launched) == counts


@pytest.mark.parametrize("name", [name for name in samplers.READ_AHEAD if name in samplers.NEVER_WAIT])
def test_seeking_and_resuming(on_meta, name):
    sampler, _ = on_meta(name)
    sampler.seek(10**6 + 5)
    assert is_indices(next(sampler.tensors()), 32)
    sampler.load_state_dict(sampler.state_dict())
    assert is_indices(next(sampler.tensors()), 32)


@pytest.mark.parametrize("name", ["in_order", "shuffle", "weighted"])
def test_indices(on_meta, name):
    sampler, _ = on_meta(name)
    assert is_indices(sampler.sampler.indices(), samplers.N // 2)
    assert is_indices(sampler.sampler.indices(5, 5), 0)


@pytest.mark.parametrize("name", ["rising", "falling", "falling_weighted"])
def test_pools(on_meta, name):
    sampler, _ = on_meta(name)
    assert all(is_indices(sampler.pool(step), sampler.pool_size(step)) for step in (0, 25, 90))


def test_no_sort_or_sum_is_longer_than_torch_can_do_on_a_gpu(stand_in):
    limits, seen = {aten.sort: 2**31 - 1, aten.cumsum_: 2**30}, set()

    class WithinLimits(OnlyOnTheDevice):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if limit := limits.get(func.overloadpacket):
                seen.add(func.overloadpacket)
                assert args[0].numel() <= limit, func
            return super().__torch_dispatch__(func, types, args, kwargs)

    machine, backend, n = stand_in(), MetaBackend(), 2**31 + 5
    with WithinLimits(machine):
        assert is_indices(backend.sorted_ids(backend.empty(n, torch.int32)), n)
        backend.accumulate(backend.empty(n))
    assert seen == set(limits)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32])
def test_sample_update_and_probabilities(on_meta, dtype):
    sampler, backend = on_meta("priority")
    batch = sampler.sample()
    losses = torch.empty(32, 2, dtype=dtype, device=META, requires_grad=dtype.is_floating_point)
    sampler.update(batch, losses[:, :1])
    sampler.update(batch.int(), losses[:, 1])
    chances = sampler.probabilities(batch)
    assert is_indices(batch, 32)
    assert (chances.device, chances.dtype, chances.shape) == (META, torch.float64, (32,))
    assert {signatures.DrawTree, signatures.WriteLeaves, signatures.TreeChances} <= backend.launched


def test_a_lap_of_rates_sends_only_its_counts_to_the_host(on_meta, monkeypatch):
    """Tensors have no data here, so the counts are made up: a size of 100, and no faults."""
    sent = []

    def send_to_host(backend, tensor):
        sent.append(len(tensor))
        return np.array([100, 200] if len(sent) % 2 else [0, 0]).copy

    monkeypatch.setattr(MetaBackend, "send_to_host", send_to_host)
    sampler, backend = on_meta("rates", rank=0, world_size=1)
    for batch in sampler.tensors():
        rates = sampler.rates(batch)
        sampler.update(batch, rates.bfloat16() / 2)
    assert (rates.device, rates.dtype, rates.shape) == (META, torch.float32, (32,))
    assert sent == [2] * (2 * int(sampler.stats()["lap"]) + 1)
    assert {signatures.ApplyUpdate, signatures.CountStripes, signatures.DrawLap} <= backend.launched


def test_an_update_on_several_ranks(on_meta, monkeypatch):
    sampler, backend = on_meta("priority", **samplers.RANK)
    gathered = []
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_backend_config", lambda group: "meta:nccl")
    monkeypatch.setattr(dist, "get_rank", lambda group: 1)
    monkeypatch.setattr(dist, "get_world_size", lambda group: 2)
    monkeypatch.setattr(dist, "all_gather", lambda parts, own, group: gathered.extend([*parts, own]))
    sampler.update(sampler.sample()[:20], torch.empty(20, dtype=torch.float16, device=META))
    assert {tensor.device for tensor in gathered} == {META}
    assert signatures.WriteLeaves in backend.launched


def calls_of(monkeypatch, name):
    """Return a list that gets the first argument of each call of one of the CUDA backend's methods."""
    calls, method = [], getattr(cuda.CudaBackend, name)

    def record(self, first, *rest, **options):
        calls.append(first)
        return method(self, first, *rest, **options)

    monkeypatch.setattr(cuda.CudaBackend, name, record)
    return calls


def test_the_stages_of_a_block_share_an_upload(stand_in, monkeypatch):
    stand_in()
    metric = gs.Metric(torch.arange(5000), gs.Linear(999, 4999, 100, increment=40))
    on_gpu, on_cpu = (gs.CurriculumSampler(metric, batch_size=32, device=each) for each in ("cuda:0", "cpu"))
    uploads, launches = calls_of(monkeypatch, "upload"), calls_of(monkeypatch, "launch")
    assert list(on_gpu) == list(on_cpu)
    assert len(uploads) <= 3 < 100 < len(launches)


def test_the_small_levels_of_a_tree_share_a_launch(stand_in, monkeypatch):
    stand_in()
    sampler = gs.PrioritySampler(torch.ones(2**19 + 1), batch_size=8, device="cuda:0")
    launches = calls_of(monkeypatch, "launch")
    sampler.update([5], [2.0])
    assert [each.level for each in launches if isinstance(each, signatures.SumLevel)] == [1, 2]
    assert sampler.probabilities([5]).item() == pytest.approx(2 / (2**19 + 2), rel=1e-12)
