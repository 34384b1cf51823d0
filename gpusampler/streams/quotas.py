"""Whole numbers of draws in proportion to shares, by systematic rounding.

Lay the shares end to end along a window, shift them all by one offset below 1, and round down. Each
quota is then its exact share, rounded up or down. From period to period the offset steps through the
bit-reversed integers. That keeps the long-run shares true, and gives the quotas of any number of
periods a closed form, so that seeking does not go through them.
"""

from __future__ import annotations

import numpy as np

from gpusampler.backends.base import Array

_BITS = 32


def quota_ends(shares: Array, length: int, key: int, first_period: int, periods: int = 1) -> Array:
    """Return the running sums of the quotas, added over one window in each of some periods.

    `shares` are running sums too, of ints of any size.
    """
    total = int(shares[-1])
    if total * max(length, 1 << _BITS) >= 2**63:
        shares = shares.astype(object)
    scaled = shares * length
    whole = scaled // total
    fraction = (((scaled - whole * total) << _BITS) // total).astype(np.int64)
    ends: Array = whole.astype(np.int64) * periods
    period, stop = first_period, first_period + periods
    while period < stop:
        # An aligned run of 2^k periods has evenly spaced offsets, whose round-ups add up to one
        # rounding at 2^k times the scale (Hermite's identity).
        k = min((period & -period or stop).bit_length(), (stop - period).bit_length()) - 1
        if k >= _BITS:
            ends += fraction << (k - _BITS)
        else:
            offset = key + int(f"{period % 2**_BITS:0{_BITS}b}"[::-1], 2)
            ends += (fraction + offset % (1 << (_BITS - k))) >> (_BITS - k)
        period += 1 << k
    return ends
