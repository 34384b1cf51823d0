"""Batch samplers that count in steps of one global batch, and those among them that follow schedules."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.utils.data import Sampler

from gpusampler import checks
from gpusampler.samplers import readahead
from gpusampler.samplers.base import MAX_BATCH, BaseSampler, check_seed
from gpusampler.samplers.cursor import Cursor, Pass, Place
from gpusampler.samplers.ranks import Ranks
from gpusampler.samplers.readahead import Draw, Items
from gpusampler.samplers.timeline import Timeline
from gpusampler.schedules import abridged
from gpusampler.streams.base import MAX_POSITION, Share
from gpusampler.streams.pools import Change
from gpusampler.streams.staged import StagedStream
from gpusampler.streams.windows import Pace

_MAX_GLOBAL_BATCH = 2**40
_MAX_EPOCH_LENGTH = 2**61


class SteppedSampler(BaseSampler, Sampler[list[int]]):
    """A step is `grad_accum_steps` micro-batches, each cut into one contiguous slice a rank."""

    drop_last = False
    """Batches are always full, so there is never anything to drop."""

    def __init__(
        self,
        n: int,
        batch_size: int,
        grad_accum_steps: int,
        steps_per_epoch: int | None,
        ranks: Ranks,
        seed: int,
    ) -> None:
        self._n, self._ranks = n, ranks
        self._batch_size = checks.integer("batch_size", batch_size, 1, MAX_BATCH)
        self._accumulation = checks.integer("grad_accum_steps", grad_accum_steps, 1)
        self._round = self._batch_size * ranks.world_size
        self._step_size = checks.integer(
            "batch_size * world_size * grad_accum_steps",
            self._round * self._accumulation,
            1,
            _MAX_GLOBAL_BATCH,
        )
        steps = -(-n // self._step_size) if steps_per_epoch is None else steps_per_epoch
        self._steps_per_epoch = checks.integer(
            "steps_per_epoch", steps, 1, _MAX_EPOCH_LENGTH // self._step_size
        )
        self._cursor = Cursor(check_seed(seed), self._steps_per_epoch * self._step_size, advances=True)
        self._last_epoch = MAX_POSITION // self._cursor.length - 1

    @abstractmethod
    def _batches(self, start: Place, count: int, on_device: bool) -> Iterator[Items]:
        """Yield this rank's next `count` micro-batches, a few at a time."""

    @property
    def batch_size(self) -> int:
        return self._batch_size

    @property
    def steps_per_epoch(self) -> int:
        return self._steps_per_epoch

    @property
    def step(self) -> int:
        """The step of the next batch to be handed out. After a load, count on from here."""
        place, _ = self._cursor.saved()
        return place.epoch * self._steps_per_epoch + place.position // self._step_size

    @property
    def sampler(self) -> SteppedSampler:
        """This sampler: trainers look for `set_epoch` on `loader.batch_sampler.sampler`."""
        return self

    def __len__(self) -> int:
        """The number of batches in a whole epoch, `steps_per_epoch * grad_accum_steps`."""
        return self._steps_per_epoch * self._accumulation

    def __iter__(self) -> Iterator[list[int]]:
        return self._iterate(functools.partial(self._plan, on_device=False))

    def tensors(self) -> Iterator[Tensor]:
        """Iterate over the same batches as int64 tensors on the device, which the host never waits for."""
        return self._iterate(functools.partial(self._plan, on_device=True))

    def _plan(self, start: Place, on_device: bool) -> tuple[Pass, Iterator[Items]]:
        checks.integer("epoch", start.epoch, 0, self._last_epoch)
        count = (self._cursor.length - start.position) // self._round
        return Pass(start, self._cursor.length, self._round, count), self._batches(start, count, on_device)

    def _config(self) -> dict[str, Any]:
        return {"samples": self._n, "global_batch": self._step_size, "steps_per_epoch": self._steps_per_epoch}

    def _agreement(self) -> dict[str, Any]:
        return {**super()._agreement(), "batch_size": self._batch_size}

    def _advice(self, state: Mapping[str, Any]) -> str:
        saved, slices = state["global_batch"], self.world_size * self._accumulation
        if not isinstance(saved, int) or saved == self._step_size or saved < 1:
            return ""
        setting = f"world_size={self.world_size} and grad_accum_steps={self._accumulation}"
        if saved % slices:
            return f". With {setting}, no batch_size gives a global batch of {saved}"
        return f". With {setting}, batch_size={saved // slices} would fit"

    def _restore(self, state: Mapping[str, Any], place: Place) -> None:
        self._check_micro_batches(place.position)

    def _check_micro_batches(self, position: int) -> None:
        if position % self._round:
            raise ValueError(
                f"state was saved {position % self._step_size} samples into a step, which is not a "
                f"whole number of micro-batches of {self._round}; save between steps to change "
                "batch_size or world_size"
            )


class ScheduledSampler(SteppedSampler):
    _timeline: Timeline

    def _pace(self, *, unseen_first: bool = False) -> Pace:
        return Pace(self._step_size, self._steps_per_epoch, self._timeline.feedback, unseen_first)

    def seek(self, step: int) -> None:
        """Go to a step, counted from 0 across epochs. Nothing before it is drawn."""
        step = checks.integer("step", step, 0, (self._last_epoch + 1) * self._steps_per_epoch - 1)
        epoch, within = divmod(step, self._steps_per_epoch)
        self._cursor.seek(epoch, within * self._step_size)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), **self._timeline.history()}

    def _agreement(self) -> dict[str, Any]:
        answers = self._timeline.changes if self._timeline.feedback else []
        return {**super()._agreement(), "feedback": abridged(str(answers))}

    def _restore(self, state: Mapping[str, Any], place: Place) -> None:
        super()._restore(state, place)
        self._timeline.restore(state, self._follow)

    def _follow(self, changes: list[Change]) -> StagedStream:
        stream: StagedStream = self._placement.stream
        if self._timeline.feedback:
            with stream.backend.aside():
                stream.follow(changes)
        return stream

    def _stream(self) -> StagedStream:
        return self._follow(self._timeline.changes)

    def _batches(self, start: Place, count: int, on_device: bool) -> Iterator[Items]:
        first = start.epoch * self._cursor.length + start.position
        share = Share(first + self.rank * self._batch_size, self._batch_size, self._round)
        draw = Draw(start.seed, start.epoch, share, count * self._batch_size, self._batch_size, on_device)
        if not self._timeline.feedback:
            yield from readahead.read_ahead(self._stream, draw)
            return
        done = 0
        while done < count:
            step, within = divmod(first + done * self._round, self._step_size)
            self._timeline.reach(step, self._follow)
            left = min((self._step_size - within) // self._round, count - done)
            block = readahead.start_block(
                self._stream(), draw, done * self._batch_size, left * self._batch_size
            )
            yield from readahead.cut(block(), self._batch_size)
            done += left
