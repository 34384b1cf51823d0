"""The kernels that read plans: from rows, and from batches of different labels, to their samples."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpusampler.backends import signatures as sig
from gpusampler.backends.base import Array, raw_array
from gpusampler.backends.numpy import common
from gpusampler.backends.numpy.blend import first_not, ids_at, words_at
from gpusampler.backends.numpy.common import u64

_ONE, _SET = u64(1), u64(sig.SET)
_CELL_STARTS, _CELL_PLACES = range(2)
_FIRST_ROWS, _FIRST_ENTRIES, _COSTS, _ENDS, _GROUPS, _FIRST_MEMBERS, _BOUNDS = range(2, 9)
_NUMBERS, _FIRST_CELLS, _CELLS_EACH, _FIRST_IN_CLASS = range(2, 6)
_CLASS_STARTS, _CLASS_SIZES, _STRIDES, _STARTS, _SIZES = range(6, 11)


class _Plans:
    """The plan of each of some rows. `row` is its number there."""

    def __init__(self, plans: sig.Plans, rows: Array) -> None:
        assert plans.directory is not None
        assert plans.table is not None
        self._ids, self._table = plans.ids, raw_array(plans.table)
        directory = raw_array(plans.directory).reshape(plans.count, -1)
        self.number = np.searchsorted(directory[:, 1], rows, side="right")
        first_row, _, self._start, self._first_id, self._base, self.name = directory[self.number].T
        self.row = rows - first_row
        self._about: dict[int, Array] = {}

    def _column(self, column: int) -> Array:
        if column not in self._about:
            self._about[column] = words_at(self._table, self._start + u64(4 * column), 4)
        return self._about[column]

    def count(self, column: int) -> Any:
        return self._column(column)[3]

    def at(self, column: int, i: Any) -> Any:
        first, bits, mask, _ = self._column(column)
        bit = first + i * bits
        return self._table[(self._start + (bit >> u64(6))).view(np.int64)] >> (bit & u64(63)) & mask

    def range_of(self, column: int, x: Array) -> Array:
        return first_not(lambda i: self.at(column, i + _ONE) <= x, self.count(column) - u64(2))

    def indices(self, x: Array) -> Any:
        cell = self.range_of(_CELL_STARTS, x)
        place = x - self.at(_CELL_STARTS, cell) + self.at(_CELL_PLACES, cell)
        return self._base + ids_at(self._first_id + place, self._ids)


def size_rows(k: sig.SizeRows, items: slice) -> None:
    plan = _Plans(k.plans, raw_array(k.rows)[items])
    pattern = plan.range_of(_FIRST_ROWS, plan.row)
    last = plan.at(_FIRST_ENTRIES, pattern + _ONE) - _ONE
    raw_array(k.out)[items] = plan.at(_COSTS, pattern) if k.by_cost else plan.at(_ENDS, last)
    if k.found is not None:
        raw_array(k.found).reshape(-1, 2)[items] = np.column_stack([plan.number.astype(u64), pattern])


def fill_rows(k: sig.FillRows, items: slice) -> None:
    places, ends = common.numbers(items), raw_array(k.ends)
    row = np.searchsorted(ends, places, side="right")
    plan, pattern = _Plans(k.plans, raw_array(k.rows)[row]), raw_array(k.found)[2 * row + 1]
    slot, start = places - ends[row - 1] * (row > 0), plan.at(_FIRST_ENTRIES, pattern)
    last = plan.at(_FIRST_ENTRIES, pattern + _ONE) - _ONE - start
    entry = start + first_not(lambda i: plan.at(_ENDS, start + i) <= slot, last)
    begin = plan.at(_ENDS, entry - (entry > start)) * (entry > start)
    copy, number = plan.row - plan.at(_FIRST_ROWS, pattern), plan.at(_GROUPS, entry)
    group = plan.at(_BOUNDS, number)
    size = plan.at(_BOUNDS, number + _ONE) - group
    member = (plan.at(_FIRST_MEMBERS, entry) + copy * (plan.at(_ENDS, entry) - begin) + slot - begin) % size
    place = group + plan.at(_CELL_PLACES, u64(0)) * (plan.count(_CELL_PLACES) == 1)
    key = common.random_bits(k.seed, k.domain, raw_array(k.keys)[row] + place)
    raw_array(k.out)[items] = plan.indices(group + common.permuted(member, size, *key))


class _Sets:
    """The set of each of some batches, which is its batch number `batch` of `size`."""

    def __init__(self, meetings: sig.Meetings, item: Array) -> None:
        self._meetings, self._key = meetings, raw_array(meetings.keys)[item]
        self.plan = _Plans(meetings.plans, raw_array(meetings.rows)[item])
        self._batches, self.count, self._unturned = (self.plan.at(_NUMBERS, u64(i)) for i in range(3))
        self.batch, self.number = np.divmod(self.plan.row, self.count)
        self.size = (self._batches - _ONE - self.number) // self.count + _ONE

    def random(self, use: int, position: Array) -> tuple[Array, Array]:
        return common.random_bits(self._meetings.seed, self._meetings.domain + use, self._key + position)

    def locate(self, x: Array) -> tuple[Array, ...]:
        """Return the segment of each set's cell x, its label's place there, and its place in the label."""
        down = x % self.size * self.count
        start, width = x // self.size * self._batches + down, np.minimum(self.count, self._batches - down)
        turn = common.multiply_high(self.random(0, start)[0], width) * (start >= self._unturned)
        cell = start + (self.number + turn) % width
        segment = self.plan.range_of(_FIRST_CELLS, cell)
        cell -= self.plan.at(_FIRST_CELLS, segment)
        return segment, *np.divmod(cell, self.plan.at(_CELLS_EACH, segment))


def key_labels(k: sig.KeyLabels, items: slice) -> None:
    groups = u64(k.meetings.groups.value)
    item, x = np.divmod(common.numbers(items), _SET * groups)
    sets = _Sets(k.meetings, item.view(np.int64))
    used = x < sets.size * groups
    segment, label, _ = sets.locate(x * used)
    cell = sets.plan.at(_FIRST_CELLS, segment) + label * sets.plan.at(_CELLS_EACH, segment)
    key = sets.random(1, cell * sets.count + sets.number)[0] & u64(2**32 - 1)
    raw_array(k.out)[items] = np.where(used, key, u64(2**32))


def _cells_taken(k: sig.FillDistinct, sets: _Sets, item: Array, column: Array) -> Any:
    groups, keys, order = k.meetings.groups.value, k.keys.numpy(), k.order.numpy().ravel()
    random = sets.random(2, sets.number * u64(groups) + column)[0]
    column, height, batch = (each.view(np.int64) for each in (column, sets.size, sets.batch))
    start, top = item * sig.SET * groups, column * height

    def key(place: Array) -> Any:
        return keys[start + order[start + place.clip(0, height * groups - 1)]]

    low, high, above, below = np.zeros_like(height), height.copy(), key(top - 1), key(top + height)
    for _ in range(sig.SET):
        low += (column > 0) & (low < high) & (key(top + low) == above)
    for _ in range(sig.SET):
        high -= (column + 1 < groups) & (low < high) & (key(top + high - 1) == below)
    turn = common.multiply_high(random, (high - low).view(u64)).view(np.int64)
    turned = low + (batch - low + turn) % np.maximum(high - low, 1)
    return order[start + top + np.where((low <= batch) & (batch < high), turned, batch)].view(u64)


def fill_distinct(k: sig.FillDistinct, items: slice) -> None:
    size = u64(k.size.value)
    cell, member = np.divmod(common.numbers(items), size)
    item, column = np.divmod(cell, u64(k.meetings.groups.value))
    item = item.view(np.int64)
    sets = _Sets(k.meetings, item)
    plan, (segment, label, within) = sets.plan, sets.locate(_cells_taken(k, sets, item, column))
    first, label = plan.at(_CLASS_STARTS, segment), label + plan.at(_FIRST_IN_CLASS, segment)
    label = first + common.permuted(label, plan.at(_CLASS_SIZES, segment), *sets.random(3, first))
    labelled = plan.count(_SIZES) > 0
    samples = np.where(labelled, plan.at(_SIZES, label), _ONE)
    start = np.where(labelled, plan.at(_STARTS, label), label)
    group = raw_array(k.laps)[item] * plan.at(_STRIDES, segment) + within
    done, group = np.divmod(group, (samples - _ONE) // size + _ONE)
    key = common.random_bits(k.meetings.seed, u64(k.walk_domain) | plan.name, (start << u64(32)) + done)
    raw_array(k.out)[items] = plan.indices(
        start + common.permuted((group * size + member) % samples, samples, *key)
    )
