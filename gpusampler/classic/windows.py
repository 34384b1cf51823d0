"""Cuts the stream into windows, within which a position's index needs no other draw.

The stream is cut into *pieces* at each stage and at the end of each *period* (an epoch, or one step
if stages are not known in advance). A piece is as many whole windows as fit, each a permutation of
the pool, and then a short window in which every cluster has a quota and goes on where it left off.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from gpusampler.backends import Backend
from gpusampler.backends import signatures as sig
from gpusampler.backends.base import Array
from gpusampler.classic.quota_parts import QuotaParts
from gpusampler.classic.quotas import quota_ends
from gpusampler.classic.seeking import draws_by_quota
from gpusampler.classic.stages import Stage, stage_index
from gpusampler.streams.base import Purpose, RankSlice, random_bits
from gpusampler.streams.guides import GuidedTable, upload_guided

_FEW_STAGES = 16  # to pass fewer than this one by one is quicker
_STAGES_AT_ONCE = 4096
_WORDS_AT_ONCE = 1 << 17
_NO_CLUSTERS = sig.Clusters()


class StepLayout(NamedTuple):
    """A step is `step_size` positions. With `feedback`, changes become known only as their steps come."""

    step_size: int
    steps_per_epoch: int
    feedback: bool = False
    unseen_first: bool = False


@dataclass
class Window:
    """Positions `start` to `stop`: whole windows if `ends` is None, and else one with quotas.

    `ends` are the running sums of the quotas, and `drawn` is how many draws each cluster gave before.
    """

    stage: Stage
    start: int
    stop: int
    ends: Array | None = None
    drawn: Array | None = None
    clusters: sig.Clusters = _NO_CLUSTERS
    _parts: QuotaParts | None = None

    def part_at(self, position: int, seed: int, step_size: int) -> Window:
        """Return the part of a mixture's piece that holds a position, as a window."""
        assert self.ends is not None
        assert self.drawn is not None
        if self._parts is None:
            key, _ = random_bits(seed, Purpose.QUOTA.domain(1), self.start)
            self._parts = QuotaParts(_steps(self.ends), np.diff(self.stage.bounds), step_size, key)
        if self._parts.count == 1:
            return self
        part = self._parts.find(position - self.start)
        before, after = self._parts.before(part), self._parts.before(part + 1)
        start, stop = self.start + int(before.sum()), self.start + int(after.sum())
        return Window(self.stage, start, stop, (after - before).cumsum(), self.drawn + before)

    def fill(
        self, backend: Backend, out: Tensor, seed: int, rank_slice: RankSlice, order: Tensor | None
    ) -> None:
        """Draw from a window that has passed through `uploaded`."""
        length = sig.Divisor.of(self.stage.size if self.ends is None else self.stop - self.start)
        positions, domain = rank_slice.for_kernel(self.start), Purpose.WINDOW.domain()
        kernel = sig.DrawWindows(
            out, positions, seed, domain, self.start, length, self.clusters, sig.Ids.of(order)
        )
        backend.launch(kernel, out.numel(), work=(2 if self.ends is None else 16) * out.numel())

    def table(self) -> GuidedTable | None:
        """Return the table that the kernel reads, unless it needs none or has it already."""
        if self.ends is None or self.drawn is None or self.clusters.number:
            return None
        bounds = self.stage.bounds
        sizes = np.maximum(bounds[1:] - bounds[:-1], 1)
        inverses = (np.uint64(sig.MASK) // sizes.view(np.uint64)).view(np.int64)
        shifts = self.drawn - (self.ends - _steps(self.ends))
        rows, length = [self.ends - 1, shifts, bounds[:-1], sizes, inverses], self.stop - self.start
        return GuidedTable.of(rows, 0, length - 1, min(8 * len(sizes), length // 16))


def uploaded(backend: Backend, windows: Iterator[Window]) -> Iterator[Window]:
    """Yield windows with their tables on the device. Many small tables share one copy."""
    some: list[tuple[Window, GuidedTable | None]] = []
    words = 0
    for window in windows:
        some.append((window, table := window.table()))
        words += len(table.words) if table else 1
        if words >= _WORDS_AT_ONCE:
            yield from _upload(backend, some)
            some, words = [], 0
    yield from _upload(backend, some)


def _upload(backend: Backend, some: list[tuple[Window, GuidedTable | None]]) -> Iterator[Window]:
    tables = [table for _, table in some if table]
    guides = iter(upload_guided(backend, tables) if tables else ())
    for window, table in some:
        if table:
            domain = Purpose.LAP.domain(window.stage.partition.first_stage)
            window.clusters = sig.Clusters(next(guides), window.stage.clusters, domain)
        yield window


class _Tally(NamedTuple):
    """What the clusters have given before `position`, where a piece begins. Never changed in place."""

    seed: int
    position: int
    stage: int
    drawn: Array
    unseen: Array


class WindowWalk:
    """Finds the windows that hold any stretch of positions, by working out what each cluster gave before it.

    It keeps the list of stages that it is given, to which a feedback schedule may append.
    """

    def __init__(self, stages: Sequence[Stage], layout: StepLayout) -> None:
        self._stages = stages
        self._step_size = layout.step_size
        self._period = layout.step_size * (1 if layout.feedback else layout.steps_per_epoch)
        self._periods_per_epoch = layout.steps_per_epoch if layout.feedback else 1
        self._unseen_first = layout.unseen_first
        self._latest: tuple[list[Window], _Tally] | None = None

    def cover(self, seed: int, start: int, stop: int) -> Iterator[Window]:
        """Yield the windows that hold the positions from `start` to before `stop`."""
        while start < stop:
            window = next(each for each in self._piece(seed, start)[0] if start < each.stop)
            if window.stage.shares is not None:
                window = window.part_at(start, seed, self._step_size)
            yield window
            start = window.stop

    def drawn_before(self, seed: int, position: int) -> Array:
        """Return how many draws each cluster gave by quota before `position`, where a piece ends."""
        return self._piece(seed, position - 1)[1].drawn

    def forget_from(self, step: int) -> None:
        """Drop what was worked out before it was known that a stage might begin at this step."""
        if self._latest and self._latest[1].position > step * self._step_size:
            self._latest = None

    def _piece(self, seed: int, position: int) -> tuple[list[Window], _Tally]:
        """Return the windows of the piece that holds a position, and the tally after it."""
        latest = self._latest
        if latest and latest[1].seed == seed and latest[0][0].start <= position < latest[1].position:
            return latest
        target = stage_index(self._stages, position // self._step_size)
        partition = self._stages[target].partition
        partition_start = self._start(partition.first_stage)
        if latest and latest[1].seed == seed and partition_start < latest[1].position <= position:
            tally = latest[1]
        else:
            nothing = np.zeros(0, np.int64)
            tally = _Tally(seed, partition_start, partition.first_stage, nothing, nothing)
        while not self._unseen_first and target - tally.stage > _FEW_STAGES:
            tally = self._pass_stages(tally, min(target, tally.stage + _STAGES_AT_ONCE))
        while True:
            tally = self._enter(tally)
            stage_stop = self._start(tally.stage + 1) if tally.stage + 1 < len(self._stages) else 2**64
            periods = (min(stage_stop, position) - tally.position) // self._period
            if periods and tally.position % self._period == 0 and not tally.unseen.any():
                tally = self._skip(tally, periods)
                continue
            period_stop = (tally.position // self._period + 1) * self._period
            windows, tally = self._cut(tally, min(stage_stop, period_stop))
            if position < tally.position:
                self._latest = windows, tally
                return windows, tally

    def _start(self, stage: int) -> int:
        return self._stages[stage].step * self._step_size

    def _enter(self, tally: _Tally) -> _Tally:
        """Move on to the stage that begins here, if one does, and open its new clusters."""
        index = tally.stage
        if index + 1 < len(self._stages) and self._start(index + 1) == tally.position:
            index += 1
        bounds = self._stages[index].bounds[len(tally.drawn) :]
        sizes = bounds[1:] - bounds[:-1]
        drawn = np.concatenate([tally.drawn, np.zeros(len(sizes), np.int64)])
        unseen = np.concatenate([tally.unseen, sizes]) if self._unseen_first else tally.unseen
        return _Tally(tally.seed, tally.position, index, drawn, unseen)

    def _skip(self, tally: _Tally, periods: int) -> _Tally:
        """Pass over whole periods of one stage at once."""
        short = self._stages[tally.stage].short(self._period)
        drawn = (
            tally.drawn + _steps(self._quota_ends(tally, short, periods=periods)) if short else tally.drawn
        )
        return tally._replace(position=tally.position + periods * self._period, drawn=drawn)

    def _pass_stages(self, tally: _Tally, stop: int) -> _Tally:
        """Go to where stage number `stop` begins, as `_skip` and `_cut` would, but make no windows."""
        stages = self._stages[tally.stage : stop + 1]
        drawn = draws_by_quota(
            stages, tally.seed, tally.position, self._step_size, self._period, self._periods_per_epoch
        )
        drawn[: len(tally.drawn)] += tally.drawn
        return tally._replace(position=self._start(stop), stage=stop - 1, drawn=drawn)

    def _cut(self, tally: _Tally, stop: int) -> tuple[list[Window], _Tally]:
        """Return the windows of the piece that ends at `stop`, and the tally after it."""
        stage, start, drawn, unseen = self._stages[tally.stage], tally.position, tally.drawn, tally.unseen
        windows: list[Window] = []

        def add(length: int, ends: Array | None = None, before: Array | None = None) -> None:
            nonlocal start
            if length:
                windows.append(Window(stage, start, start + length, ends, before))
                start += length

        if waiting := int(unseen.sum()):
            if stop - start >= stage.size:
                # A whole window in two parts: the unseen end of each first lap, then its beginning.
                ends = unseen.cumsum()
                add(waiting, ends, drawn)
                add(stage.size - waiting, stage.bounds[1:] - ends, np.zeros_like(drawn))
                unseen = np.zeros_like(unseen)
            else:
                length = min(waiting, stop - start)
                ends = self._quota_ends(tally, length, shares=unseen.cumsum())
                add(length, ends, drawn)
                drawn, unseen = drawn + _steps(ends), unseen - _steps(ends)
        short = stage.short(stop - start)
        add(stop - start - short)
        if short:
            ends = self._quota_ends(tally, short)
            add(short, ends, drawn)
            drawn = drawn + _steps(ends)
        return windows, _Tally(tally.seed, stop, tally.stage, drawn, unseen)

    def _quota_ends(
        self, tally: _Tally, length: int, *, shares: Array | None = None, periods: int = 1
    ) -> Array:
        if shares is None:
            shares = self._stages[tally.stage].running_shares
        key, _ = random_bits(tally.seed, Purpose.QUOTA.domain(), self._start(tally.stage))
        first = tally.position // self._period
        return quota_ends(shares, length, key, first, periods, per_epoch=self._periods_per_epoch)


def _steps(ends: Array) -> Array:
    """Undo a running sum."""
    steps = ends.copy()
    steps[1:] -= ends[:-1]
    return steps
