"""The GPU targets, beside their peers. Without a GPU the same code runs on the CPU, at a small size.

`python -m benchmarks.gpu_report` runs these and judges them. Each side's time includes its construction.
"""

import collections
import gc
import itertools
import time

import pytest
import torch

import gpusampler as gs
from benchmarks.test_rates import next_lap
from gpusampler import backends

FULL_SIZE = backends.cuda_obstacle() is None
BATCH = 1024
ROUNDS = 7 if FULL_SIZE else 2


class DeviceClock:
    """Seconds by CUDA events, once all the work queued on the current stream is done."""

    def start(self, device):
        self._seconds, self._last = 0.0, _event() if device.type == "cuda" else None

    def __call__(self):
        if self._last is None:
            return time.perf_counter()
        now = _event()
        now.synchronize()
        # In short laps, because an elapsed time is only a float32.
        self._seconds, self._last = self._seconds + self._last.elapsed_time(now) / 1000, now
        return self._seconds


def _event():
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


CLOCK = DeviceClock()


@pytest.fixture
def device(benchmark):
    if FULL_SIZE:
        assert backends.default_backend().name == "cuda", backends.cuda_backend()
    chosen = backends.default_backend().device
    benchmark.extra_info["device"] = chosen.type
    CLOCK.start(chosen)
    yield chosen
    if chosen.type == "cuda":
        torch.cuda.empty_cache()


def size(benchmark, full, small=2**18):
    """The CPU's size is large enough to show the memory for a sample. The stand-in for a GPU is slow."""
    small = small if benchmark.extra_info["device"] == "cpu" else min(small, 2**15)
    benchmark.extra_info["n"] = full if FULL_SIZE else small
    return benchmark.extra_info["n"]


def measure(benchmark, work, iterations=1):
    """Time some work, and return the result of one more call."""
    benchmark.pedantic(work, rounds=ROUNDS, iterations=iterations, warmup_rounds=2)
    return work()


def lognormal(n, device):
    return torch.randn(n, device=device).exp_()


def cupy_for(device):
    """CuPy's stream is torch's default one, so the clock sees its work."""
    if device.type != "cuda":
        pytest.skip("CuPy needs a GPU")
    import cupy

    return cupy


def two_metrics(n, device):
    """Return lengths, with many ties, and rarities, with few. Each rises in a hundred stages."""
    lengths = torch.randint(1, 2049, (n,), dtype=torch.int16, device=device)
    return {
        "length": gs.Metric(lengths, gs.Linear(48, 2048, 10_000)),
        "rarity": gs.Metric(lognormal(n, device), gs.Linear(5.0, 100.0, 10_000), by="percentile"),
    }


@pytest.mark.benchmark(group="gpu: shuffle", timer=CLOCK)
@pytest.mark.parametrize("who", ["gpusampler", "torch", "cupy", "cupy_choice"])
def test_shuffle(benchmark, device, who):
    n = size(benchmark, 2**28)
    cupy = cupy_for(device) if who.startswith("cupy") else None
    work = {
        "gpusampler": lambda: gs.DistributedRandomSampler(n, device=device).indices(),
        "torch": lambda: torch.randperm(n, device=device),
        "cupy": lambda: torch.from_dlpack(cupy.random.permutation(n)),
        "cupy_choice": lambda: torch.from_dlpack(cupy.random.choice(n, n, replace=False)),
    }
    assert int(measure(benchmark, work[who]).sum()) == n * (n - 1) // 2


@pytest.mark.benchmark(group="gpu: weighted draws", timer=CLOCK)
@pytest.mark.parametrize("who", ["gpusampler", "torch", "cupy_choice"])
def test_weighted(benchmark, device, who):
    n = size(benchmark, 10**8)
    weights = lognormal(n, device)
    cupy = cupy_for(device) if who == "cupy_choice" else None
    if cupy and int(cupy.__version__.split(".")[0]) < 14:
        pytest.skip("before CuPy 14, choice(p=) builds an n by n array")

    def ours():
        return gs.DistributedRandomSampler(n, weights=weights, device=device).indices()

    def cumsum_and_searchsorted():
        sums = weights.cumsum(0, dtype=torch.float64)  # float32 could not tell 10^8 samples apart
        return torch.searchsorted(sums, torch.rand(n, dtype=torch.float64, device=device).mul_(sums[-1]))

    def choice():
        chances = weights.double()
        return torch.from_dlpack(cupy.random.choice(n, n, p=cupy.from_dlpack(chances.div_(chances.sum()))))

    work = {"gpusampler": ours, "torch": cumsum_and_searchsorted, "cupy_choice": choice}
    drawn = measure(benchmark, work[who])
    # Drawing by weight moves the mean of the weights' logarithm from 0 to 1.
    assert float(weights[drawn].log().mean()) == pytest.approx(1, abs=0.1)


