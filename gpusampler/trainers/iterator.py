"""What `iter(loader)` returns. As a `DataLoader`'s does, it goes on after an error."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from gpusampler.runtime.deliveries import Deliveries
from gpusampler.trainers.progress import PEEKS_BEFORE_A_WARNING, Progress


class LoaderIterator(Iterator[Any]):
    """It fetches nothing before the first `next`, since frameworks make iterators before they restore.

    `load` starts the DataLoader on batches of indices. The caller keeps `held` batches back from training.
    """

    def __init__(
        self, progress: Progress, load: Callable[[Iterator[list[int]]], Iterator[Any]], held: int
    ) -> None:
        self._progress, self._load, self._held = progress, load, held
        self._deliveries: Deliveries | None = None
        self._loaded: Iterator[Any] = iter(())
        self._epochs_finished = self._peeks_inside = 0
        self._closed = False

    def __next__(self) -> Any:
        deliveries = self._deliveries
        if deliveries is None or deliveries is not self._progress.control.follow() or deliveries.broken:
            deliveries = self._begin()
        try:
            batch = deliveries.receive(self._loaded, self._held)
        except StopIteration:
            deliveries.position, deliveries.peek = self._progress.control.epoch_length, False
            self.close()
            raise
        if self._progress.first_batches.left:
            with deliveries.undone_on_error():
                self._progress.first_batches.check(batch, deliveries.indices)
        return batch

    def close(self) -> None:
        if self._deliveries:
            self._progress.end(self._deliveries)
        self._loaded, self._closed = iter(()), True

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not exiting():  # An iterator that is alive at exit goes after the modules are gone.
            self.close()

    def _begin(self) -> Deliveries:
        """Begin a pass: the first, or the rest of one that a seek, a load or another pass has overtaken."""
        if self._closed:
            raise StopIteration
        progress, old = self._progress, self._deliveries
        self._loaded = iter(())  # which stops the old workers before new ones start
        if old:
            progress.end()
            self._warn_of_repeats(old)
            progress.peeks = 0
            finished = old.position == progress.control.epoch_length
            if finished or progress.epochs_finished > self._epochs_finished:
                self.close()
                raise StopIteration
        new = progress.begin()
        indices = progress.control.fetch(progress.batches._open_pass, new)
        if old:
            new.peek = False
            if old.peek and new.start == old.start:  # It was no peek after all, and has had this batch.
                new.receive(indices)
        self._loaded = self._load(indices)
        self._deliveries, self._epochs_finished = new, progress.epochs_finished
        return new

    def _warn_of_repeats(self, old: Deliveries) -> None:
        self._peeks_inside += self._progress.peeks > 0
        if old.peek and self._progress.place != old.start:
            found = "another pass began after this one's first batch, took that for a peek and gave it again"
        elif self._progress.peeks and self._peeks_inside == PEEKS_BEFORE_A_WARNING:
            found = "passes inside this one keep ending after one batch, which this one then gives again"
        else:
            return
        warnings.warn(
            f"{found}. To take more batches inside a loop, call next() on the loop's own iterator, or build "
            "a second Loader with a sampler of its own",
            stacklevel=4,
        )
