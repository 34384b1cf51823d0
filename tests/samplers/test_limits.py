"""The limits in docs/api.md: input past one is refused at once, and input near one works."""

import subprocess
import sys

import numpy as np
import pytest

from gpusampler import CurriculumSampler, Discrete, Linear, Metric
from tests.samplers.support import flat, take

CAPPED = """
import resource, signal, numpy as np, psutil, pytest, torch
from gpusampler import *
size = psutil.Process().memory_info().vms + 2**30
resource.setrlimit(resource.RLIMIT_AS, (size, size))
signal.alarm(100)
metric = Metric(np.arange(70_000), Linear(0, 69_999, 10))
fine = Metric(range(70_000), Linear(0, 69_999, 10**6, increment=1))
for message, make in [
    ("n must be", lambda: DistributedRandomSampler(2**60 + 1)),
    ("num_draws must be", lambda: DistributedRandomSampler(2, weights=[1, 1], num_draws=2**62 + 1)),
    ("world_size must be", lambda: DistributedRandomSampler(2**60, rank=0, world_size=2**31)),
    ("batch_size must be", lambda: DistributedRandomSampler(2**60).batched(2**28 + 1)),
    ("batch_size must be", lambda: CurriculumSampler(metric, batch_size=2**28 + 1)),
    ("grad_accum_steps must be", lambda: CurriculumSampler(metric, batch_size=2**28, grad_accum_steps=2**13)),
    ("steps_per_epoch must be", lambda: CurriculumSampler(metric, batch_size=4, steps_per_epoch=2**60)),
    ("at most 2.40 values", lambda: Metric(np.broadcast_to(np.uint8(0), 2**41), Linear(0, 1, 1))),
    ("at most 2.40 values", lambda: PrioritySampler(torch.ones(1).expand(2**41), batch_size=1)),
    ("at most 2.40 values", lambda: PrioritySampler(range(2**41), batch_size=1)),
    ("at most 65,000 times", lambda: CurriculumSampler(fine, batch_size=1)),
    ("at most 1,000,000 changes", lambda: Linear(0, 10**12, 10**12, increment=1)),
    ("steps must be", lambda: Discrete.from_function(abs, 10**12)),
    ("number of sources", lambda: MixtureSampler(np.ones(10**7 + 1, np.uint8), batch_size=1)),
]:
    with pytest.raises(ValueError, match=message):
        make()
with pytest.raises(MemoryError, match=r"this sampler needs about 1.68 GiB on cpu"):
    PrioritySampler(np.ones(200_000_000, np.uint8), batch_size=1, device="cpu")
"""


@pytest.mark.slow
def test_input_past_a_limit_is_refused_under_a_cap_on_memory_and_time():
    pytest.importorskip("psutil")
    done = subprocess.run([sys.executable, "-c", CAPPED], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_last_step_of_the_largest_job(backend):
    options = {"batch_size": 4, "rank": 2**31 - 2, "world_size": 2**31 - 1, "steps_per_epoch": 2**27}
    sampler = CurriculumSampler(Metric(np.arange(1000), Discrete([9, 499], [3])), **options)
    sampler.seek(2**29 - 2)
    ids = flat(sampler)
    assert len(ids) == 8
    assert max(ids) <= 499
    with pytest.raises(ValueError, match="epoch must be from 0 to 3; found 4"):
        list(sampler)


@pytest.mark.huge
def test_more_than_2_to_the_31_samples(tmp_path):
    n = 2**31 + 2**27
    values = np.lib.format.open_memmap(tmp_path / "metric.npy", "w+", np.uint8, (n,))
    values.reshape(-1, 256)[:] = np.arange(256) * 37 % 256
    values[-1000:] = 0
    values.flush()
    sampler = CurriculumSampler(
        Metric(tmp_path / "metric.npy", Linear(0, 255, 255, increment=5)), batch_size=4096
    )
    assert sampler.pool_size(255) == n
    assert sampler.pool(0)[-1001:].tolist() == [n - 1024, *range(n - 1000, n)]
    batches = take(sampler, 300)
    for step, batch in enumerate(batches):
        assert values[batch].max() <= sampler.difficulties(step)["difficulty"]
    ids = np.array(batches)
    assert len(np.unique(ids)) == ids.size
    assert np.mean(ids >= 2**31) == pytest.approx(1 / 17, rel=0.03)
