"""Draws with replacement, in proportion to weights that are scaled to integers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from gpusampler.backends import Backend
from gpusampler.backends import signatures as sig
from gpusampler.streams.base import Purpose, RankSlice
from gpusampler.streams.columns import Column, Loading, UserArray
from gpusampler.streams.order import IndexStream, Order

_SUM_BITS = 62


def scale_weights(backend: Backend, weights: sig.Values, n: int, power: int, out: Tensor | None) -> Tensor:
    """Write ceil(weight * 2^power) to `out`, if given. Return partial sums of them, on the device."""
    workers = backend.workers(n)
    totals = backend.empty(workers)
    backend.launch(sig.ScaleWeights(out, totals, weights, n, workers, power), workers, work=n)
    return totals


def choose_scale(backend: Backend, weights: sig.Values, n: int, most: int) -> tuple[int, int]:
    """Return a power at which the scaled weights add up to 62 bits, and that sum. Waits for the device.

    `most` is the key of the largest weight, which must be positive.
    """
    bits_of_most = (most >> 52) - 1022 if most >> 52 else most.bit_length() - 1074
    power = _SUM_BITS - n.bit_length() - bits_of_most
    while True:
        total = int(scale_weights(backend, weights, n, power, None).sum())
        if total.bit_length() == _SUM_BITS:
            return power, total
        power += _SUM_BITS - total.bit_length()


class WeightTable(NamedTuple):
    """Running sums of scaled weights, and a guide into them. It serves any prefix of them too."""

    sums: sig.Guide

    @classmethod
    def build(
        cls, backend: Backend, weights: sig.Values, n: int, power: int, total: int, *, spacing: int
    ) -> WeightTable:
        """`total` is the sum at this power, and `spacing` the fewest weights for each guide entry."""
        sums = backend.empty(n)
        scale_weights(backend, weights, n, power, sums)
        backend.accumulate(sums)
        shift = (total // max(1, n // spacing)).bit_length()
        marks = backend.empty(((total - 1) >> shift) + 2)
        backend.launch(sig.Positions(marks, RankSlice(0, 1, 1 << shift).for_kernel()), marks.numel())
        marks[-1:].copy_(backend.upload(np.array([total - 1])))
        return cls(sig.Guide(sums, backend.search(sums, marks), 1, total, shift))

    def fill(
        self,
        backend: Backend,
        out: Tensor,
        seed: int,
        epoch: int,
        rank_slice: RankSlice,
        total: int,
        order: Tensor | None,
    ) -> None:
        """Draw from the prefix whose scaled weights add up to `total`."""
        domain = Purpose.WEIGHTED.domain(epoch)
        kernel = sig.DrawWeighted(
            out, rank_slice.for_kernel(), seed, domain, self.sums, total, sig.Ids.of(order)
        )
        backend.launch(kernel, out.numel(), work=4 * out.numel())


@dataclass(frozen=True)
class WeightedOrder(Order[IndexStream]):
    """Each position is an independent draw by weight."""

    weights: UserArray

    @property
    def arrays(self) -> Sequence[UserArray]:
        return [self.weights]

    def bind(self, loading: Loading) -> IndexStream:
        return _WeightedStream(loading.backend, loading.column(self.weights))


class _WeightedStream:
    def __init__(self, backend: Backend, weights: Column) -> None:
        self.backend = backend
        power, self._total = choose_scale(backend, weights.values, weights.n, weights.most)
        self._table = WeightTable.build(backend, weights.values, weights.n, power, self._total, spacing=8)

    def fill(self, out: Tensor, seed: int, epoch: int, rank_slice: RankSlice) -> None:
        self._table.fill(self.backend, out, seed, epoch, rank_slice, self._total, None)
