"""The streams that need no data: the ids in order, and shuffled."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from gpusampler.backends import Backend
from gpusampler.backends import signatures as sig
from gpusampler.streams.base import Purpose, Share, random_bits


@dataclass
class SequentialStream:
    backend: Backend

    def fill(self, out: Tensor, seed: int, epoch: int, share: Share) -> None:
        self.backend.launch(sig.Positions(out, share.for_kernel()), out.numel())


@dataclass
class PermutationStream:
    backend: Backend
    n: int

    def fill(self, out: Tensor, seed: int, epoch: int, share: Share) -> None:
        permutation = sig.Permutation(self.n, *random_bits(seed, Purpose.SHUFFLE.domain(epoch), 0))
        self.backend.launch(sig.Permute(out, share.for_kernel(), permutation), out.numel())
