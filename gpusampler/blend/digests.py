"""What recognises the first members of a source, in this sampler or in another."""

from __future__ import annotations

import torch
from torch import Tensor

from gpusampler.backends import Backend
from gpusampler.backends import signatures as sig
from gpusampler.streams.columns import summarize
from gpusampler.streams.sorting import keep_unflagged


class IdDigests:
    """Hashes the first ids of one list, and remembers the answers."""

    def __init__(self) -> None:
        self._sums = {0: 0}
        self._plain: int | None = None  # how many of the first ids are 0, 1 and so on

    def of_first(self, backend: Backend, ids: Tensor, count: int) -> int:
        """Return 0 if they are 0, 1 and so on, like those of a source that stores none. Waits, if new."""
        if count not in self._sums:
            start = next(each for each in reversed(self._sums) if each < count)
            values, last = sig.Values.unsigned(ids), count - 1
            least, most, rest = summarize(backend, values, count, start)
            self._sums[count] = self._sums[start] + rest & sig.MASK
            maybe_plain = self._plain is None and (least, most) == (start, last)
            if maybe_plain and summarize(backend, values, count, last)[0] == last:
                self._plain = _in_their_own_places(backend, ids)
        return 0 if count <= (self._plain or 0) else self._sums[count]


def _in_their_own_places(backend: Backend, ids: Tensor) -> int:
    both = ids, keep_unflagged(backend, backend.zeros(len(ids), torch.int16))
    low, high = 0, len(ids)
    while low < high:
        middle = (low + high + 1) // 2
        own, plain = (summarize(backend, sig.Values.unsigned(each), middle, low) for each in both)
        low, high = (middle, high) if own == plain else (low, middle - 1)
    return low
