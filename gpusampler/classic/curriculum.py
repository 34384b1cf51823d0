"""The curriculum's order: cluster by cluster without replacement, or by weight with it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from gpusampler.backends import signatures as sig
from gpusampler.checks import Number
from gpusampler.classic.pools import Pools, starts_and_falls
from gpusampler.classic.stages import Partition, Stage, stage_index
from gpusampler.classic.stream import StagedStream
from gpusampler.classic.windows import StepLayout
from gpusampler.schedules import Change
from gpusampler.streams import weighted
from gpusampler.streams.base import MAX_POSITION, RankSlice
from gpusampler.streams.columns import Column, Loading, UserArray, summarize
from gpusampler.streams.criteria import CRITERIA, MAX_STAGES
from gpusampler.streams.order import Order
from gpusampler.streams.weighted import WeightTable

_MEAN_WEIGHT_BITS = 20  # a pool whose scaled weights average less than this gets a scale of its own


class CurriculumStream(StagedStream):
    def __init__(self, pools: Pools, layout: StepLayout, changes: Sequence[Change]) -> None:
        super().__init__(pools.backend, layout)
        self._pools = pools
        pools.growing = layout.feedback
        self.follow(changes)
        pools.settle()

    def _clear(self) -> list[Stage]:
        self._pools.clear()
        return self._pools.stages

    def _add_stages(self, changes: Sequence[Change]) -> None:
        self._pools.extend(changes, limit=None if self.layout.feedback else MAX_STAGES)

    def ids(self, partition: Partition) -> Tensor | None:
        return self._pools.ids(partition)

    def pool(self, step: int) -> Tensor:
        """Return the eligible ids, ascending."""
        stage = self.stage_at(step)
        order = self.ids(stage.partition)
        if order is not None:
            return self.backend.sorted_ids(order[: stage.size])
        ids = self.backend.empty(stage.size)
        self.backend.launch(sig.Positions(ids, RankSlice(0, 1, 1).for_kernel()), stage.size)
        return ids


class WeightedCurriculumStream(CurriculumStream):
    """Every pool is a prefix of its partition's ids, so one table of running sums serves them all.

    A pool whose weights are faint beside the others' would lose its proportions to rounding on their
    scale, so it has a scale and a table of its own.
    """

    def __init__(self, pools: Pools, layout: StepLayout, changes: Sequence[Change], weights: Column) -> None:
        self._weights: Column | None = weights
        self._power, _ = weighted.choose_scale(pools.backend, weights.values, weights.n, weights.most)
        super().__init__(pools, layout, changes)
        if layout.feedback or len({table for table, _ in self._scales}) > 1:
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

    def _add_stages(self, changes: Sequence[Change]) -> None:
        super()._add_stages(changes)
        new = range(len(self._scales), len(self.stages))
        for _, indices in itertools.groupby(new, key=lambda i: self.stages[i].partition):
            self._scale_stages(list(indices))

    def _scale_stages(self, indices: list[int]) -> None:
        """Find the totals of new stages of one partition. Waits for the device."""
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
        return self._weights.values.of_ids(self.ids(stage.partition))

    def _table(self, index: int) -> WeightTable:
        built = self._built
        if built is None or built[0] != index:
            self._built = built = None
            stage, power, total = self.stages[index], self._powers[index], self._scales[index][1]
            scaled = self.backend.empty(stage.size)
            weighted.scale_weights(self.backend, self._values(stage), stage.size, power, scaled)
            table = WeightTable.guided(self.backend, scaled, total)
            self._built = built = index, table
        return built[1]

    def fill(self, out: Tensor, seed: int, epoch: int, rank_slice: RankSlice) -> None:
        step_size, stages = self.layout.step_size, self.stages
        first, last = (stage_index(stages, rank_slice.position(i) // step_size) for i in (0, out.numel() - 1))
        for i in range(first, last + 1):
            stop = stages[i + 1].step * step_size if i < last else 2 * MAX_POSITION
            part, own = rank_slice.split(out, stages[i].step * step_size, stop)
            table, total = self._scales[i]
            self._table(table).fill(self.backend, part, seed, 0, own, total, self.ids(stages[i].partition))


@dataclass(frozen=True)
class CurriculumOrder(Order[CurriculumStream]):
    """Draws from the samples that all metrics admit. `by` names the criterion of each metric.

    With feedback there are no `changes` yet, but `ahead` has those of each metric that is fixed.
    """

    metrics: Sequence[UserArray]
    layout: StepLayout
    changes: Sequence[Change]
    by: Sequence[str] = ()
    ahead: Sequence[Sequence[tuple[int, Number]]] = ()
    weights: UserArray | None = None

    @property
    def arrays(self) -> Sequence[UserArray]:
        return [*self.metrics, self.weights] if self.weights else self.metrics

    @property
    def bytes_a_sample(self) -> int:
        return 15 if self.weights else 7

    @property
    def keeps_arrays(self) -> bool:
        return self.layout.feedback or len(starts_and_falls(self.changes)) > 1

    def pools(self, loading: Loading) -> Pools:
        """Return the metrics' pools, with no stage yet."""
        criteria = [
            CRITERIA[by](loading.column(each)) for by, each in zip(self.by, self.metrics, strict=True)
        ]
        for criterion, changes in zip(criteria, self.ahead, strict=False):
            for step, difficulty in changes:
                criterion.level(difficulty, step)
        return Pools(loading.backend, len(self.metrics[0].data), criteria)

    def bind(self, loading: Loading) -> CurriculumStream:
        pools = self.pools(loading)
        if self.weights:
            return WeightedCurriculumStream(pools, self.layout, self.changes, loading.column(self.weights))
        return CurriculumStream(pools, self.layout, self.changes)

    def check(self, loading: Loading) -> None:
        """Only the first pool, or one after a fall, can be empty or weigh nothing."""
        pools, doubtful = self.pools(loading), starts_and_falls(self.changes)
        pools.new_levels(self.changes, limit=MAX_STAGES)
        if self.weights and (weights := loading.column(self.weights)).least == 0:
            WeightedCurriculumStream(pools, self.layout, doubtful, weights)
        elif len(self.metrics) > 1:
            pools.extend(doubtful)
