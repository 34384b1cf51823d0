"""The arithmetic of merging two sequences evenly and in order. `kernels/interleave.h` does the same."""

from __future__ import annotations

ONE = 2**64
HALF = 2**63
LEAF = 2**63
"""Set in a kernel's name for a leaf of an interleave."""
NODE_WORDS = 6


def fraction(left: int, total: int) -> int:
    """Return `left / total` in units of 2^-64, rounded up so that `total` items hold exactly `left`."""
    return min(-(-left * ONE // total), ONE - 1)


def from_left(items: int, fraction: int, offset: int = HALF) -> int:
    """Return how many of the first `items` come from the left sequence."""
    return (items * fraction + offset) >> 64
