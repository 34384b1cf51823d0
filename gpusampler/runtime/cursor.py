"""Where a sampler is: its epoch, the pass under way, and the bookmark that a load or a seek leaves.

Training frameworks peek at loaders, call `iter` twice, prefetch, and load state before or after
`set_epoch`. The rules that make a resumed run equal an unbroken one regardless are in
docs/resume.md, and all of them are here.
"""

from __future__ import annotations

import itertools
import operator
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpusampler.backends.forks import Lock
from gpusampler.runtime.deliveries import Deliveries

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
        """Return the position after each item, whether it has been handed out or not."""
        first, stride = self.start.position, self._stride
        return itertools.chain(range(first + stride, first + self._rounds * stride, stride), [self._length])

    def __reduce__(self) -> tuple[Any, ...]:
        return Pass, (self.place, self._length), {"closed": self.closed}


class Cursor:
    """With `advances`, a finished epoch leads to the next until the user takes over with `set_epoch`.

    Any thread may call any method.
    """

    def __init__(self, seed: int, length: int, *, advances: bool) -> None:
        self.length = length
        self._lock = Lock()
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
        self._leader: tuple[Place, Deliveries] | None = None  # a loader's pass, and how far it has got
        self._led = False  # this follows the leader, as it does until it is iterated or given an epoch

    def selected(self) -> Place:
        """Return where a new pass would start."""
        with self._lock:
            self._settle()
            mark = self._bookmark
            applies = mark and mark[:2] == (self._seed, self._epoch) and not self._suspended
            return mark if mark and applies else Place(self._seed, self._epoch, 0)

    def saved(self) -> tuple[Place, bool]:
        """Return what a state records: the place reached, and whether the user chooses the epochs."""
        with self._lock:
            start = self.selected()
            steered = self._steered or self._loaded_steered or self._led
            return self._current.place if self._current else start, steered

    def peeked_at(self) -> Place | None:
        """Return where the latest pass began, if it was left after one item."""
        with self._lock:
            self._settle()
            latest = self._current
            return latest.start if latest and latest.handed == 1 and not latest.exhausted else None

    @property
    def ahead(self) -> int:
        """How many batches the leading loader has fetched beyond the place reached."""
        leader = self._leader
        return leader[1].ahead if leader else 0

    def lead(self, start: Place) -> Deliveries:
        """Follow a loader from this place on."""
        with self._lock:
            start = start.moved_to(start.position, self.length)
            self._leader, self._led = (start, Deliveries(start.position)), True
            return self._leader[1]

    def leader(self) -> tuple[Place, Deliveries]:
        """Follow the loader again, and return where its pass began and how far it has got."""
        # A loader asks at every batch, and one store and one load need no lock.
        self._led, leader = True, self._leader
        assert leader is not None
        return leader

    def set_epoch(self, epoch: int) -> None:
        with self._lock:
            self._settle()
            self._choose("epoch", self._seed, epoch)

    def shuffle(self, seed: int) -> None:
        with self._lock:
            self._settle()
            self._choose("seed", seed, 0)

    def seek(self, epoch: int, position: int) -> None:
        with self._lock:
            self._settle()
            self._jump(Place(self._seed, epoch, position))

    def load(self, place: Place, steered: bool) -> None:
        with self._lock:
            self._settle()
            self._load(place, steered)

    def restart(self) -> None:
        """Note that a new iterator exists. An older one counts again only if it is seen to move."""
        with self._lock:
            self._settle()
            if self._current and not self._current.closed:
                self._displaced = [*self._displaced[-_MAX_DISPLACED:], (self._current, self._current.place)]
            self._current, self._led = None, False

    def begin(self, new: Pass) -> None:
        """Note that a pass has begun at `selected()`."""
        order = new.start[:2]
        with self._lock:
            self.restart()
            if self._bookmark and self._bookmark[:2] != order:
                self._bookmark = None
            replayed = self._finished == order and new.start.position < self.length
            self._current, self._finished, self._chosen, self._loaded_steered = new, None, set(), False
            passes = self._passes = None if self._passes is None else self._passes + 1
        # Workers can exhaust the first pass after a resume for a peek, or for a loader that discards it.
        if replayed and passes != 2 and (self._advances or new.start.position):
            what = f"the end of epoch {order[1]}" if new.start.position else f"epoch {order[1]}"
            warnings.warn(
                f"{what} is being replayed: once set_epoch has been called, call it before every epoch",
                stacklevel=3,
            )

    def _load(self, place: Place, steered: bool) -> None:
        own, finished = (self._seed, self._epoch), place.position == self.length
        # Loaders restore state late, after the user's loop has already chosen what comes next.
        reshuffled = "seed" in self._chosen and (own[0] > place.seed or (finished and own[0] != place.seed))
        later = "epoch" in self._chosen and own[1] > place.epoch
        self._jump(place)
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
        self._led = False
        self._seed, self._epoch, self._steered, self._suspended = seed, epoch, True, False
        self._chosen.add(what)
        self._displaced = [each for each in self._displaced if each[1][:2] == (seed, epoch)]
        if self._current and self._current.start[:2] != (seed, epoch):
            self._current = None

    def _jump(self, place: Place) -> None:
        """Go to a place, and take the leading loader along."""
        self._mark(place)
        if self._leader:
            self.lead(place)
            self._led = False

    def _mark(self, place: Place) -> None:
        if self._current and self._current.place.position < self.length:
            self._current.overtaken = True
        self._seed, self._epoch, _ = self._bookmark = place
        self._suspended, self._current, self._displaced, self._finished = False, None, [], None
        self._passes = 0

    def _settle(self) -> None:
        """Catch up with what the iterators have done since we last looked."""
        if self._led and self._leader:
            start, deliveries = self._leader
            self._mark(start.moved_to(deliveries.position, self.length))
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
