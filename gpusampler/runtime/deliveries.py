"""Which batches training has received, however far a loader's workers have fetched ahead."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


class Deliveries:
    """Follows one pass of a loader. `position` is the one after the last batch that training received."""

    def __init__(self, position: int) -> None:
        self.position = position
        self._fetched: collections.deque[int] = collections.deque()

    @property
    def ahead(self) -> int:
        """How many batches have been fetched and not yet delivered."""
        return len(self._fetched)

    def fetch(self, batches: Iterable[T], positions: Iterable[int]) -> Iterator[T]:
        """Yield batches of indices for the loader. Each position is read just after its batch."""
        note = self._fetched.append
        for batch, position in zip(batches, positions, strict=False):
            note(position)
            yield batch

    def deliver(self) -> None:
        """Note that the oldest fetched batch has reached training."""
        self.position = self._fetched.popleft()
