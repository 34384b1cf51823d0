"""The curriculum's streams: cluster by cluster without replacement, or by weight with it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from gpusampler.backends import Backend
from gpusampler.backends import signatures as sig
from gpusampler.streams import weighted
from gpusampler.streams.base import MAX_POSITION, Share, id_dtype
from gpusampler.streams.columns import Column, summarize
from gpusampler.streams.criteria import ByValue, check_permutation, places_of
from gpusampler.streams.pools import MAX_LEG, Change, Era, Pools, PrefixPools, Stage, stage_index
from gpusampler.streams.staged import StagedStream
from gpusampler.streams.weighted import WeightTable
from gpusampler.streams.windows import Pace

_MEAN_WEIGHT_BITS = 20  # a pool whose scaled weights average less than this gets a scale of its own


class CurriculumStream(StagedStream):
    def __init__(self, pools: Pools, pace: Pace, changes: Sequence[Change]) -> None:
        super().__init__(pools.backend, pace)
        self._pools = pools
        pools.growing = pace.feedback
        self.follow(changes)
        pools.settle()

    def _clear(self) -> list[Stage]:
        self._pools.clear()
        return self._pools.stages

    def _extend(self, changes: Sequence[Change]) -> None:
        self._pools.extend(changes, limit=None if self.pace.feedback else MAX_LEG)

    def order(self, era: Era) -> Tensor | None:
        return self._pools.order(era)

    def pool(self, step: int) -> Tensor:
        """Return the eligible ids, ascending."""
        stage = self.stage_at(step)
        order = self.order(stage.era)
        if order is not None:
            return self.backend.sorted_ids(order[: stage.size])
        ids = self.backend.empty(stage.size)
        self.backend.launch(sig.Positions(ids, Share(0, 1, 1).for_kernel()), stage.size)
        return ids


def sorted_pools(backend: Backend, n: int, orders: Sequence[Column]) -> Pools:
    """Return the pools of metrics that arrive as lists of all ids, easiest first.

    A difficulty is then how many of them are admitted. With no metrics, all always are.
    """
    if len(orders) > 1:
        return Pools(backend, n, [ByValue(places_of(backend, ids)) for ids in orders])
    if not orders:
        return PrefixPools(backend, n, [], None)
    check_permutation(backend, orders[0])
    ids, dtype = orders[0].values.data, id_dtype(n)
    order = backend.copy(ids).view(dtype) if ids.element_size() == dtype.itemsize else ids.to(dtype)
    # Prefixes need no places, only their range.
    places = Column(orders[0].name, sig.Values.of(order), least=1, most=n, digest=0)
    return PrefixPools(backend, n, [ByValue(places)], order)


class WeightedCurriculumStream(CurriculumStream):
    """Every pool is a prefix of its era's ids, so one table of running sums serves them all.

    A pool whose weights are faint beside the others' would lose its proportions to rounding on their
    scale, so it has a scale and a table of its own.
    """

    def __init__(self, pools: Pools, pace: Pace, changes: Sequence[Change], weights: Column) -> None:
        weighted.require_positive(weights)
        self._weights: Column | None = weights
        self._power, _ = weighted.choose_scale(pools.backend, weights.values, weights.n, weights.most)
        super().__init__(pools, pace, changes)
        if pace.feedback or len({table for table, _ in self._scales}) > 1:
            self._weights = weights.owned(self.backend)
        else:
            self._table(self._scales[0][0])
            self._weights = None

    def _clear(self) -> list[Stage]:
        # For each stage: the stage whose table it uses, and its own total. For each table: its scale.
        self._scales: list[tuple[int, int]] = []
        self._powers: dict[int, int] = {}
        self._built: tuple[int, WeightTable] | None = None
        return super()._clear()

    def _extend(self, changes: Sequence[Change]) -> None:
        super()._extend(changes)
        new = range(len(self._scales), len(self.stages))
        for _, indices in itertools.groupby(new, key=lambda i: self.stages[i].era):
            self._scale_stages(list(indices))

    def _scale_stages(self, indices: list[int]) -> None:
        """Find the totals of new stages of one era. Waits for the device."""
        last = self.stages[indices[-1]]
        self._built = None
        sums = self.backend.empty(last.size)
        weighted.scale_weights(self.backend, self._values(last), last.size, self._power, sums)
        self.backend.accumulate(sums)
        ends = self.backend.upload(np.array([self.stages[i].size - 1 for i in indices], np.int64))
        totals = sums.index_select(0, ends).tolist()
        del sums
        faint = [
            total < self.stages[i].size << _MEAN_WEIGHT_BITS for i, total in zip(indices, totals, strict=True)
        ]
        shared = max((i for i, own in zip(indices, faint, strict=True) if not own), default=-1)
        for i, total, own in zip(indices, totals, faint, strict=True):
            stage, power = self.stages[i], self._power
            if total == 0:
                raise ValueError(f"weights must not all be zero in a pool; they are at step {stage.step}")
            if own:
                values = self._values(stage)
                most = summarize(self.backend, values, stage.size)[1]
                power, total = weighted.choose_scale(self.backend, values, stage.size, most)
            self._powers[i] = power
            self._scales.append((i if own else shared, total))

    def _values(self, stage: Stage) -> sig.Values:
        assert self._weights is not None
        return self._weights.values._replace(ids=sig.Ids.of(self.order(stage.era)))

    def _table(self, index: int) -> WeightTable:
        built = self._built
        if built is None or built[0] != index:
            self._built = built = None
            stage, power, total = self.stages[index], self._powers[index], self._scales[index][1]
            table = WeightTable.build(
                self.backend, self._values(stage), stage.size, power, total, spacing=256
            )
            self._built = built = index, table
        return built[1]

    def fill(self, out: Tensor, seed: int, epoch: int, share: Share) -> None:
        step_size, stages = self.pace.step_size, self.stages
        first, last = (stage_index(stages, share.position(i) // step_size) for i in (0, out.numel() - 1))
        for i in range(first, last + 1):
            stop = stages[i + 1].step * step_size if i < last else 2 * MAX_POSITION
            part, own = share.split(out, stages[i].step * step_size, stop)
            table, total = self._scales[i]
            self._table(table).fill(self.backend, part, seed, 0, own, total, self.order(stages[i].era))
