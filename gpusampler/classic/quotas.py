"""Whole numbers of draws in proportion to shares, by systematic rounding.

Lay the shares end to end along a window, shift them all by one offset below 1, and round down. Each
quota is then its exact share, rounded up or down. From epoch to epoch the offset steps through the
bit-reversed integers. That keeps the long-run shares true, and gives the quotas of any number of
epochs a closed form, so that seeking does not go through them.

Under feedback each step has a window of its own. If each were rounded alone, the errors of an epoch's
steps would add up. So the epoch is rounded once, and its draws are dealt to its steps like cards.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpusampler.backends.base import Array

_BITS = 32


def quota_ends(
    shares: Array, length: int, key: int, first_period: int, periods: int = 1, *, per_epoch: int = 1
) -> Array:
    """Return the running sums of the quotas, added over one window in each of some periods.

    `shares` are running sums too, of ints of any size. `key` is 64 random bits.
    """
    if periods == 1:
        return window_ends(shares, length, window_offset(int(shares[-1]), key, first_period, per_epoch))
    epoch, start = divmod(first_period, per_epoch)
    ends = np.zeros(len(shares), np.int64)
    while periods:
        # The rest of an epoch, then all whole ones at once, then the beginning of another.
        epochs = max(1, 0 if start else periods // per_epoch)
        stop = min(start + periods, per_epoch)
        rounded = _rounded(shares, length * per_epoch, key, epoch, epochs)
        ends += rounded if stop - start == per_epoch else _dealt(rounded, key, per_epoch, start, stop)
        epoch, start, periods = epoch + epochs, 0, periods - epochs * (stop - start)
    return ends


def window_ends(shares: Array, length: Any, offset: Any) -> Array:
    """Return `quota_ends` for one window; or for many, given rows of Python ints and columns of the rest."""
    if shares.dtype != object and int(shares[-1]) * (length + 1) >= 2**63:
        shares = shares.astype(object)
    ends: Array = shares * length
    ends += offset
    ends //= shares[..., -1:]
    return ends.astype(np.int64, copy=False)


def window_offset(total: Any, key: Any, period: Any, per_epoch: int) -> Any:
    """Return the shift of one window's shares, on the scale of their total, that rounds and deals at once.

    `total` and `key` are ints, or arrays of Python ints with an int64 array of periods.
    """
    step, seat, seats = period % per_epoch, 0, per_epoch
    for bit in range((per_epoch - 1).bit_length()):
        even = (seats + 1) // 2
        odd = step >= even
        step, seat, seats = step - odd * even, seat + odd * (1 << bit), even - odd * (seats % 2)
    turn = ((key * per_epoch >> 64) - 1 - seat) % per_epoch
    return total * (turn << _BITS | (key + _reversed(period // per_epoch)) % 2**_BITS) // (per_epoch << _BITS)


def _reversed(epoch: Any) -> Any:
    """Return the low 32 bits of an int, or of each in an array, in reverse order."""
    for width, mask in ((16, 0xFFFF), (8, 0xFF00FF), (4, 0xF0F0F0F), (2, 0x33333333), (1, 0x55555555)):
        epoch = (epoch & mask) << width | epoch >> width & mask
    return epoch


def _rounded(shares: Array, length: int, key: int, first_epoch: int, epochs: int) -> Array:
    total = int(shares[-1])
    if total * max(length, 1 << _BITS) >= 2**63:
        shares = shares.astype(object)
    scaled = shares * length
    whole = scaled // total
    fraction = (((scaled - whole * total) << _BITS) // total).astype(np.int64)
    ends: Array = whole.astype(np.int64) * epochs
    epoch, stop = first_epoch, first_epoch + epochs
    while epoch < stop:
        # An aligned run of 2^k epochs has evenly spaced offsets, whose round-ups add up to one
        # rounding at 2^k times the scale (Hermite's identity).
        k = min((epoch & -epoch or stop).bit_length(), (stop - epoch).bit_length()) - 1
        if k >= _BITS:
            ends += fraction << (k - _BITS)
        else:
            offset = key + _reversed(epoch)
            ends += (fraction + offset % (1 << (_BITS - k))) >> (_BITS - k)
        epoch += 1 << k
    return ends


def _dealt(ends: Array, key: int, seats: int, start: int, stop: int) -> Array:
    """Deal an epoch's draws round a table, and return how many before each end reach some of its steps.

    The steps take the seats in bit-reversed order, so that any run of them is spread round the table.
    """
    dealer = key * seats >> 64
    rounds, rest = np.divmod(ends + dealer, seats)
    dealt: Array = rounds * (stop - start)
    for first, stride in _evenly_spaced(range(seats), start, stop):
        dealt += (rest + (stride - 1 - first)) // stride - (dealer + stride - 1 - first) // stride
    return dealt


def _evenly_spaced(seats: range, start: int, stop: int) -> Iterator[tuple[int, int]]:
    """Yield the seats from `start` to before `stop` in bit-reversed order, as (first, stride) to the end."""
    if start <= 0 and len(seats) <= stop:
        yield seats.start, seats.step
        return
    half = (len(seats) + 1) // 2
    if start < half:
        yield from _evenly_spaced(seats[::2], start, stop)
    if half < stop:
        yield from _evenly_spaced(seats[1::2], start - half, stop - half)
