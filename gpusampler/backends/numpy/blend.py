"""The kernels of a blend: from slots to items, and from rows to their samples."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from gpusampler.backends import signatures as sig
from gpusampler.backends.base import Array, raw_array
from gpusampler.backends.numpy import common
from gpusampler.backends.numpy.common import u64

_ONE, _LEAF, _PLACE = u64(1), u64(2**63), u64(sig.IN_USUAL - 1)


def _words(table: Array, at: Array, count: int) -> Array:
    """Return the `count` words from each place on, as that many arrays."""
    words: Array = table[at.view(np.int64) + np.arange(count)[:, None]]
    return words


def _first_not(precedes: Callable[[Array], Array], last: Array) -> Array:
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
        fraction, offset, left, right, left_skip, right_skip = _words(table, at[inner], 6)
        low = p[:, inner] * fraction + offset
        lefts = common.multiply_high(p[:, inner], fraction) + (low < offset)
        goes_left = low[0] + fraction < low[0]
        p[:, inner] = np.where(goes_left, left_skip + lefts, right_skip + p[:, inner] - lefts)
        at[inner] = np.where(goes_left, left, right)
    return at - _LEAF, *p


def _in_blocks(x: Array, n: Array, key: Array, size: Array, window: Array, laps: sig.Laps) -> Array:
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


def _pick(laps: sig.Laps, source: Array, x: Array) -> tuple[Array, Array, Array]:
    """Return the address, the base and the key of each source's item number x."""
    table = raw_array(laps.table)
    phases, last, domain, style = _words(table, source * u64(sig.SOURCE_WORDS), 4)
    phase = _first_not(lambda i: table[(phases + u64(6) * (i + _ONE)).view(np.int64)] <= x, last)
    start, rest, root, skip, later, _ = _words(table, phases + u64(6) * phase, 6)
    in_lap = x - start < rest
    lap, within = np.divmod(x - start - rest, np.maximum(_words(table, later - _LEAF, 2)[1], _ONE))
    run, x = _descend(table, np.where(in_lap, root, later), np.where(in_lap, x - start + skip, within))
    address, size, shuffle, base = _words(table, run, 4)
    key = np.stack(common.random_bits(laps.seed, domain, shuffle + lap * ~in_lap))
    if (these := style == sig.SHUFFLED).any():
        x[these] = common.permuted(x[these], size[these], *key[:, these])
    if (these := style > sig.IN_ORDER).any():
        block, _, window = _words(table, style[these], 3)
        x[these] = _in_blocks(x[these], size[these], key[:, these], block, window, laps)
    return address + x, base, key[0]


def _ids_at(address: Array, usual: sig.Ids, carried: sig.Ids) -> Array:
    ids: Array = address & _PLACE
    for flag, store in ((sig.IN_USUAL, usual), (sig.IN_CARRIED, carried)):
        these = address & u64(flag) != 0
        ids[these] = common.look_up(store, ids[these])
    return ids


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
        style = _words(raw_array(k.laps.table), source * u64(sig.SOURCE_WORDS), 4)[3]
        x = np.where(style == sig.IN_ORDER, x - counts[0] + counts[1], x)
    address, base, key = _pick(k.laps, source, x)
    if k.keys is None:
        raw_array(k.out)[items] = base + _ids_at(address, k.usual, k.carried)
    else:
        raw_array(k.out)[items], raw_array(k.keys)[items] = address, key


def _by_store(plans: sig.BothPlans, rows: Array) -> list[tuple[Array, sig.Plans, Array]]:
    """Return which rows lie in each store that has any, the store, and its table."""
    stores = zip((rows < u64(sig.IN_CARRIED), rows >= u64(sig.IN_CARRIED)), plans, strict=True)
    return [
        (these, own, raw_array(own.table)) for these, own in stores if own.table is not None and these.any()
    ]


def size_rows(k: sig.SizeRows, items: slice) -> None:
    rows = raw_array(k.rows)[items]
    for these, plans, table in _by_store(k.plans, rows):
        pattern = plans.patterns + sig.PATTERN_WORDS * np.searchsorted(
            table[: plans.patterns], rows[these] & _PLACE
        )
        k.patterns.numpy()[items][these], raw_array(k.sizes)[items][these] = pattern, table[pattern + 1]


def fill_rows(k: sig.FillRows, items: slice) -> None:
    places, ends = common.numbers(items), raw_array(k.ends)
    row = np.searchsorted(ends, places, side="right")
    for these, _, table in _by_store(k.plans, raw_array(k.rows)[row]):
        raw_array(k.out)[items][these] = _samples(k, table, row[these], ends[row[these]] - places[these])


def _samples(k: sig.FillRows, table: Array, row: Array, from_end: Array) -> Array:
    first_row, samples, entries, last_entry, ids, base, cells, last_cell = _words(
        table, raw_array(k.patterns)[row], 8
    )
    slot, wide = samples - from_end, u64(sig.ENTRY_WORDS)
    entry = _first_not(lambda i: _words(table, entries + wide * i, 2)[1] <= slot, last_entry)
    begin, end, group, size, first = _words(table, entries + wide * entry, 5)
    member = (first + ((raw_array(k.rows)[row] & _PLACE) - first_row) * (end - begin) + slot - begin) % size
    x = group + common.permuted(
        member, size, *common.random_bits(k.seed, k.domain, raw_array(k.keys)[row] + group)
    )
    cell = _first_not(lambda i: _words(table, cells + i + i, 1)[0] <= x, last_cell)
    place = x + _words(table, cells + cell + cell, 2)[1]
    result: Array = base + _ids_at(ids + place, k.plans.usual.ids, k.plans.carried.ids)
    return result
