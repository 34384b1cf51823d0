"""Batches of samples whose lengths add up to a budget.

Fill alone is easy. Each row should also be a cross-section of the data, since steps of only long or only
short samples make the loss swing, and make ranks wait for each other. So samples are *dealt*, longest first,
to the emptiest of a fixed number of rows. Where few samples fit a row that wastes room, and *best fit
decreasing* takes over. Both work on patterns of rows that are alike, so neither looks at single samples.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import numpy as np

from gpusampler import checks
from gpusampler.backends.base import Array
from gpusampler.items.base import Histogram, Items
from gpusampler.items.budget import BudgetRows, TokenBudget
from gpusampler.items.rows import Patterns, running
from gpusampler.schedules import Discrete

_FILLS = (998, 995)  # in thousandths: the first that dealing reaches is taken
_DEALING_MAY_COST = 250  # one row in this many, over best fit
_MOST_LENGTHS = 1 << 14
_FEW_A_LENGTH = 8  # with fewer samples of each length, laps would hardly differ


@dataclass(frozen=True)
class Packed(TokenBudget):
    """A row is samples whose `lengths` add up to at most `max_tokens`, for a collator that does not pad.

    Args:
        rows: The rows in a batch, one after another in one flat list. A `Discrete` of ints is a warm-up.
        mix_lengths: Keep long and short samples together in every row, even where that fills rows less.
        max_samples: The most samples in a row.
        too_long: What to do with a sample that does not fit: `"error"`, `"drop"`, or `"alone"`, which gives
            it a row of its own for the collator to cut.
    """

    _: KW_ONLY
    max_samples: int | None = None
    too_long: str = "error"
    rows: int | Discrete = 1
    mix_lengths: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["mix_lengths"] = checks.flag("mix_lengths", self.mix_lengths)
        if callable(self.rows) and not isinstance(self.rows, Discrete):
            raise TypeError(f"rows must be an int, or a Discrete of ints for a warm-up; found {self.rows!r}")
        if not isinstance(self.rows, Discrete):
            vars(self)["rows"] = checks.integer("rows", self.rows, 1, 2**28)
        for _, rows in self.rows._changes() if isinstance(self.rows, Discrete) else ():
            checks.integer("rows", rows, 1, 2**28)

    def _rows(self, unit: int) -> Items:
        return PackedRows(self, unit)

    @property
    def _items_a_batch(self) -> int | Discrete:
        return self.rows


class PackedRows(BudgetRows):
    """With a budget of 10, the lengths 7, 6, 3, 2, 1, 1 make the rows 7, 2, 1 and 6, 3, 1."""

    def __init__(self, rule: Packed, unit: int) -> None:
        super().__init__(rule, unit, "Packed", *["mix_lengths"] * rule.mix_lengths)
        self._always_deals = rule.mix_lengths
        self.to_fill = "mix_lengths=False" * rule.mix_lengths

    def patterns(self, histogram: Histogram) -> Patterns:
        values, counts = histogram
        coarser = _coarser(_Groups(values[::-1], counts[::-1]))
        groups = next(each for each in coarser if len(each.lengths) <= _MOST_LENGTHS)
        packing = self._pack(groups)
        if len(groups.lengths) * _FEW_A_LENGTH > counts.sum():
            # Room that is left over anyway lets samples of nearly one length stand in for each other.
            rows = int(packing.rows.sum())
            fitting = [each for each in coarser if self._rows_at(each, _FILLS[0]) <= rows]
            for each in fitting[:-3:-1]:
                if 2 * len(each.lengths) <= len(groups.lengths) and (dealt := self._deal(each, rows)):
                    return dealt.patterns(each)
        return packing.patterns(groups)

    def _rows_at(self, groups: _Groups, fill: int) -> int:
        by_tokens = -(-1000 * int(groups.lengths @ groups.counts) // (fill * self.budget))
        return max(by_tokens, -(-int(groups.counts.sum()) // self.most_samples))

    def _pack(self, groups: _Groups) -> _Packing:
        fewest = self._rows_at(groups, 1000)
        # Rounding the number of rows up can only be afforded where it is the fewest possible.
        tried = sorted({max(fewest, self._rows_at(groups, fill) - 1) for fill in _FILLS})
        for rows in tried:
            if dealt := self._deal(groups, rows):
                return dealt
        if self._always_deals:
            return self._deal_to_fewest(groups, tried[-1])
        best = self._best_fit(groups)
        fewest = int(best.rows.sum())
        for rows in sorted({fewest, fewest + fewest // _DEALING_MAY_COST}):
            if rows > tried[-1] and (dealt := self._deal(groups, rows)):
                return dealt
        return best

    def _deal_to_fewest(self, groups: _Groups, too_few: int) -> _Packing:
        """Search for a number of rows that dealing fits, to within one part in `_DEALING_MAY_COST`."""
        total, more = int(groups.counts.sum()), too_few // _DEALING_MAY_COST + 1
        while not (best := self._deal(groups, enough := min(too_few + more, total))):
            too_few, more = enough, 2 * more
        while enough - too_few > too_few // _DEALING_MAY_COST + 1:
            rows = (too_few + enough) // 2
            dealt = self._deal(groups, rows)
            too_few, enough, best = (too_few, rows, dealt) if dealt else (rows, enough, best)
        return best

    def _deal(self, groups: _Groups, count: int) -> _Packing | None:
        """Deal to `count` rows, in rounds of one sample for each of the emptiest; None if they overflow."""
        # One more group, which has no end and no length, stands for what lies beyond the last sample.
        bounds, lengths = np.append(running(groups.counts), 2**62), np.append(groups.lengths, 0)
        total, most, rounds, dealt, made = int(bounds[-2]), self.most_samples, [], 0, 0
        narrow = np.min_scalar_type(2 * self.budget)  # 16 bits sort several times faster
        patterns = np.array([[0], [count], [0], [-1]], np.int64)  # load, rows, samples and last addition
        while dealt < total and count <= total:
            key = patterns[0].astype(narrow)
            key[patterns[2] >= most] += self.budget
            patterns = patterns.take(key.argsort(kind="stable"), axis=1)
            load, rows, samples, _ = patterns
            edges = running(rows) + dealt  # of the samples that each pattern is meant
            meant = bounds.searchsorted(edges, side="right") - 1
            # A row waits if the emptiest would still be emptier after getting the sample meant for this one.
            waits = (load - load[0] >= groups.lengths.take(meant[:-1], mode="clip")) | (samples >= most)
            served = int(waits.argmax()) or len(waits)
            width = int(edges[served]) - dealt
            each = (int(bounds[meant[0] + 1]) - dealt) // width  # if one length lasts for whole rounds
            if each > 1 and served < len(waits) and samples[served] < most:
                each = min(each, int(load[served] - load[0]) // int(lengths[meant[0]]))
            each = max(min(each, most - int(samples[:served].max())), 1) if each > 1 else 1

            patterns, group = _cut(patterns, edges[: served + 1], meant[: served + 1], bounds)
            group = group[: group.searchsorted(len(groups.counts))]
            given = patterns[:, : len(group)]
            rounds.append((given[3].copy(), group, np.full(len(group), each)))
            given[0] += lengths.take(group) * each
            given[2] += each
            given[3] = np.arange(made, made + len(group))
            if given[0].max() > self.budget:
                return None
            dealt, made = dealt + width * each, made + len(group)
        return (
            _Packing(patterns[1], patterns[3], *map(np.concatenate, zip(*rounds, strict=True)))
            if rounds
            else None
        )

    def _best_fit(self, groups: _Groups) -> _Packing:
        """Put each sample, longest first, into the fullest row that has room for it."""
        most = self.most_samples
        patterns = [(self.budget, -1, 0, 2**62)]  # room, last addition, samples and rows; ascending
        additions: list[tuple[int, int, int]] = []
        for group, (length, left) in enumerate(
            zip(groups.lengths.tolist(), groups.counts.tolist(), strict=True)
        ):
            while left:
                room, last, samples, rows = patterns.pop(bisect.bisect_left(patterns, (length,)))
                each = min(room // length, most - samples, left)
                used = min(rows, left // each)
                if used < rows:
                    bisect.insort(patterns, (room, last, samples, rows - used))
                room = room - each * length if samples + each < most else 0
                bisect.insort(patterns, (room, len(additions), samples + each, used))
                additions.append((last, group, each))
                left -= used * each
        _, lasts, _, counts = np.array(patterns[:-1], np.int64).T
        return _Packing(counts, lasts, *np.array(additions, np.int64).T)


def _cut(patterns: Array, edges: Array, meant: Array, bounds: Array) -> tuple[Array, Array]:
    """Cut the first patterns, whose rows are meant the samples between `edges`, where a group ends.

    `meant` is the group at each edge. Return all patterns, and the group of each piece of the first ones.
    """
    served, more = len(edges) - 1, meant[1:] - meant[:-1] - (bounds.take(meant[1:]) == edges[1:])
    cut = np.repeat(np.arange(served), more)  # a pattern stands here once for each cut
    if not len(cut):
        return patterns, meant[:-1]
    places = cut + np.arange(1, len(cut) + 1)  # of the pieces that are not their pattern's first
    added = np.zeros(patterns.shape[1] + len(cut), np.int64)
    added[places] = 1
    owner = np.arange(len(added)) - added.cumsum()
    group, starts = (each.take(owner[: served + len(cut)]) for each in (meant, edges))
    group[places] += np.arange(1, len(cut) + 1) - cut.searchsorted(cut)
    starts[places] = bounds[group[places]]
    patterns = patterns.take(owner, axis=1)
    patterns[1, : len(group)] = np.append(starts[1:], edges[-1]) - starts
    return patterns, group


class _Groups(NamedTuple):
    """Samples by length, longest first. Those of a group count as long as its longest."""

    lengths: Array
    counts: Array


def _coarser(groups: _Groups) -> Iterator[_Groups]:
    """Yield the groups, and then again with lengths that agree in ever fewer leading bits as one."""
    yield groups
    widths = np.frexp(groups.lengths - 1)[1].astype(np.int64)
    for bits in range(int(widths[0]) - 1, 1, -1):
        dropped = np.maximum(widths - bits, 0)
        firsts = np.flatnonzero(np.diff((groups.lengths - 1) >> dropped << dropped, prepend=-1))
        yield _Groups(groups.lengths[firsts], np.add.reduceat(groups.counts, firsts))


class _Packing(NamedTuple):
    """Patterns as chains of additions.

    Addition a puts `count[a]` of `group[a]` after addition `before[a]`.
    """

    rows: Array
    last: Array
    before: Array
    group: Array
    count: Array  # type: ignore[assignment]

    def patterns(self, groups: _Groups) -> Patterns:
        pattern, addition, owners, chains = np.arange(len(self.rows)), self.last, [], []
        while len(pattern):
            owners.append(pattern)
            chains.append(addition)
            addition = self.before[addition]
            if addition.min() < 0:
                pattern, addition = pattern[addition >= 0], addition[addition >= 0]
        entries = np.bincount(np.concatenate(owners))
        ends, addition = entries.cumsum(), np.empty(sum(map(len, chains)), np.int64)
        for back, (pattern, chain) in enumerate(zip(owners, chains, strict=True), 1):
            addition[ends[pattern] - back] = chain
        group, count = self.group.astype(np.uint16)[addition], self.count[addition]
        # The entries of a group take its members one after another.
        by_group, first = np.argsort(group, kind="stable"), np.empty_like(count)
        used = (np.repeat(self.rows, entries) * count)[by_group]
        first[by_group] = used.cumsum() - used - np.repeat(running(groups.counts)[:-1], np.bincount(group))
        return Patterns(
            self.rows, entries, running(groups.counts[::-1]), len(groups.counts) - 1 - group, first, count
        )
