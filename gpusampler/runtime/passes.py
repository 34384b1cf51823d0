"""A place in a run, and a sampler's passes. A pass is one run through an epoch, or through the rest of it."""

from __future__ import annotations

import itertools
import operator
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

_MAX_DISPLACED = 8


class Place(NamedTuple):
    """`position` counts all ranks' positions in the epoch; at its length, the epoch is finished."""

    seed: int
    epoch: int
    position: int

    def moved_to(self, position: int, length: int) -> Place:
        """Return the place at another position of this epoch. Its end is the start of the next."""
        return Place(self.seed, self.epoch + position // length, position % length)


class Pass:
    """Hands out indices or batches through C iterators, and counts them only when asked."""

    def __init__(self, start: Place, length: int, stride: int = 0, rounds: int = 1) -> None:
        """Each index or batch moves all ranks on by `stride` positions. The busiest rank has `rounds`."""
        self.start = start
        self.exhausted = False
        self.closed = False
        """Its end has been acted on."""
        self.overtaken = False
        """A load or a seek came while it was under way."""
        self._length, self._stride, self._rounds = length, stride, rounds
        self._block: tuple[int, Iterator[Any]] = 0, iter(())

    def hand_out(self, block: Sequence[Any]) -> Iterator[Any]:
        iterator = iter(block)
        self._block = self._block[0] + len(block), iterator
        return iterator

    @property
    def handed(self) -> int:
        total, iterator = self._block
        return total - operator.length_hint(iterator)

    @property
    def place(self) -> Place:
        handed = self.handed
        if self.exhausted or handed >= self._rounds:
            return self.start._replace(position=self._length)
        return self.start._replace(position=self.start.position + handed * self._stride)

    def positions(self) -> Iterator[int]:
        """Return the position after each index or batch, whether it has been handed out or not."""
        first, stride = self.start.position, self._stride
        return itertools.chain(range(first + stride, first + self._rounds * stride, stride), [self._length])

    def warn_if_overtaken(self) -> None:
        if self.overtaken:
            self.overtaken = False
            warnings.warn(
                "this iterator began before a seek or a load_state_dict, which apply only to new ones, and "
                "the state no longer follows it; leave the loop and iterate again",
                stacklevel=3,
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return Pass, (self.place, self._length), {"closed": self.closed}


class Passes:
    """The passes since a sampler was built, loaded or sought. `current` is the one that moved last."""

    def __init__(self, *, from_bookmark: bool) -> None:
        self.current: Pass | None = None
        self.finished: tuple[int, int] | None = None
        """The seed and epoch that the latest pass went through, if the next would take them again."""
        self._displaced: list[tuple[Pass, Place]] = []  # each with the place at which it was last seen
        self._begun = 0 if from_bookmark else 2

    def displace(self) -> None:
        """Note that a new iterator exists. An older one counts again only if it is seen to move."""
        if self.current and not self.current.closed:
            self._displaced = [*self._displaced[-_MAX_DISPLACED:], (self.current, self.current.place)]
        self.current = None

    def begin(self, new: Pass) -> bool:
        """Make a pass the current one, and return whether it replays the one before."""
        replays = self.finished == new.start[:2]
        self.current, self.finished, self._begun = new, None, self._begun + 1
        # Workers can exhaust the first pass after a resume for a peek, or for a loader that discards it.
        return replays and self._begun != 2

    def keep_only(self, order: tuple[int, int]) -> None:
        """Forget the passes of any other seed or epoch."""
        self._displaced = [each for each in self._displaced if each[1][:2] == order]
        if self.current and self.current.start[:2] != order:
            self.current = None

    def catch_up(self) -> None:
        for i, (old, seen) in enumerate(self._displaced):
            if old.place != seen:
                self.current, self._displaced = old, self._displaced[:i]
                return
