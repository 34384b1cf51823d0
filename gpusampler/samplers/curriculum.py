"""Curriculum learning: batches from a pool of samples that changes with the step."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from gpusampler import checks
from gpusampler.checks import Number
from gpusampler.classic.curriculum import CurriculumOrder, CurriculumStream
from gpusampler.classic.scheduled import ScheduledSampler, ScheduledStream
from gpusampler.runtime.placement import Device, Placement
from gpusampler.runtime.ranks import Ranks
from gpusampler.runtime.timeline import Timeline
from gpusampler.samplers.index import weights_array
from gpusampler.samplers.metrics import Metric, describe, difficulty_row, named_metrics, wrong_units
from gpusampler.schedules import abridged, is_fixed


class CurriculumSampler(ScheduledSampler[CurriculumStream]):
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
        given = named_metrics(metrics)
        self._given_names = list(given)
        named = dict(sorted(given.items()))  # so that a state does not depend on their order
        self._names = list(named)
        n = len(named[self._names[0]]._values)
        super().__init__(
            n, batch_size, grad_accum_steps, steps_per_epoch, Ranks.find(rank, world_size, group), seed
        )
        self._unseen_first = checks.flag("unseen_first", unseen_first)
        if weights is not None and self._unseen_first:
            raise ValueError("unseen_first must be False when there are weights, which draw with replacement")
        self._description = abridged("; ".join(describe(*each) for each in named.items()), 200)
        schedules = [metric._schedule for metric in named.values()]
        timeline = Timeline(schedules, len(named), functools.partial(difficulty_row, self._names))
        order = CurriculumOrder(
            [metric._array(f"metric {name!r}") for name, metric in named.items()],
            self._layout(timeline, unseen_first=self._unseen_first),
            tuple(timeline.changes),
            by=[metric._by for metric in named.values()],
            ahead=[_ahead(*each) for each in named.items()] if timeline.feedback else [],
            weights=None if weights is None else weights_array(weights, n),
        )
        self._placement = Placement(device, order)
        self._scheduled = ScheduledStream(timeline, self._placement)
        for array, metric in zip(order.metrics, named.values(), strict=True):
            if doubt := wrong_units(metric, self._placement.largest(array.name)):
                warnings.warn(f"{array.name} {doubt}", stacklevel=2)

    def difficulties(self, step: int) -> dict[str, Number]:
        """Return each metric's difficulty at a step, to truncate sequences by, say."""
        row = dict(zip(self._names, self._scheduled.timeline.at(step), strict=True))
        return {name: row[name] for name in self._given_names}

    def pool_size(self, step: int) -> int:
        """Return how many samples are eligible at a step."""
        self._scheduled.timeline.at(step)
        with self._scheduled.using() as stream:
            return stream.stage_at(step).size

    def pool(self, step: int) -> Tensor:
        """Return the ids that are eligible at a step, ascending, as int64 on the device."""
        self._scheduled.timeline.at(step)
        with self._scheduled.using() as stream:
            ids = stream.backend.hand_over(stream.pool(step))
        return ids()

    def _config(self) -> dict[str, Any]:
        own = {
            "metrics": self._description,
            "unseen_first": self._unseen_first,
            "data": self._placement.digest,
        }
        return {**super()._config(), **own}


def _ahead(name: str, metric: Metric) -> list[tuple[int, Number]]:
    changes = metric._schedule._changes() if is_fixed(metric._schedule) else []
    return [(step, difficulty_row([name], step, [value])[0]) for step, value in changes]
