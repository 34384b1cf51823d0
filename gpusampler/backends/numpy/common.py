"""The building blocks of the NumPy kernels: positions, random bits, permutations and keys."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpusampler.backends import signatures as sig
from gpusampler.backends.base import Array, raw_array

u32, u64 = np.uint32, np.uint64
_TILE = 1 << 15  # temporaries of this length stay in the cache
_LOW, _HALF = u64(0xFFFFFFFF), u64(32)


def tiles(count: int, start: int = 0) -> Iterator[slice]:
    return (slice(first, min(first + _TILE, count)) for first in range(start, count, _TILE))


def numbers(items: slice) -> Array:
    return np.arange(items.start, items.stop, dtype=u64)


def multiply_high(a: Array, b: Any) -> Array:
    """Return the top 64 bits of a 128-bit product."""
    a0, a1, b0, b1 = a & _LOW, a >> _HALF, b & _LOW, b >> _HALF
    middle = a1 * b0 + (a0 * b0 >> _HALF)
    result: Array = a1 * b1 + (middle >> _HALF) + ((a0 * b1 + (middle & _LOW)) >> _HALF)
    return result


def bit_length(x: Array) -> Array:
    high = x >> _HALF
    exact = np.frexp(np.where(high, high, x).astype(np.float64))[1]
    return np.where(high, exact + 32, exact)


def locate(rank_slice: sig.RankSlice, items: slice) -> Array:
    j = numbers(items) + u64(rank_slice.skip)
    runs = j // u64(rank_slice.run.value)
    result: Array = (
        j + runs * u64(rank_slice.stride - rank_slice.run.value) + u64(rank_slice.origin & sig.MASK)
    )
    return result


def look_up(ids: sig.Ids, slots: Array) -> Array:
    return slots if ids.data is None else raw_array(ids.data)[slots.view(np.int64)]


def rows_of(guide: sig.Guide, rows: int, length: int) -> Array:
    assert guide.entries is not None
    return guide.entries.numpy()[: rows * length].reshape(rows, length)


def find(guide: sig.Guide, x: Array) -> Array:
    """Return the first entry that is at least each x. This is `searchsorted`, but several times faster."""
    assert guide.entries is not None
    assert guide.bounds is not None
    entries, bounds = guide.entries.numpy(), guide.bounds.numpy()
    step = ((x.clip(guide.low, guide.high) - guide.low).view(u64) >> u64(guide.shift)).view(np.int64)
    return bisect(entries, x, bounds[step], bounds[step + 1])


def bisect(entries: Array, x: Array, slot: Array, last: Array) -> Array:
    """Move each slot on, at most to `last`, to the first entry that is at least its x."""
    left = last - slot
    for _ in range(int(left.max()).bit_length()):
        half = left >> 1
        slot += (left - half) * (entries[slot + half] < x)
        left = half
    return slot


def random_bits(seed: int, domain: Any, position: Array) -> tuple[Array, Array]:
    """Return the low and high 64 bits of Philox4x32-10."""
    domain = np.atleast_1d(np.asarray(domain, u64))
    w0, w1, w2, w3 = position & _LOW, position >> _HALF, domain & _LOW, domain >> _HALF
    for i in range(10):
        a, b = w0 * u64(0xD2511F53), w2 * u64(0xCD9E8D57)
        w0 = (b >> _HALF) ^ w1 ^ u64((seed + i * 0x9E3779B9) & 0xFFFFFFFF)
        w2 = (a >> _HALF) ^ w3 ^ u64(((seed >> 32) + i * 0xBB67AE85) & 0xFFFFFFFF)
        w1, w3 = b & _LOW, a & _LOW
    return w0 | w1 << _HALF, w2 | w3 << _HALF


def permuted(x: Array, size: Any, key_low: Any, key_high: Any) -> Array:
    """Return the images of x. The size and the key are each one number, or one for each x."""
    size, key_low, key_high = (np.atleast_1d(np.asarray(each, u64)) for each in (size, key_low, key_high))
    x = _encipher(x, size, key_low, key_high)
    outside = np.flatnonzero(x >= size)
    while outside.size:
        these = [each if each.size == 1 else each[outside] for each in (size, key_low, key_high)]
        x[outside] = _encipher(x[outside], *these)
        outside = outside[x[outside] >= these[0]]
    return x


def _encipher(x: Array, size: Array, key_low: Array, key_high: Array) -> Array:
    bits = np.maximum(1, bit_length(size - u64(1)) // 2)
    rounds = np.maximum(4, -(-32 // np.maximum(1, bits - 1))) * (size > u64(1))
    wide_bits, spare_bits = bits.astype(u64), (32 - bits).astype(u32)
    wide_rows = ((size - u64(1)) >> wide_bits | u64(1)) + u64(1)
    rows, mask = wide_rows.astype(u32), u32(0xFFFFFFFF) >> spare_bits
    before, between = key_low.astype(u32), (key_low >> _HALF).astype(u32)
    before_step, between_step = key_high.astype(u32), (key_high >> _HALF).astype(u32)

    def next_hash(half: Array) -> Array:
        nonlocal before, between
        h: Array = half + before
        h *= u32(0x7FEB352D)
        h ^= h >> u32(16)
        h ^= between
        h *= u32(0x846CA68B)
        before, between = before + before_step, between + between_step
        return h

    row, column = (x >> wide_bits).astype(u32), x.astype(u32) & mask
    fewest = rounds.min()
    for done in range(rounds.max()):
        new_row = row + (next_hash(column) * wide_rows >> _HALF).astype(u32)
        new_row = np.minimum(new_row, new_row - rows)
        new_column = (column + (next_hash(new_row) >> spare_bits)) & mask
        if done >= fewest:
            new_row, new_column = np.where(done < rounds, (new_row, new_column), (row, column))
        row, column = new_row, new_column
    result: Array = row.astype(u64) << wide_bits | column
    return result


def load_keys(values: sig.Values, items: slice) -> Array:
    """Return int64 keys that sort as the values do."""
    raw = raw_array(values.data)
    raw = raw[items] if values.ids.data is None else raw[raw_array(values.ids.data)[items]]
    if values.kind == sig.BFLOAT:
        typed: Array = (raw.astype(u32) << u32(16)).view(np.float32)
    else:
        typed = raw.view(f"{'uif'[values.kind]}{values.width}")
    if values.kind in (sig.UNSIGNED, sig.SIGNED) and not values.real:
        return (typed ^ u64(values.bias)).view(np.int64) if values.bias else typed.astype(np.int64)
    with np.errstate(invalid="ignore"):
        bits = typed.astype(np.float64).view(np.int64)
    if typed.dtype == np.float32:  # the cast loses subnormals after torch.set_flush_denormal(True)
        narrow = typed.view(np.int32)
        tiny = np.flatnonzero(narrow & 0x7F800000 == 0)
        magnitude = (narrow[tiny] & 0x7FFFFF) * 2.0**-149
        bits[tiny] = np.where(narrow[tiny] < 0, -magnitude, magnitude).view(np.int64)
    return np.where(bits < 0, -(bits & np.int64(2**63 - 1)), bits)


def split_double(bits: Array) -> tuple[Array, Array]:
    """Return the significands and exponents of non-negative doubles, given by their uint64 bits."""
    exponent = np.maximum(bits >> u64(52), u64(1))
    return bits - ((exponent - u64(1)) << u64(52)), exponent.view(np.int64)
