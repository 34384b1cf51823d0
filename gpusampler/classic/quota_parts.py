"""Splits a mixture's quotas evenly over time.

A window's slots are shuffled, so within one, a source's laps overlap. If a whole epoch were one window,
a run that stopped early would draw a small source as if with replacement. So a piece is cut into
parts, each a window of its own with an even fraction of every quota.
"""

from __future__ import annotations

import numpy as np

from gpusampler.backends.base import Array

_PARTS_A_LAP = 16
_MAX_PARTS = 2**31
# A part costs host arithmetic for each source, which this many times as many positions make up for.
_LENGTH_FACTOR = 16
_STAGGER = 0x9E3779B1


class QuotaParts:
    """Parts of nearly equal length, whose quotas add up to exactly those given."""

    def __init__(self, quotas: Array, sizes: Array, step_size: int, key: int) -> None:
        self._length = int(quotas.sum())
        shortest = _LENGTH_FACTOR * max(step_size, len(quotas), 256)
        wanted = -int((quotas.astype(object) * -_PARTS_A_LAP // np.maximum(sizes, 1)).min())
        self.count = max(1, min(wanted, self._length // shortest, _MAX_PARTS))
        self._whole, self._rest = np.divmod(quotas, self.count)
        # Each source rounds at another point, so that rare ones do not all wait for the last part.
        self._offsets = (np.arange(len(quotas), dtype=np.int64) * _STAGGER + key % 2**32) % self.count

    def before(self, part: int) -> Array:
        """Return how much of each quota the earlier parts take."""
        taken: Array = part * self._whole + (part * self._rest + self._offsets) // self.count
        return taken

    def find(self, offset: int) -> int:
        """Return the part that holds a position of the piece. Rounding moves it by at most one."""
        part = offset * self.count // self._length
        return part - (offset < int(self.before(part).sum())) + (offset >= int(self.before(part + 1).sum()))
