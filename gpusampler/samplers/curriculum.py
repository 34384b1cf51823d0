"""Curriculum learning: batches from a pool of samples that changes with the step."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gpusampler import checks
from gpusampler.arrays import as_vector
from gpusampler.backends import Backend
from gpusampler.checks import Number
from gpusampler.samplers.index import weights_source
from gpusampler.samplers.placement import Device, Placement
from gpusampler.samplers.ranks import Ranks
from gpusampler.samplers.stepped import ScheduledSampler
from gpusampler.samplers.timeline import Row, Timeline
from gpusampler.schedules import Root, abridged, is_fixed
from gpusampler.streams.columns import Column, Source
from gpusampler.streams.criteria import ByPercentile, ByValue
from gpusampler.streams.curriculum import CurriculumStream, WeightedCurriculumStream
from gpusampler.streams.pools import MAX_LEG, Change, Pools, starts_and_falls
from gpusampler.streams.weighted import require_positive
from gpusampler.streams.windows import Pace

_CRITERIA: dict[str, type[ByValue | ByPercentile]] = {"value": ByValue, "percentile": ByPercentile}


class Metric:
    """One measure of difficulty, and how much of it each step allows.

    Args:
        values: An int or float for each sample, lower for easier ones: any array, or a file's path.
        schedule: `Linear`, `Root` or `Discrete`; or any other callable of the step, which is then
            asked as each step is drawn, and must answer alike on all ranks.
        by: `"value"` admits `value <= difficulty`. `"percentile"` admits the easiest
            `ceil(n * difficulty / 100)` samples.
    """

    def __init__(self, values: Any, schedule: Callable[[int], Number], *, by: str = "value") -> None:
        if not callable(schedule) or isinstance(schedule, type):
            found = (
                f"the class {schedule.__name__}" if isinstance(schedule, type) else type(schedule).__name__
            )
            raise TypeError(f"schedule must be a Linear, Root or Discrete, or a callable; found {found}")
        if not isinstance(by, str) or by not in _CRITERIA:
            raise ValueError(f'by must be "value" or "percentile"; found {by!r}')
        self._values = as_vector("values", values)
        self._schedule = schedule
        self._by = by


@dataclass
class _Recipe:
    """The columns are the metrics, and then the weights if there are any.

    With feedback there are no `changes` yet, but `ahead` has those of each metric that is fixed.
    """

    kinds: list[str]
    pace: Pace
    changes: list[Change]
    ahead: list[list[tuple[int, Number]]]
    bytes_a_sample: int

    def _pools(self, backend: Backend, columns: list[Column]) -> Pools:
        criteria = [_CRITERIA[kind](column) for kind, column in zip(self.kinds, columns, strict=False)]
        for criterion, changes in zip(criteria, self.ahead, strict=False):
            for step, difficulty in changes:
                criterion.level(difficulty, step)
        return Pools(backend, columns[0].n, criteria)

    def check(self, backend: Backend, columns: list[Column]) -> None:
        pools = self._pools(backend, columns)
        pools.new_levels(self.changes, limit=MAX_LEG)
        weights = columns[len(self.kinds) :]
        for each in weights:
            require_positive(each)
        # Only the first pool, or one after a fall, can be empty or weigh nothing.
        if weights and weights[0].least == 0:
            WeightedCurriculumStream(pools, self.pace, starts_and_falls(self.changes), weights[0])
        elif len(self.kinds) > 1:
            pools.extend(starts_and_falls(self.changes))

    def build(self, backend: Backend, columns: list[Column]) -> CurriculumStream:
        pools = self._pools(backend, columns)
        if len(columns) > len(self.kinds):
            return WeightedCurriculumStream(pools, self.pace, self.changes, columns[-1])
        return CurriculumStream(pools, self.pace, self.changes)


class CurriculumSampler(ScheduledSampler):
    """Batches of the samples that every metric admits at each step, for `DataLoader(batch_sampler=...)`.

    The samples that one change of difficulty admits form a cluster. Clusters contribute in proportion
    to their size, and each gives every member once before it reshuffles.

    Args:
        metrics: `{name: Metric}`, or one `Metric`, which is then named "difficulty".
        batch_size: The samples in one rank's batch.
        grad_accum_steps: The batches that a rank takes in one step.
        steps_per_epoch: By default the samples over the global batch, rounded up.
        weights: One for each sample. Eligible samples are then drawn by weight, with replacement.
        unseen_first: Take samples that have never been drawn before any others.
        rank, world_size, group: Both numbers, or the data-parallel group. By default they come from
            `torch.distributed`, or else from `RANK` and `WORLD_SIZE`.
        seed: From 0 to 2^64 - 1, and equal on all ranks.
        device: Where to draw. By default a CUDA input's device, or else a GPU if there is one.
    """

    _kind = "curriculum"

    def __init__(
        self,
        metrics: Mapping[str, Metric] | Metric,
        *,
        batch_size: int,
        grad_accum_steps: int = 1,
        steps_per_epoch: int | None = None,
        weights: Any = None,
        unseen_first: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        seed: int = 0,
        device: Device = None,
    ) -> None:
        given = _named(metrics)
        self._given_names = list(given)
        named = dict(sorted(given.items()))  # so that a state does not depend on their order
        self._names = list(named)
        n = len(named[self._names[0]]._values)
        super().__init__(
            n, batch_size, grad_accum_steps, steps_per_epoch, Ranks.find(rank, world_size, group), seed
        )
        self._unseen_first = checks.flag("unseen_first", unseen_first)
        sources = [Source(f"metric {name!r}", metric._values) for name, metric in named.items()]
        if weights is not None:
            if self._unseen_first:
                raise ValueError(
                    "unseen_first must be False when there are weights, which draw with replacement"
                )
            sources.append(weights_source(weights, n))
        self._description = abridged(
            "; ".join(_describe(name, metric) for name, metric in named.items()), 200
        )
        schedules = [metric._schedule for metric in named.values()]
        self._timeline = Timeline(schedules, len(named), functools.partial(difficulty_row, self._names))
        kinds, pace = [metric._by for metric in named.values()], self._pace(unseen_first=self._unseen_first)
        ahead = [_ahead(*each) for each in named.items()] if self._timeline.feedback else []
        recipe = _Recipe(kinds, pace, self._timeline.changes, ahead, 7 if weights is None else 15)
        self._placement = Placement(device, sources, recipe)
        for (name, metric), largest in zip(named.items(), self._placement.largest, strict=False):
            if doubt := _doubt(metric, largest):
                warnings.warn(f"metric {name!r} {doubt}", stacklevel=2)

    def difficulties(self, step: int) -> dict[str, Number]:
        """Return each metric's difficulty at a step, to truncate sequences by, say."""
        row = dict(zip(self._names, self._timeline.at(step), strict=True))
        return {name: row[name] for name in self._given_names}

    def pool_size(self, step: int) -> int:
        """Return how many samples are eligible at a step."""
        self._timeline.at(step)
        return self._stream().stage_at(step).size

    def pool(self, step: int) -> Tensor:
        """Return the ids that are eligible at a step, ascending, as int64 on the device."""
        self._timeline.at(step)
        stream = self._stream()
        assert isinstance(stream, CurriculumStream)
        with stream.backend.aside():
            ids = stream.backend.hand_over(stream.pool(step))
        return ids()

    def _config(self) -> dict[str, Any]:
        own = {
            "metrics": self._description,
            "unseen_first": self._unseen_first,
            "data": self._placement.digest,
        }
        return {**super()._config(), **own}


