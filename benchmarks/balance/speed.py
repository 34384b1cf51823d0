"""What waiting costs: the CPU time of a transformer's layer on each rank's batches."""

import random
import time

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.balance import waits
from benchmarks.balance.layers import Layer
from gpusampler import Packed

SCALE = 32  # of the lengths, the budget and the cost of a token
BUDGET, RANKS, WIDTH = 32_768 // SCALE, 8, 64


def seconds(layer, lengths):
    """Time the forward and backward pass of a batch, with no padding and an attention for each document."""

    def attend(*qkv):
        documents = zip(*[each.split(lengths, 2) for each in qkv], strict=True)
        return torch.cat([scaled_dot_product_attention(*each, is_causal=True) for each in documents], 2)

    x = torch.randn(1, sum(lengths), WIDTH, requires_grad=True)
    start = time.process_time()
    layer(x, attend).sum().backward()
    return time.process_time() - start


def ways(lengths, rows, seed):
    """Return the steps of each way and accumulation. All deal the samples of the same so many rows a rank.

    Samplers get the lengths at full scale, for which their costs are meant.
    """
    found = {}
    for accumulation, stretches in {1: (10, 20), 4: (1,)}.items():
        run = lengths * SCALE, Packed(BUDGET * SCALE), RANKS, rows // accumulation
        plain = found[accumulation, "Packed"] = waits.ours(*run, accumulation=accumulation, seed=seed)
        for k in stretches:
            found[accumulation, f"balance={k}"] = waits.ours(
                *run, accumulation=accumulation, balance=k, seed=seed
            )
        found[accumulation, "verl's partition"] = waits.verl(plain, lengths, BUDGET, waits.LINEAR // SCALE)
        # These peers count samples, so a last, short step is left out.
        ids = np.concatenate(waits.batches_of(plain))
        size = len(ids) // (rows * RANKS)
        ids = ids[: len(ids) - len(ids) % (size * RANKS * accumulation)]
        counted = ids, lengths * SCALE, size, RANKS, accumulation, seed
        found[accumulation, "group_by_length"] = waits.length_grouped(*counted)
        found[accumulation, "batch_rebalance"] = waits.rebalanced(*counted)
    return found


def figures(rows, rounds, seed):
    """Return each way's figures, and the cost of a token that fits the times, scaled up again.

    The figures are its speed beside plain `Packed`, as timed and in the cost model; its slowest rank over the
    mean; and its largest batch in budgets. Each round goes through all ways' batches in a random order.
    """
    lengths = waits.text_lengths(100_000, 1100 / SCALE, 1.6, BUDGET, seed)
    dealt, layer = ways(lengths, rows, seed), Layer(WIDTH, heads=1)
    times = {tuple(batch): 0.0 for steps in dealt.values() for batch in waits.batches_of(steps)}
    seconds(layer, [BUDGET])  # The first pass is slow.
    for _ in range(rounds):
        for batch in random.sample(list(times), len(times)):
            times[batch] += seconds(layer, lengths[list(batch)].tolist())
    found, costs = {}, waits.cost(lengths, waits.LINEAR // SCALE)
    for way, steps in dealt.items():
        slowest, mean = waits.slowest_and_mean(steps, lambda batch: times[tuple(batch)])
        modelled, _ = waits.slowest_and_mean(steps, lambda batch: costs[batch].sum())
        tokens = [lengths[batch].sum() for batch in waits.batches_of(steps)]
        found[way] = np.array(
            [sum(tokens) / slowest, sum(tokens) / modelled, slowest / mean, max(tokens) / BUDGET]
        )
    terms = [[(lengths[list(batch)] ** power).sum() for power in (1, 2)] for batch in times]
    linear, square = np.linalg.lstsq(terms, list(times.values()), rcond=None)[0]
    relative = {way: each / [*found[way[0], "Packed"][:2], 1, 1] for way, each in found.items()}
    return relative, SCALE * linear / square