@pytest.mark.benchmark(group="gpu: weighted draws without replacement", timer=CLOCK)
@pytest.mark.parametrize("who", ["gpusampler", "torch"])
def test_without_replacement(benchmark, device, who):
    n = size(benchmark, 10**8)
    weights = lognormal(n, device)

    def ours():
        return gs.DistributedRandomSampler(n, weights=weights, replacement=False, device=device).indices()

    def sort_of_waiting_times():
        """`torch.multinomial` does this, but takes at most 2^24 weights. In float32, most times would tie."""
        return torch.rand(n, dtype=torch.float64, device=device).log_().neg_().div_(weights).argsort()

    drawn = measure(benchmark, ours if who == "gpusampler" else sort_of_waiting_times)
    assert int(drawn.sum()) == n * (n - 1) // 2
    assert float(weights[drawn[: n // 50]].log().mean()) == pytest.approx(1, abs=0.15)


@pytest.mark.benchmark(group="gpu: curriculum build", timer=CLOCK)
def test_curriculum_build(benchmark, device):
    n = size(benchmark, 10**9)
    metrics = two_metrics(n, device)
    sampler = measure(benchmark, lambda: gs.CurriculumSampler(metrics, batch_size=BATCH, device=device))
    assert 0 < sampler.pool_size(0) < sampler.pool_size(10_000) == n


@pytest.mark.benchmark(group="gpu: host time for a batch")
def test_batch_in_a_busy_loop(benchmark, device):
    """Only `next` is timed, by the host's clock. Its mean counts, since a few calls launch for the rest."""
    n, steps, width = size(benchmark, 10**7), *((4096, 8192) if FULL_SIZE else (64, 8))
    sampler = gs.CurriculumSampler(
        two_metrics(n, device), batch_size=BATCH, steps_per_epoch=2 * steps, device=device
    )
    on_gpu, queued, stalls = device.type == "cuda", collections.deque(), []
    layer = torch.ones(width, width, dtype=torch.bfloat16, device=device)
    batches = sampler.tensors()
    batch = next(batches)
    gc.collect()  # a full collection later could outlast the queue, and look like a stall

    def fetch():
        nonlocal batch
        batch = next(batches)

    def train():
        if on_gpu and len(queued) > 32:
            stalls.append(queued[-1].query())  # the stream has run dry, so something waited for it
            queued.popleft().synchronize()  # or the driver's queue would fill, and block any launch
        layer @ layer
        batch.sum()
        if on_gpu:
            queued.append(torch.cuda.current_stream().record_event())

    try:
        if on_gpu:
            torch.cuda.set_sync_debug_mode("error")
        benchmark.pedantic(fetch, setup=train, rounds=steps, warmup_rounds=steps // 4)
    finally:
        if on_gpu:
            torch.cuda.set_sync_debug_mode("default")
    benchmark.extra_info["stalls"] = sum(stalls)
    assert (batch.shape, batch.device) == ((BATCH,), device)


@pytest.mark.benchmark(group="gpu: priority step", timer=CLOCK)
def test_priority_step(benchmark, device):
    n = size(benchmark, 10**8)
    sampler = gs.PrioritySampler(lognormal(n, device), batch_size=BATCH, device=device)
    losses = lognormal(BATCH, device)

    def step():
        sampler.update(sampler.sample(), losses)

    step()
    if device.type == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
    measure(benchmark, graph.replay if device.type == "cuda" else step, iterations=500 if FULL_SIZE else 2)
    assert sampler.state_dict()["drawn"] >= 3 * BATCH


@pytest.mark.benchmark(group="gpu: rate update")
def test_rate_update(benchmark, device):
    """The stream is kept busy, and a stall is an update after which it has run dry."""
    sampler = gs.RateSampler(size(benchmark, 10**8), batch_size=BATCH, device=device)
    batches, rates, on_gpu = sampler.tensors(), lognormal(BATCH, device), device.type == "cuda"

    def steps():
        stalls = 0
        for batch in itertools.islice(batches, 12):
            if on_gpu:
                torch.cuda._sleep(10**8)
                awake = torch.cuda.current_stream().record_event()
            sampler.update(batch, rates)
            stalls += on_gpu and awake.query()
        return stalls

    steps()  # CUDA may wait when it first loads a kernel or allocates
    benchmark.extra_info["stalls"] = benchmark.pedantic(steps, rounds=1)
    assert sampler.state_dict()["pending"]


@pytest.mark.benchmark(group="gpu: lap of rates", timer=CLOCK)
def test_rate_lap(benchmark, device):
    n = size(benchmark, 10**9)

    def build():
        return (gs.RateSampler(n, rates=0.75, batch_size=BATCH, device=device),), {}

    def plan(sampler):
        lap = next_lap(sampler)
        if device.type == "cuda":
            torch.cuda.synchronize()  # The clock does not see the sampler's own stream.
        return lap.size

    assert benchmark.pedantic(plan, setup=build, rounds=ROUNDS) == pytest.approx(0.75 * n, rel=0.02)


def scored(n, device):
    return gs.Source(n, metrics=gs.Metric(lognormal(n, device), gs.Linear(10.0, 100.0, 100), by="percentile"))


@pytest.mark.benchmark(group="gpu: blend", timer=CLOCK)
def test_blend(benchmark, device):
    """One step is one launch. It comes when every lap has about 100 clusters."""
    n = size(benchmark, 2**27)
    batch = gs.Discrete([1, n], [100])
    sampler = gs.DataSampler([scored(n // 8, device) for _ in range(10)], batch_size=batch, device=device)
    assert len(measure(benchmark, lambda: sampler.batch_at(100))) == n


@pytest.mark.benchmark(group="gpu: packed", timer=CLOCK)
def test_packed_first_batch(benchmark, device):
    n = size(benchmark, 10**9)
    lengths = lognormal(n, device).mul_(245).clamp_(8, 4096).to(torch.int16)
    source = gs.Source(n, lengths=lengths)
    batch = measure(benchmark, lambda: next(gs.DataSampler(source, batch_size=gs.Packed(16_384)).tensors()))
    assert 16_000 < int(lengths[batch].sum()) <= 16_384


@pytest.mark.benchmark(group="gpu: new scores", timer=CLOCK)
def test_continue_with_new_scores(benchmark, device):
    n = size(benchmark, 10**9)
    old, new = (gs.DataSampler(scored(n, device), batch_size=BATCH) for _ in range(2))
    old.seek(old.steps_per_epoch // 2)
    assert measure(benchmark, lambda: new.continue_from(old)).state_dict()["marks"] != [""]
