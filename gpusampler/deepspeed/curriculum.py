"""A DeepSpeed config as one of our curricula: which ids stand at which position of the run."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gpusampler.checks import Number
from gpusampler.classic.curriculum import CurriculumOrder, CurriculumStream
from gpusampler.classic.pools import EmptyPool, Pools, PrefixPools
from gpusampler.classic.scheduled import ScheduledStream
from gpusampler.classic.windows import StepLayout
from gpusampler.deepspeed.config import Config, MetricConfig
from gpusampler.deepspeed.index_files import MetricIndex
from gpusampler.deepspeed.scheduler import CurriculumScheduler, as_schedule
from gpusampler.runtime import state as states
from gpusampler.runtime.cursor import Place
from gpusampler.runtime.global_batch import GlobalBatch
from gpusampler.runtime.placement import Device, Placement
from gpusampler.runtime.readahead import EvenDraw, Handful
from gpusampler.runtime.sampler import check_seed
from gpusampler.runtime.shutdown import guarded
from gpusampler.runtime.timeline import Reading, Timeline
from gpusampler.samplers.metrics import difficulty_row
from gpusampler.schedules import Schedule, abridged
from gpusampler.streams.base import MAX_POSITION, RankSlice
from gpusampler.streams.columns import Loading
from gpusampler.streams.criteria import MAX_STAGES, ByPlace

_KIND = "deepspeed"


@dataclass(frozen=True)
class _IndexFileOrder(CurriculumOrder):
    """Its metrics are lists of all `n` ids, easiest first, and a difficulty is how many are admitted."""

    n: int = 0

    @property
    def bytes_a_sample(self) -> int:
        return 7 if len(self.metrics) > 1 else 4

    def pools(self, loading: Loading) -> Pools:
        backend = loading.backend
        criteria = [ByPlace(backend, ids) for ids in loading.columns(self.metrics)]
        if len(criteria) > 1:
            return Pools(backend, self.n, criteria)
        order = backend.copy(criteria[0].column.values.data) if criteria else None
        return PrefixPools(backend, self.n, criteria, order)


class ConfiguredCurriculum(ScheduledStream[CurriculumStream]):
    """Steps count from 0 here. A row of its timeline is the difficulties, then the counts they admit."""

    def __init__(self, config: Config, n: int, batch: GlobalBatch, device: Device) -> None:
        self.n, self.batch, self.seed = n, batch, check_seed(config.seed)
        self.steps_per_epoch = batch.steps_per_epoch(None, n)
        metrics = sorted(
            config.metrics, key=lambda metric: metric.name
        )  # for a state that ignores their order
        self.names = [metric.name for metric in metrics]
        self.schedulers = {metric.name: CurriculumScheduler._of(metric) for metric in config.metrics}
        self.indexes = {metric.name: MetricIndex(metric, n) for metric in metrics if metric.by}
        schedules = {name: as_schedule(self.schedulers[name]) for name in self.names}
        self.custom = [name for name, each in schedules.items() if not isinstance(each, Schedule)]
        timeline = Timeline(
            list(schedules.values()), len(metrics), functools.partial(_row, self.names, self.indexes)
        )
        arrays = [index.array() for index in self.indexes.values()]
        order = _IndexFileOrder(arrays, self._layout(timeline), tuple(timeline.changes), n=n)
        with self._explaining():
            super().__init__(timeline, Placement(device, order))
        digests = [self.placement.digest, *(index.digest() for index in self.indexes.values())]
        self._config = {
            "samples": n,
            "global_batch": batch.size,
            "steps_per_epoch": self.steps_per_epoch,
            "metrics": abridged("; ".join(map(_describe, metrics)), 400),
            "data": " ".join(filter(None, digests)),
        }

    def _layout(self, timeline: Timeline) -> StepLayout:
        same_counts = itertools.groupby(timeline.changes, lambda change: change[1][len(self.names) :])
        starts = [next(changes)[0] for _, changes in same_counts]
        if len(starts) > MAX_STAGES:
            paths = " or ".join(index.path for index in self.indexes.values())
            raise ValueError(
                f"the schedules must change the pool at most {MAX_STAGES:,} times; they pass that at step "
                f"{starts[MAX_STAGES] + 1:,}, so raise schedule_config.difficulty_step in {paths}"
            )
        # One cluster for good is drawn in whole shuffles, which no epoch's end cuts.
        steps = MAX_POSITION // self.batch.size if len(starts) == 1 else self.steps_per_epoch
        return StepLayout(self.batch.size, steps, timeline.feedback)

    @contextlib.contextmanager
    def using(self) -> Iterator[CurriculumStream]:
        with self._explaining(), super().using() as stream:
            yield stream

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        """Report metrics that have no sample in common by their difficulties, not their counts."""
        try:
            yield
        except EmptyPool as error:
            raise _empty(self.names, self.indexes, *error.change) from None

    def difficulties(self, step: int) -> dict[str, Number]:
        row = dict(zip(self.names, self.timeline.at(step), strict=False))
        return {name: row[name] for name in self.schedulers}

    def micro_batches(self, position: int, count: int) -> Iterator[Handful]:
        """Yield this rank's part of `count` micro-batches from a position of the run, a few at a time."""
        return guarded(self.batches(self.seed, self.batch, position, count, on_device=False))

    def ids(self, start: int, stop: int) -> list[int]:
        """Return the ids of all ranks at some positions of one step."""
        if start >= stop:
            return []
        self.reach(start // self.batch.size)
        with self.using() as stream:
            block = EvenDraw(self.seed, 0, RankSlice(start, 1, 1), stop - start)(stream, 0, stop - start)
            ids: list[int] = stream.backend.send_to_host(block.indices)().tolist()
        return ids

    @property
    def _epoch_length(self) -> int:
        return self.steps_per_epoch * self.batch.size

    def state_at(self, position: int) -> dict[str, Any]:
        place = Place(self.seed, *divmod(position, self._epoch_length))
        return {**states.write(_KIND, self._config, place, self._epoch_length, False), **self.history()}

    def position_in(self, state: Mapping[str, Any]) -> int:
        """Check that a state is this curriculum's, and return the position in the run."""
        states.check_origin(state, _KIND)
        states.check_config(state, self._config, self.batch.advice(state.get("global_batch")))
        place, _ = states.read_place(state, self._epoch_length, MAX_POSITION // self._epoch_length - 1)
        self.batch.check_boundary(place.position)
        return place.epoch * self._epoch_length + place.position

    def restore(self, state: Mapping[str, Any]) -> None:
        """Take over the seed and the custom schedules' answers of a state that `position_in` has checked."""
        super().restore(state)
        self.seed, known = int(state["seed"]), self.timeline.known
        for name in self.custom:  # which decides whether the function is still asked
            scheduler = self.schedulers[name]
            latest = self.difficulties(known - 1)[name] if known else scheduler.state["min_difficulty"]
            scheduler.state["current_difficulty"] = latest


def _row(names: Sequence[str], indexes: Mapping[str, MetricIndex], step: int, results: list[Any]) -> Reading:
    difficulties = difficulty_row(names, step, results)
    counts = tuple(index.count(difficulties[names.index(name)]) for name, index in indexes.items())
    if 0 in counts:
        raise _empty(names, indexes, step, difficulties)
    return difficulties + counts


def _empty(names: Sequence[str], indexes: Mapping[str, MetricIndex], step: int, row: Reading) -> ValueError:
    each = "; ".join(index.describe(row[names.index(name)]) for name, index in indexes.items())
    return ValueError(f"the pool is empty at step {step + 1}, as no sample passes all metrics: {each}")


def _describe(metric: MetricConfig) -> str:
    """Return the text that stands for a metric in a saved state."""
    schedule = metric.schedule
    options = "".join(f", {key} {value}" for key, value in schedule.get("schedule_config", {}).items())
    ends = f"from {schedule['min_difficulty']} to {schedule['max_difficulty']}"
    return f"{metric.name} by {metric.by or 'nothing'}: {schedule['schedule_type']} {ends}{options}"
