"""The kernels that turn positions into indices, and the scaling of weights."""

from __future__ import annotations

import bisect

import numpy as np

from gpusampler.backends import signatures as sig
from gpusampler.backends.base import Array, raw_array
from gpusampler.backends.numpy import common
from gpusampler.backends.numpy.common import u64


def philox(k: sig.Philox, items: slice) -> None:
    bits = common.random_bits(k.seed, k.domain, common.numbers(items) + u64(k.position))
    raw_array(k.out).reshape(-1, 2)[items] = np.stack(bits, axis=1)


def positions(k: sig.Positions, items: slice) -> None:
    raw_array(k.out)[items] = common.look_up(k.order, common.locate(k.rank_slice, items))


def permute(k: sig.Permute, items: slice) -> None:
    raw_array(k.out)[items] = common.permuted(common.locate(k.rank_slice, items), *k.permutation)


def draw_windows(k: sig.DrawWindows, items: slice) -> None:
    position, length = common.locate(k.rank_slice, items), u64(k.length.value)
    passed = position // length * length
    starts = passed[:1] if passed[0] == passed[-1] else passed
    x = common.permuted(
        position - passed, length, *common.random_bits(k.seed, k.domain, starts + u64(k.start))
    )
    if k.clusters.number:
        _, shifts, firsts, sizes, _ = common.rows_of(k.clusters.last_slots, 5, k.clusters.number).view(u64)
        cluster = common.find(k.clusters.last_slots, x.view(np.int64))
        lap, member = np.divmod(x + shifts[cluster], sizes[cluster])
        key = common.random_bits(k.seed, cluster.astype(u64) + u64(k.clusters.domain), lap)
        x = firsts[cluster] + common.permuted(member, sizes[cluster], *key)
    raw_array(k.out)[items] = common.look_up(k.order, x)


def scale_weights(k: sig.ScaleWeights, _worker: slice) -> None:
    total = 0
    for items in common.tiles(k.n):
        significand, exponent = common.split_double(common.load_keys(k.weights, items).view(u64))
        shift = exponent + (k.power - 1075)
        exact = significand << shift.clip(0, 63).view(u64)
        scaled = np.where(exact, ((exact - u64(1)) >> (-shift).clip(0, 63).view(u64)) + u64(1), u64(0))
        total += int(scaled.sum())
        if k.out is not None:
            raw_array(k.out)[items] = scaled
    raw_array(k.totals)[0] = total & sig.MASK


def find_bounds(k: sig.FindBounds, items: slice) -> None:
    marks = np.minimum((common.numbers(items) << u64(k.shift)) + u64(1), u64(k.high))
    k.out.numpy()[items] = np.searchsorted(k.entries.numpy(), marks.view(np.int64))


def _place(buckets: sig.Buckets, x: Array) -> Array:
    place: Array = ((x.view(u64) >> u64(10)) * u64(buckets.factor) >> u64(buckets.shift)).view(np.int64)
    return place


def fill_buckets(k: sig.FillBuckets, items: slice) -> None:
    assert k.buckets.table is not None
    sums, low = k.sums.numpy(), common.numbers(items).view(np.int64) << 8
    start, stop = (
        bisect.bisect_left(sums, end << 8, hi=k.n - 1, key=lambda x: _place(k.buckets, np.array([x]))[0])
        for end in (items.start, items.stop)
    )
    places = _place(k.buckets, sums[start : stop + sig.BUCKET_DIGITS])
    first = np.minimum(np.searchsorted(places, low), stop - start)
    ahead = np.lib.stride_tricks.sliding_window_view(
        np.pad(places, (0, sig.BUCKET_DIGITS), "edge"), sig.BUCKET_DIGITS
    )
    rows = k.buckets.table.numpy().reshape(-1, sig.BUCKET_WORDS).view(np.uint8)[items]
    rows[:, : sig.BUCKET_DIGITS] = np.minimum((ahead[first] - low[:, None]).view(u64), u64(255))
    rows[:, sig.BUCKET_DIGITS] = 255
    rows[:, -5], rows.view(np.uint32)[:, -1] = (first + start) >> 32, first + start


def _find_in_buckets(buckets: sig.Buckets, sums: Array, x: Array) -> Array:
    assert buckets.table is not None
    table, place = buckets.table.numpy().reshape(-1, sig.BUCKET_WORDS), _place(buckets, x)
    rows, wanted = table.take(place >> 8, axis=0).view(np.uint8), place.astype(np.uint8)
    below = (rows >= wanted[:, None]).argmax(axis=1)
    slot: Array = _first(rows) + below
    unsure = np.flatnonzero((below == sig.BUCKET_DIGITS) | (rows[np.arange(len(x)), below] == wanted))
    if len(unsure):
        last = _first(table[(place[unsure] >> 8) + 1].view(np.uint8))
        slot[unsure] = common.bisect(sums, x[unsure], slot[unsure], last)
    return slot


def _first(rows: Array) -> Array:
    first: Array = rows[:, -5].astype(np.int64) << 32 | rows.view(np.uint32)[:, -1]
    return first


def draw_weighted(k: sig.DrawWeighted, items: slice) -> None:
    assert k.sums.entries is not None
    bits, _ = common.random_bits(k.seed, k.domain, common.locate(k.rank_slice, items))
    x = common.multiply_high(bits, u64(k.total)).view(np.int64)
    if k.buckets.table is None:
        slot = common.find(k.sums, x + 1)
    else:
        slot = _find_in_buckets(k.buckets, k.sums.entries.numpy(), x + 1)
    raw_array(k.out)[items] = common.look_up(k.order, slot)


def waiting_times(k: sig.WaitingTimes, items: slice) -> None:
    low, high = common.random_bits(k.seed, k.domain, common.numbers(items))
    x, series = low >> u64(1), np.zeros_like(low)
    for term in range(32, 0, -1):
        series = u64(2**63 // term) + common.multiply_high(series, x)
    halvings = (64 - common.bit_length(high | u64(1))).astype(u64)
    time = halvings * u64(0x162E42FEFA39EF3) + (common.multiply_high(series, x) >> u64(6)) + u64(1)
    significand, exponent = common.split_double(common.load_keys(k.weights, items).view(u64))
    ratio = time.view(np.int64) / np.maximum(significand.view(np.int64), 1)
    k.out.numpy()[items] = np.where(
        significand, (ratio.view(np.int64) >> 2) + (2047 - exponent << 50), 2**63 - 1
    )
