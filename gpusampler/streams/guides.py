"""Guides into short sorted tables, made on the host. `kernels/search.h` says what a guide is."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpusampler.backends import Backend
from gpusampler.backends import signatures as sig
from gpusampler.backends.base import Array


class GuidedTable(NamedTuple):
    """Rows of one length that follow each other in `words`, and from `bounds_from` a guide into the first."""

    words: Array
    bounds_from: int
    low: int
    high: int
    shift: int

    @classmethod
    def of(cls, rows: Sequence[Array], low: int, high: int, size: int) -> GuidedTable:
        """Make a guide of up to `size` steps.

        The first row ascends. A search for a number below `low` must end at its first entry, and one for a
        number above `high` by its last.
        """
        shift = ((high - low) // max(size, 2)).bit_length()
        marks = np.arange(((high - low) >> shift) + 1, dtype=np.uint64) << np.uint64(shift)
        bounds = np.searchsorted(rows[0], (marks + np.uint64(low & sig.MASK)).view(np.int64))
        words = np.concatenate([*rows, bounds, [len(rows[0]) - 1]], dtype=np.int64)
        return cls(words, len(rows) * len(rows[0]), low, high, shift)


def upload_guided(backend: Backend, tables: Sequence[GuidedTable]) -> list[sig.Guide]:
    """Upload tables in one copy. Each guide's `entries` are its table's rows."""
    joined = backend.upload(np.concatenate([table.words for table in tables]))
    parts = joined.split([len(table.words) for table in tables])
    return [
        sig.Guide(part, part[table.bounds_from :], table.low, table.high, table.shift)
        for part, table in zip(parts, tables, strict=True)
    ]
