"""Pools as prefixes of one array of ids, which is sorted by the stage that admits each sample.

A *stage* begins at each change of pool, and the samples that it adds are a *cluster*. An *era* is a
run of stages in which no sample leaves. A *leg* is a run of levels in which none falls, so that one
pass over the values finds every sample's stage. A rising schedule is one era and one leg.
"""

from __future__ import annotations

import bisect
import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpusampler.backends import Backend
from gpusampler.backends import signatures as sig
from gpusampler.backends.base import Array
from gpusampler.checks import Number
from gpusampler.streams.base import id_dtype
from gpusampler.streams.criteria import Criterion

MAX_LEG = 65_000  # stages are stored in 16 bits

Change = tuple[int, tuple[Number, ...]]
"""A step, and the difficulties that hold from it on."""
Levels = tuple[int, ...]


class EmptyPool(ValueError):
    """At `step`, the metrics have no sample in common."""

    step: int


def starts_and_falls(changes: Sequence[Change]) -> list[Change]:
    """Return the changes whose pools can be empty: the first, and those at which a difficulty falls."""
    falls = [b for a, b in itertools.pairwise(changes) if any(map(operator.lt, b[1], a[1]))]
    return [*changes[:1], *falls]


@dataclass(eq=False)
class Era:
    """Cluster c has slots bounds[c] to bounds[c + 1]. At levels[i], the pool is the first ends[i]."""

    first_stage: int
    bounds: Array
    levels: list[Levels] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)


class Stage(NamedTuple):
    """From `step` on, the pool is an era's first `clusters` clusters.

    They contribute by their sizes or, if given, by `shares`, which are running sums.
    """

    step: int
    era: Era
    clusters: int
    shares: Array | None = None

    @property
    def bounds(self) -> Array:
        return self.era.bounds[: self.clusters + 1]

    @property
    def size(self) -> int:
        return int(self.era.bounds[self.clusters])


def stage_index(stages: Sequence[Stage], step: int) -> int:
    return bisect.bisect_right(stages, step, key=operator.itemgetter(0)) - 1


