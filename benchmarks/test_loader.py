"""What `Loader` adds to a pass of a plain `DataLoader` over the same sampler."""

import collections
import statistics
import time

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from gpusampler import DistributedRandomSampler, Loader

ROUNDS, BUDGET = 101, 0.05
DATASETS = {"ints": range, "rows of a tensor": lambda n: TensorDataset(torch.zeros(n, 16))}


def cpu_seconds(loader):
    start = time.process_time()
    collections.deque(loader, maxlen=0)
    return time.process_time() - start


@pytest.mark.parametrize("samples", DATASETS)
def test_loader_overhead(benchmark, measure, scaled, samples):
    dataset = DATASETS[samples](32 * scaled(500))
    ours = Loader(dataset, DistributedRandomSampler(dataset, device="cpu"), batch_size=32)
    plain = DataLoader(dataset, batch_sampler=DistributedRandomSampler(dataset, device="cpu").batched(32))
    row = f"A batch of 32 {samples} from a `Loader`"
    measure(row, "native", lambda: cpu_seconds(ours), per=len(ours))
    # Neighbouring passes, in either order, meet the same load on the machine.
    ratios = []
    for turn in range(scaled(ROUNDS)):
        seconds = {loader: cpu_seconds(loader) for loader in ((ours, plain), (plain, ours))[turn % 2]}
        ratios.append(seconds[ours] / seconds[plain])
    benchmark.extra_info.update(overhead=statistics.median(ratios) - 1, overhead_budget=BUDGET)
