"""The orders that need no data: the ids ascending, and shuffled."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from gpusampler.backends import Backend
from gpusampler.backends import signatures as sig
from gpusampler.streams.base import Purpose, RankSlice, random_bits
from gpusampler.streams.columns import Loading
from gpusampler.streams.order import IndexStream, Order


class AscendingOrder(Order[IndexStream]):
    """Position p holds the index p."""

    def bind(self, loading: Loading) -> IndexStream:
        return _AscendingStream(loading.backend)


@dataclass
class _AscendingStream:
    backend: Backend

    def fill(self, out: Tensor, seed: int, epoch: int, rank_slice: RankSlice) -> None:
        self.backend.launch(sig.Positions(out, rank_slice.for_kernel()), out.numel())


@dataclass(frozen=True)
class ShuffledOrder(Order[IndexStream]):
    """Each epoch is another permutation of 0 .. n - 1."""

    n: int

    def bind(self, loading: Loading) -> IndexStream:
        return _ShuffledStream(loading.backend, self.n)


@dataclass
class _ShuffledStream:
    backend: Backend
    n: int

    def fill(self, out: Tensor, seed: int, epoch: int, rank_slice: RankSlice) -> None:
        permutation = sig.Permutation(self.n, *random_bits(seed, Purpose.SHUFFLE.domain(epoch), 0))
        self.backend.launch(sig.Permute(out, rank_slice.for_kernel(), permutation), out.numel())
