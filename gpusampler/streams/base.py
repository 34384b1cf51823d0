"""What all streams build on: limits, random keys, and a rank's slice of the positions."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from gpusampler.backends import signatures as sig

VERSION = 1
"""The version of the index streams, which a saved state names. Any change to an index needs a new one."""

MAX_SAMPLES = 2**60
MAX_POSITION = 2**62
MAX_EPOCH = 2**56 - 1
NARROW_IDS = 2**32
"""Fewer samples than this have ids of 4 bytes."""


class Purpose(IntEnum):
    """What random bits are for. It is part of their counter, so no two uses share any."""

    SHUFFLE = 1
    WEIGHTED = 2
    WINDOW = 3
    LAP = 4
    QUOTA = 5
    TIE = 6
    PRIORITY = 7
    WAIT = 8
    TURN = 9
    ITEM = 10
    MEMBER = 11
    MEETING = 12
    WALK = 13
    STRETCH = 14
    CREDIT = 16
    RATED_LAP = 17

    def domain(self, number: int = 0) -> int:
        return self << 56 | number


def random_bits(seed: int, domain: int, position: int) -> tuple[int, int]:
    """Return the low and high 64 bits of Philox4x32-10, for the few keys that the host needs."""
    low = 0xFFFFFFFF
    w0, w1, w2, w3, key0, key1 = position & low, position >> 32, domain & low, domain >> 32, seed, seed >> 32
    for _ in range(10):  # w1 and w3 keep high bits, which each later use masks
        a, b = w0 * 0xD2511F53, w2 * 0xCD9E8D57
        w0, w1, w2, w3 = (b >> 32 ^ w1 ^ key0) & low, b, (a >> 32 ^ w3 ^ key1) & low, a
        key0, key1 = key0 + 0x9E3779B9, key1 + 0xBB67AE85
    return w0 | (w1 & low) << 32, w2 | (w3 & low) << 32


def id_dtype(n: int) -> torch.dtype:
    """Return the dtype that stores ids below n. Kernels read it as unsigned."""
    return torch.int32 if n < NARROW_IDS else torch.int64


class RankSlice(NamedTuple):
    """The positions of one rank: `run` in a row from `origin`, and again every `stride`.

    `out[i]` of a draw is for the rank's position number `skip + i`.
    """

    origin: int
    run: int
    stride: int
    skip: int = 0

    def position(self, i: int) -> int:
        runs, within = divmod(self.skip + i, self.run)
        return self.origin + runs * self.stride + within

    def split(self, out: Tensor, start: int, stop: int) -> tuple[Tensor, RankSlice]:
        """Return the part of a draw whose positions are from `start` to before `stop`, and its slice."""
        first, end = (min(max(self._before(bound) - self.skip, 0), out.numel()) for bound in (start, stop))
        return (out if end - first == out.numel() else out[first:end]), self._replace(skip=self.skip + first)

    def for_kernel(self, zero: int = 0) -> sig.RankSlice:
        """Return the kernel argument, with positions counted from `zero`."""
        return sig.RankSlice(self.skip, self.origin - zero, sig.Divisor.of(self.run), self.stride)

    def _before(self, position: int) -> int:
        runs, within = divmod(max(position - self.origin, 0), self.stride)
        return runs * self.run + min(within, self.run)
