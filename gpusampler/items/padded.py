"""Batches of samples of similar length, within a budget that counts their padding."""

from __future__ import annotations

import bisect
from dataclasses import KW_ONLY, dataclass

import numpy as np

from gpusampler import checks
from gpusampler.backends.base import Array
from gpusampler.items.base import Histogram, Items
from gpusampler.items.budget import BudgetRows, TokenBudget
from gpusampler.items.rows import Patterns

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
        most = max(int(self.max_tokens), 1)
        vars(self)["multiple_of"] = checks.integer("multiple_of", self.multiple_of, 1, most)

    def _rows(self, unit: int) -> Items:
        return PaddedRows(self, unit)


class PaddedRows(BudgetRows):
    """With a budget of 12, the lengths 6, 6, 5, 5, 3, 3, 2, 2 make two rows of two and one of four."""

    def __init__(self, rule: Padded, unit: int) -> None:
        self._multiple = rule.multiple_of * unit if rule.multiple_of > 1 else 1
        super().__init__(rule, unit, "Padded", self._multiple)
        self.longest = self._longest_for(1)
        self.to_fill = "a lower multiple_of" * (self._multiple > 1)

    def padded(self, lengths: Array) -> Array:
        return np.asarray(-(-lengths // self._multiple) * self._multiple)

    def _longest_for(self, samples: int) -> int:
        return self.budget // samples // self._multiple * self._multiple

    def patterns(self, histogram: Histogram) -> Patterns:
        """From the longest sample down, cut off buckets that are whole rows of one size."""
        lengths, starts = histogram.values.tolist(), [0, *histogram.counts.cumsum().tolist()]
        patterns, tops = [], [starts[-1]]
        while top := tops[-1]:
            longest = lengths[bisect.bisect_left(starts, top) - 1]
            padded = -(-longest // self._multiple) * self._multiple
            size = min(self.budget // padded, self.most_samples)
            # Shorter samples belong in a later bucket if more of them fit a row, or if they would waste much.
            shortest = min(longest - longest // _SPREAD, padded - self._multiple + 1)
            if size < self.most_samples:
                shortest = max(shortest, self._longest_for(size + 1) + 1)
            alike = top - starts[bisect.bisect_left(lengths, shortest)]
            members = min(max(-(-alike // size), _FEWEST_ROWS) * size, top)
            tops.append(top - members)
            rows, rest = divmod(members, size)
            if rows:
                patterns.append((rows, len(tops), 0, size))
            if rest:
                patterns.append((1, len(tops), members - rest, rest))
        rows, bucket, first, count = np.array(patterns, np.int64).T
        return Patterns(rows, np.ones_like(rows), np.array(tops[::-1]), len(tops) - bucket, first, count)
