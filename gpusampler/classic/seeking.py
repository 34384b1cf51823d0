"""What the clusters give over many stages, for a seek or a resume that passes them all."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gpusampler.backends.base import Array
from gpusampler.backends.numpy import common
from gpusampler.classic.quotas import quota_ends, window_ends, window_offset
from gpusampler.classic.stages import Stage
from gpusampler.streams.base import Purpose

_FEW_PERIODS = 32  # the closed form for many periods costs about as much as this many windows
_SHARES_AT_ONCE = 1 << 14


def draws_by_quota(
    stages: Sequence[Stage], seed: int, start: int, step_size: int, period: int, per_epoch: int
) -> Array:
    """Return how many draws each cluster gives by quota, from a position to where the last stage begins.

    A piece begins at `start`, which is in the first stage or at its end. No sample may wait as unseen.
    """
    bounds = [stage.step * step_size for stage in stages]
    keys = common.random_bits(seed, Purpose.QUOTA.domain(), np.array(bounds, np.uint64))[0].astype(object)
    # Running sums add up, so they are undone only once. Each window's ends after its stage's last cluster.
    ends, totals = np.zeros((2, stages[-2].clusters + 1), np.int64)
    owners, periods, lengths = [], [], []
    for i, stop in enumerate(bounds[1:]):
        stage = stages[i]
        while start < stop:
            first, within = divmod(start, period)
            if not within and (count := (stop - start) // period) > _FEW_PERIODS:
                short, start = stage.short(period), start + count * period
                own = quota_ends(stage.running_shares, short, keys[i], first, count, per_epoch=per_epoch)
                ends[: stage.clusters] += own
                totals[stage.clusters] += own[-1]
            else:
                length = min(stop - start, period - within)
                owners.append(i)
                periods.append(first)
                lengths.append(stage.short(length))
                start += length

    shares = [stages[i].running_shares for i in owners]
    wholes = np.array([int(each[-1]) for each in shares], object)
    offsets = window_offset(wholes, keys[owners], np.array(periods, np.int64), per_epoch)
    if stages[0].shares is None:
        for row, length, offset in zip(shares, lengths, offsets, strict=True):
            ends[: len(row)] += window_ends(row, length, offset)
            totals[len(row)] += length
    else:  # a mixture, whose stages all have the same clusters, and often few
        columns, rows = np.array([lengths, offsets], object)[..., None], _SHARES_AT_ONCE // len(ends) + 1
        for first in range(0, len(shares), rows):
            some = slice(first, first + rows)
            ends[:-1] += window_ends(np.array(shares[some], object), *columns[:, some]).sum(axis=0)
    drawn: Array = (np.diff(ends, prepend=0) + totals)[:-1]
    return drawn
