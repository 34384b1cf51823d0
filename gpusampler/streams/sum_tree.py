"""Draws from weights that change, through the sum tree of `kernels/tree.h`."""

from __future__ import annotations

import itertools

import numpy as np
import torch
from torch import Tensor

from gpusampler.backends import Backend
from gpusampler.backends import signatures as sig
from gpusampler.streams.base import Purpose
from gpusampler.streams.columns import Column

PADDING = -(2**63)
"""An id that an update skips without counting it as bad."""


class SumTree:
    """All work is on the caller's stream, and no tensor is ever replaced, so a CUDA graph can hold them."""

    def __init__(self, backend: Backend, weights: Column, seed: int) -> None:
        self.backend = backend
        n = weights.n
        height = max(1, -(-(n - 1).bit_length() // sig.FAN_BITS))
        shape = sig.Tree(backend.empty(0), n, height, 0)
        starts = [0, *itertools.accumulate(shape.padded_size(level) for level in range(height, -1, -1))]
        self._tree = shape._replace(nodes=backend.zeros(starts[-1]), leaves_from=starts[-2])
        self._level_from = starts[-2::-1]
        self.counters = backend.zeros(4)
        self.reset(weights.values, seed, 0)

    def reset(self, weights: sig.Values, seed: int, position: int) -> None:
        """Replace all weights, which must be valid, and the counters."""
        self.backend.launch(sig.WriteLeaves(self._tree, sig.Entries(None, weights)), self._tree.n)
        self._sum_levels(None)
        self.counters.copy_(self.backend.upload(np.array([position, seed, 0, 0], np.uint64)))

    def draw(self, count: int, offset: int, advance: int) -> Tensor:
        """Draw `count` ids from `offset` positions past the counter, then move the counter on."""
        out = self.backend.empty(count)
        kernel = sig.DrawTree(out, self._tree, self.counters, Purpose.PRIORITY.domain(), offset)
        self.backend.launch(kernel, count, work=16 * count)
        self.counters[sig.POSITION].add_(advance)
        return out

    def update(self, ids: Tensor, weights: Tensor) -> None:
        entries = sig.Entries(ids, sig.Values.of(weights, real=True))
        self.backend.launch(sig.ClaimLeaves(self._tree, entries, self.counters), ids.numel(), work=0)
        self.backend.launch(sig.WriteLeaves(self._tree, entries), ids.numel(), work=0)
        self._sum_levels(ids)

    def _sum_levels(self, ids: Tensor | None) -> None:
        for level in range(1, self._tree.height + 1):
            nodes, level_from = ((self._tree.n - 1) >> (sig.FAN_BITS * level)) + 1, self._level_from[level]
            if ids is None or nodes <= ids.numel():
                self.backend.launch(sig.SumLevel(self._tree, None, level, level_from), nodes)
            else:
                self.backend.launch(sig.SumLevel(self._tree, ids, level, level_from), ids.numel(), work=0)

    def chances(self, ids: Tensor) -> Tensor:
        out = self.backend.empty(ids.numel(), torch.float64)
        self.backend.launch(sig.TreeChances(out, self._tree, ids), ids.numel())
        return out

    def weights(self) -> Tensor:
        """Return a view of the leaves."""
        return self._tree.nodes[self._tree.leaves_from :][: self._tree.n].view(torch.float64)
