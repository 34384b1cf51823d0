"""A DeepSpeed config as one of our scheduled samplers: which ids stand at which position of the run."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gpusampler.backends import Backend
from gpusampler.checks import Number
from gpusampler.deepspeed.config import Config, MetricConfig
from gpusampler.deepspeed.index_files import MetricIndex
from gpusampler.deepspeed.scheduler import CurriculumScheduler, as_schedule
from gpusampler.samplers import readahead
from gpusampler.samplers import state as states
from gpusampler.samplers.curriculum import difficulty_row
from gpusampler.samplers.cursor import Place
from gpusampler.samplers.placement import Device, Placement
from gpusampler.samplers.ranks import Ranks
from gpusampler.samplers.readahead import Draw, Items
from gpusampler.samplers.shutdown import guarded
from gpusampler.samplers.stepped import ScheduledSampler
from gpusampler.samplers.timeline import Timeline
from gpusampler.schedules import Schedule, abridged
from gpusampler.streams.base import MAX_POSITION, Share
from gpusampler.streams.columns import Column
from gpusampler.streams.curriculum import CurriculumStream, sorted_pools
from gpusampler.streams.pools import MAX_LEG, Change, EmptyPool, starts_and_falls
from gpusampler.streams.staged import StagedStream
from gpusampler.streams.windows import Pace


@dataclass
class _Recipe:
    """The columns are lists of ids, and the changes say how many of each are admitted."""

    n: int
    pace: Pace
    changes: list[Change]
    bytes_a_sample: int

    def check(self, backend: Backend, columns: list[Column]) -> None:
        sorted_pools(backend, self.n, columns).extend(starts_and_falls(self.changes))

    def build(self, backend: Backend, columns: list[Column]) -> CurriculumStream:
        return CurriculumStream(sorted_pools(backend, self.n, columns), self.pace, self.changes)


class Course(ScheduledSampler):
    """Steps count from 0 here. The timeline holds difficulties, and the stream the counts that they admit."""

    _kind = "deepspeed"

    def __init__(
        self, config: Config, n: int, batch_size: int, accumulation: int, ranks: Ranks, device: Device
    ) -> None:
        super().__init__(n, batch_size, accumulation, None, ranks, config.seed)
        metrics = sorted(
            config.metrics, key=lambda metric: metric.name
        )  # a state must not depend on their order
        self._names = [metric.name for metric in metrics]
        self.schedulers = {metric.name: CurriculumScheduler._of(metric) for metric in config.metrics}
        self.indexes = {metric.name: MetricIndex(metric, n) for metric in metrics if metric.by}
        schedules = {name: as_schedule(self.schedulers[name]) for name in self._names}
        self.custom = [name for name, each in schedules.items() if not isinstance(each, Schedule)]
        check = functools.partial(difficulty_row, self._names)
        self._timeline = Timeline(list(schedules.values()), len(metrics), check)
        self._asked: list[Change] = []
        self._counts: list[Change] = []
        self._count(self._timeline.changes)
        pace = self._pace()
        if len(self._counts) == 1:  # One cluster for good: whole shuffles of it, which no epoch's end cuts.
            pace = pace._replace(steps_per_epoch=MAX_POSITION // self._step_size)
        sources = [index.source() for index in self.indexes.values()]
        with self._explaining(self._timeline.changes):
            self._placement = Placement(device, sources, _Recipe(n, pace, self._counts, 7 + 4 * len(sources)))
        digests = [self._placement.digest, *(index.digest() for index in self.indexes.values())]
        self._identity = {
            "metrics": abridged("; ".join(map(_describe, metrics)), 400),
            "data": " ".join(filter(None, digests)),
        }

    def difficulties(self, step: int) -> dict[str, Number]:
        row = dict(zip(self._names, self._timeline.at(step), strict=True))
        return {name: row[name] for name in self.schedulers}

    def micro_batches(self, position: int, count: int) -> Iterator[Items]:
        """Yield this rank's part of `count` micro-batches from a position of the run, a few at a time."""
        return guarded(self._batches(Place(self.seed, 0, position), count, on_device=False))

    def ids(self, start: int, stop: int) -> list[int]:
        """Return the ids of all ranks at some positions of one step."""
        if start >= stop:
            return []
        self._timeline.reach(start // self._step_size, self._follow)
        draw = Draw(self.seed, 0, Share(start, 1, 1), stop - start)
        ids: list[int] = readahead.start_block(self._stream(), draw, 0, draw.count)().tolist()
        return ids

    def state_at(self, position: int) -> dict[str, Any]:
        place = Place(self.seed, *divmod(position, self._cursor.length))
        own = states.write({"sampler": self._kind, **self._config()}, place, self._cursor.length, False)
        return {**own, **self._timeline.history()}

    def position_in(self, state: Mapping[str, Any]) -> int:
        """Check that a state is this course's, and return the position in the run."""
        place, _ = self._read(state)
        return place.epoch * self._cursor.length + place.position

    def _config(self) -> dict[str, Any]:
        return {**super()._config(), **self._identity}

    def _restore(self, state: Mapping[str, Any], place: Place) -> None:
        super()._restore(state, place)
        known = self._timeline.known
        for name in self.custom:  # which decides whether the function is still asked
            scheduler = self.schedulers[name]
            latest = self.difficulties(known - 1)[name] if known else scheduler.state["min_difficulty"]
            scheduler.state["current_difficulty"] = latest

    def _follow(self, changes: list[Change]) -> StagedStream:
        if changes is self._asked:
            return super()._follow(self._counts)
        self._count(changes)
        with self._explaining(changes):
            return super()._follow(self._counts)

    def _count(self, changes: list[Change]) -> None:
        """Translate difficulties into counts, leaving out the changes that move none."""
        done = len(self._asked) if changes[: len(self._asked)] == self._asked else 0
        counts = list(self._counts) if done else []
        columns = [(self._names.index(name), index) for name, index in self.indexes.items()]
        for step, row in changes[done:]:
            these = tuple(index.count(row[column]) for column, index in columns)
            if 0 in these:
                raise self._empty(step, row)
            if not counts or these != counts[-1][1]:
                counts.append((step, these))
            if len(counts) > MAX_LEG and not self._timeline.feedback:
                paths = " or ".join(index.path for index in self.indexes.values())
                raise ValueError(
                    f"the schedules must change the pool at most {MAX_LEG:,} times; they pass that at step "
                    f"{step + 1:,}, so raise schedule_config.difficulty_step in {paths}"
                )
        self._asked, self._counts = changes, counts

    @contextlib.contextmanager
    def _explaining(self, changes: list[Change]) -> Iterator[None]:
        """Report metrics that have no sample in common by their difficulties, not their counts."""
        try:
            yield
        except EmptyPool as error:
            raise self._empty(error.step, dict(changes)[error.step]) from None

    def _empty(self, step: int, row: Sequence[Number]) -> ValueError:
        difficulties = dict(zip(self._names, row, strict=True))
        each = "; ".join(index.describe(difficulties[name]) for name, index in self.indexes.items())
        return ValueError(f"the pool is empty at step {step + 1}, as no sample passes all metrics: {each}")


def _describe(metric: MetricConfig) -> str:
    """Return the text that stands for a metric in a saved state."""
    schedule = metric.schedule
    options = "".join(f", {key} {value}" for key, value in schedule.get("schedule_config", {}).items())
    ends = f"from {schedule['min_difficulty']} to {schedule['max_difficulty']}"
    return f"{metric.name} by {metric.by or 'nothing'}: {schedule['schedule_type']} {ends}{options}"
