"""The time that every loader keeps: which batches training has received, however far workers are ahead."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from gpusampler.runtime.passes import Place

T = TypeVar("T")


class Deliveries:
    """Follows one pass of a loader. Indices go in through `fetch`, and batches come out through `receive`.

    With batches of 8 positions and 4 fetched ahead, `position` is 16 while training has its second batch,
    `previous` is 8, and `ahead` is 4.
    """

    def __init__(self, start: Place) -> None:
        self.start, self.position = start, start.position
        self.previous: int | None = None
        self.indices: Any = None
        """Those of the batch that training received last."""
        self.peek: bool | None = None
        """Whether the pass is only a peek. That is open until training asks for more, or leaves it."""
        self.broken = False
        """A draw failed or was interrupted, so only a new pass can go on."""
        self._fetched: collections.deque[tuple[int, Any]] = collections.deque()
        self._loaded = 0  # how many of those have left the DataLoader, as a batch or as an error

    @property
    def ahead(self) -> int:
        return len(self._fetched)

    def fetch(self, batches: Iterable[T], positions: Iterable[int]) -> Iterator[T]:
        """Yield batches of indices for the DataLoader. Each position is read just after its batch."""
        note = self._fetched.append
        try:
            for batch, position in zip(batches, positions, strict=False):
                note((position, batch))
                yield batch
        except Exception:
            self.broken = True
            raise

    def receive(self, loaded: Iterator[T], held: int = 0) -> T:
        """Return the DataLoader's next batch. One that fails counts only once training has gone past it.

        `held` is how many batches the caller keeps back from training.
        """
        if self.previous is not None:
            self.peek = False
        try:
            batch = next(loaded)
        except StopIteration as stop:
            if self._note_failure(loaded):
                raise RuntimeError(
                    "the dataset or collate_fn raised StopIteration, which would end the epoch early"
                ) from stop
            self.count(0)
            raise
        except BaseException as error:
            self.broken |= not isinstance(error, Exception)
            self._note_failure(loaded)
            raise
        if self._loaded or held:
            self._loaded += 1
            self.count(held)
        else:  # the same, without a call for every batch
            self.previous = self.position
            self.position, self.indices = self._fetched.popleft()
        return batch

    def count(self, held: int) -> None:
        """Move past what has left the DataLoader, but for the last `held` batches."""
        while self._loaded > held:
            self.previous, self._loaded = self.position, self._loaded - 1
            self.position, self.indices = self._fetched.popleft()

    def undo(self) -> None:
        """Take the latest batch to be one that training has not received."""
        if self.previous is not None:
            self._fetched.appendleft((self.position, self.indices))
            self.position, self.previous, self._loaded = self.previous, None, self._loaded + 1

    @contextlib.contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """Guard what is done with the latest batch on its way to training."""
        try:
            yield
        except BaseException:
            self.undo()
            raise

    def drop_ahead(self) -> int:
        """Forget the batches that were fetched and not received, and return their number."""
        ahead, self._loaded = self.ahead, 0
        self._fetched.clear()
        return ahead

    def _note_failure(self, loaded: object) -> bool:
        """Return whether an error used up a batch. A dataset's does; a timeout leaves it with its worker."""
        with_workers = getattr(loaded, "_send_idx", 0) - getattr(loaded, "_rcvd_idx", 0)
        before = self._loaded
        if not self.broken:
            self._loaded = self.ahead - with_workers
        return self._loaded > before
