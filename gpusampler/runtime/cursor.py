"""Where a sampler is: its epoch, the pass under way, and the bookmark that a load or a seek leaves.

Training frameworks peek at loaders, call `iter` twice, prefetch, and load state before or after
`set_epoch`. The rules that make a resumed run equal an unbroken one regardless are in docs/resume.md.
"""

from __future__ import annotations

import warnings

from gpusampler.backends.forks import Lock
from gpusampler.runtime.deliveries import Deliveries
from gpusampler.runtime.passes import Pass, Passes, Place

__all__ = ["Cursor", "Pass", "Place"]


class Cursor:
    """With `advances`, a finished epoch leads to the next until the user takes over with `set_epoch`.

    Any thread may call any method.
    """

    def __init__(self, seed: int, length: int, *, advances: bool) -> None:
        self.length, self._advances, self._lock = length, advances, Lock()
        self._order = seed, 0  # the seed and the epoch of the next pass
        self._steered = False  # set_epoch or shuffle has been called
        self._chosen: set[str] = set()  # since the last pass began: "epoch", "seed", or a steered "state"
        self._bookmark: Place | None = None
        self._lapsed = False  # the bookmark's epoch was finished, and has not been asked for again
        self._passes = Passes(from_bookmark=False)
        self.deliveries = Deliveries(Place(seed, 0, 0))
        """Those of a loader's latest pass. A seek or a load replaces them, and so moves the loader."""
        self.led = False
        """The sampler is where the deliveries are, until it is iterated, moved or given an epoch."""

    def selected(self) -> Place:
        """Return where a new pass would start."""
        with self._lock:
            self._settle()
            mark = self._bookmark
            return mark if mark and mark[:2] == self._order and not self._lapsed else Place(*self._order, 0)

    def saved(self) -> tuple[Place, bool]:
        """Return what a state records: the place reached, and whether the user chooses the epochs."""
        with self._lock:
            start, current = self.selected(), self._passes.current
            return current.place if current else start, self._steered or "state" in self._chosen or self.led

    def peeked_at(self) -> Place | None:
        """Return where the latest pass began, if it was left after one index or batch."""
        with self._lock:
            self._settle()
            latest = self._passes.current
            return latest.start if latest and latest.handed == 1 and not latest.exhausted else None

    @property
    def ahead(self) -> int:
        """How many batches a loader has fetched that training has not received."""
        return self.deliveries.ahead

    def drawn_beyond(self, place: Place, stride: int) -> int:
        """Return how many batches, of `stride` positions each, were drawn after the place of a state."""
        epochs = self.deliveries.start.epoch - place.epoch
        received = epochs * self.length + self.deliveries.position - place.position if self.led else 0
        return self.ahead + received // stride

    def set_epoch(self, epoch: int) -> None:
        with self._lock:
            self._settle()
            self._choose("epoch", (self._order[0], epoch))

    def shuffle(self, seed: int) -> None:
        with self._lock:
            self._settle()
            self._choose("seed", (seed, 0))

    def seek(self, epoch: int, position: int) -> None:
        with self._lock:
            self._settle()
            self._jump(Place(self._order[0], epoch, position))

    def load(self, place: Place, steered: bool) -> None:
        with self._lock:
            self._settle()
            (seed, epoch), finished = self._order, place.position == self.length
            self._jump(place)
            # Loaders restore state late, after the user's loop has already chosen what comes next.
            if "seed" in self._chosen and (seed > place.seed or (finished and seed != place.seed)):
                self._order = seed, epoch
            elif "epoch" in self._chosen and epoch > place.epoch:
                self._order = place.seed, epoch
            else:
                self._passes.current = loaded = Pass(place, self.length)
                loaded.closed = True
                (self._chosen.add if steered else self._chosen.discard)("state")
                if finished and not (self._steered and epoch == place.epoch):
                    self._finish(place, self._advances or steered or self._steered)

    def restart(self) -> None:
        """Note that a new iterator exists."""
        with self._lock:
            self._settle()
            self._passes.displace()
            self.led = False

    def begin(self, new: Pass) -> None:
        """Note that a pass has begun at `selected()`."""
        _, epoch, position = new.start
        with self._lock:
            self.restart()
            if self._bookmark and self._bookmark[:2] != new.start[:2]:
                self._bookmark = None
            self._chosen.clear()
            replays = self._passes.begin(new)
        if replays and position < self.length and (self._advances or position):
            what = f"the end of epoch {epoch}" if position else f"epoch {epoch}"
            warnings.warn(
                f"{what} is being replayed: once set_epoch has been called, call it before every epoch",
                stacklevel=3,
            )

    def _choose(self, what: str, order: tuple[int, int]) -> None:
        self._order, self._steered, self._lapsed, self.led = order, True, False, False
        self._chosen.add(what)
        self._passes.keep_only(order)

    def _jump(self, place: Place) -> None:
        self._mark(place)
        self.deliveries, self.led = Deliveries(place.moved_to(place.position, self.length)), False

    def _mark(self, place: Place) -> None:
        if (current := self._passes.current) and current.place.position < self.length:
            current.overtaken = True
        self._order, self._bookmark, self._lapsed = place[:2], place, False
        self._passes = Passes(from_bookmark=True)

    def _finish(self, place: Place, advance: bool) -> None:
        self._order, self._lapsed = (self._order[0], place.epoch + advance), True

    def _settle(self) -> None:
        """Catch up with what the loader or the iterators have done since we last looked."""
        if self.led:
            self._mark(self.deliveries.start.moved_to(self.deliveries.position, self.length))
        self._passes.catch_up()
        current = self._passes.current
        if current and not current.closed and current.place.position == self.length:
            current.closed = True
            if self._steered:
                self._passes.finished = current.start[:2]
            else:
                self._finish(current.start, self._advances)
