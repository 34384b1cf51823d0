"""Guides into short sorted tables, made on the host. `kernels/search.h` says what a guide is."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gpusampler.backends import Backend
from gpusampler.backends import signatures as sig
from gpusampler.backends.base import Array


def upload_guided(backend: Backend, rows: Sequence[Array], low: int, high: int, size: int) -> sig.Guide:
    """Upload int64 rows of one length, with a guide of up to `size` steps into the first, in one copy.

    The rows follow each other in the guide's `entries`. The first ascends. A search for a number below
    `low` must end at its first entry, and one for a number above `high` by its last.
    """
    shift = ((high - low) // max(size, 2)).bit_length()
    marks = np.arange(((high - low) >> shift) + 1, dtype=np.uint64) << np.uint64(shift)
    bounds = np.searchsorted(rows[0], (marks + np.uint64(low & sig.MASK)).view(np.int64))
    length = len(rows[0])
    table = backend.upload(np.concatenate([*rows, bounds, [length - 1]], dtype=np.int64))
    return sig.Guide(table, table[len(rows) * length :], low, high, shift)
