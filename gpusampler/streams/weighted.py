"""Draws with replacement, in proportion to weights that are scaled to integers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from gpusampler.backends import Backend
from gpusampler.backends import signatures as sig
from gpusampler.streams.base import Purpose, RankSlice
from gpusampler.streams.columns import Column, Loading, UserArray
from gpusampler.streams.order import IndexStream, Order

_SUM_BITS = 62
_SUMS_A_BUCKET = 16
_SUMS_A_STEP = 256  # of a guide


def scale_weights(backend: Backend, weights: sig.Values, n: int, power: int, out: Tensor | None) -> Tensor:
    """Write ceil(weight * 2^power) to `out`, if given. Return partial sums of them, on the device."""
    workers = backend.workers(n)
    totals = backend.empty(workers)
    backend.launch(sig.ScaleWeights(out, totals, weights, n, workers, power), workers, work=n)
    return totals


def choose_scale(
    backend: Backend, weights: sig.Values, n: int, most: int, out: Tensor | None = None
) -> tuple[int, int]:
    """Return a power at which the scaled weights add up to 62 bits, and that sum. Waits for the device.

    `most` is the key of the largest weight, which must be positive. `out` gets the scaled weights.
    """
    bits_of_most = (most >> 52) - 1022 if most >> 52 else most.bit_length() - 1074
    power = _SUM_BITS - n.bit_length() - bits_of_most
    total = int(scale_weights(backend, weights, n, power, None).sum())
    while True:
        power += _SUM_BITS - total.bit_length()
        total = int(scale_weights(backend, weights, n, power, out).sum())
        if total.bit_length() == _SUM_BITS:
            return power, total


class WeightTable(NamedTuple):
    """Running sums of scaled weights, and a guide or buckets into them. It serves any prefix of them too."""

    sums: sig.Guide
    buckets: sig.Buckets = sig.Buckets()

    @classmethod
    def guided(cls, backend: Backend, sums: Tensor, total: int) -> WeightTable:
        """Turn scaled weights into their sums, in place, and add a guide that takes almost no memory."""
        backend.accumulate(sums)
        shift = (total // max(1, len(sums) // _SUMS_A_STEP)).bit_length()
        bounds = backend.empty(((total - 1) >> shift) + 2)
        backend.launch(sig.FindBounds(bounds, sums, len(sums), total, shift), len(bounds), work=len(sums))
        return cls(sig.Guide(sums, bounds, 1, total, shift))

    @classmethod
    def bucketed(cls, backend: Backend, sums: Tensor, total: int) -> WeightTable:
        """The same with buckets, which take 2 bytes a weight and are faster. `total` must have 62 bits."""
        backend.accumulate(sums)
        wanted = -(-len(sums) // _SUMS_A_BUCKET)
        shift = 63 - (wanted << 8).bit_length()
        factor = (wanted << 8 << shift) // (total >> 10)
        count, size = ((total >> 10) * factor >> shift >> 8) + 2, sig.BUCKET_WORDS
        room = backend.empty((count + 1) * size)
        table = room[-room.data_ptr() // 8 % size :][
            : count * size
        ]  # so that no bucket spans two cache lines
        buckets = sig.Buckets(table, factor, shift)
        backend.launch(sig.FillBuckets(buckets, sums, len(sums)), count, work=len(sums))
        return cls(sig.Guide(sums), buckets)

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
            out, rank_slice.for_kernel(), seed, domain, self.sums, total, sig.Ids.of(order), self.buckets
        )
        backend.launch(kernel, out.numel(), work=4 * out.numel())


@dataclass(frozen=True)
class WeightedOrder(Order[IndexStream]):
    """Each position is an independent draw by weight."""

    weights: UserArray
    bytes_a_sample = 10

    @property
    def arrays(self) -> Sequence[UserArray]:
        return [self.weights]

    def bind(self, loading: Loading) -> IndexStream:
        return _WeightedStream(loading.backend, loading.column(self.weights))


class _WeightedStream:
    def __init__(self, backend: Backend, weights: Column) -> None:
        self.backend = backend
        scaled = backend.empty(weights.n)
        _, self._total = choose_scale(backend, weights.values, weights.n, weights.most, scaled)
        self._table = WeightTable.bucketed(backend, scaled, self._total)

    def fill(self, out: Tensor, seed: int, epoch: int, rank_slice: RankSlice) -> None:
        self._table.fill(self.backend, out, seed, epoch, rank_slice, self._total, None)
