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

import numpy as np

from gpusampler.backends.base import Array
from gpusampler.blend.interleave import HALF, LEAF, NODE_WORDS, ONE, fraction, from_left


class SharePlace(NamedTuple):
    """The weights in force, the debts in units of 2^-64 from when they began, and the items since."""

    weights: tuple[int, ...]
    debts: tuple[int, ...]
    done: int = 0

    def with_weights(self, weights: tuple[int, ...]) -> SharePlace:
        """Go on under these weights. If they are the same, nothing changes."""
        if weights == self.weights:
            return self
        if not self.done:
            return SharePlace(weights, self.debts)
        due, total, counts = self.done * ONE, sum(self.weights), tree_of(self).counts(self.done)
        parts = zip(self.debts, self.weights, counts, strict=True)
        return SharePlace(
            weights, tuple([debt + due * weight // total - count * ONE for debt, weight, count in parts])
        )


class ShareTree:
    """A node is known by where it splits the sources that have a weight; the first half is the larger."""

    def __init__(self, weights: Sequence[int], debts: Sequence[int]) -> None:
        self._size = len(weights)
        self._sources = list(itertools.compress(range(len(weights)), weights))
        sums = [0, *itertools.accumulate(itertools.compress(weights, weights))]
        owed = [0, *itertools.accumulate(itertools.compress(debts, weights))]
        self._fractions, self._offsets = [0] * len(self._sources), [0] * len(self._sources)
        for low, split, high in _splits(len(self._sources)):
            left = fraction(sums[split] - sums[low], sums[high] - sums[low])
            offset = HALF + owed[split] - owed[low] - (left * (owed[high] - owed[low]) >> 64)
            self._fractions[split] = left
            self._offsets[split] = 0 if offset < 0 else offset if offset < ONE else ONE - 1

    def counts(self, items: int) -> list[int]:
        """Return how many of the first `items` each source gives."""
        given = [items] * len(self._sources)  # under a node, kept at its first source
        for low, split, _ in _splits(len(given)) if items else ():
            left = from_left(given[low], self._fractions[split], self._offsets[split])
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
            left = from_left(items, self._fractions[split], self._offsets[split])
            low, high, items = (low, split, left) if place < split else (split, high, items - left)
        return items

    def for_kernel(self, skips: Sequence[int]) -> tuple[Array, int, int]:
        """Return the table of nodes, the root and its skip. A source's items count on from its skip."""
        sources, count = self._sources, len(self._sources)
        # What a child is called, and its skip: first for the nodes, by their splits, and then for the leaves.
        names = np.array(
            [*range(0, NODE_WORDS * count, NODE_WORDS), *[LEAF | each for each in sources]], np.uint64
        )
        before = np.array([0] * count + [skips[each] for each in sources], np.int64).view(np.uint64)
        children, root = _children(count)
        nodes = np.array([self._fractions, self._offsets], np.uint64).T
        table = np.hstack([nodes, names[children], before[children]]).ravel()
        return table, int(names[root]), int(before[root])


def tree_of(shares: SharePlace) -> ShareTree:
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


@functools.lru_cache(maxsize=8)
def _children(leaves: int) -> tuple[Array, int]:
    """Return each node's two children, and the root. A node goes by its split, and leaf i by `leaves` + i."""

    def child(low: int, high: int) -> int:
        return (low + high + 1) // 2 if high - low > 1 else leaves + low

    children = [(0, 0)] * leaves
    for low, split, high in _splits(leaves):
        children[split] = child(low, split), child(split, high)
    return np.array(children), child(0, leaves)