class Pools:
    """The stages of some metrics, as numbers on the host, and one era's ids on the device."""

    def __init__(self, backend: Backend, n: int, criteria: Sequence[Criterion]) -> None:
        self.backend = backend
        self.n = n
        self.criteria = criteria
        self.growing = False
        """Whether stages may still be added once ids are placed, which then get room for all samples."""
        self._known_sizes: dict[Levels, int] = {}
        self.clear()

    def clear(self) -> None:
        self.stages: list[Stage] = []
        self._latest: Levels | None = None
        self._surveyed: tuple[list[Levels], sig.Chunks] | None = None
        self._placed: tuple[Era, int, Tensor] | None = None

    def extend(self, changes: Sequence[Change], *, limit: int | None = None) -> None:
        """Add stages for later changes of difficulty, at most `limit`. Waits for the device."""
        kept, levels = self.new_levels(changes, limit=limit)
        legs = list(_legs(levels))
        if len(legs) > 1:
            self._prepare(levels)
        for leg in legs:
            self._add_leg(kept[leg], levels[leg])

    def _prepare(self, levels: list[Levels]) -> None:
        """Do for many legs at once what each would do alone: find cutoffs, and one metric's pool sizes."""
        for criterion, own in zip(self.criteria, zip(*levels, strict=True), strict=True):
            criterion.cutoffs(self.backend, sorted(set(own)))
        if len(self.criteria) == 1:
            rising = sorted(set(levels))
            for leg in _legs(rising):
                self._known_sizes.update(zip(rising[leg], self._sizes(rising[leg]), strict=True))

    def new_levels(
        self, changes: Sequence[Change], *, limit: int | None
    ) -> tuple[list[Change], list[Levels]]:
        """Return those changes that move a level, and their levels. Each metric must admit a sample."""
        kept: list[Change] = []
        levels: list[Levels] = []
        for step, difficulties in changes:
            these = tuple(c.level(d, step) for c, d in zip(self.criteria, difficulties, strict=True))
            if these != (levels[-1] if levels else self._latest):
                kept.append((step, difficulties))
                levels.append(these)
        if limit is not None and len(levels) > limit:
            raise ValueError(
                f"the schedules must change the pool at most {limit:,} times; found {len(levels):,} "
                "changes, so use a larger increment or round the difficulties"
            )
        return kept, levels

    def _add_leg(self, changes: list[Change], levels: list[Levels]) -> None:
        era = self.stages[-1].era if self.stages else None
        if era is None:
            sizes = self._sizes(levels)
        else:
            # What the old and new pools share tells whether a sample left.
            shared, *sizes = self._sizes(_after(era.levels[-1], levels))
            if shared < era.ends[-1]:
                era = None
        if sizes[0] == 0:
            step, difficulties = changes[0]
            each = "; ".join(c.describe(d) for c, d in zip(self.criteria, difficulties, strict=True))
            error = EmptyPool(f"the pool is empty at step {step}, as no sample passes all metrics: {each}")
            error.step = step
            raise error
        self._latest = levels[-1]
        if era is None:
            era = Era(len(self.stages), np.zeros(1, np.int64))
        elif sizes[-1] == era.ends[-1]:
            return
        bounds = [int(era.bounds[-1])]
        stages = []
        for (step, _), size in zip(changes, sizes, strict=True):
            if size > bounds[-1]:
                stages.append(Stage(step, era, len(era.bounds) + len(bounds) - 1))
                bounds.append(size)
        era.bounds = np.append(era.bounds, bounds[1:])
        era.levels += levels
        era.ends += sizes
        self.stages += stages

    def _sizes(self, levels: list[Levels]) -> list[int]:
        """Return the size of the pool at each level of a leg."""
        if all(each in self._known_sizes for each in levels):
            return [self._known_sizes[each] for each in levels]
        return self._survey(levels).counters[-1, :-1].cumsum(0).tolist()

    def _survey(self, levels: list[Levels]) -> sig.Chunks:
        """Find each sample's stage in a leg, and count them in each worker's chunk and those before."""
        if self._surveyed and self._surveyed[0] == levels:
            return self._surveyed[1]
        self._surveyed = None
        backend, n, columns = self.backend, self.n, len(levels) + 1
        stage = backend.zeros(n, torch.int16)
        for criterion, own in zip(self.criteria, zip(*levels, strict=True), strict=True):
            criterion.unlock(backend, stage, own)
        workers = max(1, min(backend.workers(n), n // (8 * columns)))  # so counters take 1 byte a sample
        counters = backend.zeros((workers + 1) * columns).view(workers + 1, columns)
        chunks = sig.Chunks(stage, n, -(-n // workers), counters, columns)
        backend.launch(sig.CountStages(chunks), workers, work=n)
        backend.accumulate(counters)
        self._surveyed = levels, chunks
        return chunks

    def order(self, era: Era) -> Tensor | None:
        """Return an era's ids, cluster by cluster; None stands for 0 .. n - 1. Never waits."""
        placed = self._placed
        if placed and placed[0] is era:
            _, done, order = placed
        else:
            self._placed = placed = None
            done, order = 0, self.backend.empty(self.n if self.growing else era.ends[-1], id_dtype(self.n))
        if done == len(era.levels):
            return order
        for leg in _legs(era.levels, done):
            levels, starts = era.levels[leg], [0, *era.ends][leg]
            if leg.start:
                levels, starts = _after(era.levels[leg.start - 1], levels), [-1, *starts]
            chunks = self._survey(levels)
            self._surveyed = None  # placing uses up the counters
            table = self.backend.upload(np.array([*starts, -1], np.int64))
            kernel = sig.PlaceIds(chunks, table, sig.Ids.of(order), order.numel())
            self.backend.launch(kernel, len(chunks.counters) - 1, work=self.n)
        self._placed = era, len(era.levels), order
        return order

    def settle(self) -> None:
        """Place the first era. Then free the metric values, or copy them if they will be needed again."""
        if self.stages:
            self.order(self.stages[0].era)
        self._surveyed = None
        if self.growing or self.stages[-1].era is not self.stages[0].era:
            for criterion in self.criteria:
                criterion.column = criterion.column.owned(self.backend)
        else:
            self.criteria = []


class PrefixPools(Pools):
    """Pools that are prefixes of a given order, so nothing is sorted. Its one level is the pool's size.

    With no criteria and no order, the pool is always everything.
    """

    def __init__(self, backend: Backend, n: int, criteria: Sequence[Criterion], order: Tensor | None) -> None:
        super().__init__(backend, n, criteria)
        self._order = order

    def _prepare(self, levels: list[Levels]) -> None:
        """There is nothing to find."""

    def _sizes(self, levels: list[Levels]) -> list[int]:
        return [each[0] if each else self.n for each in levels]

    def order(self, era: Era) -> Tensor | None:
        return self._order

    def settle(self) -> None:
        for criterion in self.criteria:
            del criterion.column


def _after(previous: Levels, levels: list[Levels]) -> list[Levels]:
    """Put before a leg the levels of what its first pool shares with the one before."""
    return [tuple(map(min, previous, levels[0])), *levels]


def _legs(levels: list[Levels], start: int = 0) -> Iterator[slice]:
    for i in range(start + 1, len(levels) + 1):
        if i == len(levels) or i - start == MAX_LEG or any(map(operator.lt, levels[i], levels[i - 1])):
            yield slice(start, i)
            start = i
