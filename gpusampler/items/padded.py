"""Batches of samples of similar length, within a budget that counts their padding."""

from __future__ import annotations

import bisect
from dataclasses import KW_ONLY, dataclass

import numpy as np

from gpusampler import checks
from gpusampler.backends.base import Array
from gpusampler.items.rule import RowPlan, TokenBudget

_SPREAD = 16  # a bucket's lengths differ by about one part in this many, at most
_FEWEST_ROWS = 2  # in a bucket, so that every lap can give a sample other neighbours


@dataclass(frozen=True)
class Padded(TokenBudget):
    """A batch is samples of similar length, whose count times the longest is at most `max_tokens`.

    Args:
        max_samples: The most samples in a batch.
        multiple_of: The collator pads to a multiple of this, and so does the count of tokens.
        too_long: What to do with a sample that does not fit: `"error"`, `"drop"`, or `"alone"`, which gives
            it a batch of its own for the collator to cut.
    """

    _: KW_ONLY
    max_samples: int | None = None
    multiple_of: int = 1
    too_long: str = "error"

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["multiple_of"] = checks.integer("multiple_of", self.multiple_of, 1, self.max_tokens)

    @property
    def _longest(self) -> int:
        return self._longest_for(1)

    def _longest_for(self, samples: int) -> int:
        return self.max_tokens // samples // self.multiple_of * self.multiple_of

    def _plan(self, values: Array, counts: Array) -> RowPlan:
        """From the longest sample down, cut off buckets that are whole rows of one size."""
        lengths, starts = values.tolist(), [0, *counts.cumsum().tolist()]
        patterns, top = [], starts[-1]
        while top:
            longest = lengths[bisect.bisect_left(starts, top) - 1]
            padded = -(-longest // self.multiple_of) * self.multiple_of
            size = min(self.max_tokens // padded, self._most_samples)
            # Shorter samples belong in a later bucket if more of them fit a row, or if they would waste much.
            shortest = min(longest - longest // _SPREAD, padded - self.multiple_of + 1)
            if size < self._most_samples:
                shortest = max(shortest, self._longest_for(size + 1) + 1)
            alike = top - starts[bisect.bisect_left(lengths, shortest)]
            members = min(max(-(-alike // size), _FEWEST_ROWS) * size, top)
            top -= members
            rows, rest = divmod(members, size)
            if rows:
                patterns.append((rows, 1, top, members, 0, size))
            if rest:
                patterns.append((1, 1, top, members, members - rest, rest))
        return RowPlan(*np.array(patterns, np.int64).T)

    def _identity(self) -> str:
        return f"Padded({self.max_tokens}, {self._most_samples}, {self.multiple_of})"
