"""Steps as we and the peers deal them, and how long their slowest ranks take.

A step is a list of ranks, each a list of batches, each a list of ids.
"""

import heapq
import itertools

import numpy as np

from gpusampler import DataSampler, Source

LINEAR = 24_576  # verl's cost of a token in a model 4,096 wide, beside 1 for each token of its document


def text_lengths(n, median, sigma, budget, seed=0):
    return np.random.default_rng(seed).lognormal(np.log(median), sigma, n).clip(1, budget).astype(np.int64)


def cost(lengths, linear=LINEAR):
    return lengths * (linear + lengths)


def batches_of(steps):
    return [batch for step in steps for rank in step for batch in rank]


def slowest_and_mean(steps, time_of):
    """Return the sums, over the steps, of the slowest rank's time and of the mean rank's."""
    times = np.array([[sum(map(time_of, rank)) for rank in step] for step in steps], float)
    return times.max(1).sum(), times.mean(1).sum()


def in_groups(items, size):
    return [items[first : first + size] for first in range(0, len(items), size)]


def steps_of(ranks, accumulation):
    """Return the steps of a list of batches for each rank."""
    return list(itertools.zip_longest(*[in_groups(rank, accumulation) for rank in ranks], fillvalue=[]))


def ours(lengths, rule, ranks, count, *, accumulation=1, balance=None, seed=0):
    source = Source(len(lengths), lengths=lengths)
    options = {"batch_size": rule, "grad_accum_steps": accumulation, "balance": balance, "seed": seed}
    samplers = (
        DataSampler(source, **options, steps_per_epoch=count, rank=rank, world_size=ranks, device="cpu")
        for rank in range(ranks)
    )
    return steps_of(map(list, samplers), accumulation)


def karmarkar_karp(ids, costs, count):
    """Split ids into parts of about equal cost, by the largest differencing method.

    Each id begins as a partition of its own. The two most uneven are joined, heaviest part to lightest.
    """
    heap = [(-int(costs[i]), [(0, [])] * (count - 1) + [(int(costs[i]), [i])]) for i in ids]
    heapq.heapify(heap)
    while len(heap) > 1:
        (_, one), (_, other) = heapq.heappop(heap), heapq.heappop(heap)
        parts = sorted((a + b, left + right) for (a, left), (b, right) in zip(one, other[::-1], strict=True))
        heapq.heappush(heap, (parts[0][0] - parts[-1][0], parts))
    return [part for _, part in heap[0][1]]


def verl(steps, lengths, budget, linear=LINEAR):
    """Part each step's samples among the ranks, and a rank's into as many batches as its tokens need."""
    costs = cost(lengths, linear)
    return [
        [
            karmarkar_karp(own, costs, -(-lengths[own].sum() // budget))
            for own in karmarkar_karp(itertools.chain(*batches_of([step])), costs, len(step))
        ]
        for step in steps
    ]


def length_grouped(ids, lengths, size, ranks, accumulation, seed):
    """As the `Trainer` with "group_by_length", whose batches go to the ranks in turn."""
    import torch
    from transformers.trainer_pt_utils import LengthGroupedSampler

    generator = torch.Generator().manual_seed(seed)
    order = LengthGroupedSampler(size * accumulation, lengths=lengths[ids].tolist(), generator=generator)
    batches = in_groups(ids[list(order)].tolist(), size)
    return steps_of([batches[rank::ranks] for rank in range(ranks)], accumulation)


def rebalanced(ids, lengths, size, ranks, accumulation, seed):
    """As the `Trainer` with "batch_rebalance"."""
    from transformers.trainer_pt_utils import BatchRebalanceSampler

    arguments = lengths[ids].tolist(), size * ranks * accumulation, ranks, accumulation
    samplers = (BatchRebalanceSampler(*arguments, seed=seed, rank=rank) for rank in range(ranks))
    return steps_of([[ids[batch].tolist() for batch in sampler] for sampler in samplers], accumulation)
