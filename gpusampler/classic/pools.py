"""Pools as prefixes of one array of ids, which is sorted by the stage that admits each sample.

A *stage* begins at each change of pool, and the samples that it adds are a *cluster*. While no sample
leaves, the pools are *nested*, and one array serves them all. A *rise* is a run of levels in which none
falls, so that one pass over the values finds every sample's stage. A rising schedule is one of each.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from gpusampler.backends import Backend
from gpusampler.checks import Number
from gpusampler.classic.stages import Partition, Stage
from gpusampler.schedules import Change
from gpusampler.streams.base import id_dtype
from gpusampler.streams.criteria import MAX_STAGES, Criterion, Levels, stages_of
from gpusampler.streams.sorting import Counted, count_keys, place_sorted


class EmptyPool(ValueError):
    """After `change`, the metrics have no sample in common."""

    change: Change


def starts_and_falls(changes: Sequence[Change]) -> list[Change]:
    """Return the changes whose pools can be empty: the first, and those at which a difficulty falls."""
    falls = [b for a, b in itertools.pairwise(changes) if any(map(operator.lt, b[1], a[1]))]
    return [*changes[:1], *falls]


@dataclass(eq=False)
class NestedPools(Partition):
    """Pools of which each holds the one before. At levels[i], the pool is the first ends[i] slots."""

    levels: list[Levels] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)


class Pools:
    """The stages of some metrics, as numbers on the host, and one partition's ids on the device."""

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
        self._nested: NestedPools | None = None
        self._surveyed: tuple[list[Levels], Counted] | None = None
        self._placed: tuple[NestedPools, int, Tensor] | None = None

    def extend(self, changes: Sequence[Change], *, limit: int | None = None) -> None:
        """Add stages for later changes of difficulty, at most `limit`. Waits for the device."""
        kept, levels = self.new_levels(changes, limit=limit)
        rises = list(_rises(levels))
        if len(rises) > 1:
            self._prepare(levels)
        for rise in rises:
            self._add_rise(kept[rise], levels[rise])

    def _prepare(self, levels: list[Levels]) -> None:
        """Do for many rises at once what each would do alone: find cutoffs, and one metric's pool sizes."""
        for criterion, own in zip(self.criteria, zip(*levels, strict=True), strict=True):
            criterion.cutoffs(self.backend, sorted(set(own)))
        if len(self.criteria) == 1:
            rising = sorted(set(levels))
            for rise in _rises(rising):
                self._known_sizes.update(zip(rising[rise], self._sizes(rising[rise]), strict=True))

    def new_levels(
        self, changes: Sequence[Change], *, limit: int | None
    ) -> tuple[list[Change], list[Levels]]:
        """Return those changes that move a level, and their levels. Each metric must admit a sample."""
        levels = (
            (change, tuple(c.level(d, change[0]) for c, d in self._paired(change[1]))) for change in changes
        )
        return stages_of(levels, limit, self._latest)

    def _paired(self, row: tuple[Number, ...]) -> Iterator[tuple[Criterion, Number]]:
        """Pair each criterion with its difficulty. These stand last in a row, which may begin with more."""
        return zip(self.criteria, row[len(row) - len(self.criteria) :], strict=True)

    def _add_rise(self, changes: list[Change], levels: list[Levels]) -> None:
        nested = self._nested
        if nested is None:
            sizes = self._sizes(levels)
        else:
            # What the old and new pools share tells whether a sample left.
            shared, *sizes = self._sizes(_after(nested.levels[-1], levels))
            if shared < nested.ends[-1]:
                nested = None
        if sizes[0] == 0:
            step, difficulties = changes[0]
            each = "; ".join(c.describe(d) for c, d in self._paired(difficulties))
            error = EmptyPool(f"the pool is empty at step {step}, as no sample passes all metrics: {each}")
            error.change = changes[0]
            raise error
        self._latest = levels[-1]
        if nested is None:
            nested = self._nested = NestedPools(len(self.stages), np.zeros(1, np.int64))
        elif sizes[-1] == nested.ends[-1]:
            return
        bounds = [int(nested.bounds[-1])]
        stages = []
        for (step, _), size in zip(changes, sizes, strict=True):
            if size > bounds[-1]:
                stages.append(Stage(step, nested, len(nested.bounds) + len(bounds) - 1))
                bounds.append(size)
        nested.bounds = np.append(nested.bounds, bounds[1:])
        nested.levels += levels
        nested.ends += sizes
        self.stages += stages

    def _sizes(self, levels: list[Levels]) -> list[int]:
        """Return the size of the pool at each level of a rise."""
        if all(each in self._known_sizes for each in levels):
            return [self._known_sizes[each] for each in levels]
        return self._survey(levels).sizes[:-1].cumsum(0).tolist()

    def _survey(self, levels: list[Levels]) -> Counted:
        """Find each sample's stage in a rise, and count them."""
        if self._surveyed and self._surveyed[0] == levels:
            return self._surveyed[1]
        self._surveyed = None
        backend, n, columns = self.backend, self.n, len(levels) + 1
        stage = backend.zeros(n, torch.int16)
        for criterion, own in zip(self.criteria, zip(*levels, strict=True), strict=True):
            criterion.unlock(backend, stage, own)
        self._surveyed = levels, count_keys(backend, stage, columns)
        return self._surveyed[1]

    def ids(self, nested: Partition) -> Tensor | None:
        """Return a partition's ids, cluster by cluster; None stands for 0 .. n - 1. Never waits."""
        assert isinstance(nested, NestedPools)
        placed = self._placed
        if placed and placed[0] is nested:
            _, done, order = placed
        else:
            self._placed = placed = None
            done, order = 0, self.backend.empty(self.n if self.growing else nested.ends[-1], id_dtype(self.n))
        if done == len(nested.levels):
            return order
        for rise in _rises(nested.levels, done):
            levels, start = nested.levels[rise], 0
            if rise.start:
                levels, start = _after(nested.levels[rise.start - 1], levels), nested.ends[rise.start - 1]
            counted = self._survey(levels)
            self._surveyed = None  # placing uses up the counts
            place_sorted(self.backend, counted, order[: nested.ends[rise.stop - 1]], start=start)
        self._placed = nested, len(nested.levels), order
        return order

    def settle(self) -> None:
        """Place the first ids. Then free the metric values, or copy them if they will be needed again."""
        if self.stages:
            self.ids(self.stages[0].partition)
        self._surveyed = None
        if self.growing or self.stages[-1].partition is not self.stages[0].partition:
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

    def ids(self, nested: Partition) -> Tensor | None:
        return self._order

    def settle(self) -> None:
        for criterion in self.criteria:
            del criterion.column


def _after(previous: Levels, levels: list[Levels]) -> list[Levels]:
    """Put before a rise the levels of what its first pool shares with the one before."""
    return [tuple(map(min, previous, levels[0])), *levels]


def _rises(levels: list[Levels], start: int = 0) -> Iterator[slice]:
    for i in range(start + 1, len(levels) + 1):
        if i == len(levels) or i - start == MAX_STAGES or any(map(operator.lt, levels[i], levels[i - 1])):
            yield slice(start, i)
            start = i
