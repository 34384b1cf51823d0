"""How a curriculum's cost grows with samples, ranks and stages, on the native backend."""

import collections
import itertools

import pytest

from benchmarks.conftest import memory_of, two_metrics
from gpusampler import CurriculumSampler, Linear, Metric

STEPS = 20_000
CASES = [(10**6, 1, 100), (10**7, 1, 100), (10**8, 1, 100)]
CASES += [(10**7, 32, 100), (10**7, 1024, 100), (10**7, 1, 10), (10**7, 1, 1000), (10**7, 1, 10_000)]


@pytest.mark.parametrize("phase", ["build", "draw", "seek"])
@pytest.mark.parametrize(("samples", "ranks", "stages"), CASES)
def test_scale(benchmark, measure, scaled, samples, ranks, stages, phase):
    """Every case has 20,000 steps of 1,024 samples over all ranks, and its stages spread over them."""
    n, steps = scaled(samples), scaled(STEPS)
    metric = Metric(
        two_metrics(n)[1], Linear(100 / stages, 100, steps, increment=100 / stages), by="percentile"
    )

    def build():
        return CurriculumSampler(metric, batch_size=1024 // ranks, rank=0, world_size=ranks, device="cpu")

    def draw(first, count):
        sampler.seek(first)
        batches = itertools.chain.from_iterable(itertools.repeat(sampler))
        return collections.deque(itertools.islice(batches, count), 1)[0]

    sampler = None if phase == "build" else build()
    rounds = 1 if phase == "draw" or (phase == "build" and samples > 10**7) else 3
    work = {"build": build, "draw": lambda: draw(0, steps), "seek": lambda: draw(0, 1) + draw(steps - 1, 1)}[
        phase
    ]
    assert len(measure(f"{samples:,} | {ranks:,} | {stages:,}", "native", work, rounds=rounds, phase=phase))
    if phase == "build":
        resident, peak = memory_of(build)
        benchmark.extra_info.update(resident_a_sample=resident / n, peak_a_sample=peak / n)
