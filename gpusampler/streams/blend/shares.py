"""Which source gives each item, so that every stretch of the run meets the weights.

The sources that have a weight are the leaves of a balanced binary tree of interleaves. Rounding afresh at
each change of weights would let the errors add up. So each source has a *debt*, what it was due less what it
was given, and the next tree rounds in favour of those that are owed.
"""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from gpusampler.streams.blend.interleave import HALF, LEAF, NODE_WORDS, ONE, fraction, from_left


class Shares(NamedTuple):
    """The weights in force, the debts in units of 2^-64 from when they began, and the items since."""

    weights: tuple[int, ...]
    debts: tuple[int, ...]
    done: int = 0

    def with_weights(self, weights: tuple[int, ...]) -> Shares:
        """Go on under these weights. If they are the same, nothing changes."""
        if weights == self.weights:
            return self
        if not self.done:
            return Shares(weights, self.debts)
        due, total, counts = self.done * ONE, sum(self.weights), tree_of(self).counts(self.done)
        parts = zip(self.debts, self.weights, counts, strict=True)
        return Shares(
            weights, tuple([debt + due * weight // total - count * ONE for debt, weight, count in parts])
        )


class ShareTree:
    """A node is known by where it splits the sources that have a weight; the first half is the larger."""

    def __init__(self, weights: Sequence[int], debts: Sequence[int]) -> None:
        self._size = len(weights)
        self._sources = list(itertools.compress(range(len(weights)), weights))
        sums = [0, *itertools.accumulate(itertools.compress(weights, weights))]
        owed = [0, *itertools.accumulate(itertools.compress(debts, weights))]
        self._nodes = [(0, 0)] * len(self._sources)
        for low, split, high in _splits(len(self._sources)):
            left = fraction(sums[split] - sums[low], sums[high] - sums[low])
            offset = HALF + owed[split] - owed[low] - (left * (owed[high] - owed[low]) >> 64)
            self._nodes[split] = left, 0 if offset < 0 else offset if offset < ONE else ONE - 1

    def counts(self, items: int) -> list[int]:
        """Return how many of the first `items` each source gives."""
        given = [items] * len(self._sources)  # under a node, kept at its first source
        for low, split, _ in _splits(len(given)) if items else ():
            left = from_left(given[low], *self._nodes[split])
            given[low], given[split] = left, given[low] - left
        counts = [0] * self._size
        for source, count in zip(self._sources, given, strict=True):
            counts[source] = count
        return counts

    def count(self, source: int, items: int) -> int:
        """Return how many of the first `items` one source gives."""
        low, high, place = 0, len(self._sources), bisect.bisect_left(self._sources, source)
        if place == high or self._sources[place] != source:
            return 0
        while high - low > 1:
            split = (low + high + 1) // 2
            left = from_left(items, *self._nodes[split])
            low, high, items = (low, split, left) if place < split else (split, high, items - left)
        return items

    def for_kernel(self, skips: Sequence[int]) -> tuple[list[int], int, int]:
        """Return the nodes' words, the root and its skip. A source's items count on from its skip."""
        sources = self._sources
        words = [0] * (NODE_WORDS * len(sources))

        def child(low: int, high: int) -> tuple[int, int]:
            if high - low > 1:
                return NODE_WORDS * ((low + high + 1) // 2), 0
            return LEAF | sources[low], skips[sources[low]] % ONE

        for low, split, high in _splits(len(sources)):
            (left, left_skip), (right, right_skip) = child(low, split), child(split, high)
            at = NODE_WORDS * split
            words[at : at + NODE_WORDS] = *self._nodes[split], left, right, left_skip, right_skip
        return words, *child(0, len(sources))


def tree_of(shares: Shares) -> ShareTree:
    return _tree(shares.weights, shares.debts)


_tree = functools.lru_cache(maxsize=8)(ShareTree)


@functools.lru_cache(maxsize=8)
def _splits(leaves: int) -> list[tuple[int, int, int]]:
    """Return each node's first leaf, split and end. A node comes before its children."""
    ranges, nodes = [(0, leaves)], []
    for low, high in ranges:
        if high - low > 1:
            split = (low + high + 1) // 2
            nodes.append((low, split, high))
            ranges += (low, split), (split, high)
    return nodes
