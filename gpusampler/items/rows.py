"""Rows of samples as items, planned as patterns. `kernels/rows.h` expands them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from torch import Tensor

from gpusampler.backends import Backend
from gpusampler.backends import signatures as sig
from gpusampler.backends.base import Array
from gpusampler.items.base import Drawn, Histogram, Items, Plan
from gpusampler.streams.base import Purpose


class Patterns(NamedTuple):
    """Pattern p stands for `rows[p]` rows that are alike, and owns the next `entries[p]` entries.

    Group g is the samples from `bounds[g]` to before `bounds[g + 1]`, and every lap numbers them anew. Entry
    e gives each row `count[e]` samples of `group[e]`: the first row from number `first[e]` on, and each
    later row the next ones, round and round.
    """

    rows: Array
    entries: Array
    bounds: Array
    group: Array
    first: Array
    count: Array  # type: ignore[assignment]


class Rows(Items, ABC):
    """A subclass says what it `reads`, has an `identity`, and turns a histogram into patterns."""

    @abstractmethod
    def patterns(self, histogram: Histogram) -> Patterns:
        """Return rows that use every sample."""

    def cost(self, lengths: Array) -> Array:
        """Return what a sample costs in a group whose longest has each of these lengths."""
        return np.zeros_like(lengths)

    def plan(self, histogram: Histogram) -> Plan:
        rows, entries, bounds, group, first, count = self.patterns(histogram)
        first_entries, ends = running(entries), count.cumsum()
        starts = first_entries[:-1]
        ends -= np.repeat(ends[starts] - count[starts], entries)
        longest = histogram.values[np.searchsorted(histogram.counts.cumsum(), bounds[1:])]
        costs = np.add.reduceat(self.cost(longest)[group] * count, starts)
        columns = running(rows), first_entries, costs, ends, group, first, bounds
        return Plan(int(rows.sum()), int(rows @ ends[first_entries[1:] - 1]), columns)

    def empty(self, backend: Backend, count: int) -> Drawn:
        return Drawn(backend.empty(count), backend.empty(count))

    def expand(self, backend: Backend, plans: sig.Plans, seed: int, drawn: Drawn) -> tuple[Tensor, Array]:
        """That waits for the rows' sizes."""
        assert drawn.keys is not None
        found = backend.empty(2 * len(drawn.items))
        ends = _ends(backend, plans, drawn, found)
        on_host = backend.send_to_host(ends)()
        out, domain = backend.empty(int(on_host[-1])), Purpose.MEMBER.domain()
        kernel = sig.FillRows(out, ends, found, drawn.keys, len(ends), plans, seed, domain, drawn.items)
        backend.launch(kernel, len(out), work=16 * len(out))
        return out, on_host

    def samples(self, backend: Backend, plans: sig.Plans, drawn: Drawn) -> int:
        return int(backend.send_to_host(_ends(backend, plans, drawn, None)[-1:])()[0])

    def costs(self, backend: Backend, plans: sig.Plans, drawn: Drawn) -> Tensor:
        out = backend.empty(len(drawn.items))
        backend.launch(sig.SizeRows(out, None, drawn.items, plans, by_cost=True), len(out))
        return out


def running(counts: Array) -> Array:
    """Return 0, and then the running sums."""
    return np.concatenate([[0], counts.cumsum()])


def _ends(backend: Backend, plans: sig.Plans, drawn: Drawn, found: Tensor | None) -> Tensor:
    ends = backend.empty(len(drawn.items))
    backend.launch(sig.SizeRows(ends, found, drawn.items, plans), len(ends))
    backend.accumulate(ends)
    return ends
