"""Steps as ways of sampling deal them, and how long their slowest ranks take.

A step is a list of ranks, each a list of batches, each a list of ids.
"""

import heapq
import itertools

import numpy as np

from gpusampler import DataSampler, Source


def text_lengths(n, median, sigma, budget, seed=0):
    return np.random.default_rng(seed).lognormal(np.log(median), sigma, n).clip(1, budget).astype(np.int64)


def steps_of(ranks, accumulation, count=None):
    """Return the steps of one iterable of batches for each rank."""
    steps = zip(*[zip(*[iter(rank)] * accumulation) for rank in ranks])
    return list(itertools.islice(steps, count))


def ours(lengths, rule, ranks, count, *, accumulation=1, balance=None, seed=0):
    source = Source(len(lengths), lengths=lengths)
    options = {"batch_size": rule, "grad_accum_steps": accumulation, "balance": balance, "seed": seed}
    samplers = (
        DataSampler(source, **options, steps_per_epoch=count, rank=rank, world_size=ranks, device="cpu")
        for rank in range(ranks)
    )
    return steps_of(map(list, samplers), accumulation)