def _named(metrics: Any) -> dict[str, Metric]:
    if isinstance(metrics, Metric):
        return {"difficulty": metrics}
    if not isinstance(metrics, Mapping):
        raise TypeError(f"metrics must be a Metric or a dict of them; found {type(metrics).__name__}")
    if not metrics:
        raise ValueError("metrics must not be empty")
    for name, metric in metrics.items():
        if not isinstance(name, str) or not isinstance(metric, Metric):
            raise TypeError(
                f"metrics must map names to Metric(values, schedule); found {name!r}: {type(metric).__name__}"
            )
    lengths = {name: len(metric._values) for name, metric in metrics.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"metrics must all have one value for each sample; found the lengths {lengths}")
    return dict(metrics)


def _doubt(metric: Metric, largest: Number) -> str | None:
    """Return why a schedule, though valid, was probably meant in other units."""
    schedule = metric._schedule
    if not is_fixed(schedule) or not isinstance(schedule, Root) or schedule._start == schedule._end:
        return None
    low, high = sorted([schedule._start, schedule._end])
    if metric._by == "percentile":
        return (
            f"never admits more than {float(high):g}%: percentiles run from 0 to 100" if high <= 1 else None
        )
    if low >= largest:
        return f'admits every sample from the start, as its largest value is {largest}; try by="percentile"'
    if metric._values.is_floating_point() and schedule._rounded_default and high - low < 10:
        return (
            f"has float values, but {schedule} moves only by whole numbers; give float ends, or an increment"
        )
    return None


def _ahead(name: str, metric: Metric) -> list[tuple[int, Number]]:
    changes = metric._schedule._changes() if is_fixed(metric._schedule) else []
    return [(step, difficulty_row([name], step, [value])[0]) for step, value in changes]


def _describe(name: str, metric: Metric) -> str:
    schedule = metric._schedule._identity() if is_fixed(metric._schedule) else "feedback"
    # A float threshold is rounded to the values' dtype, so the same values can give other pools.
    rounds = metric._by == "value" and metric._values.is_floating_point()
    by = f"{str(metric._values.dtype).removeprefix('torch.')} value" if rounds else metric._by
    return f"{name} by {by}: {schedule}"


def difficulty_row(names: Sequence[str], step: int, results: list[Any]) -> Row:
    return tuple(
        checks.number(f"the difficulty of {name!r} at step {step}", result, finite=False)
        for name, result in zip(names, results, strict=True)
    )
