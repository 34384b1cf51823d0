"""The ids and the plans of all sources, joined on the device so that one launch serves them all."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from gpusampler.backends import Backend
from gpusampler.backends import signatures as sig
from gpusampler.blend.members import Arranged, Members
from gpusampler.streams.sorting import gather


class Store:
    """One space of addresses for ids, and one for rows. It never changes: adding to it makes a new one.

    `bases` and `names` are each source's first index, and the number that keys its shuffles.
    """

    def __init__(self, backend: Backend, bases: Sequence[int], names: Sequence[int]) -> None:
        self.backend, self._bases, self._names = backend, bases, names
        self._directory: list[tuple[int, ...]] = []  # as `Plans` in `kernels/plans.h` has it
        self.plans = sig.Plans(None, 0, None, sig.Ids())

    @property
    def extent(self) -> tuple[int, int, int]:
        """How many ids, words and plans it holds."""
        ids, words = (0 if each is None else len(each) for each in (self.plans.ids.data, self.plans.table))
        return ids, words, self.plans.count

    def adding(
        self, arranged: Mapping[int, Arranged], after: tuple[int, int, int] = (0, 0, 0)
    ) -> tuple[Store, dict[int, Members]]:
        """Return a store of what this held at the extent `after`, and of some sources' members. Waits."""
        if not arranged and after == self.extent:
            return self, {}
        backend, (place, word, plans), old = self.backend, after, self.plans
        ids = [old.ids.data[:place]] if old.ids.data is not None and place else []
        tables = [old.table[:word]] if old.table is not None and word else []
        directory, words, placed = self._directory[:plans], [], {}
        row = directory[-1][1] if directory else 0
        for source, each in arranged.items():
            first_id, digests = 0, each.members.digests
            if digests and each.ids is not None:
                first_id, place = sig.STORED + place, place + len(each.ids)
                ids.append(each.ids)
                for pool in each.members.pools:  # now, so that saving a state never waits for the device
                    digests.of_first(backend, each.ids, pool.samples)
            placed[source] = each.members._replace(
                first_id=first_id, first_item=row if each.plans else first_id
            )
            for rows, own in each.plans:
                directory.append((row, row + rows, word, first_id, self._bases[source], self._names[source]))
                words.append(own)
                row, word = row + rows, word + len(own)
        tables += [backend.upload(np.concatenate(words))] if words else []
        store, listed = copy.copy(self), backend.upload(np.array(directory).ravel()) if directory else None
        store._directory = directory
        store.plans = sig.Plans(
            listed, len(directory), joined(backend, tables), sig.Ids.of(joined(backend, ids))
        )
        return store, placed

    def ids(self, members: Members) -> Tensor | None:
        """Return the ids of some members, in their order; None stands for 0, 1 and so on."""
        if (ids := self.plans.ids.data) is None or not members.first_id:
            return None
        return ids[members.first_id - sig.STORED :][: members.everything.samples]


def joined(backend: Backend, parts: Sequence[Tensor]) -> Tensor | None:
    """Return arrays of unsigned ints laid end to end, in the widest of their dtypes."""
    if len(parts) <= 1:
        return parts[0] if parts else None
    dtype: torch.dtype = max(parts, key=Tensor.element_size).dtype
    return backend.join(
        [
            part if part.dtype == dtype else gather(backend, sig.Values.unsigned(part)).to(dtype)
            for part in parts
        ]
    )
