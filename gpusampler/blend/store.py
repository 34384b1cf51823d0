"""The ids and the plans of several sources, joined on the device so that one launch serves them all."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from gpusampler.backends import Backend
from gpusampler.backends import signatures as sig
from gpusampler.backends.base import Array
from gpusampler.blend.members import Arranged, Members, Plan
from gpusampler.streams.columns import summarize
from gpusampler.streams.sorting import gather, keep_unflagged


class Store:
    """Holds some sources, by their numbers.

    `flag` is the bit that tells kernels an address is in this one. Of the sources that have `sizes`, those
    that are not `arranged` are all their samples.
    """

    def __init__(
        self,
        backend: Backend,
        flag: int,
        arranged: Mapping[int, Arranged],
        bases: Sequence[int],
        sizes: Sequence[int] = (),
    ) -> None:
        self.backend = backend
        self.members = dict(enumerate(map(Members.of_all, sizes)))
        self.members.update((source, each.members) for source, each in arranged.items())
        parts = {source: each.ids for source, each in arranged.items() if each.ids is not None}
        self._starts = dict(
            zip(parts, itertools.accumulate(map(len, parts.values()), initial=0), strict=False)
        )
        self._ids = _joined(backend, list(parts.values()))
        self._sums: dict[int, dict[int, int]] = {}
        self._plain: dict[int, int] = {}
        self.addresses = {source: flag | start for source, start in self._starts.items()}
        """Where each source's first item is. One that is missing has the ids 0, 1 and so on."""

        for source in parts:  # now, so that saving a state never waits for the device
            for pool in self.members[source].pools:
                self.digest(source, pool.samples)

        plans, first_rows, rows = [], {}, 0
        for source, each in arranged.items():
            if each.plans:
                first_rows[source] = flag | rows
                plans += [(plan, self.addresses.get(source, 0), bases[source]) for plan in each.plans]
                rows += sum(int(plan.rows.rows.sum()) for plan in each.plans)
        self.addresses.update(first_rows)
        table = backend.upload(_table(plans)) if plans else None
        self.for_kernel = sig.Plans(
            table, sum(len(plan.rows.rows) for plan, _, _ in plans), sig.Ids.of(self._ids)
        )

    def ids(self, source: int) -> Tensor | None:
        """Return a source's members, in their order; None stands for 0, 1 and so on."""
        if self._ids is None or source not in self._starts:
            return None
        return self._ids[self._starts[source] :][: self.members[source].everything.samples]

    def digest(self, source: int, samples: int) -> int:
        """Return a hash of a source's first members. Waits, unless they are a pool.

        It is 0 if they are 0, 1 and so on, whether or not the source keeps ids.
        """
        if source not in self._starts:
            return 0
        known = self._sums.setdefault(source, {0: 0})
        if samples not in known:
            ids, start = self.ids(source), next(each for each in reversed(known) if each < samples)
            assert ids is not None
            values, last = sig.Values.unsigned(ids), samples - 1
            least, most, rest = summarize(self.backend, values, samples, start)
            known[samples] = known[start] + rest & sig.MASK
            maybe_plain = source not in self._plain and (least, most) == (start, last)
            if maybe_plain and summarize(self.backend, values, samples, last)[0] == last:
                self._plain[source] = _in_their_own_places(self.backend, ids)
        return 0 if samples <= self._plain.get(source, 0) else known[samples]


def _in_their_own_places(backend: Backend, ids: Tensor) -> int:
    """Return how many of the first ids are 0, 1 and so on. Waits."""
    both = ids, keep_unflagged(backend, backend.zeros(len(ids), torch.int16))
    low, high = 0, len(ids)
    while low < high:
        middle = (low + high + 1) // 2
        own, plain = (summarize(backend, sig.Values.unsigned(each), middle, low) for each in both)
        low, high = (middle, high) if own == plain else (low, middle - 1)
    return low


def _joined(backend: Backend, parts: list[Tensor]) -> Tensor | None:
    if len(parts) <= 1:
        return parts[0] if parts else None
    if any(part.dtype == torch.int64 for part in parts):
        parts = [gather(backend, sig.Values.unsigned(part)) for part in parts]
    joined = backend.empty(sum(map(len, parts)), parts[0].dtype)
    for part, place in zip(parts, joined.split(list(map(len, parts))), strict=True):
        place.copy_(part)
    return joined


def _table(plans: list[tuple[Plan, int, int]]) -> Array:
    """Return the table of `Plans` in `kernels/rows.h`, from plans with their ids' address and their base."""
    rows, entries, group, group_size, first, count = map(
        np.concatenate, zip(*(p.rows for p, _, _ in plans), strict=True)
    )
    cells = np.concatenate([np.stack([plan.cell_ends, plan.shifts], axis=1) for plan, _, _ in plans])
    first_entry, ends = entries.cumsum() - entries, count.cumsum()
    ends -= np.repeat((ends - count)[first_entry], entries)
    entry_rows = np.stack([ends - count, ends, group, group_size, first], axis=1)

    entries_at = len(rows) * (1 + sig.PATTERN_WORDS)
    sizes = np.array([len(plan.cell_ends) for plan, _, _ in plans])
    places = np.array([(ids, base) for _, ids, base in plans], np.uint64).view(np.int64)
    by_plan = np.column_stack(
        [places, entries_at + entry_rows.size + 2 * (sizes.cumsum() - sizes), sizes - 1]
    )
    own = [
        rows.cumsum() - rows,
        ends[first_entry + entries - 1],
        entries_at + sig.ENTRY_WORDS * first_entry,
        entries - 1,
    ]
    pattern_rows = np.column_stack(
        [*own, np.repeat(by_plan, [len(plan.rows.rows) for plan, _, _ in plans], axis=0)]
    )
    return np.concatenate(
        [rows.cumsum() - 1, pattern_rows.ravel(), entry_rows.ravel(), cells.ravel()], dtype=np.int64
    )
