"""The kernels of a blend: from slots to items, and from items' costs to ranks."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from gpusampler.backends import signatures as sig
from gpusampler.backends.base import Array, raw_array
from gpusampler.backends.numpy import common
from gpusampler.backends.numpy.common import u64

_ONE, _LEAF = u64(1), u64(2**63)


def words_at(table: Array, at: Array, count: int) -> Array:
    """Return the `count` words from each place on, as that many arrays."""
    words: Array = table[at.view(np.int64) + np.arange(count)[:, None]]
    return words


def first_not(precedes: Callable[[Array], Array], last: Array) -> Array:
    """Return, for each search, the first i from 0 to `last` for which `precedes(i)` is false."""
    at = np.zeros_like(last)
    while last.any():
        half = last >> _ONE
        at += (last - half) * precedes(at + half)
        last = half
    return at


def _descend(table: Array, at: Array, *places: Array) -> tuple[Array, ...]:
    """Return the leaf that gives the item at the first of `places`, and that leaf's items before each."""
    at, p = at.copy(), np.stack(places)
    while (inner := np.flatnonzero(at < _LEAF)).size:
        fraction, offset, left, right, left_skip, right_skip = words_at(table, at[inner], 6)
        low = p[:, inner] * fraction + offset
        lefts = common.multiply_high(p[:, inner], fraction) + (low < offset)
        goes_left = low[0] + fraction < low[0]
        p[:, inner] = np.where(goes_left, left_skip + lefts, right_skip + p[:, inner] - lefts)
        at[inner] = np.where(goes_left, left, right)
    return at - _LEAF, *p


def _in_blocks(x: Array, n: Array, key: Array, size: Array, window: Array, laps: sig.LapTable) -> Array:
    last, missing = (n - _ONE) // size, size - _ONE - (n - _ONE) % size
    short_window = common.multiply_high(key[1], last + _ONE) // window
    short_place = np.minimum((short_window + _ONE) * window - _ONE, last)
    x = x + missing * (x + missing >= (short_place + _ONE) * size)
    number = x // size // window
    first = number * window
    length = np.minimum(window, last + _ONE - first) * size - missing * (number == short_window)
    mixed = common.permuted(
        x - first * size, length, *common.random_bits(laps.seed, laps.window_domain, key[0] + number)
    )
    place, block = first + mixed // size, last.copy()
    if (full := place != short_place).any():
        block[full] = common.permuted((place - (place > short_place))[full], last[full], *key[:, full])
    result: Array = block * size + mixed % size
    return result


def _pick(laps: sig.LapTable, source: Array, x: Array) -> tuple[Array, ...]:
    """Return the address, the base, the key and the shuffle number of each source's item number x."""
    table = raw_array(laps.table)
    phases, last, domain, style = words_at(table, source * u64(sig.SOURCE_WORDS), 4)
    phase = first_not(lambda i: table[(phases + u64(6) * (i + _ONE)).view(np.int64)] <= x, last)
    start, rest, root, skip, later, _ = words_at(table, phases + u64(6) * phase, 6)
    in_lap = x - start < rest
    lap, within = np.divmod(x - start - rest, np.maximum(words_at(table, later - _LEAF, 2)[1], _ONE))
    run, x = _descend(table, np.where(in_lap, root, later), np.where(in_lap, x - start + skip, within))
    address, size, shuffle, base = words_at(table, run, 4)
    shuffle += lap * ~in_lap
    key = np.stack(common.random_bits(laps.seed, domain, shuffle))
    if (these := style == sig.SHUFFLED).any():
        x[these] = common.permuted(x[these], size[these], *key[:, these])
    if (these := style > sig.IN_ORDER).any():
        block, _, window = words_at(table, style[these], 3)
        x[these] = _in_blocks(x[these], size[these], key[:, these], block, window, laps)
    return address + x, base, key[0], shuffle


def ids_at(address: Array, ids: sig.Ids) -> Array:
    found, stored = address.copy(), address >= u64(sig.STORED)
    found[stored] = common.look_up(ids, address[stored] - u64(sig.STORED))
    return found


def draw_blend(k: sig.DrawBlend, items: slice) -> None:
    steps, sources, size = k.steps, k.sources, u64(k.steps.items.value)
    slot = common.locate(k.rank_slice, items) // u64(steps.repeats.value)
    before = slot // size * size
    turn = common.multiply_high(
        common.random_bits(k.laps.seed, steps.domain, before + u64(steps.position))[0], size
    )
    first = before + u64(sources.done & sig.MASK)
    p, cut = first + (slot + turn) % size, first + turn
    nodes = np.zeros(0, u64) if sources.nodes is None else raw_array(sources.nodes)
    others = (cut, np.where(p < cut, first + size, first)) if sources.any_in_order else ()
    source, x, *counts = _descend(nodes, np.full_like(p, sources.root), p, *others)
    if counts:
        style = words_at(raw_array(k.laps.table), source * u64(sig.SOURCE_WORDS), 4)[3]
        x = np.where(style == sig.IN_ORDER, x - counts[0] + counts[1], x)
    address, base, key, shuffle = _pick(k.laps, source, x)
    if k.shuffles is not None:
        raw_array(k.shuffles)[items] = shuffle
    if k.keys is None:
        raw_array(k.out)[items] = base + ids_at(address, k.ids)
    else:
        raw_array(k.out)[items], raw_array(k.keys)[items] = address, key


def find_lengths(k: sig.FindLengths, items: slice) -> None:
    indices, sources = raw_array(k.indices)[items], raw_array(k.sources).reshape(k.count, -1)
    _, base, place, stride = sources[np.searchsorted(sources[:, 0], indices, side="right")].T
    raw_array(k.out)[items] = raw_array(k.lengths)[(place + (indices - base) * stride).view(np.int64)]


def deal_sorted(k: sig.DealSorted, items: slice) -> None:
    batch, ranks, batches, steps = (u64(each.value) for each in (k.batch, k.ranks, k.batches, k.steps))
    size = batch * ranks * batches
    step, slot = np.divmod(common.locate(k.rank_slice, items), size)
    start, rank = step // steps * steps * size, slot // batch % ranks
    turn = slot // (batch * ranks) * batch + slot % batch
    step = common.permuted(
        step % steps, steps, *common.random_bits(k.seed, k.domain, start + u64(k.position))
    )
    place = start + step * size + turn * ranks + np.where(turn & _ONE, ranks - _ONE - rank, rank)
    raw_array(k.out)[items] = start + raw_array(k.order).ravel()[place.view(np.int64)]
