"""`analyze` beside a bare `DataLoader` pass that calls the same function, on samples of 64 tokens.

`analyze` should take at most 1.25 times as long, and its time and `peak_bytes` should grow in proportion to
the dataset. The dataset is a class of its own, so both sides fetch and collate every sample.
"""

import itertools
import tracemalloc

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from gpusampler.analysis import analyze

BATCH = 1024
STORED = 200_000


class Tokens(Dataset):
    def __init__(self, tokens, samples):
        self.tokens, self.stored, self.samples = tokens, len(tokens), samples

    def __len__(self):
        return self.samples

    def __getitem__(self, i):
        return self.tokens[i % self.stored]


def length(batch):
    return (batch != 0).sum(1)


@pytest.fixture(scope="module")
def tokens(scaled):
    return torch.randint(100, (scaled(STORED), 64), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("way", ["dataloader", "analyze", "analyze_to_folder"])
@pytest.mark.parametrize("times", [1, 10])
def test_analyze(benchmark, tokens, times, way, tmp_path, rounds):
    samples = times * len(tokens)
    dataset, folders = Tokens(tokens, samples), itertools.count()

    def run():
        if way == "dataloader":
            return torch.cat([length(batch) for batch in DataLoader(dataset, BATCH)])
        out = tmp_path / str(next(folders)) if way == "analyze_to_folder" else None
        return analyze(dataset, {"length": length}, out=out, batch_size=BATCH, progress=False)["length"]

    benchmark.group = f"analyze {samples:,} samples"
    result = benchmark.pedantic(run, rounds=rounds(5) if times == 1 else 1)
    assert torch.equal(result, length(tokens).repeat(times))
    if way == "analyze":
        benchmark.extra_info["peak_bytes"] = peak_bytes(tokens[:1].expand(samples, -1))


def peak_bytes(dataset):
    """All that outlives a shard is in NumPy, which tracemalloc sees. A tensor is quick to trace."""
    tracemalloc.start()
    try:
        analyze(dataset, {"length": length}, batch_size=BATCH, progress=False)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
