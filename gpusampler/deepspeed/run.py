"""A run: the curriculum cut off after `num_epochs`, and readers that hand out its micro-batches."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from gpusampler.deepspeed.curriculum import ConfiguredCurriculum
from gpusampler.runtime.readahead import Handful


@dataclass
class TrainingRun:
    """Positions count the samples of all ranks, and a partial micro-batch takes up those of a whole one."""

    curriculum: ConfiguredCurriculum
    total: int
    drop_last: bool
    pending: list[int] = field(default_factory=list)
    """Ids from a checkpoint of DeepSpeed's, which stand in for the curriculum's from `pending_start` on."""
    pending_start: int = 0

    @property
    def round(self) -> int:
        """The samples in one micro-batch of all ranks."""
        return self.curriculum.batch.micro_batch

    def pending_from(self, position: int) -> list[int]:
        return self.pending[position - self.pending_start :]

    def ids(self, start: int, stop: int) -> list[int]:
        """Return the ids of all ranks at some positions of one step."""
        offset = start - self.pending_start
        given = self.pending[offset : offset + stop - start]
        return given + self.curriculum.ids(start + len(given), stop)

    def slice_of(self, length: int) -> tuple[int, int]:
        """Return this rank's part of a micro-batch of `length` samples."""
        rank, ranks = self.curriculum.batch.rank, self.curriculum.batch.world_size
        return round(rank * length / ranks), round((rank + 1) * length / ranks)

    def micro_batches(self, position: int) -> Iterator[Handful]:
        """Yield this rank's part of all micro-batches from a position on, a few at a time."""
        rest = self.total % self.round
        whole = self.total - rest
        while position < whole and position - self.pending_start < len(self.pending):
            yield [self._part(position, self.round)]
            position += self.round
        if position < whole:
            yield from self.curriculum.micro_batches(position, (whole - position) // self.round)
        if rest and position <= whole and not self.drop_last:
            # No loader can collate an empty batch, and a rank without one would leave the others waiting.
            yield [self._part(whole, max(rest, self.curriculum.batch.world_size))]

    def _part(self, position: int, length: int) -> list[int]:
        start, stop = self.slice_of(length)
        return self.ids(position + start, position + stop)


class Reader:
    """A position in a run. All its iterators share that, and have no Python frame a micro-batch."""

    def __init__(self, run: TrainingRun, position: int = 0) -> None:
        self._run = run
        self._items: list[Any] = []
        self.seek(position)

    @property
    def position(self) -> int:
        return self._end - operator.length_hint(self._waiting) * self._run.round

    def seek(self, position: int) -> None:
        self._items.clear()  # so that iterators come back for more
        self._waiting = iter(self._items)
        self._end = position
        self._blocks: Iterator[Handful] | None = None

    def __iter__(self) -> Iterator[list[int]]:
        return itertools.chain.from_iterable(iter(self._refill, None))

    def _refill(self) -> Iterator[list[int]] | None:
        if not operator.length_hint(self._waiting):
            # After an error there are no blocks, so the next iterator tries the same position again.
            blocks, self._blocks = self._blocks or self._run.micro_batches(self._end), None
            items = next(blocks, None)
            if items is None:
                return None
            self._items, self._blocks = list(items), blocks
            self._waiting, self._end = iter(self._items), self._end + len(items) * self._run.round
        return self._waiting

    def __reduce__(self) -> tuple[Any, ...]:
        return Reader, (self._run, self.position)
