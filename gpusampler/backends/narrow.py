"""Columns of ints in as few bytes as will do, as `Columns` in `kernels/plans.h` reads them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gpusampler.backends.base import Array

_COLUMN_WORDS = 4


def narrow_columns(columns: Sequence[Array]) -> Array:
    """Return the words of some columns of ints from 0. A column of zeros takes no room."""
    about, end = [], _COLUMN_WORDS * len(columns)
    for column in columns:
        most = int(column.max(initial=0))
        bits = most and 8 * np.min_scalar_type(most).itemsize
        about.append((64 * end if bits else 0, bits, 2**bits - 1, len(column)))
        end += -(-len(column) * bits // 64)
    words = np.zeros(end, np.uint64)
    words[: _COLUMN_WORDS * len(columns)] = np.array(about, np.uint64).ravel()
    for column, (first, bits, _, count) in zip(columns, about, strict=True):
        if bits:
            words[first // 64 :].view(f"u{bits // 8}")[:count] = column
    return words
