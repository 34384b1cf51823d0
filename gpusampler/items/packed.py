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

from gpusampler.backends.base import Array
from gpusampler.items.rule import RowPlan, TokenBudget

_FILLS = (998, 995)  # in thousandths: the first that dealing reaches is taken
_DEALING_MAY_COST = 250  # one row in this many, over best fit
_MOST_LENGTHS = 1 << 14
_FEW_A_LENGTH = 8  # with fewer samples of each length, laps would hardly differ


@dataclass(frozen=True)
class Packed(TokenBudget):
    """A batch is samples whose `lengths` add up to at most `max_tokens`, for a collator that does not pad.

    Args:
        max_samples: The most samples in a batch.
        too_long: What to do with a sample that does not fit: `"error"`, `"drop"`, or `"alone"`, which gives
            it a batch of its own for the collator to cut.
    """

    _: KW_ONLY
    max_samples: int | None = None
    too_long: str = "error"

    def _plan(self, values: Array, counts: Array) -> RowPlan:
        coarser = _coarser(_Groups(values[::-1], counts[::-1]))
        groups = next(each for each in coarser if len(each.lengths) <= _MOST_LENGTHS)
        packing = self._pack(groups)
        if len(groups.lengths) * _FEW_A_LENGTH > counts.sum():
            # Room that is left over anyway lets samples of nearly one length stand in for each other.
            rows = int(packing.rows.sum())
            fitting = [each for each in coarser if self._rows_at(each, _FILLS[0]) <= rows]
            for each in fitting[:-3:-1]:
                if 2 * len(each.lengths) <= len(groups.lengths) and (dealt := self._deal(each, rows)):
                    return dealt.plan(each)
        return packing.plan(groups)

    def _identity(self) -> str:
        return f"Packed({self.max_tokens}, {self._most_samples})"

    def _rows_at(self, groups: _Groups, fill: int) -> int:
        by_tokens = -(-1000 * int(groups.lengths @ groups.counts) // (fill * self.max_tokens))
        return max(by_tokens, -(-int(groups.counts.sum()) // self._most_samples))

    def _pack(self, groups: _Groups) -> _Packing:
        fewest = self._rows_at(groups, 1000)
        # Rounding the number of rows up can only be afforded where it is the fewest possible.
        tried = sorted({max(fewest, self._rows_at(groups, fill) - 1) for fill in _FILLS})
        for rows in tried:
            if dealt := self._deal(groups, rows):
                return dealt
        best = self._best_fit(groups)
        fewest = int(best.rows.sum())
        for rows in sorted({fewest, fewest + fewest // _DEALING_MAY_COST}):
            if rows > tried[-1] and (dealt := self._deal(groups, rows)):
                return dealt
        return best

    def _deal(self, groups: _Groups, count: int) -> _Packing | None:
        """Deal to `count` rows, in rounds of one sample for each of the emptiest; None if they overflow."""
        ends, dealt, made = groups.counts.cumsum(), 0, 0
        total, most, rounds = int(ends[-1]), self._most_samples, []
        patterns = np.array([[0], [count], [0], [-1]], np.int64)  # load, rows, samples and last addition
        while dealt < total and count <= total:
            patterns = patterns[:, np.argsort(patterns[0] + (patterns[2] >= most) * 2**40, kind="stable")]
            load, rows, samples, _ = patterns
            reach = rows.cumsum()
            # A row waits if the emptiest would still be emptier after getting the sample meant for this one.
            next_up = np.searchsorted(ends, np.minimum(dealt + reach - rows, total - 1), side="right")
            waits = (load - load[0] >= groups.lengths[next_up]) | (samples >= most)
            served = int(waits.argmax()) if waits.any() else len(waits)
            width, length = int(reach[served - 1]), int(groups.lengths[next_up[0]])
            each = min((int(ends[next_up[0]]) - dealt) // width, most - int(samples[:served].max()))
            if served < len(waits) and samples[served] < most:
                each = min(each, int(load[served] - load[0]) // length)
            each = max(each, 1)  # more than one only while a single length lasts for whole rounds

            inside = ends[next_up[0] : np.searchsorted(ends, dealt + width)] - dealt
            stops = np.union1d(reach[:served], inside)
            starts = np.concatenate([[0], stops[:-1]])
            pieces = patterns[:, np.searchsorted(reach, starts, side="right")]
            pieces[1] = stops - starts
            group = np.searchsorted(ends, dealt + starts[starts < total - dealt], side="right")
            given = pieces[:, : len(group)]
            rounds.append(np.stack([given[3], group, np.full_like(group, each)]))
            given[0] += groups.lengths[group] * each
            given[2] += each
            given[3] = made + np.arange(len(group))
            if given[0].max() > self.max_tokens:
                return None
            patterns = np.concatenate([pieces, patterns[:, served:]], axis=1)
            dealt, made = dealt + width * each, made + len(group)
        return _Packing(patterns[1], patterns[3], *np.concatenate(rounds, axis=1)) if rounds else None

    def _best_fit(self, groups: _Groups) -> _Packing:
        """Put each sample, longest first, into the fullest row that has room for it."""
        most = self._most_samples
        patterns = [(self.max_tokens, -1, 0, 2**62)]  # room, last addition, samples and rows; ascending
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

    def plan(self, groups: _Groups) -> RowPlan:
        pattern, addition, owners, chains = np.arange(len(self.rows)), self.last, [], []
        while len(pattern):
            owners.append(pattern)
            chains.append(addition)
            addition = self.before[addition]
            pattern, addition = pattern[addition >= 0], addition[addition >= 0]
        owner = np.concatenate(owners[::-1])
        by_pattern = np.argsort(owner, kind="stable")
        owner, addition = owner[by_pattern], np.concatenate(chains[::-1])[by_pattern]
        group, count = self.group[addition], self.count[addition]
        # The entries of a group take its members one after another.
        ends, by_group = groups.counts.cumsum(), np.argsort(group, kind="stable")
        used, first = (self.rows[owner] * count)[by_group], np.empty_like(count)
        first[by_group] = used.cumsum() - used - (ends - groups.counts)[group[by_group]]
        return RowPlan(
            self.rows, np.bincount(owner), (ends[-1] - ends)[group], groups.counts[group], first, count
        )
