"""Weighted draws without replacement, by sorting.

Give each sample a random waiting time, exponential at the rate of its weight. The order in which the times
run out is that of drawing by weight and leaving out what has been drawn (Efraimidis and Spirakis, 2006).
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from gpusampler.backends import Backend
from gpusampler.backends import signatures as sig
from gpusampler.streams.base import Purpose, RankSlice
from gpusampler.streams.columns import Column, Loading, UserArray
from gpusampler.streams.order import IndexStream, Order
from gpusampler.streams.sorting import sort_ids


@dataclass(frozen=True)
class WeightedShuffleOrder(Order[IndexStream]):
    """Each epoch lists all samples once, heavier ones tending to come first and weightless ones last."""

    weights: UserArray
    bytes_a_sample = 19
    keeps_arrays = True

    @property
    def arrays(self) -> Sequence[UserArray]:
        return [self.weights]

    def bind(self, loading: Loading) -> IndexStream:
        return _WeightedShuffleStream(loading.backend, loading.column(self.weights).owned(loading.backend))


@dataclass
class _WeightedShuffleStream:
    backend: Backend
    weights: Column
    _sorted: tuple[int, int, Tensor] | None = None  # the latest seed and epoch, and their ids

    def fill(self, out: Tensor, seed: int, epoch: int, rank_slice: RankSlice) -> None:
        if self._sorted is None or self._sorted[:2] != (seed, epoch):
            self._sorted = None
            self._sorted = seed, epoch, self._sort(seed, epoch)
        self.backend.launch(
            sig.Positions(out, rank_slice.for_kernel(), sig.Ids.of(self._sorted[2])), out.numel()
        )

    def _sort(self, seed: int, epoch: int) -> Tensor:
        times = self.backend.empty(self.weights.n)
        kernel = sig.WaitingTimes(times, self.weights.values, seed, Purpose.WAIT.domain(epoch))
        self.backend.launch(kernel, len(times), work=8 * len(times))
        return sort_ids(self.backend, sig.Values.of(times), 0, 2**63 - 1)
