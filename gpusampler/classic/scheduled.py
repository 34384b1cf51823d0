"""Keeps a staged stream in step with its schedules, and the base of the samplers that draw from one."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, Generic, TypeVar

from gpusampler.classic.stream import StagedStream
from gpusampler.classic.windows import StepLayout
from gpusampler.runtime.cursor import Place
from gpusampler.runtime.global_batch import GlobalBatch
from gpusampler.runtime.placement import Placement
from gpusampler.runtime.readahead import EvenDraw, Handful, read_ahead
from gpusampler.runtime.stepped import FixedBatchSampler
from gpusampler.runtime.timeline import Timeline
from gpusampler.schedules import abridged

S = TypeVar("S", bound=StagedStream)


class ScheduledStream(Generic[S]):
    """Joins a timeline to a stream. A change goes into the timeline only once the stream has accepted it."""

    def __init__(self, timeline: Timeline, placement: Placement[S]) -> None:
        self.timeline, self.placement = timeline, placement

    @contextlib.contextmanager
    def using(self) -> Iterator[S]:
        """Lend the stream, with a stage for all that the timeline knows."""
        with self.placement.using() as stream:
            if self.timeline.feedback:
                stream.follow(self.timeline.changes)
            yield stream

    def reach(self, step: int) -> None:
        """Ask feedback schedules about each new step up to this one."""
        timeline = self.timeline
        while (asked := timeline.known) <= step:
            row = timeline.ask(asked)  # with no lock held, as the user's function may wait for another thread
            with self.using() as stream:
                if timeline.known == asked:
                    new = timeline.change_to(row)
                    stream.extend(new)
                    timeline.record(new)

    def history(self) -> dict[str, Any]:
        with self.placement.lock:
            return self.timeline.history()

    def restore(self, state: Mapping[str, Any]) -> None:
        """Take over the answers of feedback schedules from a state."""
        if self.timeline.feedback:
            changes, known = self.timeline.read_history(state)
            with self.using() as stream:
                stream.follow(changes)
                self.timeline.changes, self.timeline.known = changes, known

    def batches(
        self, seed: int, batch: GlobalBatch, position: int, count: int, on_device: bool
    ) -> Iterator[Handful]:
        """Yield a rank's next `count` batches, a few at a time. Feedback keeps each to its own step."""
        feedback = self.timeline.feedback
        while count:
            step, within = divmod(position, batch.size)
            self.reach(step)
            now = min((batch.size - within) // batch.micro_batch, count) if feedback else count
            draw = EvenDraw(seed, 0, batch.rank_slice(position), now * batch.batch_size, batch.batch_size)
            first_block = draw.indices if feedback else None
            yield from read_ahead(self.using, draw, now, on_device=on_device, first_block=first_block)
            position, count = position + now * batch.micro_batch, count - now


class ScheduledSampler(FixedBatchSampler, Generic[S]):
    """A sampler whose pool or weights follow schedules, fixed ones or feedback."""

    _scheduled: ScheduledStream[S]

    def seek(self, step: int) -> None:
        """Go to a step, counted from 0 across epochs. Nothing before it is drawn."""
        self._seek(step)

    def _stream(self) -> S:
        """Return the stream, for a preview of a sampler that no other thread has."""
        return self._scheduled.placement.stream

    def _layout(self, timeline: Timeline, *, unseen_first: bool = False) -> StepLayout:
        return StepLayout(self._batch.size, self._steps_per_epoch, timeline.feedback, unseen_first)

    def _state_at(self, place: Place, steered: bool) -> dict[str, Any]:
        return {**super()._state_at(place, steered), **self._scheduled.history()}

    def _agreement(self) -> dict[str, Any]:
        timeline = self._scheduled.timeline
        return {
            **super()._agreement(),
            "feedback": abridged(str(timeline.changes if timeline.feedback else [])),
        }

    def _restore(self, state: Mapping[str, Any]) -> tuple[Place, bool]:
        found = super()._restore(state)
        self._scheduled.restore(state)
        return found

    def _batches(self, start: Place, count: int, on_device: bool) -> Iterator[Handful]:
        position = start.epoch * self._epoch_length + start.position
        return self._scheduled.batches(start.seed, self._batch, position, count, on_device)
