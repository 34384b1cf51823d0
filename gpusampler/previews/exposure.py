"""How often each sample will be drawn, from the windows' quotas or from the weights.

All members of a cluster have the same chances, so the work is O(clusters) a stage and one pass over the ids,
however long the run is. Partitions draw independently: views add up, and the chances of none multiply.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpusampler.backends.base import Array, raw_array
from gpusampler.classic.curriculum import CurriculumStream
from gpusampler.classic.stages import Stage
from gpusampler.classic.windows import Window

_RARE = 1e-4  # below this chance a draw, exp(-views) is within 2e-5 of the chance of never being drawn


class StageSpan(NamedTuple):
    """A stage, and the positions of the stream that are drawn from it."""

    stage: Stage
    start: int
    stop: int


class Exposure(NamedTuple):
    """Each sample's expected views and its chance of none, and how many samples are in no pool.

    `why_inexact` is why the number never seen is only an expectation, and empty if it is exact.
    """

    views: Array
    never: Array
    left_out: int
    why_inexact: str


def spans_of(stream: CurriculumStream, positions: int) -> list[StageSpan]:
    """Return the stages that the first `positions` of a stream go through."""
    starts = [start for stage in stream.stages if (start := stage.step * stream.layout.step_size) < positions]
    return list(map(StageSpan, stream.stages, starts, [*starts[1:], positions]))


def exposure_of(
    stream: CurriculumStream, spans: Sequence[StageSpan], n: int, seed: int, weights: Array | None
) -> Exposure:
    """Return the exposure of the `n` samples of a stream on the CPU."""
    partitions = [list(group) for _, group in itertools.groupby(spans, lambda span: span.stage.partition)]
    views, never, admitted = np.zeros(n), np.ones(n), np.zeros(n, bool)
    exact = False
    for served in partitions:
        ids, sizes = _samples(stream, served[-1].stage)
        if weights is None:
            own_views, own_never, exact = _by_cluster(stream, served, seed)
            own_views, own_never = np.repeat(own_views, sizes), np.repeat(own_never, sizes)
        else:
            own_views, own_never = _by_weight(served, weights[ids].astype(np.float64, copy=False))
        if served is not partitions[0]:
            own_views += views[ids]
            own_never *= never[ids]
        views[ids], never[ids], admitted[ids] = own_views, own_never, True
    if weights is not None:
        why_inexact = "weighted draws are independent"
    elif len(partitions) > 1:
        why_inexact = "the pool is shuffled afresh when samples leave it"
    else:
        why_inexact = "" if exact else "the run ends part of the way through a shuffle"
    return Exposure(views, never, n - int(np.count_nonzero(admitted)), why_inexact)


def _samples(stream: CurriculumStream, stage: Stage) -> tuple[Array, Array]:
    """Return the ids in a stage's pool, cluster by cluster, and how many each cluster has."""
    order = stream.ids(stage.partition)
    ids = np.arange(stage.size) if order is None else raw_array(order)[: stage.size].astype(np.intp)
    return ids, np.diff(stage.bounds)


def _by_cluster(
    stream: CurriculumStream, served: Sequence[StageSpan], seed: int
) -> tuple[Array, Array, bool]:
    """Return the mean views of each cluster, the share of it never seen, and whether that is exact."""
    last, epoch = served[-1], stream.layout.step_size * stream.layout.steps_per_epoch
    sizes = np.diff(last.stage.bounds)
    passes, drawn = np.zeros(len(sizes)), np.zeros(len(sizes), np.int64)
    # Before the last epoch or stage, the positions that no quota explains were whole passes over the pool.
    piece = max(last.start, (last.stop - 1) // epoch * epoch)
    for stage, start, stop in [*served[:-1], last._replace(stop=piece)]:
        if start < stop:
            before = int(drawn.sum())
            drawn[: stage.clusters] = stream.windows.drawn_before(seed, stop)
            passes[: stage.clusters] += (stop - start - (int(drawn.sum()) - before)) // stage.size
    views = passes + drawn / sizes
    unseen = np.where(passes > 0, 0.0, np.maximum(sizes - drawn, 0))
    exact = True
    for window in stream.windows.cover(seed, piece, last.stop):
        exact = window.stop <= last.stop
        given, unseen = _views_in_window(window, min(window.stop, last.stop) - window.start, sizes, unseen)
        views += given
    return views, unseen / sizes, exact or not unseen.any()


def _views_in_window(window: Window, length: int, sizes: Array, unseen: Array) -> tuple[Array | float, Array]:
    """Return the views that a window's first `length` positions give, and how many members stay unseen."""
    if window.ends is None:
        passes = length / window.stage.size
        return passes, unseen * max(0.0, 1 - passes)
    reached = length / (window.stop - window.start)
    quotas = np.diff(window.ends, prepend=0)
    # A quota finishes the cluster's first lap, and any rest of it begins the next in a new order.
    fresh = np.minimum(quotas, unseen)
    return reached * quotas / sizes, (unseen - reached * fresh) * (1 - reached * (quotas - fresh) / sizes)


def _by_weight(served: Sequence[StageSpan], weights: Array) -> tuple[Array, Array]:
    """Return the views and the chance of none for a partition's weights, given in the order of its ids."""
    if weights.max() > 2.0**960:  # their sum could overflow
        weights = weights * 2.0**-64
    bounds = served[-1].stage.bounds
    totals = np.add.reduceat(weights, bounds[:-1]).cumsum()
    lengths = np.array([span.stop - span.start for span in served], np.float64)
    views, never = np.empty_like(weights), np.empty_like(weights)
    for cluster, (low, high) in enumerate(itertools.pairwise(bounds)):
        # A sample's chance a draw is highest in the stage that admits it, and thins out as others join.
        chance, thinning = weights[low:high] / totals[cluster], totals[cluster] / totals[cluster:]
        views[low:high] = chance * (thinning @ lengths[cluster:])
        never[low:high] = np.exp(-views[low:high])
        common = np.flatnonzero((chance >= _RARE) & (never[low:high] > 0))
        for part in np.array_split(common, 1 + len(common) * len(thinning) // 2**22):
            with np.errstate(divide="ignore"):  # a chance of 1
                never[low + part] = np.exp(np.log1p(-np.outer(chance[part], thinning)) @ lengths[cluster:])
    return views, never
