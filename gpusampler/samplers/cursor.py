"""Where a sampler is: its epoch, the pass under way, and the bookmark that a load or a seek leaves.

Training frameworks peek at loaders, call `iter` twice, prefetch, and load state before or after
`set_epoch`. The rules that make a resumed run equal an unbroken one regardless are in
docs/resume.md, and all of them are here.
"""

from __future__ import annotations

import operator
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

_MAX_DISPLACED = 8


class Place(NamedTuple):
    """`position` counts all ranks' positions in the epoch; at its length, the epoch is finished."""

    seed: int
    epoch: int
    position: int


class Pass:
    """One run through an epoch. Items are handed out by C iterators, and counted only when asked."""

    def __init__(self, start: Place, length: int, stride: int = 0, rounds: int = 1) -> None:
        """An item moves all ranks on by `stride` positions, and the busiest rank has `rounds` items."""
        self.start = start
        self.exhausted = False
        self.closed = False
        """Its end has been acted on."""
        self.overtaken = False
        """A load or a seek came while it was under way."""
        self._length, self._stride, self._rounds = length, stride, rounds
        self._block: tuple[int, Iterator[Any]] = 0, iter(())

    def hand_out(self, items: list[Any] | tuple[Any, ...]) -> Iterator[Any]:
        iterator = iter(items)
        self._block = self._block[0] + len(items), iterator
        return iterator

    @property
    def place(self) -> Place:
        total, iterator = self._block
        handed = total - operator.length_hint(iterator)
        if self.exhausted or handed >= self._rounds:
            return self.start._replace(position=self._length)
        return self.start._replace(position=self.start.position + handed * self._stride)

    def __reduce__(self) -> tuple[Any, ...]:
        return Pass, (self.place, self._length), {"closed": self.closed}


class Cursor:
    """With `advances`, a finished epoch leads to the next until the user takes over with `set_epoch`."""

    def __init__(self, seed: int, length: int, *, advances: bool) -> None:
        self.length = length
        self._advances = advances
        self._seed, self._epoch = seed, 0
        self._steered = False  # set_epoch or shuffle has been called
        self._loaded_steered = False  # it had been in the run whose state is still the current one
        self._chosen: set[str] = set()  # which of the two, since the last pass began
        self._bookmark: Place | None = None
        self._suspended = False
        self._current: Pass | None = None
        self._displaced: list[tuple[Pass, Place]] = []
        self._finished: tuple[int, int] | None = None
        self._passes: int | None = None  # begun since a bookmark was last left

    def selected(self) -> Place:
        """Return where a new pass would start."""
        self._settle()
        mark = self._bookmark
        applies = mark and mark[:2] == (self._seed, self._epoch) and not self._suspended
        return mark if mark and applies else Place(self._seed, self._epoch, 0)

    def saved(self) -> tuple[Place, bool]:
        """Return what a state records: the place reached, and whether the user chooses the epochs."""
        start = self.selected()
        return self._current.place if self._current else start, self._steered or self._loaded_steered

    def set_epoch(self, epoch: int) -> None:
        self._choose("epoch", self._seed, epoch)

    def shuffle(self, seed: int) -> None:
        self._choose("seed", seed, 0)

    def seek(self, epoch: int, position: int) -> None:
        self._mark(Place(self._seed, epoch, position))

    def load(self, place: Place, steered: bool) -> None:
        self._settle()
        own, finished = (self._seed, self._epoch), place.position == self.length
        # Loaders restore state late, after the user's loop has already chosen what comes next.
        reshuffled = "seed" in self._chosen and (own[0] > place.seed or (finished and own[0] != place.seed))
        later = "epoch" in self._chosen and own[1] > place.epoch
        self._mark(place)
        if reshuffled:
            self._seed, self._epoch = own
        elif later:
            self._epoch = own[1]
        else:
            self._current, self._loaded_steered = Pass(place, self.length), steered
            self._current.closed = True
            if finished and not (self._steered and own[1] == place.epoch):
                self._suspended = True
                self._epoch += self._advances or steered or self._steered

    def restart(self) -> None:
        """Note that a new iterator exists. An older one counts again only if it is seen to move."""
        self._settle()
        if self._current and not self._current.closed:
            self._displaced = [*self._displaced[-_MAX_DISPLACED:], (self._current, self._current.place)]
        self._current = None

    def begin(self, new: Pass) -> None:
        """Note that a pass has begun at `selected()`."""
        self.restart()
        order = new.start[:2]
        if self._bookmark and self._bookmark[:2] != order:
            self._bookmark = None
        replayed = self._finished == order and new.start.position < self.length
        self._current, self._finished, self._chosen, self._loaded_steered = new, None, set(), False
        self._passes = None if self._passes is None else self._passes + 1
        # Workers can exhaust the first pass after a resume for a peek, or for a loader that discards it.
        if replayed and self._advances and self._passes != 2:
            warnings.warn(
                f"epoch {order[1]} is being replayed: once set_epoch has been called, "
                "call it before every epoch",
                stacklevel=3,
            )

    @staticmethod
    def warn_if_overtaken(old: Pass) -> None:
        if old.overtaken:
            old.overtaken = False
            warnings.warn(
                "this iterator began before a seek or a load_state_dict, which apply only to new ones, and "
                "the state no longer follows it; leave the loop and iterate again",
                stacklevel=3,
            )

    def _choose(self, what: str, seed: int, epoch: int) -> None:
        self._settle()
        self._seed, self._epoch, self._steered, self._suspended = seed, epoch, True, False
        self._chosen.add(what)
        self._displaced = [each for each in self._displaced if each[1][:2] == (seed, epoch)]
        if self._current and self._current.start[:2] != (seed, epoch):
            self._current = None

    def _mark(self, place: Place) -> None:
        if self._current and self._current.place.position < self.length:
            self._current.overtaken = True
        self._seed, self._epoch, _ = self._bookmark = place
        self._suspended, self._current, self._displaced, self._finished = False, None, [], None
        self._passes = 0

    def _settle(self) -> None:
        """Catch up with what the iterators have done since we last looked."""
        for i, (old, seen) in enumerate(self._displaced):
            if old.place != seen:
                self._current, self._displaced = old, self._displaced[:i]
                break
        current = self._current
        if current and not current.closed and current.place.position == self.length:
            current.closed = True
            if self._steered:
                self._finished = current.start[:2]
            else:
                self._suspended = True
                self._epoch = current.start.epoch + self._advances
