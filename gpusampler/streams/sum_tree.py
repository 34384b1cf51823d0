"""Draws from weights that change, through the sum tree of `kernels/tree.h`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpusampler.backends import Backend, forks
from gpusampler.backends import signatures as sig
from gpusampler.streams.base import Purpose
from gpusampler.streams.columns import Column, Loading, UserArray
from gpusampler.streams.order import Order

_MOST_ABOVE = 1 << 12  # nodes above a level that any backend takes at once


class SumTree:
    """All work is on the caller's stream, and no tensor is ever replaced, so a CUDA graph can hold them.

    A change takes several launches, between which the tree is unusable. A lock keeps other threads out,
    and if an interrupt cuts a change short, whatever uses the tree next makes it again.
    """

    def __init__(self, backend: Backend, weights: Column, seed: int) -> None:
        self.backend = backend
        n = weights.n
        height = max(1, -(-(n - 1).bit_length() // sig.FAN_BITS))
        shape = sig.Tree(backend.empty(0), n, height, 0)
        starts = [0, *itertools.accumulate(shape.padded_size(level) for level in range(height, -1, -1))]
        self._tree = shape._replace(nodes=backend.zeros(starts[-1]), leaves_from=starts[-2])
        self._level_from = starts[-2::-1]
        self.counters = backend.zeros(4)
        self._arrived = backend.zeros(min(starts[-2], _MOST_ABOVE), torch.int32)
        self._unfinished: Callable[[], None] | None = None
        self.lock = forks.Lock()
        self.reset(weights.values, seed, 0)

    def _finish(self) -> None:
        if change := self._unfinished:
            change()
            self._unfinished = None

    def _change(self, change: Callable[[], None]) -> None:
        with self.lock:
            self._finish()
            self._unfinished = change
            self._finish()

    def __getstate__(self) -> dict[str, Any]:
        with self.lock:
            self._finish()
            tree = self._tree._replace(nodes=self.backend.copy(self._tree.nodes))
            return {**vars(self), "_tree": tree}

    def reset(self, weights: sig.Values, seed: int, position: int) -> None:
        """Replace all weights, which must be valid, and the counters."""

        def change() -> None:
            self.backend.launch(sig.WriteLeaves(self._tree, sig.Entries(None, weights)), self._tree.n)
            self._sum_levels(None)
            self.counters.copy_(self.backend.upload(np.array([position, seed, 0, 0], np.uint64)))

        self._change(change)

    def update(self, ids: Tensor, weights: Tensor) -> None:
        entries = sig.Entries(ids, sig.Values.of(weights, real=True))

        def change() -> None:
            self.backend.launch(sig.ClaimLeaves(self._tree, entries, self.counters), ids.numel(), work=0)
            self.backend.launch(sig.WriteLeaves(self._tree, entries), ids.numel(), work=0)
            self._sum_levels(ids)

        self._change(change)

    def draw(self, count: int, offset: int, advance: int) -> Tensor:
        """Draw `count` ids from `offset` positions past the counter, then move the counter on."""
        out = self.backend.empty(count)
        kernel = sig.DrawTree(out, self._tree, self.counters, Purpose.PRIORITY.domain(), offset)
        with self.lock:
            self._finish()
            self.backend.launch(kernel, count, work=16 * count)
            self.move(advance)
        return out

    def move(self, positions: int) -> None:
        """Move the counter on, or back."""
        with self.lock:
            self.counters[sig.POSITION].add_(positions)

    def _sum_levels(self, ids: Tensor | None) -> None:
        """Recompute the nodes above some samples, or all. One launch does all the small levels."""
        tree, few = self._tree, self.backend.items_at_once
        for level in range(1, tree.height + 1):
            nodes, kernel = tree.size(level), sig.SumLevel(tree, None, level, self._level_from[level])
            if nodes <= few:
                self.backend.launch(kernel._replace(arrived=self._arrived), nodes)
                return
            if ids is None or nodes <= ids.numel():
                self.backend.launch(kernel, nodes)
            else:
                self.backend.launch(kernel._replace(ids=ids), ids.numel(), work=0)

    def chances(self, ids: Tensor) -> Tensor:
        out = self.backend.empty(ids.numel(), torch.float64)
        with self.lock:
            self._finish()
            self.backend.launch(sig.TreeChances(out, self._tree, ids), ids.numel())
        return out

    def weights(self) -> Tensor:
        """Return a copy of the leaves, on the device."""
        with self.lock:
            self._finish()
            leaves = self._tree.nodes[self._tree.leaves_from :][: self._tree.n]
            return self.backend.copy(leaves).view(torch.float64)


@dataclass(frozen=True)
class PriorityOrder(Order[SumTree]):
    """Each position is a draw by the weights as they are when it is drawn. These are the first weights."""

    weights: UserArray
    seed: int
    in_place = True
    bytes_a_sample = 9

    @property
    def arrays(self) -> Sequence[UserArray]:
        return [self.weights]

    def bind(self, loading: Loading) -> SumTree:
        return SumTree(loading.backend, loading.column(self.weights), self.seed)
